"""STANDALONE speculative decoding: drafts with a smaller model that has the same vocabulary."""

import logging
import math
from typing import Final

from headrace.core.info import Limits
from headrace.core.sampling import LogprobOptions
from headrace.core.step import ScheduledRequest, StateUpdate, StepPlan, StepRunner
from headrace.features.speculative.acceptance_rates import AcceptanceRates
from headrace.features.speculative.budget import DraftBudget
from headrace.features.speculative.costs import DraftCostRatio
from headrace.features.speculative.draft import Draft
from headrace.features.speculative.draft_model_state import PRIORS, DraftModelState
from headrace.scheduler.outbox import Clock

logger = logging.getLogger(__name__)

# Drafting is judged this many rounds ahead, because a single draft token may not repay the fixed cost of verifying.
_LOOKAHEAD: Final = 4
# The horizon is the number of tokens that a request is expected to generate from now on. It is taken to be the length
# of the output so far, but at least this many tokens.
_MIN_HORIZON: Final = 32
# The expected saving must be this many times the cost of prefilling the request in the draft model.
_REPAYMENT: Final = 2.0
_WITH_LOGPROB: Final = LogprobOptions()
STATES_PER_DRAFT: Final = 2  # the state slots that a recurrent draft model needs for one request


class ModelDrafter:
    """A `Drafter` that runs a draft model in rounds, each of which adds one token to every active draft.

    The rounds go on while they are expected to raise the step's tokens per unit of cost. The draft model prefills a
    request only once drafting for it looks worthwhile. It samples with the request's own sampler, seed and logit edits,
    so two models that agree pick the same token. Token ids below `vocabulary` exist in both models.
    """

    def __init__(
        self, runner: StepRunner, limits: Limits, vocabulary: int, cost_ratio: DraftCostRatio, clock: Clock
    ) -> None:
        self._runner = runner
        self._limits = limits
        self._recurrent_group = limits.recurrent_group
        self._vocabulary = vocabulary
        self._cost_ratio = cost_ratio
        self._clock = clock
        self._rates = AcceptanceRates(PRIORS)
        self._prefixes: dict[int, int] = {}
        self._states: dict[int, DraftModelState] = {}  # each request's state, by its KV allocation

    def fill(self, drafts: list[Draft], budget: DraftBudget) -> None:
        previous_states, self._states = self._states, {}
        for request in (draft.request for draft in drafts):
            state = previous_states.get(request.scheduled_req.allocation) or DraftModelState(
                request, self._prefixes, AcceptanceRates(self._rates), self._recurrent_group is not None
            )
            state.follow(request)
            self._states[request.scheduled_req.allocation] = state
        self._cost_ratio.age()
        active, saving = self._worth_extending(drafts, drafts, budget)
        active = [
            draft for draft in active if self._repays_catching_up(draft, saving, budget) and self._can_draft(draft)
        ]
        active = self._with_state_slots(active)
        while active:
            try:
                active = self._round(active, budget)
            except Exception:
                logger.exception("A step of the draft model failed, so its requests go on without drafts")
                for draft in active:
                    self._state(draft).gave_up = True
                return
            active, _ = self._worth_extending(drafts, active, budget)

    def _worth_extending(
        self, drafts: list[Draft], active: list[Draft], budget: DraftBudget
    ) -> tuple[list[Draft], float]:
        """Returns the `active` drafts that are worth another round, and the expected saving in cost per output token.

        This compares verifying the tokens that all `drafts` have now with first running up to `_LOOKAHEAD` more rounds.
        """
        next_probs = {draft: self._state(draft).next_accept_prob for draft in active if not self._state(draft).gave_up}
        active = [
            draft
            for draft in next_probs
            if draft.remaining and draft.accept_prob * next_probs[draft] > budget.min_accept_prob
        ]
        if not active:
            return [], 0.0
        accept_probs = [accept_prob for draft in drafts for accept_prob in draft.accept_probs]
        best_rate = current_rate = budget.best(accept_probs).rate
        for depth in range(1, _LOOKAHEAD + 1):
            accept_probs += [
                draft.accept_prob * next_probs[draft] ** depth for draft in active if depth <= draft.remaining
            ]
            best_rate = max(best_rate, budget.best(accept_probs, depth * self._cost(len(active), budget)).rate)
        return (active if best_rate > current_rate else []), 1 / current_rate - 1 / best_rate

    def _repays_catching_up(self, draft: Draft, saving: float, budget: DraftBudget) -> bool:
        """Whether drafting is expected to save more than it costs to prefill the request in the draft model."""
        params, length = draft.request.params, len(draft.request.tokens)
        output = length - len(params.prompt)
        horizon = min(max(output, _MIN_HORIZON), params.stop.max_new_tokens - output)
        cost = self._cost(length - self._state(draft).computed, budget) - self._cost(1, budget)
        return cost * _REPAYMENT <= saving * horizon

    def _can_draft(self, draft: Draft) -> bool:
        """Gives up on a request that exceeds the draft model's vocabulary or context, and returns False for it."""
        request, state = draft.request, self._state(draft)
        biased = (token for token, _ in request.params.sampler.logit_bias)
        highest = max([*request.tokens[state.computed :], *request.params.stop.token_ids, *biased])
        state.gave_up = (
            highest >= self._vocabulary or len(request.tokens) + draft.remaining > self._limits.context_length
        )
        return not state.gave_up

    def _with_state_slots(self, drafts: list[Draft]) -> list[Draft]:
        """Gives a recurrent draft model's free state slots to the drafts that have none. Returns those that have."""
        if self._recurrent_group is None:
            return drafts
        capacity = self._limits.pools[self._recurrent_group].state_slots
        taken = {state.state_slots for state in self._states.values() if not state.gave_up}
        pairs = (range(end - STATES_PER_DRAFT, end) for end in range(STATES_PER_DRAFT, capacity + 1, STATES_PER_DRAFT))
        free = (pair for pair in pairs if pair not in taken)
        for state in map(self._state, drafts):
            state.state_slots = state.state_slots or next(free, None)
        return [draft for draft in drafts if self._state(draft).state_slots]

    def _round(self, drafts: list[Draft], budget: DraftBudget) -> list[Draft]:
        """Runs one step of the draft model. Returns the drafts that it sampled for; the others are still prefilling."""
        scheduled_reqs, spare = [], self._limits.chunked_prefill_size
        for draft in drafts:
            scheduled_reqs.append(self._schedule(draft, 1 + spare))
            spare -= len(scheduled_reqs[-1].tokens) - 1
        tokens, started = sum(len(scheduled_req.tokens) for scheduled_req in scheduled_reqs), self._clock()
        result = self._runner.launch(StepPlan(scheduled_reqs, "")).result()
        # A step that prefills takes longer than a usual round, so only steps with few tokens per request are timed.
        if tokens <= 2 * len(scheduled_reqs):
            self._cost_ratio.record(self._clock() - started, budget.costs.seconds(tokens))
        budget.spent += self._cost(len(scheduled_reqs), budget)
        for index in result.errors:
            self._state(drafts[index]).gave_up = True
        sampled = [(drafts[index], sample) for index, (sample,) in result.logprobs.items()]
        for draft, sample in sampled:
            conditional_prob = self._state(draft).record_sample(sample.token, math.exp(sample.logprob))
            if sample.token < self._vocabulary:
                draft.add(sample.token, conditional_prob)
            else:
                draft.remaining = 0
        return [draft for draft, _ in sampled]

    def _schedule(self, draft: Draft, limit: int) -> ScheduledRequest:
        """Schedules up to `limit` of the tokens that the draft model lacks, and samples if that is all of them."""
        target, tokens, state = draft.request.scheduled_req, draft.request.tokens, self._state(draft)
        uncomputed = draft.token_ids[-1:] or tokens[state.computed :]
        # Every cache group of the draft model uses the target model's full-attention page table. The draft model may
        # prefill much later than the target model, which has by then freed its early sliding-window pages.
        tables = [target.page_tables[0]] * len(self._limits.pools)
        state_update = None
        if self._recurrent_group is not None and state.state_slots:
            real_slot, draft_slot = state.state_slots
            tables[self._recurrent_group] = [draft_slot if draft.token_ids else real_slot]
            state_update = StateUpdate(source=real_slot) if len(draft.token_ids) == 1 else None
        scheduled_req = ScheduledRequest(
            target.batch_slot,
            target.allocation,
            state.computed,
            uncomputed[:limit],
            tuple(tables),
            None,
            long_rope=target.long_rope,
            state_update=state_update,
        )
        if len(uncomputed) <= limit:
            scheduled_req.sampler, scheduled_req.logprobs, scheduled_req.edits = (
                target.sampler,
                _WITH_LOGPROB,
                draft.edits,
            )
        state.mark_computed(draft.request, len(scheduled_req.tokens))
        return scheduled_req

    def _cost(self, tokens: int, budget: DraftBudget) -> float:
        return self._cost_ratio.value * budget.costs.of(tokens)

    def _state(self, draft: Draft) -> DraftModelState:
        return self._states[draft.request.scheduled_req.allocation]
