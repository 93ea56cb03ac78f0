"""Scheduling for models with recurrent state."""

from headrace.core.step import StepPlan, StepResult
from headrace.kv_cache.group_manager import allocation_of
from headrace.scheduler.plugin import StepObserver
from headrace.scheduler.scheduler import Scheduler


class RecurrentSteps(StepObserver):
    """Adds each request's `StateUpdate` to a plan, and caches the step's checkpoints once it has succeeded."""

    def __init__(self, scheduler: Scheduler) -> None:
        assert scheduler.kv_cache.recurrent is not None
        self._lists = scheduler.lists
        self._kv_cache = scheduler.kv_cache
        self._states = scheduler.kv_cache.recurrent

    def after_plan(self, plan: StepPlan, serials: list[int]) -> None:
        for scheduled_req, serial in zip(plan.scheduled_reqs, serials, strict=True):
            req = self._lists.decoding.get(serial) or self._lists.require(serial)
            namespace = self._kv_cache.shared_in(allocation_of(req))
            scheduled_req.state_update = self._states.plan_step(req, namespace, scheduled_req.start)

    def before_commit(self, plan: StepPlan, serials: list[int], result: StepResult) -> None:
        for scheduled_req, serial in zip(plan.scheduled_reqs, serials, strict=True):
            if (update := scheduled_req.state_update) is None:
                continue
            # A request that has ended or been retracted meanwhile frees its checkpoints with the rest of its slots.
            req = self._lists.find(serial)
            if req and req.allocation and req.allocation.serial == scheduled_req.allocation:
                namespace = self._kv_cache.shared_in(req.allocation)
                self._kv_cache.releases += self._states.commit_step(req, namespace, update)
