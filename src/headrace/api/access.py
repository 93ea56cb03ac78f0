"""Who may make which call. The rules are the same for every protocol."""

import hmac
from enum import Enum, auto
from ipaddress import ip_address

from headrace.config.server_args import ServerArgs
from headrace.core.errors import RequestError


class Access(Enum):
    PUBLIC = auto()  # probes and metrics
    CLIENT = auto()  # the API key, if there is one
    OPERATOR = auto()  # the admin key if there is one, or else the API key, if there is one
    ADMIN = auto()  # the same, but with neither key it is open only on a loopback bind


class Keys:
    def __init__(self, args: ServerArgs) -> None:
        self.on_loopback = is_loopback(args.host)
        admin_key = args.admin_api_key or args.api_key
        keys = {Access.CLIENT: args.api_key, Access.OPERATOR: admin_key, Access.ADMIN: admin_key}
        self._keys = {access: key.encode() for access, key in keys.items() if key}

    def guard(self, access: Access) -> bool:
        return access in self._keys

    def check(self, access: Access, authorization: bytes, api_key: bytes = b"") -> None:
        """`api_key` is Anthropic's header. Its clients may send both, of which one is enough."""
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
