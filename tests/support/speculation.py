"""Makes speculative decoding propose as many draft tokens as it can, however its steps are timed."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from headrace.features.speculative.costs import DraftCostRatio, StepCosts


@contextmanager
def eager_drafting():
    """Keep this context open for the engine's whole life."""
    with ExitStack() as stack:
        stack.enter_context(patch.object(StepCosts, "record"))
        stack.enter_context(patch("headrace.features.speculative.launch.StepCosts", lambda _: StepCosts(knee=1000)))
        stack.enter_context(
            patch("headrace.features.speculative.launch.DraftCostRatio", lambda _: DraftCostRatio(0.001))
        )
        yield
