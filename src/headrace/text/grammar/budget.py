"""Bounds the memory that translating one grammar takes, which can be quadratic in the grammar's length."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Final

from headrace.text.grammar.limits import GrammarError
from headrace.utils.cancellation import check_cancelled

MAX_BYTES: Final = 96 << 20
OBJECT_BYTES: Final = 128  # an estimate for a small object, with its entry in a list or a dict

_spent: ContextVar[int | None] = ContextVar("spent", default=None)


@contextmanager
def translating() -> Iterator[None]:
    """Starts a fresh memory budget for the grammar that is translated inside the block."""
    token = _spent.set(0)
    try:
        yield
    finally:
        _spent.reset(token)


def spend(nbytes: int) -> None:
    """Adds `nbytes` to the current translation's total. Raises if it exceeds the budget, or the work was cancelled."""
    check_cancelled()
    if (spent := _spent.get()) is not None:
        _spent.set(spent + nbytes)
        if spent + nbytes > MAX_BYTES:
            raise GrammarError(f"translating it takes more than {MAX_BYTES >> 20} MiB")
