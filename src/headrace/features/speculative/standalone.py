"""Guesses with a smaller model of the same vocabulary."""

import logging
import math
from typing import Final

from headrace.core.info import Limits
from headrace.core.sampling import LogprobOptions
from headrace.core.step import ScheduledRequest, StepPlan, StepRunner
from headrace.features.speculative.acceptance_rates import HitRates
from headrace.features.speculative.budget import Budget
from headrace.features.speculative.costs import Share
from headrace.features.speculative.draft import Draft
from headrace.features.speculative.draft_model_state import PRIORS, Reader
from headrace.scheduler.outbox import Clock

logger = logging.getLogger(__name__)

_LOOKAHEAD: Final = 4  # rounds, because one guess may not repay the price of guessing at all
_LEAST_HORIZON: Final = 32  # an answer is expected to go on for as long as it has, and for this many tokens at least
_REPAYMENT: Final = 2.0  # how many times catching up must be expected to repay its cost
_WITH_LOGPROB: Final = LogprobOptions()


class ModelDrafter:
    """Draws with the request's own sampler, seed and edits, so it draws alike wherever the two models agree.

    Both models have the tokens below `vocabulary`.
    """

    def __init__(self, runner: StepRunner, limits: Limits, vocabulary: int, share: Share, clock: Clock) -> None:
        self._runner = runner
        self._limits = limits
        self._vocabulary = vocabulary
        self._share = share
        self._clock = clock
        self._rates = HitRates(PRIORS)
        self._prefixes: dict[int, int] = {}
        self._readers: dict[int, Reader] = {}  # by lease

    def fill(self, drafts: list[Draft], budget: Budget) -> None:
        known, self._readers = self._readers, {}
        for opening in (draft.opening for draft in drafts):
            reader = known.get(opening.scheduled_req.allocation) or Reader(
                opening, self._prefixes, HitRates(self._rates)
            )
            reader.follow(opening)
            self._readers[opening.scheduled_req.allocation] = reader
        self._share.age()
        active, saving = self._prospect(drafts, drafts, budget)
        active = [
            draft for draft in active if self._repays_catching_up(draft, saving, budget) and self._can_read(draft)
        ]
        while active:
            try:
                active = self._round(active, budget)
            except Exception:
                logger.exception("A step of the draft model failed, so its requests go on without drafts")
                for draft in active:
                    self._reader(draft).gave_up = True
                return
            active, _ = self._prospect(drafts, active, budget)

    def _prospect(self, drafts: list[Draft], active: list[Draft], budget: Budget) -> tuple[list[Draft], float]:
        """Those that more rounds should serve, and the cost per token that those are expected to save."""
        chances = {draft: self._reader(draft).next_chance for draft in active if not self._reader(draft).gave_up}
        active = [draft for draft in chances if draft.room and draft.reach * chances[draft] > budget.least_reach]
        if not active:
            return [], 0.0
        reaches = [reach for draft in drafts for reach in draft.reaches]
        best = without = budget.best(reaches).rate
        for depth in range(1, _LOOKAHEAD + 1):
            reaches += [draft.reach * chances[draft] ** depth for draft in active if depth <= draft.room]
            best = max(best, budget.best(reaches, depth * self._cost(len(active), budget)).rate)
        return (active if best > without else []), 1 / without - 1 / best

    def _repays_catching_up(self, draft: Draft, saving: float, budget: Budget) -> bool:
        spec, length = draft.opening.spec, len(draft.opening.tokens)
        output = length - len(spec.prompt)
        horizon = min(max(output, _LEAST_HORIZON), spec.stop.max_new_tokens - output)
        cost = self._cost(length - self._reader(draft).computed, budget) - self._cost(1, budget)
        return cost * _REPAYMENT <= saving * horizon

    def _can_read(self, draft: Draft) -> bool:
        opening, reader = draft.opening, self._reader(draft)
        biased = (token for token, _ in opening.spec.sampler.logit_bias)
        highest = max([*opening.tokens[reader.computed :], *opening.spec.stop.token_ids, *biased])
        reader.gave_up = highest >= self._vocabulary or len(opening.tokens) + draft.room > self._limits.context_length
        return not reader.gave_up

    def _round(self, drafts: list[Draft], budget: Budget) -> list[Draft]:
        """One step of the draft model. Returns the drafts that it drew for; others are still catching up."""
        scheduled_reqs, spare = [], self._limits.chunked_prefill_size
        for draft in drafts:
            scheduled_reqs.append(self._segment(draft, 1 + spare))
            spare -= len(scheduled_reqs[-1].tokens) - 1
        tokens, started = sum(len(scheduled_req.tokens) for scheduled_req in scheduled_reqs), self._clock()
        result = self._runner.launch(StepPlan(scheduled_reqs, "")).result()
        if tokens <= 2 * len(scheduled_reqs):
            self._share.record(self._clock() - started, budget.costs.seconds(tokens))
        budget.spent += self._cost(len(scheduled_reqs), budget)
        for index in result.errors:
            self._reader(drafts[index]).gave_up = True
        drawn = [(drafts[index], scored) for index, (scored,) in result.logprobs.items()]
        for draft, scored in drawn:
            chance = self._reader(draft).drew(scored.token, math.exp(scored.logprob))
            if scored.token < self._vocabulary:
                draft.add(scored.token, chance)
            else:
                draft.room = 0
        return [draft for draft, _ in drawn]

    def _segment(self, draft: Draft, most: int) -> ScheduledRequest:
        own, known, reader = draft.opening.scheduled_req, draft.opening.tokens, self._reader(draft)
        unread = draft.tokens[-1:] or known[reader.computed :]
        # It may read a text long after the served model has, so its own window layers keep the whole of it too.
        tables = own.page_tables[:1] * (2 if self._limits.window else 1)
        scheduled_req = ScheduledRequest(
            own.batch_slot, own.allocation, reader.computed, unread[:most], tables, None, long_rope=own.long_rope
        )
        if len(unread) <= most:
            scheduled_req.sampler, scheduled_req.logprobs, scheduled_req.edits = own.sampler, _WITH_LOGPROB, draft.edits
        reader.read(draft.opening, len(scheduled_req.tokens))
        return scheduled_req

    def _cost(self, tokens: int, budget: Budget) -> float:
        return self._share.value * budget.costs.of(tokens)

    def _reader(self, draft: Draft) -> Reader:
        return self._readers[draft.opening.scheduled_req.allocation]
