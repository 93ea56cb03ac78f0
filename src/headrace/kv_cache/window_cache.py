"""The pages of the layers that see only a text's last tokens."""

from collections import Counter
from collections.abc import Iterable
from typing import Final

from headrace.core.kv_allocation import Namespace, WindowAllocation
from headrace.core.page_hashes import PageHashes
from headrace.core.step import pages_for
from headrace.kv_cache.page_pool import PagePool
from headrace.kv_cache.shared_pages import SharedPages


class WindowCache:
    """Pages are found by their digests, so each outlives those before it, and the prefix tree need not know of them.

    A lease locks every page that it holds, shared or not. Ask `available` first, then take.
    """

    def __init__(self, pages: int, window: int) -> None:
        self.pool = PagePool(pages)
        self.shared: SharedPages[tuple[Namespace, bytes]] = SharedPages()
        self.behind: Final = pages_for(window - 1)  # how many earlier pages a page's first token reads

    @property
    def available(self) -> int:
        return len(self.pool) + len(self.shared.evictable)

    def match(self, namespace: Namespace | None, digests: PageHashes, most: int) -> list[int]:
        """A lease's table for the longest prefix, of up to `most` pages, whose last window is all here."""
        if namespace is None:
            return []
        tail: list[int] = []
        index = most
        while index and len(tail) < self.behind:
            index -= 1
            page = self.shared.find((namespace, digests[index]))
            if page is None:
                tail.clear()
            else:
                tail.append(page)
        return [0] * index + tail[::-1]

    def tail(self, table: list[int]) -> list[int]:
        return table[max(len(table) - self.behind, 0) :]

    def room(self, hit: list[int], released: Iterable[WindowAllocation]) -> tuple[int, int]:
        """If `hit` were locked and those leases released: the pages to be taken, and those that only `hit` held."""
        locks, kept = self.shared.locks, set(self.tail(hit))
        unlocks = Counter(page for allocation in released for page in allocation.held)
        freed = sum(count == locks[page] and page not in kept for page, count in unlocks.items())
        alone = sum(locks.get(page, 0) == unlocks[page] for page in kept)
        return self.available - sum(page not in locks for page in kept) + freed, alone

    def acquire(self, hit: list[int]) -> WindowAllocation:
        self.shared.lock(tail := self.tail(hit))
        return WindowAllocation(hit, len(hit) - len(tail), len(hit))

    def grow(self, allocation: WindowAllocation, pages: int) -> None:
        """Until its table is that long."""
        while len(allocation.pages) < pages:
            page = self.pool.take()
            allocation.pages.append(self.shared.evict() if page is None else page)
            self.shared.lock(allocation.pages[-1:])

    def shrink(self, allocation: WindowAllocation, pages: int) -> None:
        self._unlock(allocation.pages[max(pages, allocation.first) :])
        del allocation.pages[pages:]

    def slide(self, allocation: WindowAllocation, page: int) -> None:
        """Let go of all that no token from this page on reads."""
        first = max(page - self.behind, allocation.first)
        self._unlock(allocation.pages[allocation.first : first])
        allocation.pages += [0] * (first - len(allocation.pages))
        allocation.first = first

    def publish(self, allocation: WindowAllocation, namespace: Namespace, digests: PageHashes, pages: int) -> None:
        """Share those of the first `pages` that the cache has no copy of."""
        for index in range(max(allocation.published, allocation.first), pages):
            if self.shared.find(key := (namespace, digests[index])) is None:
                self.shared.insert(key, allocation.pages[index])
        allocation.published = max(allocation.published, pages)

    def settle(self, allocation: WindowAllocation, namespace: Namespace, digests: PageHashes) -> None:
        """Share all that it holds, or hold the cache's copy instead. No step may touch the lease again."""
        for index in range(allocation.first, len(allocation.pages)):
            copy = self.shared.find(key := (namespace, digests[index]))
            if copy is None:
                self.shared.insert(key, allocation.pages[index])
            else:
                self.shared.lock([copy])
                self._unlock([allocation.pages[index]])
                allocation.pages[index] = copy

    def release(self, allocation: WindowAllocation) -> None:
        self._unlock(allocation.held)

    def invalidate(self) -> None:
        self.pool.give_back(self.shared.clear())

    def _unlock(self, pages: list[int]) -> None:
        self.pool.give_back(self.shared.unlock(pages))
