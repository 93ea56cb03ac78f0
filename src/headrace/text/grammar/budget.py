"""The state of one grammar's translation, above all its limits on memory and work.

Translating can take memory that is quadratic in the grammar's length, and some of its steps take exponential time.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from headrace.text.grammar.limits import GrammarError
from headrace.utils.cancellation import check_cancelled

MAX_BYTES: Final = 96 << 20
OBJECT_BYTES: Final = 128  # an estimate for a small object, with its entry in a list or a dict
MAX_STEPS: Final = 2_000_000  # of optional work, which takes a few seconds


class TooCostlyError(Exception):
    """Expressing a keyword in the grammar is not possible within the budget, so it must be checked afterwards."""


class ValueCheck(NamedTuple):
    """The check of a finished JSON value, for a schema that the grammar does not fully enforce."""

    schema: str  # as `checker.check` takes it
    subject: str  # what an error calls the value
    may_be_number: bool


@dataclass(slots=True)
class Translation:
    # Whether llguidance has refused a first translation. The second leaves more keywords to the checks.
    is_simplifying: bool = False
    nbytes: int = 0
    steps: int = 0
    checks: dict[str, ValueCheck] = field(default_factory=dict)  # by the name of the capture that holds the value


_current: ContextVar[Translation | None] = ContextVar("translation", default=None)


@contextmanager
def translating(simplify: bool = False) -> Iterator[Translation]:
    """Starts fresh budgets for the grammar that is translated inside the block."""
    translation = Translation(simplify)
    token = _current.set(translation)
    try:
        yield translation
    finally:
        _current.reset(token)


def current_translation() -> Translation:
    """Outside `translating`, each call returns a new translation, so nothing adds up."""
    return _current.get() or Translation()


def is_simplifying() -> bool:
    return current_translation().is_simplifying


def spend(nbytes: int) -> None:
    """Adds `nbytes` to the current translation's total. Raises if it exceeds the budget, or the work was cancelled."""
    check_cancelled()
    translation = current_translation()
    translation.nbytes += nbytes
    if translation.nbytes > MAX_BYTES:
        raise GrammarError(f"translating it takes more than {MAX_BYTES >> 20} MiB")


def spend_steps(steps: int) -> None:
    """Counts work that the translation can do without. Raises `TooCostlyError` if the steps do not fit its budget."""
    check_cancelled()
    translation = current_translation()
    if translation.steps + steps > MAX_STEPS:
        raise TooCostlyError
    translation.steps += steps
