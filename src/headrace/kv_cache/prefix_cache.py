"""Allocates KV cache pages, and shares them between requests through the prefix cache."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import count

from headrace.core.kv_allocation import KvAllocation, Namespace
from headrace.core.step import PAGE_TOKENS
from headrace.kv_cache.page_pool import PagePool
from headrace.kv_cache.radix_tree import Edge, RadixTree


class PrefixCache:
    """A page pool and the radix tree over it. Check `room` before allocating: no method here fails halfway."""

    def __init__(self, pages: int, block: int = 0) -> None:
        self.pool = PagePool(pages)
        self.tree = RadixTree(block)
        self.epoch = 0
        self._allocation_serials = count()

    @property
    def available(self) -> int:
        return len(self.pool) + len(self.tree.evictable)

    def match(self, namespace: Namespace | None, tokens: list[int], max_tokens: int) -> list[int]:
        """Returns the pages of the longest cached prefix of up to `max_tokens` tokens."""
        return [] if namespace is None else self.tree.match(namespace, tokens, max_tokens // PAGE_TOKENS)

    def room(self, hit: list[int], released: Iterable[KvAllocation] = ()) -> Iterator[int]:
        """Yields how many pages could be allocated with `hit` locked: first now, then after each of `released`."""
        locks, kept = self.tree.locks, set(hit)
        pages = self.available - sum(page not in locks for page in hit)
        yield pages
        unlocks: Counter[int] = Counter()
        for allocation in released:
            shared = allocation.pages[: allocation.shared]
            unlocks.update(shared)
            pages += len(allocation.pages) - len(shared)
            pages += sum(unlocks[page] == locks[page] and page not in kept for page in shared)
            yield pages

    def acquire(self, batch_slot: int, namespace: Namespace | None, hit: list[int], pages: int) -> KvAllocation:
        """Returns a new allocation of `pages` pages, which starts with the prefix cache hit."""
        self.tree.lock(hit)
        table = list(hit)
        allocation = KvAllocation(
            next(self._allocation_serials), batch_slot, table, (table,), len(hit), namespace, self.epoch
        )
        for _ in range(pages - len(hit)):
            self.grow(allocation)
        return allocation

    def grow(self, allocation: KvAllocation) -> None:
        """Appends a page, and evicts a cached one if none is free."""
        page = self.pool.take()
        allocation.pages.append(self.tree.evict() if page is None else page)

    def shrink(self, allocation: KvAllocation, pages: int) -> None:
        """Frees all but the first `pages` pages, which must include every shared one."""
        self.pool.give_back(reversed(allocation.pages[pages:]))
        del allocation.pages[pages:]

    def publish(self, allocation: KvAllocation, tokens: list[int], length: int) -> None:
        """Inserts the full pages below `length` into the prefix cache. Stops at a page that is already cached."""
        while (edge := self._next_edge(allocation, tokens, length)) and self.tree.find(edge) is None:
            self.tree.insert(edge, allocation.pages[allocation.shared])
            allocation.shared += 1

    def settle(self, allocation: KvAllocation, tokens: list[int], length: int) -> None:
        """Caches every full page below `length`, and frees the rest. No step may touch the allocation afterwards.

        A page that duplicates a cached one is freed, and the allocation locks the cached one instead.
        """
        while edge := self._next_edge(allocation, tokens, length):
            copy = self.tree.find(edge)
            if copy is None:
                self.tree.insert(edge, allocation.pages[allocation.shared])
            else:
                self.tree.lock([copy])
                self.pool.give_back([allocation.pages[allocation.shared]])
                allocation.pages[allocation.shared] = copy
            allocation.shared += 1
        self.shrink(allocation, allocation.shared)

    def release(self, allocation: KvAllocation) -> None:
        """Unlocks an allocation after `settle`. Its pages stay cached until they are evicted."""
        self.pool.give_back(self.tree.unlock(allocation.pages))

    def invalidate(self) -> None:
        """Empties the prefix cache. KV that existing allocations go on to compute is never shared either."""
        self.epoch += 1
        self.pool.give_back(self.tree.clear())

    def shared_in(self, allocation: KvAllocation) -> Namespace | None:
        """Returns the namespace in which the allocation's KV may be shared, or None if it may not be."""
        return allocation.namespace if allocation.epoch == self.epoch else None

    def _next_edge(self, allocation: KvAllocation, tokens: list[int], length: int) -> Edge | None:
        if allocation.shared >= length // PAGE_TOKENS or (namespace := self.shared_in(allocation)) is None:
            return None
        return self.tree.edge_of(
            allocation.pages[allocation.shared - 1] if allocation.shared else namespace, tokens, allocation.shared
        )
