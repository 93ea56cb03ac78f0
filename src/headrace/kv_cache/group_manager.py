"""The interface between the KV cache manager and the manager of one cache group.

A cache group is a set of layers that keep their KV in the same way. See `core/cache_group.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar, Final, Generic, TypeVar, cast

from headrace.core.cache_group import PoolSpec
from headrace.core.kv_allocation import GroupAllocation, KvAllocation, Namespace
from headrace.core.page_hashes import PageHashes
from headrace.core.request import Request
from headrace.core.step import PAGE_TOKENS, pages_for
from headrace.kv_cache.page_pool import PagePool

Pages = TypeVar("Pages", bound=GroupAllocation)


def allocation_of(req: Request) -> KvAllocation:
    assert req.allocation is not None
    return req.allocation


def expected_pages(req: Request) -> int:
    """Returns the pages that `req` would need if its output grew by half, and by one more page.

    Admission leaves this much room for each running request, because a long answer tends to go on. With less room, a
    newly admitted request would soon be retracted and its work repeated.
    """
    return pages_for(min(len(req.tokens) + PAGE_TOKENS + req.output_length // 2, req.max_length - 1))


class GroupManager(ABC, Generic[Pages]):
    """Owns one cache group's page pool, and each request's `GroupAllocation` in it.

    `KvCacheManager` calls the methods roughly in the order of this file. It asks every group for room before it lets
    any of them allocate, so no method here has to fail halfway.

    The defaults describe a page table that starts empty and grows by one page for every `PAGE_TOKENS` tokens. They
    store nothing in the prefix cache. A group that allocates everything at admission must override `admission_pages`,
    `pages_for_decode`, `allocate_up_to` and `has_slots`, as `HostOffloadManager` does.

    In a recurrent group, the pool's pages are state slots.
    """

    # A group that implements no prefix cache must set this to False. That turns off prefix caching and session pins for
    # the whole model, because a prefix hit needs the KV of every group.
    caches_prefixes: ClassVar[bool] = True
    skips_pages: ClassVar[bool] = False  # whether the group needs `remove_skipped_pages` after each step
    can_rewind: ClassVar[bool] = True  # whether a request's last position can be computed a second time

    def __init__(self, index: int, spec: PoolSpec) -> None:
        self.index: Final = index
        self.spec: Final = spec
        self.pool: Final = PagePool(spec.state_slots or spec.tokens // PAGE_TOKENS)

    def of(self, allocation: KvAllocation) -> Pages:
        """Returns this group's part of a request's allocation."""
        return cast(Pages, allocation.groups[self.index])

    @property
    def num_evictable(self) -> int:
        return 0

    @property
    def available(self) -> int:
        """The number of pages that can be allocated now, because they are free or evictable."""
        return len(self.pool) + self.num_evictable

    # Admission.

    def match_prefix(self, req: Request, namespace: Namespace, max_pages: int) -> list[int]:
        """Returns a page table for the longest prefix, of up to `max_pages`, from which this group can resume."""
        return []

    @abstractmethod
    def fits(self, req: Request, hit: list[int], beside: Sequence[Request], released: Sequence[KvAllocation]) -> bool:
        """Returns whether there are enough pages to admit `req` with the prefix `hit`.

        The running requests in `beside` must keep room to grow. The allocations in `released` count as freed.
        """

    @abstractmethod
    def acquire(self, hit: list[int]) -> Pages:
        """Locks a prefix hit, and returns an allocation that holds nothing else."""

    def admission_pages(self, req: Request) -> int:
        """Returns the length to which admission extends the request's page table."""
        return 0

    # Steps.

    @abstractmethod
    def append_page(self, pages: Pages) -> None:
        """Extends the page table by a free page, or else by an evicted one."""

    def pages_for_extend(self, pages: Pages, end: int) -> int:
        """Returns how many more pages a prefill chunk that ends at position `end` needs.

        `KvCacheManager` drops session pins until that many pages are available.
        """
        return 0

    def pages_for_decode(self, reqs: Sequence[Request]) -> list[Pages]:
        """Returns the allocations that need a new page before these requests can decode a token.

        An allocation is listed once for each page that it needs.
        """
        index = self.index
        full = [
            allocation.groups[index]
            for req in reqs
            if (allocation := req.allocation) and req.scheduled >= len(allocation.page_tables[index]) * PAGE_TOKENS
        ]
        return cast("list[Pages]", full)

    def allocate_up_to(self, pages: Pages, end: int) -> int:
        """Appends available pages until position `end` is reached. Returns the position reached."""
        while len(pages.table) * PAGE_TOKENS < end and self.available:
            self.append_page(pages)
        return min(end, len(pages.table) * PAGE_TOKENS)

    def truncate(self, pages: Pages, num_pages: int) -> None:
        """Frees the pages after the first `num_pages`, such as those of rejected draft tokens."""

    def remove_skipped_pages(self, reqs: Iterable[Request]) -> bool:
        """Frees the pages that no later token reads. Returns whether a waiting request might now fit."""
        return False

    def has_room_for_external_kv(self, pages: Pages, page: int) -> bool:
        """Returns whether `allocate_for_external_kv` would find enough pages."""
        return True

    def allocate_for_external_kv(self, pages: Pages, page: int) -> None:
        """Allocates pages for KV that is copied in, so that the request can start at page table index `page`."""

    # The prefix cache, and the end of a request.

    def cache_pages(self, pages: Pages, namespace: Namespace, req: Request, num_pages: int) -> None:
        """Offers the first `num_pages` pages to the prefix cache, once the step that computes them is planned."""

    def cache_finished(
        self, pages: Pages, namespace: Namespace | None, tokens: list[int], page_hashes: PageHashes, num_pages: int
    ) -> int:
        """Caches a released request's first `num_pages` pages, and frees those that a later request cannot use.

        Returns the length in pages of the prefix that stays locked. No step may touch the allocation afterwards.
        """
        return num_pages

    @abstractmethod
    def free(self, pages: Pages) -> None:
        """Unlocks an allocation after `cache_finished`. Cached pages stay until they are evicted."""

    def invalidate(self) -> None:
        """Empties this group's prefix cache."""

    # Invariants.

    def has_slots(self, pages: Pages, tokens: int) -> bool:
        """Returns whether the allocation can hold the KV of this many tokens."""
        return tokens <= len(pages.table) * PAGE_TOKENS

    @abstractmethod
    def is_consistent(self, allocations: Sequence[Pages]) -> bool:
        """Returns whether the locks are those of `allocations`, and each page is free, evictable or held."""
