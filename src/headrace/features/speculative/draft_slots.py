"""Lends decoders the KV slots for guesses, one step at a time."""

from headrace.core.request import Request
from headrace.core.step import DraftSlots, ScheduledRequest, StepPlan
from headrace.features.speculative.mask_ration import MaskRation, RationedConstraint
from headrace.scheduler.memory import allocation_of
from headrace.scheduler.plugin import Plugin
from headrace.scheduler.scheduler import Scheduler


class DraftSlotAllocator(Plugin):
    """Guesses get only what a finished plan leaves, and hold nothing by the next, so they displace nobody.

    The runner keeps one step in flight.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        config = scheduler.config
        self._most_guesses = config.max_draft_tokens
        self._step_tokens = config.limits.step_tokens
        self._memory = scheduler.memory
        self._meter = scheduler.meter
        self._decoding = scheduler.lists.decoding

    def planned(self, plan: StepPlan, serials: list[int]) -> None:
        """The decoders' segments are the plan's first."""
        plan.spare_tokens = self._step_tokens - sum(len(scheduled_req.tokens) for scheduled_req in plan.scheduled_reqs)
        most = min(self._most_guesses, plan.spare_tokens)
        decoders = filter(None, map(self._decoding.get, serials))
        ration = MaskRation()
        plan.draft_slots = [
            self._open(req, scheduled_req, most, ration)
            for req, scheduled_req in zip(decoders, plan.scheduled_reqs, strict=False)
        ]

    def decoded(self, req: Request, scheduled_req: ScheduledRequest, added: int) -> None:
        """Keep the KV of the guesses that became tokens, and no more."""
        accepted = max(added - 1, 0)
        req.computed = req.scheduled = req.computed + accepted
        self._memory.take_back(allocation_of(req), req.computed)
        self._meter.verified(req, len(scheduled_req.draft_tokens), accepted)

    def _open(self, req: Request, scheduled_req: ScheduledRequest, most: int, ration: MaskRation) -> DraftSlots:
        allocation = allocation_of(req)
        end = min(req.scheduled + most, req.max_length - 1)  # an answer's last token is never computed
        room = self._memory.lend(allocation, end) - req.scheduled
        scope = allocation.serial if allocation.namespace is None else (allocation.epoch, allocation.namespace)
        constraint = RationedConstraint(req.constraint, ration) if req.constraint else None
        return DraftSlots(scheduled_req, 0 if req.has_slow_masks else room, req.spec, req.tokens, constraint, scope)
