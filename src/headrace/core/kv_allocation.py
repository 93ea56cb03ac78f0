"""A request's hold on KV memory."""

from typing import Final, Protocol

from msgspec import Struct

Namespace = tuple[str, ...]

_NAMED_PARTS: Final = 4  # a salt, an extra key, and an adapter's name and identity


def with_long_rope(namespace: Namespace) -> Namespace:
    """Where KV with longrope's long factors is shared. It is longer than any namespace that a client can name."""
    return (*(namespace + ("",) * _NAMED_PARTS)[:_NAMED_PARTS], "long rope")


def without_adapter(namespace: Namespace) -> Namespace:
    return namespace[:2] + namespace[_NAMED_PARTS:]


class KvCopy(Protocol):
    """Work outside the steps that reads or writes some of a lease's pages."""

    def revoke(self) -> None:
        """Once this returns, the pages are never touched again. It waits for one short local copy at most."""


class WindowAllocation(Struct, eq=False):
    """A hold on the pool of the layers with a window."""

    pages: list[int]  # by their place in the whole text
    first: int  # the entries before this one are stale
    published: int  # those before this one have been offered to other requests

    @property
    def held(self) -> list[int]:
        return self.pages[self.first :]


class KvAllocation(Struct, eq=False):
    """`pages[:shared]` are locked in the prefix cache, and the rest belong to this lease alone."""

    serial: int
    batch_slot: int
    pages: list[int]
    page_tables: tuple[list[int], ...]  # `pages` and any window's, in the form that a `Segment` takes
    shared: int
    namespace: Namespace | None  # None shares nothing
    epoch: int  # of the prefix cache; KV from an earlier one is never shared again
    copies: list[KvCopy] = []  # revoked before any page is freed
    window: WindowAllocation | None = None
    saved: int = 0  # pages that have been offered to the tiered cache
