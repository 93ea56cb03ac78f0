"""The KV cache pages that one request holds."""

from typing import Final, Protocol

from msgspec import Struct

# A partition of the prefix cache. Two requests share KV pages only if their namespaces are equal.
Namespace = tuple[str, ...]

# A client's namespace has at most this many parts: a salt, an extra key, and an adapter's name and identity.
_NAMED_PARTS: Final = 4


def with_long_rope(namespace: Namespace) -> Namespace:
    """Returns the prefix cache namespace for KV that was computed with longrope's long factors.

    The result has more parts than any namespace that a client can name, so the two cannot collide.
    """
    padded = namespace + ("",) * _NAMED_PARTS
    return (*padded[:_NAMED_PARTS], "long rope")


def without_adapter(namespace: Namespace) -> Namespace:
    """Returns `namespace` without the two parts that name a LoRA adapter."""
    return namespace[:2] + namespace[_NAMED_PARTS:]


class KvCopy(Protocol):
    """A copy that reads or writes some of an allocation's pages outside any step."""

    def revoke(self) -> None:
        """Stops the copy, which never touches the pages after this returns. Blocks for one short local copy at most."""


class GroupAllocation(Struct, eq=False):
    """A request's pages in one cache group. A group's manager may subclass it, to keep its own records."""

    table: list[int]  # the page table; entries that no token will read again may be stale

    @property
    def held(self) -> list[int]:
        """The pages that the request owns or has locked."""
        return self.table


class KvAllocation(Struct, eq=False):
    """A request's batch slot, and its pages in every cache group."""

    serial: int
    batch_slot: int
    groups: tuple[GroupAllocation, ...]
    page_tables: tuple[list[int], ...]  # the `table` of each of `groups`, as a `ScheduledRequest` takes them
    namespace: Namespace | None  # the prefix cache namespace, or None if the pages are not shared
    # How many times the prefix cache had been invalidated when the request was admitted. After a further invalidation,
    # this allocation's KV may be outdated and is never shared.
    epoch: int
    matched_pages: int = 0  # the `PrefixHit.matched_pages` of its admission
    copies: list[KvCopy] = []  # the copies in progress, which are revoked before any page is freed
    saved: int = 0  # the number of leading pages that have been offered to HiCache

    @property
    def pages(self) -> list[int]:
        """The pages that the request holds in the primary cache group. Those of its prompt come first, in order."""
        return self.groups[0].held
