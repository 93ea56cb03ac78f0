"""Lets long work on a thread notice that its caller has stopped waiting."""

from collections.abc import Callable
from contextvars import ContextVar
from threading import Event
from typing import TypeVar

T = TypeVar("T")

_cancelled: ContextVar[Event | None] = ContextVar("cancelled", default=None)


class WorkCancelled(BaseException):
    """Like `asyncio.CancelledError`, this is not an `Exception`, so handlers of bad input let it pass."""


def run_cancellable(task: Callable[[], T], cancelled: Event) -> T:
    token = _cancelled.set(cancelled)
    try:
        return task()
    finally:
        _cancelled.reset(token)


def check_cancelled() -> None:
    """Raises if the enclosing `run_cancellable` was cancelled. Outside one, it does nothing."""
    if (cancelled := _cancelled.get()) is not None and cancelled.is_set():
        raise WorkCancelled
