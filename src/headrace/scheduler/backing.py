"""The points at which a store behind the KV pool takes part in scheduling."""

from collections.abc import Callable

from headrace.core.request import Request
from headrace.core.step import StepPlan, StepRunner


class Backing:
    """Keeps nothing. All but `attach` run under the scheduler's lock, and all but `close` do no I/O."""

    def attach(self, runner: StepRunner, wake: Callable[[], None]) -> StepRunner:
        """The runner for every plan. `wake`, from any thread, asks for a new plan."""
        return runner

    def close(self) -> None:
        """After the last step."""

    def is_fetching(self, req: Request, page: int) -> bool:
        """Whether this page of its text is on its way for another request, so that waiting will share it."""
        return False

    def takes_admitted(self, req: Request) -> bool:
        """It has a row and KV. True if it was moved to the restoring list."""
        return False

    def next_restored(self) -> Request | None:
        """Move one whose KV has come back to the chunked list, which is empty."""
        return None

    def planned(self, plan: StepPlan, serials: list[int]) -> None:
        """`serials` has each segment's request."""
