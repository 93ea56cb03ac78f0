"""Checks what must hold between any two calls into the scheduler. Takes time in proportion to the KV cache."""

from collections import Counter

from headrace.core.kv_allocation import KvAllocation
from headrace.core.list_kind import ListKind
from headrace.kv_cache.window_cache import WindowCache
from headrace.scheduler.scheduler import Scheduler
from headrace.scheduler.window_memory import SlidingWindowManager, window_of


class InvariantError(AssertionError):
    pass


def check_invariants(scheduler: Scheduler) -> None:
    _check_lists(scheduler)
    _check_kv_cache(scheduler)


def _require(holds: bool, broken: str) -> None:
    if not holds:
        raise InvariantError(broken)


def _check_lists(scheduler: Scheduler) -> None:
    lists = scheduler.request_lists()
    _require(lists.keys() == set(ListKind), "a kind has no list")
    serials = [req.serial for requests in lists.values() for req in requests]
    _require(len(serials) == len(set(serials)), "a request is in two lists")
    in_flight = {
        scheduled_req.allocation for step in scheduler.in_flight_steps for scheduled_req in step.plan.scheduled_reqs
    }
    for kind, requests in lists.items():
        for req in requests:
            where = f"{req.spec.rid!r} in {kind.value}"
            _require(req.owner is kind, f"{where} records {req.owner} as its list")
            _require((req.allocation is not None) == kind.holds_kv, f"{where} is wrong to hold KV, or not to")
            if req.allocation:
                slots = scheduler.kv_cache.slots(req.allocation)
                _require(req.computed <= req.scheduled <= slots, f"{where} has scheduled tokens without pages")
                launched = req.allocation.serial in in_flight
                _require(launched == (req.scheduled > req.computed), f"{where} disagrees with the steps in flight")


def _check_kv_cache(scheduler: Scheduler) -> None:
    kv_cache, cache = scheduler.kv_cache, scheduler.kv_cache.cache
    held = [req.allocation for requests in scheduler.request_lists().values() for req in requests if req.allocation]
    with_batch_slots = [*held, *kv_cache.awaiting_steps()]
    batch_slots = sorted([*kv_cache.free_batch_slots, *(allocation.batch_slot for allocation in with_batch_slots)])
    _require(batch_slots == list(range(scheduler.config.limits.max_running_requests)), "batch slots do not add up")

    touched = {
        scheduled_req.allocation for step in scheduler.in_flight_steps for scheduled_req in step.plan.scheduled_reqs
    }
    _require(
        touched <= {allocation.serial for allocation in with_batch_slots}, "a launched step touches freed KV pages"
    )

    allocations = [*with_batch_slots, *kv_cache.pins()]
    locks = Counter(page for allocation in allocations for page in allocation.pages[: allocation.shared])
    _require(dict(locks) == cache.tree.locks, "the prefix cache's locks differ from the allocations")
    private = (page for allocation in allocations for page in allocation.pages[allocation.shared :])
    pages = sorted([*cache.pool, *cache.tree.evictable, *locks, *private])
    _require(pages == list(range(cache.pool.capacity)), "pages do not add up")
    if isinstance(kv_cache, SlidingWindowManager):
        _check_windows(kv_cache.windows, allocations)


def _check_windows(windows: WindowCache, allocations: list[KvAllocation]) -> None:
    locks = Counter(page for allocation in allocations for page in window_of(allocation).held)
    _require(dict(locks) == windows.shared.locks, "the window pool's locks differ from the allocations")
    pages = sorted([*windows.pool, *windows.shared.evictable, *locks])
    _require(pages == list(range(windows.pool.capacity)), "window pages do not add up")
