"""Keys, and the rules that keep web pages away from the routes that no key guards."""

import logging
import re
import socket
from ipaddress import ip_address
from typing import Final

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from headrace.api.access import Access, Keys
from headrace.api.http.origins import parse_origins
from headrace.api.throttled_log import ThrottledLog
from headrace.config.server_args import ServerArgs
from headrace.core.errors import RequestError

# Nobody can register a name under these in the public DNS.
_PRIVATE_SUFFIXES: Final = (".local", ".internal", ".home.arpa")
_ALLOW_IT: Final = "Start the server with its origin in --allowed-origins, or with an --api-key."


class Gate:
    def __init__(self, args: ServerArgs) -> None:
        self._keys = Keys(args)
        self._origins = parse_origins(args.allowed_origins)
        self._hosts = {origin.partition("://")[2] for origin in self._origins}
        self._names = {args.host.lower(), socket.gethostname().lower()}
        self._log = ThrottledLog(logging.getLogger(__name__))

    def with_cors(self, app: ASGIApp) -> ASGIApp:
        # A browser never adds a bearer key by itself, so a page that sends one was given it.
        keyed = self._keys.guard(Access.CLIENT)
        if not keyed and not self._origins:
            return app
        return CORSMiddleware(
            app,
            allow_origins=["*"] if keyed else [],
            allow_origin_regex=None if keyed else "(?i)" + "|".join(map(re.escape, self._origins)),
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["retry-after"],
        )

    def check(self, access: Access, method: str, headers: Headers, changes_state: bool) -> None:
        # Starlette decodes headers as Latin-1, so this gives back the bytes that were sent.
        self._keys.check(access, *(headers.get(name, "").encode("latin-1") for name in ("authorization", "x-api-key")))
        if self._keys.guard(Access.CLIENT) or self._keys.guard(access):
            return
        if refusal := self._refusal(access, method, headers, changes_state):
            self._log.warning("Refused a browser's request: %s", refusal)
            raise RequestError(refusal, 403)

    def _refusal(self, access: Access, method: str, headers: Headers, changes_state: bool) -> str | None:
        origin, site, host = headers.get("origin"), headers.get("sec-fetch-site"), headers.get("host", "").lower()
        if origin is not None:
            welcome = self._is_welcome(origin.lower(), site, host)
            return None if welcome else f"The page at {origin[:200]!r} may not call this server. {_ALLOW_IT}"
        if method not in ("GET", "HEAD"):
            # A browser names the origin of every such request, so this one is a program's unless it says otherwise.
            return f"A page may not call this server. {_ALLOW_IT}" if site in ("cross-site", "same-site") else None
        if changes_state:
            # `Sec-Fetch-Site: none` is no proof of the user's will: prefetches and redirected links carry it too.
            own_host = self._is_own_host(host)
            from_browser = _is_browser(headers) or (not own_host and _may_be_browser(headers))
            if from_browser and not (own_host and site == "same-origin"):
                return "This route changes the server's state, so a browser may not GET it. Use POST."
        private = access is not Access.PUBLIC and self._keys.on_loopback
        if private and site is None and _is_browser(headers) and not self._is_own_host(host):
            return f"The page at {host[:200]!r} may not read from this server. {_ALLOW_IT}"
        return None

    def _is_welcome(self, origin: str, site: str | None, host: str) -> bool:
        scheme, _, page_host = origin.partition("://")
        if origin in self._origins:
            return True
        if scheme == "https" and site == "same-origin":
            return True  # The page came through a proxy that has a certificate for its name.
        return site in (None, "same-origin") and page_host == host != "" and self._is_own_host(host)

    def _is_own_host(self, host: str) -> bool:
        """A page can point its own domain at this server (DNS rebinding), so only names that no stranger owns count."""
        name = re.sub(r":[0-9]*$", "", host).strip("[]")
        if host in self._hosts or name == "localhost" or name.endswith(".localhost") or _is_address(name):
            return True
        on_this_network = name in self._names or "." not in name or name.endswith(_PRIVATE_SUFFIXES)
        return on_this_network and not self._keys.on_loopback


def _is_browser(headers: Headers) -> bool:
    """Browsers send `Sec-Fetch-Site` only to localhost and over HTTPS. Elsewhere their `User-Agent` shows them."""
    agent = headers.get("user-agent", "")
    return "sec-fetch-site" in headers or (agent.startswith("Mozilla/") and "PowerShell/" not in agent)


def _may_be_browser(headers: Headers) -> bool:
    """A script may replace `User-Agent` in a request to its own origin, but cannot take `Accept-Language` away.

    Node's `fetch` sends that header too, along with a `Sec-Fetch-Mode` that no script can add.
    """
    return "accept-language" in headers and "sec-fetch-mode" not in headers


def _is_address(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return False
    return True
