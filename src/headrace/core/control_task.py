"""Control tasks: generators for control calls that are too slow to run under the scheduler's lock.

A task's own code runs under that lock, so it may use the scheduler and must be quick. The task yields whatever it has
to wait for. It returns its reply's message, alone or with a document, or raises a `HeadraceError` to fail only its own
call.
"""

from collections.abc import Callable, Generator
from enum import Enum, auto
from typing import Any, Protocol, TypeVar

from headrace.core.messages import ControlCall

T = TypeVar("T")


class Until(Enum):
    """The conditions that a control task can yield to wait for."""

    EXCLUSIVE = auto()  # every task that asked earlier has ended, and later ones wait until this one ends
    # Only after `EXCLUSIVE`. No step is in flight, and none is launched until the task ends or yields `EXCLUSIVE`
    # again.
    DRAINED = auto()
    REPLICAS_READY = auto()  # every replica has reached this point; the yield raises if one has failed instead


TaskSteps = Generator[Until | Callable[[], Any], Any, T]
ControlTask = TaskSteps[str | tuple[str, bytes]]


def offload(work: Callable[[], T]) -> TaskSteps[T]:
    """Use with `yield from`. Runs `work` on another thread, and returns its result or raises its exception."""
    result: T = yield work
    return result


class BrokenModelError(BaseException):
    """A change to the model stopped halfway. Not an `Exception`, so it stops the engine and not just one call."""


class ControlHandler(Protocol):
    def task_for(self, call: ControlCall) -> ControlTask | None:
        """Returns the task that carries out `call`, or None if the call is for another handler."""
