"""Who may make which call. The rules are the same for every protocol."""

import hmac
from enum import Enum, auto

from headrace.core.config import ServerArgs
from headrace.core.errors import RequestError


class Access(Enum):
    PUBLIC = auto()  # probes and metrics
    CLIENT = auto()  # the API key, if there is one
    OPERATOR = auto()  # the admin key if there is one, or else the API key, if there is one


class Keys:
    def __init__(self, args: ServerArgs) -> None:
        keys = {Access.CLIENT: args.api_key, Access.OPERATOR: args.admin_api_key or args.api_key}
        self._keys = {access: key.encode() for access, key in keys.items() if key}

    def guard(self, access: Access) -> bool:
        return access in self._keys

    def check(self, access: Access, authorization: bytes) -> None:
        key = self._keys.get(access)
        if key is None:
            return
        scheme, _, offered = authorization.partition(b" ")
        if scheme.lower() != b"bearer" or not hmac.compare_digest(offered.strip(), key):
            raise RequestError("Unauthorized", 401)
