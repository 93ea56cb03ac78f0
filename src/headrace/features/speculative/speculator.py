"""Adds guesses to each plan on its way to the runner, outside the scheduler's lock."""

from collections import Counter
from typing import Final, Protocol

from headrace.core.step import FinishedStep, LaunchedStep, StepPlan, StepRunner
from headrace.features.speculative.budget import Budget
from headrace.features.speculative.costs import StepCosts
from headrace.features.speculative.draft import Draft
from headrace.scheduler.outbox import Clock


class Drafter(Protocol):
    def fill(self, drafts: list[Draft], budget: Budget) -> None:
        """Sees every decoder in every step. The budget may then keep only some of its guesses."""


class Speculator:
    """A `StepRunner` around another. Its timings choose the guesses, and no guess can change a result."""

    max_in_flight: Final = 1  # the next guesses follow from this step's tokens

    def __init__(self, runner: StepRunner, drafter: Drafter, costs: StepCosts, clock: Clock) -> None:
        self._runner = runner
        self._drafter = drafter
        self._costs = costs
        self._clock = clock

    def launch(self, plan: StepPlan) -> LaunchedStep:
        if not plan.scheduled_reqs:
            return self._runner.launch(plan)
        budget, drafts = Budget(plan, self._costs), list(map(Draft, plan.draft_slots))
        self._drafter.fill(drafts, budget)
        draft_tokens = _keep_best([draft for draft in drafts if draft.begun], budget)
        started = self._clock()
        result = self._runner.launch(plan).result()
        if not plan.encode:  # whose time says nothing of a step's
            self._costs.record(len(plan.scheduled_reqs), budget.tokens, draft_tokens, self._clock() - started)
        return FinishedStep(result)


def _keep_best(drafts: list[Draft], budget: Budget) -> int:
    """Puts the guesses that pay into the step, and counts them."""
    if not drafts:
        return 0
    # A draft's reaches only fall, so the likeliest guesses are the first of each.
    ranked = sorted((-reach, index) for index, draft in enumerate(drafts) for reach in draft.reaches)
    draft_tokens = budget.best(-reach for reach, _ in ranked).draft_tokens
    lengths = Counter(index for _, index in ranked[:draft_tokens])
    for index, draft in enumerate(drafts):
        draft.close(lengths[index])
    return draft_tokens
