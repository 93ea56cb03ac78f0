"""Lends decoders the KV slots for guesses, one step at a time."""

from headrace.core.request import Request
from headrace.core.step import Opening, Segment, StepPlan
from headrace.scheduler.memory import lease_of
from headrace.scheduler.plugin import Plugin
from headrace.scheduler.scheduler import Scheduler
from headrace.speculation.mask_ration import MaskRation, RationedConstraint


class Openings(Plugin):
    """Guesses get only what a finished plan leaves, and hold nothing by the next, so they displace nobody.

    The runner keeps one step in flight.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        config = scheduler.config
        self._most_guesses = config.most_guesses
        self._step_tokens = config.limits.step_tokens
        self._memory = scheduler.memory
        self._meter = scheduler.meter
        self._decoding = scheduler.lists.decoding

    def planned(self, plan: StepPlan, serials: list[int]) -> None:
        """The decoders' segments are the plan's first."""
        plan.spare_tokens = self._step_tokens - sum(len(segment.tokens) for segment in plan.segments)
        most = min(self._most_guesses, plan.spare_tokens)
        decoders = filter(None, map(self._decoding.get, serials))
        ration = MaskRation()
        plan.openings = [
            self._open(req, segment, most, ration) for req, segment in zip(decoders, plan.segments, strict=False)
        ]

    def decoded(self, req: Request, segment: Segment, added: int) -> None:
        """Keep the KV of the guesses that became tokens, and no more."""
        accepted = max(added - 1, 0)
        req.computed = req.scheduled = req.computed + accepted
        self._memory.take_back(lease_of(req), req.computed)
        self._meter.verified(req, len(segment.guesses), accepted)

    def _open(self, req: Request, segment: Segment, most: int, ration: MaskRation) -> Opening:
        lease = lease_of(req)
        end = min(req.scheduled + most, req.max_length - 1)  # an answer's last token is never computed
        room = self._memory.lend(lease, end) - req.scheduled
        scope = lease.serial if lease.namespace is None else (lease.epoch, lease.namespace)
        constraint = RationedConstraint(req.constraint, ration) if req.constraint else None
        return Opening(segment, 0 if req.has_slow_masks else room, req.spec, req.tokens, constraint, scope)
