"""Access levels and API key checks, shared by HTTP and gRPC."""

import hmac
from enum import Enum, auto
from ipaddress import ip_address

from headrace.config.server_args import ServerArgs
from headrace.core.errors import RequestError


class Access(Enum):
    """Who may call a route."""

    PUBLIC = auto()  # Anyone may call it. Probes and metrics have this level.
    CLIENT = auto()  # The caller needs the API key, if the server has one.
    OPERATOR = auto()  # The caller needs the admin key, or the API key if the server has only that.
    # The caller needs the same key as for OPERATOR. If the server has no key at all, these routes work only when it is
    # bound to a loopback address.
    ADMIN = auto()


class ApiKeys:
    def __init__(self, args: ServerArgs) -> None:
        self.on_loopback = is_loopback(args.host)
        admin_key = args.admin_api_key or args.api_key
        keys = {Access.CLIENT: args.api_key, Access.OPERATOR: admin_key, Access.ADMIN: admin_key}
        self._keys = {access: key.encode() for access, key in keys.items() if key}

    def requires_key(self, access: Access) -> bool:
        return access in self._keys

    def check(self, access: Access, authorization: bytes, api_key: bytes = b"") -> None:
        """Raises a 401 or 403 unless the request's headers grant the access level.

        `authorization` is the value of the `Authorization` header, and `api_key` is the value of `x-api-key`.
        Anthropic's clients may send both headers, and the key has to be right in only one of the two.
        """
        key = self._keys.get(access)
        if key is None:
            if access is Access.ADMIN and not self.on_loopback:
                raise RequestError("This route needs a server with --admin-api-key, or one bound to loopback.", 403)
            return
        scheme, _, offered = authorization.partition(b" ")
        bearer = scheme.lower() == b"bearer" and hmac.compare_digest(offered.strip(), key)
        if not bearer and not hmac.compare_digest(api_key, key):
            raise RequestError("Unauthorized", 401)


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
