"""The speculative decode strategy: reserves KV slots for draft tokens, one step at a time."""

from headrace.core.request import Request
from headrace.core.step import DraftRequest, ScheduledRequest, StepPlan
from headrace.features.speculative.mask_budget import BudgetedConstraint, MaskBudget
from headrace.kv_cache.group_manager import allocation_of
from headrace.scheduler.plugin import DecodeStrategy
from headrace.scheduler.scheduler import Scheduler


class SpeculativeDecoding(DecodeStrategy):
    """Allocates KV slots for draft tokens once a step is planned, and frees the unused ones when it commits.

    Draft tokens get only the memory and token budget that the plan leaves, so they never displace a request. This
    relies on the runner keeping only one step in flight.
    """

    uses_draft_tokens = True

    def __init__(self, scheduler: Scheduler) -> None:
        config = scheduler.config
        self._max_draft_tokens = config.max_draft_tokens
        self._step_tokens = config.limits.step_tokens
        self._kv_cache = scheduler.kv_cache
        self._stats = scheduler.stats
        self._decoding = scheduler.lists.decoding

    def extend_plan(self, plan: StepPlan, serials: list[int]) -> None:
        """Reserves KV slots for each decoding request's draft tokens, and lists them in `plan.draft_reqs`."""
        plan.draft_token_budget = self._step_tokens - sum(
            len(scheduled_req.tokens) for scheduled_req in plan.scheduled_reqs
        )
        limit = min(self._max_draft_tokens, plan.draft_token_budget)
        decoding_reqs = filter(None, map(self._decoding.get, serials))
        mask_budget = MaskBudget()
        # Decoding requests come first in a plan, so `zip` pairs each with its own entry and then stops.
        plan.draft_reqs = [
            self._allocate_slots(req, scheduled_req, limit, mask_budget)
            for req, scheduled_req in zip(decoding_reqs, plan.scheduled_reqs, strict=False)
        ]

    def commit_drafts(self, req: Request, scheduled_req: ScheduledRequest, added: int) -> None:
        """Keeps the KV of the accepted draft tokens, and frees the KV slots that were reserved for the rest.

        `added` is the number of tokens that the step added to the output. All but the last are accepted draft tokens.
        """
        accepted = max(added - 1, 0)
        req.computed = req.scheduled = req.computed + accepted
        self._kv_cache.free_lookahead(allocation_of(req), req.computed)
        self._stats.verified(req, len(scheduled_req.draft_tokens), accepted)

    def _allocate_slots(
        self, req: Request, scheduled_req: ScheduledRequest, limit: int, mask_budget: MaskBudget
    ) -> DraftRequest:
        allocation = allocation_of(req)
        # The last output token needs no KV slot.
        end = min(req.scheduled + limit, req.max_length - 1)
        num_draft_slots = self._kv_cache.allocate_lookahead(allocation, end) - req.scheduled
        # The draft model follows the target model's rules for sharing prefixes: two requests share KV only if they have
        # the same namespace and cache epoch. A request without a namespace gets a scope of its own.
        cache_scope = allocation.serial if allocation.namespace is None else (allocation.epoch, allocation.namespace)
        constraint = BudgetedConstraint(req.constraint, mask_budget) if req.constraint else None
        # Each draft token needs its own grammar mask, which is computed while the whole batch waits. A request whose
        # masks are slow to compute therefore gets no draft tokens.
        return DraftRequest(
            scheduled_req, 0 if req.has_slow_masks else num_draft_slots, req.params, req.tokens, constraint, cache_scope
        )
