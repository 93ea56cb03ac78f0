"""The requests in an engine's lists. Unlike a snapshot, a census is taken only when somebody asks."""

from msgspec import Struct

from headrace.core.list_kind import ListKind
from headrace.core.path import Visit


class Member(Struct, gc=False):
    serial: int
    waits_for: str
    computed: int
    cached_tokens: int
    output_tokens: int
    retractions: int
    path: list[Visit]


class Roll(Struct, gc=False):
    count: int
    members: list[Member]  # only those that were asked for


Census = dict[ListKind, Roll]
