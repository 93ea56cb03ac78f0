"""Checks API keys. Where no key is needed, it keeps other sites' web pages from calling the server."""

import logging
import re
import socket
from ipaddress import ip_address
from typing import Final

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from headrace.api.access import Access, ApiKeys
from headrace.api.http.origins import parse_origins
from headrace.api.throttled_log import ThrottledLog
from headrace.config.server_args import ServerArgs
from headrace.core.errors import RequestError

# These suffixes cannot be registered in the public DNS.
_PRIVATE_SUFFIXES: Final = (".local", ".internal", ".home.arpa")
_HOW_TO_ALLOW: Final = "Start the server with its origin in --allowed-origins, or with an --api-key."


class AccessControl:
    """Decides whether an HTTP request may reach its route.

    If the route needs a key, the key alone decides. Without a key, any web page that the user opens could make the
    browser call this server. Requests that come from a browser are then refused, unless the page is the server's own or
    its origin is in `--allowed-origins`. Programs such as curl are not affected.

    There are two threats. A foreign web page can send a cross-site request, which the browser's `Origin` and
    `Sec-Fetch-Site` headers reveal. It can also use DNS rebinding, in which its own domain name is made to resolve to
    this server. The browser then treats the request as same-origin, and only the `Host` header shows the foreign name.
    """

    def __init__(self, args: ServerArgs) -> None:
        self._keys = ApiKeys(args)
        self._origins = parse_origins(args.allowed_origins)
        self._hosts = {origin.partition("://")[2] for origin in self._origins}
        self._names = {args.host.lower(), socket.gethostname().lower()}
        self._log = ThrottledLog(logging.getLogger(__name__))

    def with_cors(self, app: ASGIApp) -> ASGIApp:
        # If the server has an API key, every origin is allowed. A browser never adds a bearer key by itself, so a web
        # page can send the key only if the user gave it to that page.
        has_api_key = self._keys.requires_key(Access.CLIENT)
        if not has_api_key and not self._origins:
            return app
        return CORSMiddleware(
            app,
            allow_origins=["*"] if has_api_key else [],
            allow_origin_regex=None if has_api_key else "(?i)" + "|".join(map(re.escape, self._origins)),
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["retry-after"],
        )

    def check(self, access: Access, method: str, headers: Headers, changes_state: bool) -> None:
        # Starlette decodes headers as Latin-1, so this gives back the bytes that were sent.
        self._keys.check(access, *(headers.get(name, "").encode("latin-1") for name in ("authorization", "x-api-key")))
        if self._keys.requires_key(Access.CLIENT) or self._keys.requires_key(access):
            return
        if reason := self._rejection_reason(access, method, headers, changes_state):
            self._log.warning("Refused a browser's request: %s", reason)
            raise RequestError(reason, 403)

    def _rejection_reason(self, access: Access, method: str, headers: Headers, changes_state: bool) -> str | None:
        """Returns why a request without a key is refused as a foreign web page's, or None if it may pass."""
        origin, site, host = headers.get("origin"), headers.get("sec-fetch-site"), headers.get("host", "").lower()
        if origin is not None:
            allowed = self._is_allowed_origin(origin.lower(), site, host)
            return None if allowed else f"The page at {origin[:200]!r} may not call this server. {_HOW_TO_ALLOW}"
        if method not in ("GET", "HEAD"):
            # Browsers send `Origin` with every method except GET and HEAD. This request has none, so it comes from a
            # program, unless `Sec-Fetch-Site` shows that a foreign web page sent it.
            return f"A page may not call this server. {_HOW_TO_ALLOW}" if site in ("cross-site", "same-site") else None
        if changes_state:
            # Some routes change the server's state even on a GET, which a mere link or image can trigger. Among
            # browsers' requests, only those from the server's own page may do that. `Sec-Fetch-Site: none` is not
            # enough: it usually means that the user typed the URL, but prefetches and redirected links carry it too.
            own_host = self._is_own_host(host)
            from_browser = _is_browser(headers) or (not own_host and _may_be_browser(headers))
            if from_browser and not (own_host and site == "same-origin"):
                return "This route changes the server's state, so a browser may not GET it. Use POST."
        # A browser that reaches a loopback server under a foreign host name is a sign of DNS rebinding.
        private = access is not Access.PUBLIC and self._keys.on_loopback
        if private and site is None and _is_browser(headers) and not self._is_own_host(host):
            return f"The page at {host[:200]!r} may not read from this server. {_HOW_TO_ALLOW}"
        return None

    def _is_allowed_origin(self, origin: str, site: str | None, host: str) -> bool:
        scheme, _, page_host = origin.partition("://")
        if origin in self._origins:
            return True
        if scheme == "https" and site == "same-origin":
            return True  # The page came through a proxy that has a certificate for its name.
        return site in (None, "same-origin") and page_host == host != "" and self._is_own_host(host)

    def _is_own_host(self, host: str) -> bool:
        """Whether `host`, the value of the `Host` header, is a name that no outsider can control.

        Any other name may be an attacker's domain that has been made to resolve to this server (DNS rebinding).
        """
        name = re.sub(r":[0-9]*$", "", host).strip("[]")
        if host in self._hosts or name == "localhost" or name.endswith(".localhost") or _is_ip_address(name):
            return True
        on_this_network = name in self._names or "." not in name or name.endswith(_PRIVATE_SUFFIXES)
        return on_this_network and not self._keys.on_loopback


def _is_browser(headers: Headers) -> bool:
    """Whether the request certainly comes from a browser.

    Browsers send `Sec-Fetch-Site` only to localhost and over HTTPS. Elsewhere, only `User-Agent` identifies them.
    """
    agent = headers.get("user-agent", "")
    return "sec-fetch-site" in headers or (agent.startswith("Mozilla/") and "PowerShell/" not in agent)


def _may_be_browser(headers: Headers) -> bool:
    """Whether the request could come from a page's script that hides its `User-Agent`.

    Such a script cannot remove `Accept-Language`. Node's `fetch` sends that header too, but it also sends
    `Sec-Fetch-Mode`, which no script can add.
    """
    return "accept-language" in headers and "sec-fetch-mode" not in headers


def _is_ip_address(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return False
    return True
