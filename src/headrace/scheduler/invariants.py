"""Checks the invariants that must hold whenever no scheduler method is running.

The check visits every KV page, so its time grows with the size of the KV cache.
"""

from headrace.core.list_kind import ListKind
from headrace.scheduler.scheduler import Scheduler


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
            where = f"{req.params.rid!r} in {kind.value}"
            _require(req.owner is kind, f"{where} records {req.owner} as its list")
            _require((req.allocation is not None) == kind.holds_kv, f"{where} is wrong to hold KV, or not to")
            if req.allocation:
                groups = scheduler.kv_cache.groups
                has_slots = all(group.has_slots(group.of(req.allocation), req.scheduled) for group in groups)
                _require(req.computed <= req.scheduled and has_slots, f"{where} has scheduled tokens without pages")
                launched = req.allocation.serial in in_flight
                _require(launched == (req.scheduled > req.computed), f"{where} disagrees with the steps in flight")


def _check_kv_cache(scheduler: Scheduler) -> None:
    kv_cache = scheduler.kv_cache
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
    for group in kv_cache.groups:
        is_consistent = group.is_consistent([group.of(allocation) for allocation in allocations])
        _require(is_consistent, f"the pages or locks of cache group {group.index} do not add up")
