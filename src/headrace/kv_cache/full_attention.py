"""The manager of a full-attention or latent cache group, whose prefix cache is a radix tree."""

from collections import Counter
from collections.abc import Sequence
from typing import Final

from headrace.core.cache_group import PoolSpec
from headrace.core.kv_allocation import GroupAllocation, KvAllocation, Namespace
from headrace.core.page_hashes import PageHashes
from headrace.core.request import Request
from headrace.core.step import pages_for
from headrace.kv_cache.group_manager import GroupManager, expected_pages
from headrace.kv_cache.radix_tree import Edge, RadixTree


class TreeAllocation(GroupAllocation, eq=False):
    """A request's pages in a cache group that has a radix tree.

    `pages[:shared]` are locked in the tree, where other requests can find them. The rest are private to the request.
    """

    pages: list[int]  # the held pages; the same list as `table`, except under an answer window
    shared: int  # the number of leading pages that are in the radix tree

    @property
    def held(self) -> list[int]:
        return self.pages


class FullAttentionManager(GroupManager[TreeAllocation]):
    """Manages a group in which every token attends to all earlier ones, so a request keeps all of its pages.

    A request gets pages for every known token at admission, so chunked prefill never runs out of them. Its page table
    starts with shared pages, which are locked in the radix tree, and ends with private ones. A private page joins the
    tree when a planned prefill chunk fills it, or else when the request ends.
    """

    def __init__(self, index: int, spec: PoolSpec, diffusion_block_size: int = 0) -> None:
        super().__init__(index, spec)
        self.tree: Final = RadixTree(diffusion_block_size)

    @property
    def num_evictable(self) -> int:
        return len(self.tree.evictable)

    def match_prefix(self, req: Request, namespace: Namespace, max_pages: int) -> list[int]:
        return self.tree.match(namespace, req.tokens, max_pages)

    def fits(self, req: Request, hit: list[int], beside: Sequence[Request], released: Sequence[KvAllocation]) -> bool:
        needed = self.admission_pages(req) - len(hit) + sum(map(self._growth_pages, beside))
        locks, hit_pages = self.tree.locks, set(hit)
        # `available` includes the evictable pages of the prefix cache hit. Admission is about to lock those pages, so
        # they cannot be evicted to make room.
        room = self.available - sum(page not in locks for page in hit)
        unlocks: Counter[int] = Counter()
        for other in map(self.of, released):
            if room >= needed:
                break
            shared = other.pages[: other.shared]
            unlocks.update(shared)
            # A released allocation frees its private pages. It frees a shared page only if it held the last lock on
            # that page, and the page is not part of the hit.
            room += len(other.pages) - len(shared)
            room += sum(unlocks[page] == locks[page] and page not in hit_pages for page in shared)
        return room >= needed

    def acquire(self, hit: list[int]) -> TreeAllocation:
        self.tree.lock(hit)
        table = list(hit)
        return TreeAllocation(table, table, len(hit))

    def admission_pages(self, req: Request) -> int:
        return pages_for(len(req.tokens))

    def append_page(self, pages: TreeAllocation) -> None:
        page = self.pool.take()
        pages.pages.append(self.tree.evict() if page is None else page)

    def truncate(self, pages: TreeAllocation, num_pages: int) -> None:
        self._keep_first(pages, num_pages)

    def cache_pages(self, pages: TreeAllocation, namespace: Namespace, req: Request, num_pages: int) -> None:
        """Adds pages to the tree, but stops at one whose tokens are cached already.

        Such a page is a duplicate of the cached page. It cannot be swapped for the cached page yet, because a planned
        step will still write to the duplicate. `cache_finished` makes the swap later.
        """
        while pages.shared < num_pages:
            if self.tree.find(edge := self._next_edge(pages, namespace, req.tokens)) is not None:
                break
            self.tree.insert(edge, pages.pages[pages.shared])
            pages.shared += 1

    def cache_finished(
        self,
        pages: TreeAllocation,
        namespace: Namespace | None,
        tokens: list[int],
        page_hashes: PageHashes,
        num_pages: int,
    ) -> int:
        """Adds the first `num_pages` pages to the tree, and frees the pages that remain private.

        If the tree already has a page for the same prefix, the request's duplicate is freed, and the allocation locks
        the cached page instead.
        """
        while namespace is not None and pages.shared < num_pages:
            cached_page = self.tree.find(edge := self._next_edge(pages, namespace, tokens))
            if cached_page is None:
                self.tree.insert(edge, pages.pages[pages.shared])
            else:
                self.tree.lock([cached_page])
                self.pool.give_back([pages.pages[pages.shared]])
                pages.pages[pages.shared] = cached_page
            pages.shared += 1
        self._keep_first(pages, pages.shared)
        return pages.shared

    def free(self, pages: TreeAllocation) -> None:
        self.pool.give_back(self.tree.unlock(pages.pages))

    def invalidate(self) -> None:
        self.pool.give_back(self.tree.clear())

    def is_consistent(self, allocations: Sequence[TreeAllocation]) -> bool:
        locks = Counter(page for each in allocations for page in each.pages[: each.shared])
        private = (page for each in allocations for page in each.pages[each.shared :])
        pages = sorted([*self.pool, *self.tree.evictable, *locks, *private])
        return dict(locks) == self.tree.locks and pages == list(range(self.pool.capacity))

    def _growth_pages(self, req: Request) -> int:
        """Returns the pages that admission leaves free for a running request to grow into."""
        return expected_pages(req) - pages_for(len(req.tokens) - 1)

    def _keep_first(self, pages: TreeAllocation, count: int) -> None:
        """Frees all but the first `count` held pages, which must include every shared one."""
        self.pool.give_back(reversed(pages.pages[count:]))
        del pages.pages[count:]

    def _next_edge(self, pages: TreeAllocation, namespace: Namespace, tokens: list[int]) -> Edge:
        """Returns the radix tree key of the allocation's first private page."""
        parent = pages.pages[pages.shared - 1] if pages.shared else namespace
        return self.tree.edge_of(parent, tokens, pages.shared)
