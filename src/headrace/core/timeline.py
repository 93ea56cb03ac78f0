"""The history of which lists a request has been in, and for how long."""

from collections.abc import Mapping
from typing import Final

from msgspec import Struct

from headrace.core.list_kind import ListKind

KEPT_AT_EACH_END: Final = 12


class TimelineEntry(Struct, frozen=True, gc=False):
    kind: ListKind
    entered_at: float  # the time of entry, on the scheduler's clock
    seconds: float
    times: int = 1  # the number of entries that this one sums; above 1 only in the middle of a long timeline


_NOTHING_FOLDED: Final[Mapping[ListKind, TimelineEntry]] = {}


class Timeline:
    """Records each list that a request enters. An entry lasts until the next one begins.

    A request that is retracted again and again could have any number of entries. To bound the length, only the first
    and the last `KEPT_AT_EACH_END` entries are kept as they are. The entries in between are *folded*: summed into one
    entry for each request list.
    """

    __slots__ = ("_current", "_ended", "_entered_at", "_folded")

    def __init__(self) -> None:
        self._current: ListKind | None = None
        self._entered_at = 0.0
        # `_ended` and `_folded` are replaced, never changed in place. All new timelines can therefore share the same
        # empty objects, which saves memory when many requests are waiting.
        self._ended: tuple[TimelineEntry, ...] = ()
        self._folded: Mapping[ListKind, TimelineEntry] = _NOTHING_FOLDED

    def enter(self, kind: ListKind, now: float) -> None:
        if self._current is not None:
            ended = (*self._ended, TimelineEntry(self._current, self._entered_at, now - self._entered_at))
            if len(ended) == 2 * KEPT_AT_EACH_END:
                self._fold(ended[KEPT_AT_EACH_END])
                ended = ended[:KEPT_AT_EACH_END] + ended[KEPT_AT_EACH_END + 1 :]
            self._ended = ended
        self._current, self._entered_at = kind, now

    def until(self, now: float) -> list[TimelineEntry]:
        """Returns the entries so far, with the current one ending at `now`."""
        if self._current is None:
            return []
        current = TimelineEntry(self._current, self._entered_at, now - self._entered_at)
        return [*self._ended[:KEPT_AT_EACH_END], *self._folded.values(), *self._ended[KEPT_AT_EACH_END:], current]

    def _fold(self, entry: TimelineEntry) -> None:
        """Adds an entry from the middle of the timeline to the sum for its list."""
        if earlier := self._folded.get(entry.kind):
            entry = TimelineEntry(entry.kind, earlier.entered_at, earlier.seconds + entry.seconds, earlier.times + 1)
        self._folded = {**self._folded, entry.kind: entry}
