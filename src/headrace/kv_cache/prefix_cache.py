"""Leases over the page pool and the prefix cache."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import count

from headrace.core.kv_allocation import KvAllocation, Namespace
from headrace.core.step import PAGE_TOKENS
from headrace.kv_cache.page_pool import PagePool
from headrace.kv_cache.radix_tree import Edge, RadixTree


class PrefixCache:
    """Ask `room` first, then take: no call here fails halfway."""

    def __init__(self, pages: int, block: int = 0) -> None:
        self.pool = PagePool(pages)
        self.tree = RadixTree(block)
        self.epoch = 0
        self._allocation_serials = count()

    @property
    def available(self) -> int:
        return len(self.pool) + len(self.tree.evictable)

    def match(self, namespace: Namespace | None, tokens: list[int], max_tokens: int) -> list[int]:
        return [] if namespace is None else self.tree.match(namespace, tokens, max_tokens // PAGE_TOKENS)

    def room(self, hit: list[int], released: Iterable[KvAllocation] = ()) -> Iterator[int]:
        """How many pages could be taken if `hit` were locked: now, and after each release in turn."""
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

    def acquire(self, row: int, namespace: Namespace | None, hit: list[int], pages: int) -> KvAllocation:
        """Lease `pages` pages in all, of which `hit` are the first."""
        self.tree.lock(hit)
        table = list(hit)
        allocation = KvAllocation(next(self._allocation_serials), row, table, (table,), len(hit), namespace, self.epoch)
        for _ in range(pages - len(hit)):
            self.grow(allocation)
        return allocation

    def grow(self, allocation: KvAllocation) -> None:
        page = self.pool.take()
        allocation.pages.append(self.tree.evict() if page is None else page)

    def shrink(self, allocation: KvAllocation, pages: int) -> None:
        """Keep the first `pages`, which include every shared one."""
        self.pool.give_back(reversed(allocation.pages[pages:]))
        del allocation.pages[pages:]

    def publish(self, allocation: KvAllocation, tokens: list[int], length: int) -> None:
        """Share the whole pages below `length`. Stops at a page that the cache has a copy of."""
        while (edge := self._next_edge(allocation, tokens, length)) and self.tree.find(edge) is None:
            self.tree.insert(edge, allocation.pages[allocation.shared])
            allocation.shared += 1

    def settle(self, allocation: KvAllocation, tokens: list[int], length: int) -> None:
        """Share all whole pages below `length` and free the others. No step may touch the lease again."""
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
        """End a settled lease. Its pages stay cached until their memory is needed."""
        self.pool.give_back(self.tree.unlock(allocation.pages))

    def invalidate(self) -> None:
        """Never share any KV that exists now, nor any that today's leases go on to compute."""
        self.epoch += 1
        self.pool.give_back(self.tree.clear())

    def shared_in(self, allocation: KvAllocation) -> Namespace | None:
        """Where others may find its KV, if anywhere."""
        return allocation.namespace if allocation.epoch == self.epoch else None

    def _next_edge(self, allocation: KvAllocation, tokens: list[int], length: int) -> Edge | None:
        if allocation.shared >= length // PAGE_TOKENS or (namespace := self.shared_in(allocation)) is None:
            return None
        return self.tree.edge_of(
            allocation.pages[allocation.shared - 1] if allocation.shared else namespace, tokens, allocation.shared
        )
