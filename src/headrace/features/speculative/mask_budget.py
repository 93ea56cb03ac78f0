"""Bounds the time that one step spends on the grammar masks of draft tokens, which the step thread computes."""

import time
from typing import Final

from headrace.core.constraint import Constraint

# The CPU time that one step may spend on the masks of draft tokens. The grammar is rolled back after drafting, so
# advancing it again by the accepted tokens may take as much time again.
STEP_SECONDS: Final = 0.025


class MaskBudgetError(Exception):
    """Ends a draft, like any other failure of its grammar."""


class MaskBudget:
    """The CPU time that is left for masks, which the requests of one step share."""

    def __init__(self) -> None:
        self.seconds = STEP_SECONDS


class BudgetedConstraint:
    """Wraps a `Constraint`, and refuses further tokens once the step's mask budget is spent.

    It also refuses a mask that must check a finished value, so a draft ends before the last token of such a value.
    """

    def __init__(self, constraint: Constraint, mask_budget: MaskBudget) -> None:
        self._constraint = constraint
        self._mask_budget = mask_budget

    def mask(self) -> bytes | None:
        started = time.thread_time()
        try:
            if self.needs_check():
                raise MaskBudgetError
            return self._constraint.mask()
        finally:
            self._mask_budget.seconds -= time.thread_time() - started

    def advance(self, token: int) -> bool:
        if self._mask_budget.seconds <= 0:
            raise MaskBudgetError
        return self._constraint.advance(token)

    def needs_check(self) -> bool:
        return self._constraint.needs_check()

    def roll_back(self, tokens: int) -> None:
        self._constraint.roll_back(tokens)
