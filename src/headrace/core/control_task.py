"""Control work that is too slow to do under the scheduler's lock, written as a generator.

A procedure's own code runs under that lock, so it may use the scheduler and must be quick. It yields what it waits
for. It returns its reply's message, alone or with a document, or raises a `HeadraceError` to fail its call alone.
"""

from collections.abc import Callable, Generator
from enum import Enum, auto
from typing import Any, Protocol, TypeVar

from headrace.core.messages import ControlCall

T = TypeVar("T")


class Until(Enum):
    ALONE = auto()  # every procedure that asked earlier has ended, and later ones wait for this one's end
    STILL = auto()  # after `ALONE`: no step is in flight, and none is launched until this one ends or is `ALONE` again
    AGREED = auto()  # every replica has come this far; if one has failed instead, this raises


TaskSteps = Generator[Until | Callable[[], Any], Any, T]
ControlTask = TaskSteps[str | tuple[str, bytes]]


def offload(work: Callable[[], T]) -> TaskSteps[T]:
    """`yield from` this to have `work` done on another thread, and to get its result or its exception."""
    result: T = yield work
    return result


class BrokenModelError(BaseException):
    """A change stopped halfway. This is no `Exception`, so that it stops the engine instead of failing one call."""


class ControlHandler(Protocol):
    def task_for(self, call: ControlCall) -> ControlTask | None:
        """None for the calls of other systems."""
