"""The pages of the layers that see only a text's last tokens."""

from collections import Counter
from collections.abc import Iterable
from typing import Final

from headrace.cache.page_pool import PagePool
from headrace.cache.shared_pages import SharedPages
from headrace.core.digests import PageDigests
from headrace.core.lease import Namespace, WindowLease
from headrace.core.step import pages_for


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

    def match(self, namespace: Namespace | None, digests: PageDigests, most: int) -> list[int]:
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

    def room(self, hit: list[int], released: Iterable[WindowLease]) -> tuple[int, int]:
        """If `hit` were locked and those leases released: the pages to be taken, and those that only `hit` held."""
        locks, kept = self.shared.locks, set(self.tail(hit))
        unlocks = Counter(page for lease in released for page in lease.held)
        freed = sum(count == locks[page] and page not in kept for page, count in unlocks.items())
        alone = sum(locks.get(page, 0) == unlocks[page] for page in kept)
        return self.available - sum(page not in locks for page in kept) + freed, alone

    def acquire(self, hit: list[int]) -> WindowLease:
        self.shared.lock(tail := self.tail(hit))
        return WindowLease(hit, len(hit) - len(tail), len(hit))

    def grow(self, lease: WindowLease, pages: int) -> None:
        """Until its table is that long."""
        while len(lease.pages) < pages:
            page = self.pool.take()
            lease.pages.append(self.shared.evict() if page is None else page)
            self.shared.lock(lease.pages[-1:])

    def shrink(self, lease: WindowLease, pages: int) -> None:
        self._unlock(lease.pages[max(pages, lease.first) :])
        del lease.pages[pages:]

    def slide(self, lease: WindowLease, page: int) -> None:
        """Let go of all that no token from this page on reads."""
        first = max(page - self.behind, lease.first)
        self._unlock(lease.pages[lease.first : first])
        lease.pages += [0] * (first - len(lease.pages))
        lease.first = first

    def publish(self, lease: WindowLease, namespace: Namespace, digests: PageDigests, pages: int) -> None:
        """Share those of the first `pages` that the cache has no copy of."""
        for index in range(max(lease.published, lease.first), pages):
            if self.shared.find(key := (namespace, digests[index])) is None:
                self.shared.insert(key, lease.pages[index])
        lease.published = max(lease.published, pages)

    def settle(self, lease: WindowLease, namespace: Namespace, digests: PageDigests) -> None:
        """Share all that it holds, or hold the cache's copy instead. No step may touch the lease again."""
        for index in range(lease.first, len(lease.pages)):
            copy = self.shared.find(key := (namespace, digests[index]))
            if copy is None:
                self.shared.insert(key, lease.pages[index])
            else:
                self.shared.lock([copy])
                self._unlock([lease.pages[index]])
                lease.pages[index] = copy

    def release(self, lease: WindowLease) -> None:
        self._unlock(lease.held)

    def invalidate(self) -> None:
        self.pool.give_back(self.shared.clear())

    def _unlock(self, pages: list[int]) -> None:
        self.pool.give_back(self.shared.unlock(pages))
