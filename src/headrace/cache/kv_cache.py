"""Leases over the page pool and the prefix cache."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import count

from headrace.cache.page_pool import PagePool
from headrace.cache.radix_tree import Edge, RadixTree
from headrace.core.lease import KvLease, Namespace
from headrace.core.step import PAGE_TOKENS


class KvCache:
    """Ask `room` first, then take: no call here fails halfway."""

    def __init__(self, pages: int, block: int = 0) -> None:
        self.pool = PagePool(pages)
        self.tree = RadixTree(block)
        self.epoch = 0
        self._lease_serials = count()

    @property
    def available(self) -> int:
        return len(self.pool) + len(self.tree.evictable)

    def match(self, namespace: Namespace | None, tokens: list[int], max_tokens: int) -> list[int]:
        return [] if namespace is None else self.tree.match(namespace, tokens, max_tokens // PAGE_TOKENS)

    def room(self, hit: list[int], released: Iterable[KvLease] = ()) -> Iterator[int]:
        """How many pages could be taken if `hit` were locked: now, and after each release in turn."""
        locks, kept = self.tree.locks, set(hit)
        pages = self.available - sum(page not in locks for page in hit)
        yield pages
        unlocks: Counter[int] = Counter()
        for lease in released:
            shared = lease.pages[: lease.shared]
            unlocks.update(shared)
            pages += len(lease.pages) - len(shared)
            pages += sum(unlocks[page] == locks[page] and page not in kept for page in shared)
            yield pages

    def acquire(self, row: int, namespace: Namespace | None, hit: list[int], pages: int) -> KvLease:
        """Lease `pages` pages in all, of which `hit` are the first."""
        self.tree.lock(hit)
        table = list(hit)
        lease = KvLease(next(self._lease_serials), row, table, (table,), len(hit), namespace, self.epoch)
        for _ in range(pages - len(hit)):
            self.grow(lease)
        return lease

    def grow(self, lease: KvLease) -> None:
        page = self.pool.take()
        lease.pages.append(self.tree.evict() if page is None else page)

    def shrink(self, lease: KvLease, pages: int) -> None:
        """Keep the first `pages`, which include every shared one."""
        self.pool.give_back(reversed(lease.pages[pages:]))
        del lease.pages[pages:]

    def publish(self, lease: KvLease, tokens: list[int], length: int) -> None:
        """Share the whole pages below `length`. Stops at a page that the cache has a copy of."""
        while (edge := self._next_edge(lease, tokens, length)) and self.tree.find(edge) is None:
            self.tree.insert(edge, lease.pages[lease.shared])
            lease.shared += 1

    def settle(self, lease: KvLease, tokens: list[int], length: int) -> None:
        """Share all whole pages below `length` and free the others. No step may touch the lease again."""
        while edge := self._next_edge(lease, tokens, length):
            copy = self.tree.find(edge)
            if copy is None:
                self.tree.insert(edge, lease.pages[lease.shared])
            else:
                self.tree.lock([copy])
                self.pool.give_back([lease.pages[lease.shared]])
                lease.pages[lease.shared] = copy
            lease.shared += 1
        self.shrink(lease, lease.shared)

    def release(self, lease: KvLease) -> None:
        """End a settled lease. Its pages stay cached until their memory is needed."""
        self.pool.give_back(self.tree.unlock(lease.pages))

    def invalidate(self) -> None:
        """Never share any KV that exists now, nor any that today's leases go on to compute."""
        self.epoch += 1
        self.pool.give_back(self.tree.clear())

    def shared_in(self, lease: KvLease) -> Namespace | None:
        """Where others may find its KV, if anywhere."""
        return lease.namespace if lease.epoch == self.epoch else None

    def _next_edge(self, lease: KvLease, tokens: list[int], length: int) -> Edge | None:
        if lease.shared >= length // PAGE_TOKENS or (namespace := self.shared_in(lease)) is None:
            return None
        return self.tree.edge_of(lease.pages[lease.shared - 1] if lease.shared else namespace, tokens, lease.shared)
