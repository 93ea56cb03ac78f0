"""The KV pages and the prefix cache of sliding-window layers."""

from collections import Counter
from collections.abc import Iterable
from typing import Final

from headrace.core.kv_allocation import Namespace, WindowAllocation
from headrace.core.page_hashes import PageHashes
from headrace.core.step import pages_for
from headrace.kv_cache.page_pool import PagePool
from headrace.kv_cache.shared_pages import SharedPages


class WindowCache:
    """Finds pages by hash, so a page can outlive those before it and the radix tree need not know of it.

    An allocation locks every page that it holds, shared or not. Check `available` before allocating.
    """

    def __init__(self, pages: int, window: int) -> None:
        self.pool = PagePool(pages)
        self.shared: SharedPages[tuple[Namespace, bytes]] = SharedPages()
        self.behind: Final = pages_for(window - 1)  # how many earlier pages a page's first token reads

    @property
    def available(self) -> int:
        return len(self.pool) + len(self.shared.evictable)

    def match(self, namespace: Namespace | None, page_hashes: PageHashes, max_pages: int) -> list[int]:
        """Returns a page table for the longest prefix, of up to `max_pages`, whose last window is fully cached."""
        if namespace is None:
            return []
        tail: list[int] = []
        index = max_pages
        while index and len(tail) < self.behind:
            index -= 1
            page = self.shared.find((namespace, page_hashes[index]))
            if page is None:
                tail.clear()
            else:
                tail.append(page)
        return [0] * index + tail[::-1]

    def tail(self, table: list[int]) -> list[int]:
        return table[max(len(table) - self.behind, 0) :]

    def room(self, hit: list[int], released: Iterable[WindowAllocation]) -> tuple[int, int]:
        """Returns two page counts, assuming that `hit` is locked and `released` are released.

        The first is the pages that could be allocated. The second is the pages that only `hit` would hold.
        """
        locks, kept = self.shared.locks, set(self.tail(hit))
        unlocks = Counter(page for allocation in released for page in allocation.held)
        freed = sum(count == locks[page] and page not in kept for page, count in unlocks.items())
        alone = sum(locks.get(page, 0) == unlocks[page] for page in kept)
        return self.available - sum(page not in locks for page in kept) + freed, alone

    def acquire(self, hit: list[int]) -> WindowAllocation:
        self.shared.lock(tail := self.tail(hit))
        return WindowAllocation(hit, len(hit) - len(tail), len(hit))

    def grow(self, allocation: WindowAllocation, pages: int) -> None:
        """Appends pages until the page table has `pages` entries."""
        while len(allocation.pages) < pages:
            page = self.pool.take()
            allocation.pages.append(self.shared.evict() if page is None else page)
            self.shared.lock(allocation.pages[-1:])

    def shrink(self, allocation: WindowAllocation, pages: int) -> None:
        self._unlock(allocation.pages[max(pages, allocation.first) :])
        del allocation.pages[pages:]

    def slide(self, allocation: WindowAllocation, page: int) -> None:
        """Unlocks the pages that no token from `page` on attends to."""
        first = max(page - self.behind, allocation.first)
        self._unlock(allocation.pages[allocation.first : first])
        allocation.pages += [0] * (first - len(allocation.pages))
        allocation.first = first

    def publish(self, allocation: WindowAllocation, namespace: Namespace, page_hashes: PageHashes, pages: int) -> None:
        """Caches each of the first `pages` pages that is not cached already."""
        for index in range(max(allocation.published, allocation.first), pages):
            if self.shared.find(key := (namespace, page_hashes[index])) is None:
                self.shared.insert(key, allocation.pages[index])
        allocation.published = max(allocation.published, pages)

    def settle(self, allocation: WindowAllocation, namespace: Namespace, page_hashes: PageHashes) -> None:
        """Caches every page, or swaps it for the cached copy. No step may touch the allocation afterwards."""
        for index in range(allocation.first, len(allocation.pages)):
            copy = self.shared.find(key := (namespace, page_hashes[index]))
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
