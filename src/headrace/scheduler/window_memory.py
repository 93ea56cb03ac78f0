"""The KV cache manager for models with sliding-window layers, which have a second pool."""

from collections.abc import Iterable, Sequence
from itertools import chain

from headrace.core.kv_allocation import KvAllocation, WindowAllocation
from headrace.core.request import Request
from headrace.core.snapshot import PoolStats
from headrace.core.step import PAGE_TOKENS, pages_for
from headrace.kv_cache.window_cache import WindowCache
from headrace.scheduler.config import SchedulerConfig
from headrace.scheduler.memory import KvCacheManager, Release, allocation_of, expected_pages, pool_stats


def window_of(allocation: KvAllocation) -> WindowAllocation:
    assert allocation.window is not None
    return allocation.window


class SlidingWindowManager(KvCacheManager):
    """Allocates sliding-window pages step by step, and frees them once no future token attends to them.

    The pool holds at least a window and a page, so a request that is alone always advances.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        super().__init__(config)
        self.windows = WindowCache(config.limits.max_window_tokens // PAGE_TOKENS, config.limits.window)
        # the most that a decoding request holds, with two steps in flight
        self._decode_pages = self.windows.behind + 2
        chunk_pages = self.windows.behind + 1 + pages_for(config.limits.chunked_prefill_size)
        self._prompt_pages = min(chunk_pages, self.windows.pool.capacity)

    def match(self, req: Request) -> list[int]:
        hit = super().match(req)
        return hit[: len(self._window_hit(req, hit))]

    def fits(self, req: Request, hit: list[int], beside: Sequence[Request], without: Sequence[Request] = ()) -> bool:
        if not super().fits(req, hit, beside, without):
            return False
        released = map(window_of, chain(map(allocation_of, without), self.pins()))
        room, reusable = self.windows.room(self._window_hit(req, hit), released)
        # Pages that other requests also hold do not count: some of those requests wait for this prefill to end.
        needed = min(pages_for(len(req.tokens)) - len(hit), self._prompt_pages - reusable)
        return room >= needed + sum(map(self._spare_pages, beside))

    def admit(self, req: Request, hit: list[int]) -> None:
        window = self.windows.acquire(self._window_hit(req, hit))
        super().admit(req, hit)
        allocation = allocation_of(req)
        allocation.window, allocation.page_tables = window, (allocation.pages, window.pages)

    def skip(self, req: Request, page: int) -> bool:
        """Also allocates `page` itself, so that the request's first step never waits for it."""
        window, locks = window_of(allocation_of(req)), self.windows.shared.locks
        first = max(page - self.windows.behind, window.first)
        passed, wanted = window.pages[window.first : first], page + 1 - max(first, len(window.pages))
        if not self._unpin_until(lambda: self.windows.available + sum(locks[each] == 1 for each in passed) >= wanted):
            return False
        self.windows.slide(window, page)
        self.windows.grow(window, page + 1)
        return True

    def extend(self, req: Request, tokens: int) -> int:
        window = window_of(allocation_of(req))
        wanted = pages_for(min(req.scheduled + tokens, len(req.tokens))) - len(window.pages)
        self._make_window_available(wanted)
        return self._grow_towards(window, req.scheduled + tokens, wanted) - req.scheduled

    def publish(self, req: Request) -> None:
        super().publish(req)
        allocation = allocation_of(req)
        if (namespace := self.cache.shared_in(allocation)) is not None:
            self.windows.publish(window_of(allocation), namespace, req.page_hashes, req.scheduled // PAGE_TOKENS)

    def grow(self, decoding_reqs: list[Request]) -> bool:
        windows = ((window_of(allocation_of(req)), req.scheduled) for req in decoding_reqs)
        full = [window for window, scheduled in windows if scheduled >= len(window.pages) * PAGE_TOKENS]
        if not (self._make_window_available(len(full)) and super().grow(decoding_reqs)):
            return False
        for window in full:
            self.windows.grow(window, len(window.pages) + 1)
        return True

    def lend(self, allocation: KvAllocation, end: int) -> int:
        end, window = super().lend(allocation, end), window_of(allocation)
        return self._grow_towards(window, end, pages_for(end) - len(window.pages))

    def take_back(self, allocation: KvAllocation, end: int) -> None:
        super().take_back(allocation, end)
        self.windows.shrink(window_of(allocation), pages_for(end))

    def slide(self, reqs: Iterable[Request]) -> None:
        for req in reqs:
            window, page = window_of(allocation_of(req)), req.computed // PAGE_TOKENS
            if (passed := page - self.windows.behind - window.first) > 0:
                self.windows.slide(window, page)
                self.releases += passed > 1  # a decoding request only trades one page for the next

    def invalidate(self) -> None:
        super().invalidate()
        self.windows.invalidate()

    def window_stats(self) -> PoolStats:
        return pool_stats(self.windows.pool, len(self.windows.shared.evictable))

    def _settle(self, release: Release) -> None:
        super()._settle(release)
        allocation, window = release.allocation, window_of(release.allocation)
        self.windows.shrink(window, allocation.shared)
        self.windows.slide(window, allocation.shared)
        if (namespace := self.cache.shared_in(allocation)) is not None:
            self.windows.settle(window, namespace, release.page_hashes)

    def _let_go(self, allocation: KvAllocation) -> None:
        super()._let_go(allocation)
        self.windows.release(window_of(allocation))

    def _window_hit(self, req: Request, hit: list[int]) -> list[int]:
        return self.windows.match(self.namespace(req), req.page_hashes, len(hit))

    def _spare_pages(self, req: Request) -> int:
        """Returns the window pages to keep free for `req`.

        Only private pages count: passing a shared one may free none.
        """
        window = window_of(allocation_of(req))
        own = len(window.pages) - max(window.published, window.first)
        return max(min(expected_pages(req) - len(window.pages), self._decode_pages - own), 0)

    def _make_window_available(self, pages: int) -> bool:
        return self._unpin_until(lambda: self.windows.available >= pages)

    def _grow_towards(self, window: WindowAllocation, end: int, pages: int) -> int:
        """Allocates up to `pages` more pages. Returns the position, up to `end`, that the slots then reach."""
        self.windows.grow(window, len(window.pages) + min(pages, self.windows.available))
        return min(end, len(window.pages) * PAGE_TOKENS)
