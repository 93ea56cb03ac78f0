"""Control tasks: generators for control calls that are too slow to run under the scheduler's lock.

A control call is a message to the engine, such as a weight update, that gets one `ControlReply`. A control task is a
generator that carries out such a call in stages.

The generator's own code runs under the scheduler's lock, so it may use the scheduler and must be quick. To wait, the
task yields an `Until` condition, or hands slow work to `run_in_thread`. The lock is free meanwhile, and
`ControlTaskRunner` resumes the task when the wait is over.

A task returns its reply's message, or a pair of the message and the reply's `document`. If the task raises a
`HeadraceError`, only its own control call fails.
"""

from collections.abc import Callable, Generator
from enum import Enum, auto
from typing import Any, Protocol, TypeVar

from headrace.core.messages import ControlCall

T = TypeVar("T")


class Until(Enum):
    """The conditions that a control task can yield to wait for."""

    # Works like a lock among tasks. The task goes on once every task that yielded `EXCLUSIVE` before it has ended, and
    # holds the lock until it ends itself.
    EXCLUSIVE = auto()
    # No step is in flight, and none is launched until the task ends or yields `EXCLUSIVE` again. A task must have
    # yielded `EXCLUSIVE` before it yields this.
    NO_STEP_IN_FLIGHT = auto()
    # Every data-parallel replica has reached this point. If one has failed instead, the yield raises.
    REPLICAS_READY = auto()


TaskSteps = Generator[Until | Callable[[], Any], Any, T]
ControlTask = TaskSteps[str | tuple[str, bytes]]


def run_in_thread(work: Callable[[], T]) -> TaskSteps[T]:
    """Use with `yield from`. Runs `work` on another thread, and returns its result or raises its exception."""
    result: T = yield work
    return result


class BrokenModelError(BaseException):
    """A change to the model stopped halfway. Not an `Exception`, so it stops the engine and not just one call."""


class ControlHandler(Protocol):
    def task_for(self, call: ControlCall) -> ControlTask | None:
        """Returns the task that carries out `call`, or None if the call is for another handler."""
