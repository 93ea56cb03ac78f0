"""How many guesses one step is better off with."""

from collections.abc import Iterable
from typing import Final, NamedTuple

from headrace.core.step import StepPlan
from headrace.features.speculative.costs import StepCosts

# Requests that run ahead leave the others to finish in smaller, dearer steps, which takes back a small gain.
_CROWD_MARGIN: Final = 1.15


class DraftPlan(NamedTuple):
    rate: float  # expected tokens for a unit of cost
    draft_tokens: int


class Budget:
    """A guess is worth its reach in tokens, and the aim is the most tokens for the step's cost."""

    def __init__(self, plan: StepPlan, costs: StepCosts) -> None:
        self.costs: Final = costs
        self.tokens: Final = sum(len(scheduled_req.tokens) for scheduled_req in plan.scheduled_reqs)
        self.spent = 0.0  # on drafting, in the units of `costs`
        self.least_reach: Final = costs.least_reach(self.tokens)
        self._spare = plan.spare_tokens
        self._margin = _CROWD_MARGIN if len(plan.scheduled_reqs) > 1 else 1.0

    def best(self, reaches: Iterable[float], more_drafting: float = 0.0) -> DraftPlan:
        """How many of these guesses to run, taking the likeliest first."""
        drafting, expected = self.spent + more_drafting, float(self.tokens)
        best = expected / (self.costs.of(self.tokens) + drafting), 0
        for count, reach in enumerate(sorted(reaches, reverse=True)[: self._spare], 1):
            expected += reach
            best = max(best, (expected / self._margin / (self.costs.of(self.tokens, count) + drafting), count))
        return DraftPlan(*best)
