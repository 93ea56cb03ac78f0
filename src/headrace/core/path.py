"""The way that a request has taken through the lists."""

from typing import Final

from msgspec import Struct

from headrace.core.list_kind import ListKind

KEPT_AT_EACH_END: Final = 12


class Visit(Struct, frozen=True, gc=False):
    kind: ListKind
    entered_at: float  # on the scheduler's clock
    seconds: float
    times: int = 1  # more, if it adds up the visits in the middle of a long path


class Path:
    """A visit lasts until the next begins. However often a request moves, its path has a bounded length."""

    __slots__ = ("_current", "_ended", "_entered_at", "_folded")

    def __init__(self) -> None:
        self._current: ListKind | None = None
        self._entered_at = 0.0
        self._ended: list[Visit] = []
        self._folded: dict[ListKind, Visit] = {}

    def enter(self, kind: ListKind, now: float) -> None:
        if self._current is not None:
            self._ended.append(Visit(self._current, self._entered_at, now - self._entered_at))
            if len(self._ended) == 2 * KEPT_AT_EACH_END:
                self._fold(self._ended.pop(KEPT_AT_EACH_END))
        self._current, self._entered_at = kind, now

    def until(self, now: float) -> list[Visit]:
        if self._current is None:
            return []
        current = Visit(self._current, self._entered_at, now - self._entered_at)
        return [*self._ended[:KEPT_AT_EACH_END], *self._folded.values(), *self._ended[KEPT_AT_EACH_END:], current]

    def _fold(self, visit: Visit) -> None:
        if earlier := self._folded.get(visit.kind):
            visit = Visit(visit.kind, earlier.entered_at, earlier.seconds + visit.seconds, earlier.times + 1)
        self._folded[visit.kind] = visit
