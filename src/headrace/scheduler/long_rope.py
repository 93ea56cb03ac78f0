"""Scheduling for longrope models, whose keys depend on whether the sequence exceeds the original context."""

from itertools import chain

from headrace.core.kv_allocation import with_long_rope
from headrace.core.messages import FinishReason
from headrace.core.request import Request
from headrace.core.step import StepPlan
from headrace.scheduler.plugin import RequestObserver, StepObserver
from headrace.scheduler.scheduler import Scheduler


class LongRopeSwitch(RequestObserver, StepObserver):
    """Switches a sequence from the short factors to the long ones once it exceeds `short_length` tokens.

    A longrope model has two sets of RoPE scaling factors. The short factors apply while a sequence fits the model's
    original context. Beyond that, the long factors apply to the whole sequence, including its earlier tokens.

    A request that crosses that length is therefore retracted, so that all of its KV is recomputed. Long sequences have
    prefix cache namespaces of their own, so the two kinds of KV are never mixed.
    """

    def __init__(self, scheduler: Scheduler, short_length: int) -> None:
        self._short_length = short_length
        self._lists = scheduler.lists
        self._admission = scheduler.admission
        # Each request's `needs_last_token` from before `_wait_for_token` set it, by serial.
        self._needed_last_token: dict[int, bool] = {}

    def on_arrival(self, req: Request) -> None:
        self._choose_namespace(req)

    def before_plan(self) -> None:
        decoding_reqs = chain(self._lists.decoding, self._lists.prefill_launched)
        for req in [req for req in decoding_reqs if req.scheduled == self._short_length]:
            if req.computed < req.scheduled:
                self._wait_for_token(req)
            else:
                self._admission.retract(req)

    def after_plan(self, plan: StepPlan, serials: list[int]) -> None:
        for scheduled_req, serial in zip(plan.scheduled_reqs, serials, strict=True):
            scheduled_req.long_rope = self._is_long(self._lists.decoding.get(serial) or self._lists.require(serial))
        # Draft tokens must not carry a short sequence across the length at which it has to be recomputed.
        for draft_req in plan.draft_reqs:
            if not draft_req.scheduled_req.long_rope:
                draft_req.max_draft_tokens = min(draft_req.max_draft_tokens, self._short_length - len(draft_req.tokens))

    def on_retract(self, req: Request) -> None:
        # The KV that the request gives up stays cached under its allocation's old namespace.
        self._choose_namespace(req)
        req.needs_last_token = self._needed_last_token.pop(req.serial, req.needs_last_token)

    def on_finish(self, req: Request, reason: FinishReason) -> None:
        self._needed_last_token.pop(req.serial, None)

    def _is_long(self, req: Request) -> bool:
        return len(req.tokens) > self._short_length

    def _choose_namespace(self, req: Request) -> None:
        if self._is_long(req):
            req.namespace = with_long_rope(req.namespace)

    def _wait_for_token(self, req: Request) -> None:
        """Keeps the next step from being planned while the in-flight step samples the token that crosses the length."""
        self._needed_last_token.setdefault(req.serial, req.needs_last_token)
        req.needs_last_token = True
