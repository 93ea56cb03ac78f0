"""Chooses how many draft tokens a step should verify."""

from collections.abc import Iterable
from typing import Final, NamedTuple

from headrace.core.step import StepPlan
from headrace.features.speculative.costs import StepCosts

# With more than one request, drafting must raise the expected tokens per unit of cost by this factor. Drafting makes
# some requests finish early, and the rest then run in smaller, less efficient batches, which cancels a small gain.
_BATCH_MARGIN: Final = 1.15


class DraftPlan(NamedTuple):
    rate: float  # the expected output tokens per unit of cost
    draft_tokens: int


class DraftBudget:
    """Chooses the number of draft tokens that maximizes one step's expected output tokens per unit of cost.

    The unit of cost is the time of a step with one token. A draft token's `accept_prob` is the probability that it and
    all draft tokens before it are accepted. That is also the number of output tokens that verifying it is expected to
    add.
    """

    def __init__(self, plan: StepPlan, costs: StepCosts) -> None:
        self.costs: Final = costs
        self.tokens: Final = sum(len(scheduled_req.tokens) for scheduled_req in plan.scheduled_reqs)
        self.spent = 0.0  # the cost of this step's drafting so far, in the units of `costs`
        self.min_accept_prob: Final = costs.min_accept_prob(self.tokens)
        self._max_draft_tokens = plan.draft_token_budget
        self._margin = _BATCH_MARGIN if len(plan.scheduled_reqs) > 1 else 1.0

    def best(self, accept_probs: Iterable[float], more_drafting: float = 0.0) -> DraftPlan:
        """Returns how many of the draft tokens with these `accept_probs` to verify, taking the likeliest first.

        `more_drafting` is the cost of any drafting that is still needed to produce those tokens.
        """
        drafting, expected = self.spent + more_drafting, float(self.tokens)
        best = expected / (self.costs.of(self.tokens) + drafting), 0
        for count, accept_prob in enumerate(sorted(accept_probs, reverse=True)[: self._max_draft_tokens], 1):
            expected += accept_prob
            best = max(best, (expected / self._margin / (self.costs.of(self.tokens, count) + drafting), count))
        return DraftPlan(*best)
