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
        """Adds tokens to the drafts, of which the step may verify only some.

        This is called in every step, with a draft for every decoding request.
        """


class Speculator:
    """Wraps a `StepRunner`. Measured step times decide how much is drafted, which never changes the output."""

    # The next draft depends on this step's tokens, so steps cannot overlap.
    max_in_flight: Final = 1

    def __init__(self, runner: StepRunner, drafter: Drafter, costs: StepCosts, clock: Clock) -> None:
        self._runner = runner
        self._drafter = drafter
        self._costs = costs
        self._clock = clock

    def launch(self, plan: StepPlan) -> LaunchedStep:
        if not plan.scheduled_reqs:
            return self._runner.launch(plan)
        budget, drafts = DraftBudget(plan, self._costs), list(map(Draft, plan.draft_reqs))
        self._drafter.fill(drafts, budget)
        draft_tokens = _keep_best([draft for draft in drafts if draft.needs_commit], budget)
        started = self._clock()
        result = self._runner.launch(plan).result()
        # A step that runs the vision encoder is not recorded, because that time would distort the costs.
        if not plan.encoder_inputs:
            self._costs.record(len(plan.scheduled_reqs), budget.tokens, draft_tokens, self._clock() - started)
        return FinishedStep(result)


def _keep_best(drafts: list[Draft], budget: DraftBudget) -> int:
    """Puts the draft tokens that are worth verifying into the step, and returns their number."""
    if not drafts:
        return 0
    # `accept_probs` never rises along a draft. Choosing the likeliest tokens over all drafts therefore chooses a prefix
    # of each draft, and only the length of each prefix needs to be counted.
    ranked = sorted((-accept_prob, index) for index, draft in enumerate(drafts) for accept_prob in draft.accept_probs)
    draft_tokens = budget.best(-accept_prob for accept_prob, _ in ranked).draft_tokens
    lengths = Counter(index for _, index in ranked[:draft_tokens])
    for index, draft in enumerate(drafts):
        draft.commit(lengths[index])
    return draft_tokens
