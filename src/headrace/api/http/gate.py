"""Keys, and the rule that keeps web pages away from a server that has none."""

from urllib.parse import urlsplit

from starlette.datastructures import Headers

from headrace.api.access import Access, Keys, is_loopback
from headrace.core.config import ServerArgs
from headrace.core.errors import RequestError


class Gate:
    def __init__(self, args: ServerArgs) -> None:
        self.keys = Keys(args)

    def check(self, access: Access, headers: Headers) -> None:
        # Starlette decodes headers as Latin-1, so this gives back the bytes that were sent.
        self.keys.check(access, *(headers.get(name, "").encode("latin-1") for name in ("authorization", "x-api-key")))
        origin = headers.get("origin")
        if origin is None or self.keys.guard(Access.CLIENT) or self.keys.guard(access):
            return
        if not self._is_own(origin, headers.get("host", "")):
            raise RequestError("Pages from another origin are served only if the server has an --api-key.", 403)

    def _is_own(self, origin: str, host: str) -> bool:
        try:
            page = urlsplit(origin)
        except ValueError:
            return False
        # A page can point its own domain name at a loopback address, and `Host` would then agree with it.
        return page.netloc.lower() == host.lower() != "" and (
            not self.keys.on_loopback or is_loopback(page.hostname or "")
        )
