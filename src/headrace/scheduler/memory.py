"""The KV cache manager: allocates batch slots and KV pages to requests, and frees them when that is safe."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain

from msgspec import Struct

from headrace.core.kv_allocation import KvAllocation, Namespace
from headrace.core.page_hashes import PageHashes
from headrace.core.request import Request
from headrace.core.snapshot import PoolStats
from headrace.core.step import PAGE_TOKENS, pages_for
from headrace.kv_cache.page_pool import PagePool
from headrace.kv_cache.prefix_cache import PrefixCache
from headrace.scheduler.config import SchedulerConfig


class Release(Struct):
    allocation: KvAllocation
    tokens: list[int]
    page_hashes: PageHashes
    computed: int
    pin: str | None
    after_step: int


def allocation_of(req: Request) -> KvAllocation:
    assert req.allocation is not None
    return req.allocation


def max_cached_tokens(req: Request) -> int:
    """Returns the longest prefix cache hit that `req` can use.

    The last token is always computed, for its logits, and so is every token that a prompt logprob still needs.
    """
    next_logprob = req.next_prompt_logprob
    return min(len(req.tokens) - 1 if next_logprob is None else next_logprob, req.max_shared_tokens)


def expected_pages(req: Request) -> int:
    """Returns the pages that `req` needs if its output grows by half plus a page: a long answer tends to go on.

    If admission left less room, a new request would soon be retracted and its work repeated.
    """
    return pages_for(min(len(req.tokens) + PAGE_TOKENS + req.output_length // 2, req.max_length - 1))


def pool_stats(pool: PagePool, evictable: int, pins: int = 0) -> PoolStats:
    capacity, free, evictable = pool.capacity * PAGE_TOKENS, len(pool) * PAGE_TOKENS, evictable * PAGE_TOKENS
    return PoolStats(capacity, free, evictable, capacity - free - evictable, pins)


class KvCacheManager:
    """The KV cache manager for a model whose layers all use full attention."""

    def __init__(self, config: SchedulerConfig) -> None:
        self.cache = PrefixCache(config.limits.max_total_tokens // PAGE_TOKENS, config.limits.block)
        self.free_batch_slots = list(reversed(range(config.limits.max_running_requests)))
        self.releases = 0  # rises whenever a request that did not fit might fit now
        self._prefix_cache = config.prefix_cache
        self._pins: dict[str, KvAllocation | None] = {}  # least recently used first; None until its step ends
        self._after_steps: deque[Release] = deque()
        self.steps_launched = 0

    def namespace(self, req: Request) -> Namespace | None:
        if self._prefix_cache:
            return req.namespace
        return None if req.spec.pin is None else (req.spec.pin, *req.namespace)

    def match(self, req: Request) -> list[int]:
        return self.cache.match(self.namespace(req), req.tokens, max_cached_tokens(req))

    def fits(self, req: Request, hit: list[int], beside: Sequence[Request], without: Sequence[Request] = ()) -> bool:
        """Returns whether `req` fits next to `beside`, once `without` have left. Pinned pages count as free."""
        needed = self._first_pages(req) - len(hit) + sum(map(self._growth_pages, beside))
        room = self.cache.room(hit, chain(map(allocation_of, without), self.pins()))
        return bool(self.free_batch_slots or without) and any(pages >= needed for pages in room)

    def admit(self, req: Request, hit: list[int]) -> None:
        """Allocates a batch slot, and pages for every known token, so that chunked prefill never runs out of them."""
        pages = self._first_pages(req)
        while next(self.cache.room(hit)) < pages - len(hit):
            # A pin that the hit covers, such as that of the request's own session, would free nothing.
            self.unpin(next(pin for pin, held in self._pins.items() if held and held.pages != hit[: held.shared]))
        req.allocation = self.cache.acquire(self.free_batch_slots.pop(), self.namespace(req), hit, pages)
        req.computed = req.scheduled = len(hit) * PAGE_TOKENS

    def skip(self, req: Request, page: int) -> bool:
        """Allocates what `req` needs to start computing at `page`. Returns False, changing nothing, without room."""
        return True

    def extend(self, req: Request, tokens: int) -> int:
        """Returns how many of the next `tokens` prompt tokens can be computed now."""
        return tokens

    def publish(self, req: Request) -> None:
        """Adds planned prompt pages to the prefix cache, so that requests that arrive together compute them once."""
        self.cache.publish(allocation_of(req), req.tokens, min(req.scheduled, req.max_shared_tokens))

    def grow(self, decoding_reqs: list[Request]) -> bool:
        """Gives each request a KV slot for its next token. Returns False, giving none, if pages are short."""
        full = [
            allocation
            for req in decoding_reqs
            if (allocation := req.allocation) and req.scheduled >= len(allocation.pages) * PAGE_TOKENS
        ]
        return not full or self._add_pages(full)

    def lend(self, allocation: KvAllocation, end: int) -> int:
        """Allocates slots up to position `end` from free or evictable pages. Returns the position reached."""
        while len(allocation.pages) * PAGE_TOKENS < end and self.cache.available:
            self.cache.grow(allocation)
        return min(end, len(allocation.pages) * PAGE_TOKENS)

    def take_back(self, allocation: KvAllocation, end: int) -> None:
        self.cache.shrink(allocation, pages_for(end))

    def slide(self, reqs: Iterable[Request]) -> None:
        """Called after each commit, to free the pages that these requests will not read again."""

    def release(self, req: Request, pin: str | None = None) -> None:
        """Takes the allocation from `req` now, and frees it once no in-flight step touches it."""
        computed = min(req.computed, req.max_shared_tokens)
        release = Release(allocation_of(req), req.tokens, req.page_hashes, computed, pin, self.steps_launched)
        while release.allocation.copies:
            release.allocation.copies.pop().revoke()
        if pin is not None:
            self._pins[pin] = self._pins.pop(pin, None)
        if req.scheduled > req.computed:
            self._after_steps.append(release)
        else:
            self._free(release)
        req.allocation = None
        req.computed = req.scheduled = 0

    def unpin(self, pin: str) -> None:
        if allocation := self._pins.pop(pin, None):
            self._let_go(allocation)
            self.releases += 1

    def invalidate(self) -> None:
        for pin in list(self._pins):
            self.unpin(pin)
        self.cache.invalidate()
        self.releases += 1

    def step_launched(self) -> int:
        self.steps_launched += 1
        return self.steps_launched

    def step_ended(self, step: int) -> None:
        while self._after_steps and self._after_steps[0].after_step <= step:
            self._free(self._after_steps.popleft())

    def pins(self) -> Iterator[KvAllocation]:
        return filter(None, self._pins.values())

    def awaiting_steps(self) -> list[KvAllocation]:
        return [release.allocation for release in self._after_steps]

    def slots(self, allocation: KvAllocation) -> int:
        """Returns how many positions the allocation's pages have room for."""
        return min(map(len, allocation.page_tables)) * PAGE_TOKENS

    def stats(self) -> PoolStats:
        return pool_stats(self.cache.pool, len(self.cache.tree.evictable), len(self._pins))

    def window_stats(self) -> PoolStats | None:
        return None

    def device_stats(self) -> PoolStats | None:
        return None

    def _first_pages(self, req: Request) -> int:
        return pages_for(len(req.tokens))

    def _growth_pages(self, req: Request) -> int:
        """Returns the pages that admission leaves free for a running request to grow into."""
        return expected_pages(req) - pages_for(len(req.tokens) - 1)

    def _add_pages(self, allocations: list[KvAllocation]) -> bool:
        """Adds a page to each allocation, or to none if there are too few."""
        if not self._unpin_until(lambda: self.cache.available >= len(allocations)):
            return False
        for allocation in allocations:
            self.cache.grow(allocation)
        return True

    def _unpin_until(self, is_enough: Callable[[], bool]) -> bool:
        while not is_enough() and self._pins:
            self.unpin(next(iter(self._pins)))
        return is_enough()

    def _free(self, release: Release) -> None:
        self._settle(release)
        self.free_batch_slots.append(release.allocation.batch_slot)
        self.releases += 1
        if release.pin is not None and release.pin in self._pins:
            self.unpin(release.pin)
            self._pins[release.pin] = release.allocation
        else:
            self._let_go(release.allocation)

    def _settle(self, release: Release) -> None:
        self.cache.settle(release.allocation, release.tokens, release.computed)

    def _let_go(self, allocation: KvAllocation) -> None:
        self.cache.release(allocation)
