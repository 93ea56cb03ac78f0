"""Adds draft tokens to each plan on its way to the runner, outside the scheduler's lock."""

from collections import Counter
from typing import Final, Protocol

from headrace.core.step import FinishedStep, LaunchedStep, StepPlan, StepRunner
from headrace.features.speculative.budget import DraftBudget
from headrace.features.speculative.costs import StepCosts
from headrace.features.speculative.draft import Draft
from headrace.scheduler.outbox import Clock


class Drafter(Protocol):
    def fill(self, drafts: list[Draft], budget: DraftBudget) -> None:
        """Adds tokens to the drafts. Called with every decoding request in every step; the budget may drop some."""


class Speculator:
    """Wraps a `StepRunner`. Measured step times decide how much is drafted, which never changes the output."""

    max_in_flight: Final = 1  # the next draft depends on this step's tokens

    def __init__(self, runner: StepRunner, drafter: Drafter, costs: StepCosts, clock: Clock) -> None:
        self._runner = runner
        self._drafter = drafter
        self._costs = costs
        self._clock = clock

    def launch(self, plan: StepPlan) -> LaunchedStep:
        if not plan.scheduled_reqs:
            return self._runner.launch(plan)
        budget, drafts = DraftBudget(plan, self._costs), list(map(Draft, plan.draft_slots))
        self._drafter.fill(drafts, budget)
        draft_tokens = _keep_best([draft for draft in drafts if draft.needs_close], budget)
        started = self._clock()
        result = self._runner.launch(plan).result()
        if not plan.encoder_inputs:  # the vision encoder's time would distort the step's cost
            self._costs.record(len(plan.scheduled_reqs), budget.tokens, draft_tokens, self._clock() - started)
        return FinishedStep(result)


def _keep_best(drafts: list[Draft], budget: DraftBudget) -> int:
    """Puts the draft tokens that are worth verifying into the step, and returns their number."""
    if not drafts:
        return 0
    # Acceptance probabilities fall along a draft, so the likeliest tokens form a prefix of each draft.
    ranked = sorted((-accept_prob, index) for index, draft in enumerate(drafts) for accept_prob in draft.accept_probs)
    draft_tokens = budget.best(-accept_prob for accept_prob, _ in ranked).draft_tokens
    lengths = Counter(index for _, index in ranked[:draft_tokens])
    for index, draft in enumerate(drafts):
        draft.close(lengths[index])
    return draft_tokens
