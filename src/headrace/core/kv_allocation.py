"""The KV cache pages that one request holds."""

from typing import Final, Protocol

from msgspec import Struct

Namespace = tuple[str, ...]

_NAMED_PARTS: Final = 4  # a salt, an extra key, and an adapter's name and identity


def with_long_rope(namespace: Namespace) -> Namespace:
    """Returns the prefix cache namespace for KV that was computed with longrope's long factors.

    The result has more parts than any namespace that a client can name, so the two cannot collide.
    """
    return (*(namespace + ("",) * _NAMED_PARTS)[:_NAMED_PARTS], "long rope")


def without_adapter(namespace: Namespace) -> Namespace:
    return namespace[:2] + namespace[_NAMED_PARTS:]


class KvCopy(Protocol):
    """A copy that reads or writes some of an allocation's pages outside any step."""

    def revoke(self) -> None:
        """Stops the copy, which never touches the pages after this returns. Blocks for one short local copy at most."""


class WindowAllocation(Struct, eq=False):
    """A request's pages in the KV pool of the sliding-window layers."""

    pages: list[int]  # indexed by page position in the whole sequence
    first: int  # the entries before this index have left the window, and are stale
    published: int  # the entries before this index have been offered to the prefix cache

    @property
    def held(self) -> list[int]:
        return self.pages[self.first :]


class KvAllocation(Struct, eq=False):
    """A request's batch slot and KV pages.

    `pages[:shared]` are locked in the prefix cache, and the rest are private to this allocation.
    """

    serial: int
    batch_slot: int
    pages: list[int]
    page_tables: tuple[list[int], ...]  # `pages`, then any sliding-window table, as a `ScheduledRequest` takes them
    shared: int
    namespace: Namespace | None  # the prefix cache namespace; None shares nothing
    epoch: int  # the prefix cache's epoch at admission; KV from an earlier epoch is never shared again
    copies: list[KvCopy] = []  # revoked before any page is freed
    window: WindowAllocation | None = None
    saved: int = 0  # how many pages have been offered to HiCache
