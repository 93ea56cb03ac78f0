"""Rows and KV for requests: who gets them, and when they are safe to reuse."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain

from msgspec import Struct

from headrace.cache.kv_cache import KvCache
from headrace.cache.page_pool import PagePool
from headrace.core.digests import PageDigests
from headrace.core.lease import KvLease, Namespace
from headrace.core.request import Request
from headrace.core.snapshot import PoolStats
from headrace.core.step import PAGE_TOKENS, pages_for
from headrace.scheduler.config import SchedulerConfig


class Release(Struct):
    lease: KvLease
    tokens: list[int]
    digests: PageDigests
    computed: int
    pin: str | None
    after_step: int


def lease_of(req: Request) -> KvLease:
    assert req.lease is not None
    return req.lease


def most_cached_tokens(req: Request) -> int:
    """The last token is always computed, for its logits, and so is every token still to be scored."""
    unscored = req.first_unscored
    return min(len(req.tokens) - 1 if unscored is None else unscored, req.most_shared)


def expected_pages(req: Request) -> int:
    """With room for its answer to grow by half, and by a page at least: one that is long will likely go on.

    With less, a newcomer would soon be retracted, and its work done again.
    """
    return pages_for(min(len(req.tokens) + PAGE_TOKENS + req.output_length // 2, req.max_length - 1))


def pool_stats(pool: PagePool, evictable: int, pins: int = 0) -> PoolStats:
    capacity, free, evictable = pool.capacity * PAGE_TOKENS, len(pool) * PAGE_TOKENS, evictable * PAGE_TOKENS
    return PoolStats(capacity, free, evictable, capacity - free - evictable, pins)


class Memory:
    """For a model whose layers all see the whole text."""

    def __init__(self, config: SchedulerConfig) -> None:
        self.cache = KvCache(config.limits.max_total_tokens // PAGE_TOKENS, config.limits.block)
        self.free_rows = list(reversed(range(config.limits.max_running_requests)))
        self.releases = 0  # rises whenever a request that did not fit might fit now
        self._prefix_cache = config.prefix_cache
        self._pins: dict[str, KvLease | None] = {}  # least recently used first; None until its step ends
        self._after_steps: deque[Release] = deque()
        self.steps_launched = 0

    def namespace(self, req: Request) -> Namespace | None:
        if self._prefix_cache:
            return req.namespace
        return None if req.spec.pin is None else (req.spec.pin, *req.namespace)

    def match(self, req: Request) -> list[int]:
        return self.cache.match(self.namespace(req), req.tokens, most_cached_tokens(req))

    def fits(self, req: Request, hit: list[int], beside: Sequence[Request], without: Sequence[Request] = ()) -> bool:
        """Whether `req` could be admitted if only those `beside` it stayed. Pins give way, so they are no obstacle."""
        needed = self._first_pages(req) - len(hit) + sum(map(self._growth_pages, beside))
        room = self.cache.room(hit, chain(map(lease_of, without), self.pins()))
        return bool(self.free_rows or without) and any(pages >= needed for pages in room)

    def admit(self, req: Request, hit: list[int]) -> None:
        """Lease pages for every known token at once, so that a prompt never runs dry between chunks."""
        pages = self._first_pages(req)
        while next(self.cache.room(hit)) < pages - len(hit):
            # A pin that the hit covers, such as that of the request's own session, would free nothing.
            self.unpin(next(pin for pin, held in self._pins.items() if held and held.pages != hit[: held.shared]))
        req.lease = self.cache.acquire(self.free_rows.pop(), self.namespace(req), hit, pages)
        req.computed = req.scheduled = len(hit) * PAGE_TOKENS

    def skip(self, req: Request, page: int) -> bool:
        """Hold all that its steps will read if they start at this later page. False, changing nothing, without room."""
        return True

    def extend(self, req: Request, tokens: int) -> int:
        """How many of these more tokens of its prompt can be computed now."""
        return tokens

    def publish(self, req: Request) -> None:
        """Share a prompt's pages as soon as they are planned, so requests that arrive together compute them once."""
        self.cache.publish(lease_of(req), req.tokens, min(req.scheduled, req.most_shared))

    def grow(self, decoders: list[Request]) -> bool:
        """Give each decoder a slot for its next token. False, giving none, if there are too few pages."""
        full = [lease for req in decoders if (lease := req.lease) and req.scheduled >= len(lease.pages) * PAGE_TOKENS]
        return not full or self._add_pages(full)

    def lend(self, lease: KvLease, end: int) -> int:
        """Slots towards position `end`, from pages that nobody holds. Says how far they go."""
        while len(lease.pages) * PAGE_TOKENS < end and self.cache.available:
            self.cache.grow(lease)
        return min(end, len(lease.pages) * PAGE_TOKENS)

    def take_back(self, lease: KvLease, end: int) -> None:
        self.cache.shrink(lease, pages_for(end))

    def slide(self, reqs: Iterable[Request]) -> None:
        """A step has been committed. Free what none of these will read again."""

    def release(self, req: Request, pin: str | None = None) -> None:
        """Take the lease from `req` now, and free it once no launched step touches it."""
        computed = min(req.computed, req.most_shared)
        release = Release(lease_of(req), req.tokens, req.digests, computed, pin, self.steps_launched)
        while release.lease.copies:
            release.lease.copies.pop().revoke()
        if pin is not None:
            self._pins[pin] = self._pins.pop(pin, None)
        if req.scheduled > req.computed:
            self._after_steps.append(release)
        else:
            self._free(release)
        req.lease = None
        req.computed = req.scheduled = 0

    def unpin(self, pin: str) -> None:
        if lease := self._pins.pop(pin, None):
            self._let_go(lease)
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

    def pins(self) -> Iterator[KvLease]:
        return filter(None, self._pins.values())

    def awaiting_steps(self) -> list[KvLease]:
        return [release.lease for release in self._after_steps]

    def slots(self, lease: KvLease) -> int:
        """How many positions its pages have room for."""
        return min(map(len, lease.page_tables)) * PAGE_TOKENS

    def stats(self) -> PoolStats:
        return pool_stats(self.cache.pool, len(self.cache.tree.evictable), len(self._pins))

    def window_stats(self) -> PoolStats | None:
        return None

    def device_stats(self) -> PoolStats | None:
        return None

    def _first_pages(self, req: Request) -> int:
        return pages_for(len(req.tokens))

    def _growth_pages(self, req: Request) -> int:
        """What admission leaves free for one that is running."""
        return expected_pages(req) - pages_for(len(req.tokens) - 1)

    def _add_pages(self, leases: list[KvLease]) -> bool:
        """One for each entry, or none at all."""
        if not self._unpin_until(lambda: self.cache.available >= len(leases)):
            return False
        for lease in leases:
            self.cache.grow(lease)
        return True

    def _unpin_until(self, is_enough: Callable[[], bool]) -> bool:
        while not is_enough() and self._pins:
            self.unpin(next(iter(self._pins)))
        return is_enough()

    def _free(self, release: Release) -> None:
        self._settle(release)
        self.free_rows.append(release.lease.row)
        self.releases += 1
        if release.pin is not None and release.pin in self._pins:
            self.unpin(release.pin)
            self._pins[release.pin] = release.lease
        else:
            self._let_go(release.lease)

    def _settle(self, release: Release) -> None:
        self.cache.settle(release.lease, release.tokens, release.computed)

    def _let_go(self, lease: KvLease) -> None:
        self.cache.release(lease)
