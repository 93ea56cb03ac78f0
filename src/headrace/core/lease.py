"""A request's hold on KV memory."""

from typing import Protocol

from msgspec import Struct

Namespace = tuple[str, ...]


class Copy(Protocol):
    """Work outside the steps that reads or writes some of a lease's pages."""

    def revoke(self) -> None:
        """Once this returns, the pages are never touched again. It waits for one short local copy at most."""


class KvLease(Struct, eq=False):
    """`pages[:shared]` are locked in the prefix cache, and the rest belong to this lease alone."""

    serial: int
    row: int
    pages: list[int]
    page_tables: tuple[list[int], ...]  # `pages`, in the form that a `Segment` takes
    shared: int
    namespace: Namespace | None  # None shares nothing
    epoch: int  # of the prefix cache; KV from an earlier one is never shared again
    copies: list[Copy] = []  # revoked before any page is freed
