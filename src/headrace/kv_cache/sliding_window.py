"""The manager of a sliding-window cache group."""

from collections import Counter
from collections.abc import Iterable, Sequence

from headrace.core.cache_group import PoolSpec
from headrace.core.kv_allocation import GroupAllocation, KvAllocation, Namespace
from headrace.core.page_hashes import PageHashes
from headrace.core.request import Request
from headrace.core.step import PAGE_TOKENS, pages_for
from headrace.kv_cache.group_manager import GroupManager, allocation_of, expected_pages
from headrace.kv_cache.shared_pages import SharedPages


class WindowAllocation(GroupAllocation, eq=False):
    # The page table index of the first page that the request still holds. Earlier entries have left the sliding window,
    # and are stale.
    first: int
    offered: int  # the number of leading table entries that have been offered to the prefix cache

    @property
    def held(self) -> list[int]:
        return self.table[self.first :]


class SlidingWindowManager(GroupManager[WindowAllocation]):
    """Allocates pages step by step, and frees them once no future token attends to them.

    A request needs only the pages that its sliding window covers, so a cached page is useful even after the pages
    before it are evicted. The prefix cache is therefore not a radix tree. It finds each page by the hash of all tokens
    up to that page's end.

    An allocation locks every page that it holds, whether or not the page is cached. The pool has room for at least one
    sliding window and one more page, so a request that runs alone can always advance.
    """

    skips_pages = True

    def __init__(self, index: int, spec: PoolSpec, chunked_prefill_size: int) -> None:
        super().__init__(index, spec)
        self.cached: SharedPages[tuple[Namespace, bytes]] = SharedPages()
        self.lookback_pages = pages_for(spec.window - 1)  # the number of earlier pages that a page's first token reads
        # A decoding request holds at most this many pages, even with two steps in flight.
        self._decode_pages = self.lookback_pages + 2
        # A request in prefill holds at most this many pages: enough for one sliding window and one prefill chunk.
        self._prompt_pages = min(self.lookback_pages + 1 + pages_for(chunked_prefill_size), self.pool.capacity)

    @property
    def num_evictable(self) -> int:
        return len(self.cached.evictable)

    def match_prefix(self, req: Request, namespace: Namespace, max_pages: int) -> list[int]:
        """Returns a page table for the longest prefix whose last `lookback_pages` pages are all cached.

        Those are the only pages that the token after the prefix attends to. The search goes backwards from `max_pages`,
        and starts again after each missing page. The earlier page table entries are never read, so they are 0.
        """
        tail: list[int] = []
        index = max_pages
        while index and len(tail) < self.lookback_pages:
            index -= 1
            page = self.cached.find((namespace, req.page_hashes[index]))
            if page is None:
                tail.clear()
            else:
                tail.append(page)
        return [0] * index + tail[::-1]

    def fits(self, req: Request, hit: list[int], beside: Sequence[Request], released: Sequence[KvAllocation]) -> bool:
        # `hit_window` has the pages of the prefix cache hit that admission is about to lock. A page of a `released`
        # allocation becomes free only if those allocations hold all of its locks, and it is not in `hit_window`.
        locks, hit_window = self.cached.locks, set(self._last_window(hit))
        unlocks = Counter(page for other in released for page in self.of(other).held)
        freed = sum(count == locks[page] and page not in hit_window for page, count in unlocks.items())
        room = self.available - sum(page not in locks for page in hit_window) + freed
        # As the prefill advances, the pages of `hit_window` leave its sliding window and can be reused for later
        # tokens. That is not so for a page that another request also holds. The prefill must not count on that request
        # to unlock the page, because that request may itself be waiting for this prefill.
        reusable = sum(locks.get(page, 0) == unlocks[page] for page in hit_window)
        needed = min(pages_for(len(req.tokens)) - len(hit), self._prompt_pages - reusable)
        return room >= needed + sum(map(self._growth_pages, beside))

    def acquire(self, hit: list[int]) -> WindowAllocation:
        self.cached.lock(window := self._last_window(hit))
        return WindowAllocation(list(hit), len(hit) - len(window), len(hit))

    def append_page(self, pages: WindowAllocation) -> None:
        page = self.pool.take()
        pages.table.append(self.cached.evict() if page is None else page)
        self.cached.lock(pages.table[-1:])

    def pages_for_extend(self, pages: WindowAllocation, end: int) -> int:
        return pages_for(end) - len(pages.table)

    def truncate(self, pages: WindowAllocation, num_pages: int) -> None:
        self._unlock(pages.table[max(num_pages, pages.first) :])
        del pages.table[num_pages:]

    def remove_skipped_pages(self, reqs: Iterable[Request]) -> bool:
        has_freed = False
        for req in reqs:
            pages, page = self.of(allocation_of(req)), req.computed // PAGE_TOKENS
            if (skipped := page - self.lookback_pages - pages.first) > 0:
                self._advance_window(pages, page)
                # In steady decoding, a request frees one page for each new page that it allocates. A waiting request
                # can therefore gain room only if more than one page was freed.
                has_freed |= skipped > 1
        return has_freed

    def has_room_for_external_kv(self, pages: WindowAllocation, page: int) -> bool:
        first = max(page - self.lookback_pages, pages.first)
        freed = sum(self.cached.locks[each] == 1 for each in pages.table[pages.first : first])
        return self.available + freed >= page + 1 - max(first, len(pages.table))

    def allocate_for_external_kv(self, pages: WindowAllocation, page: int) -> None:
        """Allocates the sliding window before page table index `page`, and the page at that index too.

        With that extra page, the request's first step never has to wait for a free page.
        """
        self._advance_window(pages, page)
        while len(pages.table) <= page:
            self.append_page(pages)

    def cache_pages(self, pages: WindowAllocation, namespace: Namespace, req: Request, num_pages: int) -> None:
        for index in range(max(pages.offered, pages.first), num_pages):
            if self.cached.find(key := (namespace, req.page_hashes[index])) is None:
                self.cached.insert(key, pages.table[index])
        pages.offered = max(pages.offered, num_pages)

    def cache_finished(
        self,
        pages: WindowAllocation,
        namespace: Namespace | None,
        tokens: list[int],
        page_hashes: PageHashes,
        num_pages: int,
    ) -> int:
        """Frees all pages but the sliding window that ends at `num_pages`, and caches that window's pages.

        If an equal page is cached already, the request's duplicate is freed, and the allocation locks the cached page
        instead.
        """
        self.truncate(pages, num_pages)
        self._advance_window(pages, num_pages)
        if namespace is None:
            return num_pages
        for index in range(pages.first, len(pages.table)):
            cached_page = self.cached.find(key := (namespace, page_hashes[index]))
            if cached_page is None:
                self.cached.insert(key, pages.table[index])
            else:
                self.cached.lock([cached_page])
                self._unlock([pages.table[index]])
                pages.table[index] = cached_page
        return num_pages

    def free(self, pages: WindowAllocation) -> None:
        self._unlock(pages.held)

    def invalidate(self) -> None:
        self.pool.give_back(self.cached.clear())

    def is_consistent(self, allocations: Sequence[WindowAllocation]) -> bool:
        locks = Counter(page for each in allocations for page in each.held)
        pages = sorted([*self.pool, *self.cached.evictable, *locks])
        return dict(locks) == self.cached.locks and pages == list(range(self.pool.capacity))

    def _growth_pages(self, req: Request) -> int:
        """Returns the pages that admission leaves free for a running request to grow into.

        A decoding request reuses the pages that leave its sliding window, so it needs at most `_decode_pages` pages of
        its own. Pages that it has offered to the prefix cache do not count as its own, because another request may keep
        such a page locked after it has left this request's window.
        """
        pages = self.of(allocation_of(req))
        own = len(pages.table) - max(pages.offered, pages.first)
        return max(min(expected_pages(req) - len(pages.table), self._decode_pages - own), 0)

    def _last_window(self, table: list[int]) -> list[int]:
        return table[max(len(table) - self.lookback_pages, 0) :]

    def _advance_window(self, pages: WindowAllocation, page: int) -> None:
        """Unlocks the pages that no token from `page` on attends to."""
        first = max(page - self.lookback_pages, pages.first)
        self._unlock(pages.table[pages.first : first])
        pages.table += [0] * (first - len(pages.table))
        pages.first = first

    def _unlock(self, pages: list[int]) -> None:
        self.pool.give_back(self.cached.unlock(pages))
