"""Rows and KV for requests: who gets them, and when they are safe to reuse."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain

from msgspec import Struct

from headrace.cache.kv_cache import KvCache
from headrace.core.lease import KvLease, Namespace
from headrace.core.request import Request
from headrace.core.snapshot import PoolStats
from headrace.core.step import PAGE_TOKENS, pages_for
from headrace.scheduler.config import SchedulerConfig


class _Release(Struct):
    lease: KvLease
    tokens: list[int]
    computed: int
    pin: str | None
    after_step: int


def lease_of(req: Request) -> KvLease:
    assert req.lease is not None
    return req.lease


class Memory:
    def __init__(self, config: SchedulerConfig) -> None:
        self.cache = KvCache(config.limits.max_total_tokens // PAGE_TOKENS)
        self.free_rows = list(reversed(range(config.limits.max_running_requests)))
        self.releases = 0  # rises whenever a request that did not fit might fit now
        self._prefix_cache = config.prefix_cache
        self._pins: dict[str, KvLease | None] = {}  # least recently used first; None until its step ends
        self._after_steps: deque[_Release] = deque()
        self.steps_launched = 0

    def namespace(self, req: Request) -> Namespace | None:
        if self._prefix_cache:
            return req.namespace
        return None if req.spec.pin is None else (req.spec.pin, *req.namespace)

    def match(self, req: Request) -> list[int]:
        """The last token is always computed, for its logits, and so is every token still to be scored."""
        unscored = req.first_unscored
        return self.cache.match(self.namespace(req), req.tokens, len(req.tokens) - 1 if unscored is None else unscored)

    def fits(self, req: Request, hit: list[int], spare_pages: int, without: Sequence[Request] = ()) -> bool:
        """Whether `req` could be admitted once those requests left. Pins give way, so they are no obstacle."""
        needed = pages_for(len(req.tokens)) - len(hit) + spare_pages
        room = self.cache.room(hit, chain(map(lease_of, without), self.pins()))
        return bool(self.free_rows or without) and any(pages >= needed for pages in room)

    def admit(self, req: Request, hit: list[int]) -> None:
        """Lease pages for every known token at once, so that a prompt never runs dry between chunks."""
        pages = pages_for(len(req.tokens))
        while next(self.cache.room(hit)) < pages - len(hit):
            # A pin that the hit covers, such as that of the request's own session, would free nothing.
            self.unpin(next(pin for pin, held in self._pins.items() if held and held.pages != hit[: held.shared]))
        req.lease = self.cache.acquire(self.free_rows.pop(), self.namespace(req), hit, pages)
        req.computed = req.scheduled = len(hit) * PAGE_TOKENS

    def make_available(self, pages: int) -> bool:
        while self.cache.available < pages and self._pins:
            self.unpin(next(iter(self._pins)))
        return self.cache.available >= pages

    def release(self, req: Request, pin: str | None = None) -> None:
        """Take the lease from `req` now, and free it once no launched step touches it."""
        release = _Release(lease_of(req), req.tokens, req.computed, pin, self.steps_launched)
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
            self.cache.release(lease)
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

    def stats(self) -> PoolStats:
        capacity, free, evictable = self.cache.pool.capacity, len(self.cache.pool), len(self.cache.tree.evictable)
        used = capacity - free - evictable
        return PoolStats(
            capacity * PAGE_TOKENS, free * PAGE_TOKENS, evictable * PAGE_TOKENS, used * PAGE_TOKENS, len(self._pins)
        )

    def _free(self, release: _Release) -> None:
        self.cache.settle(release.lease, release.tokens, release.computed)
        self.free_rows.append(release.lease.row)
        self.releases += 1
        if release.pin is not None and release.pin in self._pins:
            self.unpin(release.pin)
            self._pins[release.pin] = release.lease
        else:
            self.cache.release(release.lease)
