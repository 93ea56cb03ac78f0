"""A listing of the requests in an engine's lists. Unlike a snapshot, it is built only on demand."""

from msgspec import Struct

from headrace.core.list_kind import ListKind
from headrace.core.timeline import TimelineEntry


class ListedRequest(Struct, gc=False):
    serial: int
    waits_for: str
    computed: int
    cached_tokens: int
    output_tokens: int
    retractions: int
    timeline: list[TimelineEntry]


class ListContents(Struct, gc=False):
    count: int
    members: list[ListedRequest]  # only the requests that the query selected


RequestListing = dict[ListKind, ListContents]
