"""HTTP with a server, each call on a connection of its own."""

import http.client
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, Final
from urllib.parse import urlsplit

import msgspec

from headrace.bench.errors import BenchmarkError, RefusedError
from headrace.bench.wording import printable

TIMEOUT_SECONDS: Final = 1800.0
_CONNECTIONS: Final = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}
_URL: Final = re.compile(r"https?://([\w.-]+|\[[0-9A-Fa-f:.]+\])(:\d{1,5})?(/[\w.~%:/-]*)?", re.ASCII)
_QUOTE_LIMIT: Final = 300


class Endpoint:
    def __init__(self, url: str, key: str | None = None, timeout: float = TIMEOUT_SECONDS) -> None:
        found = _URL.fullmatch(url)
        # Neither message repeats what was given, which may hold a secret.
        if not found or int((found[2] or ":0")[1:]) > 65535:
            raise BenchmarkError("A server's URL is http(s)://HOST[:PORT][/PATH], with no password or query.")
        if key and not (key.isascii() and key.isprintable()):
            raise BenchmarkError("The API key must be printable ASCII.")
        self.url = url.rstrip("/").removesuffix("/v1")
        self._parts = urlsplit(self.url)
        self._key = key
        self._timeout = timeout
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})

    def call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """POSTs `body`, or GETs without one, and returns the JSON reply."""
        with self.open(route, body) as response:
            return msgspec.json.decode(response.read())

    @contextmanager
    def open(self, route: str, body: dict[str, Any] | None = None) -> Iterator[http.client.HTTPResponse]:
        """A failure to read or decode the response inside the block becomes a `BenchmarkError` too."""
        try:
            method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
            with closing(_CONNECTIONS[self._parts.scheme](self._parts.netloc, timeout=self._timeout)) as connection:
                connection.request(method, self._parts.path + route, data, self._headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        text = self.quote(response.read(65536).decode(errors="replace"))
                        raise RefusedError(f"{self.url}{route} answered {response.status}: {text}")
                    yield response
        except TimeoutError:
            raise BenchmarkError(f"{self.url} was silent for {self._timeout:g} s.") from None
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            raise BenchmarkError(f"The connection to {self.url} failed: {self.quote(str(error))}") from None
        except (msgspec.DecodeError, RecursionError) as error:
            raise BenchmarkError(f"{self.url}{route} does not answer in OpenAI's format: {error}") from None

    def quote(self, text: str) -> str:
        """A server's words as one short line. Some servers repeat the key in their errors."""
        words = (text.replace(self._key, "***") if self._key else text).split()
        return printable(" ".join(words)[:_QUOTE_LIMIT])
