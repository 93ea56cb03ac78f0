"""Downloads images, only from the hosts that the operator allows."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Final

import httpx2

from headrace.core.errors import LaunchError
from headrace.core.multimodal import ImageError
from headrace.multimodal.files import check_bytes

FETCH_TIMEOUT_SECONDS: Final = 20.0  # the time limit for downloading one image, including its redirects
_MAX_REDIRECTS: Final = 5
_DEFAULT_PORTS: Final = {"http": 80, "https": 443}
# Compression is refused, because a compressed body could expand far beyond the size limit.
_HEADERS: Final = {
    "user-agent": "headrace",
    "accept": "image/jpeg,image/png,image/webp,*/*;q=0.5",
    "accept-encoding": "identity",
}


def is_url(text: str) -> bool:
    return text[:8].lower().startswith(("http://", "https://"))


class ImageFetcher:
    """Downloads images within a size and time limit, and checks the host of every redirect.

    It uses a bare HTTP transport, which follows no redirects by itself, keeps no cookies and ignores proxies.
    """

    def __init__(self, hosts: Sequence[str], max_bytes: int) -> None:
        self._allowed = set(map(_host_and_port, hosts))
        self._max_bytes = max_bytes
        self._tls = httpx2.create_ssl_context() if hosts else True

    def check(self, url: str) -> None:
        self._check(_parse(url), "names")

    async def fetch(self, url: str, on_bytes: Callable[[int], None] = lambda _: None) -> bytes:
        """Downloads `url`. `on_bytes` is called with the size of each chunk, and may abort the download by raising."""
        try:
            async with asyncio.timeout(FETCH_TIMEOUT_SECONDS), httpx2.AsyncHTTPTransport(verify=self._tls) as transport:
                return await self._follow(transport, _parse(url), on_bytes)
        except TimeoutError:
            raise ImageError(f"did not download within {FETCH_TIMEOUT_SECONDS:g} s") from None
        except (httpx2.HTTPError, OSError) as error:
            raise ImageError(f"did not download: {type(error).__name__}: {error}") from None

    async def _follow(
        self, transport: httpx2.AsyncHTTPTransport, url: httpx2.URL, on_bytes: Callable[[int], None]
    ) -> bytes:
        for hop in range(_MAX_REDIRECTS + 1):
            self._check(url, "redirects to" if hop else "names")
            response = await transport.handle_async_request(httpx2.Request("GET", url, headers=_HEADERS))
            if not response.has_redirect_location:
                return await self._read(response, on_bytes)
            await response.aclose()
            url = _parse(response.headers["location"], url)
        raise ImageError(f"redirects more than {_MAX_REDIRECTS} times")

    async def _read(self, response: httpx2.Response, on_bytes: Callable[[int], None]) -> bytes:
        if response.status_code != httpx2.codes.OK:
            raise ImageError(f"did not download: its host answered with status {response.status_code}")
        check_bytes(int(response.headers.get("content-length", 0)), self._max_bytes)
        body = bytearray()
        async for chunk in response.aiter_raw():
            on_bytes(len(chunk))
            body += chunk
            check_bytes(len(body), self._max_bytes)
        return bytes(body)

    def _check(self, url: httpx2.URL, verb: str) -> None:
        """Raises `ImageError` unless `url` is allowed. `verb` begins the message, which follows the image's name."""
        port = _DEFAULT_PORTS.get(url.scheme) if url.port is None else url.port
        if url.scheme not in _DEFAULT_PORTS or not 0 < (port or 0) <= 0xFFFF:
            raise ImageError(f"{verb} something other than an http(s) URL")
        # An allowed entry without a port allows every port of its host.
        if not {(url.raw_host, None), (url.raw_host, port)} & self._allowed:
            host = url.netloc.decode()[:255]
            raise ImageError(f"{verb} the host {host!r}, which --allowed-media-domains lacks. Send it as a data URL")


def _parse(text: str, base: httpx2.URL | None = None) -> httpx2.URL:
    try:
        return httpx2.URL(text) if base is None else base.join(text)
    except (httpx2.InvalidURL, ValueError):
        raise ImageError("has an invalid URL" if base is None else "redirects to an invalid URL") from None


def _host_and_port(entry: str) -> tuple[bytes, int | None]:
    error = LaunchError(f"--allowed-media-domains: {entry!r} is not a host or host:port, without wildcards")
    try:
        url = httpx2.URL(f"//{entry}")
    except (httpx2.InvalidURL, ValueError):
        raise error from None
    if not url.raw_host or set(entry) & set("/*@?#, "):
        raise error
    return url.raw_host, url.port
