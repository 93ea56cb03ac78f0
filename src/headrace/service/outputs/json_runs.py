"""Long lists for a JSON reply, encoded as they are built. As Python objects they would take many times the room."""

from collections.abc import Iterable
from itertools import islice
from typing import Any, Final

from msgspec import Raw
from msgspec.json import encode

from headrace.utils.cancellation import check_cancelled

_RUN_VALUES: Final = 1 << 12
_JOINED_BYTES: Final = 1 << 16


def encoded_runs(items: Iterable[object], values_per_item: int = 1) -> list[Any]:
    """A list that encodes as `items` does. Each element is the JSON of several items, with commas between them."""
    runs, rest = [], iter(items)
    while run := list(islice(rest, max(1, _RUN_VALUES // (values_per_item or 1)))):
        check_cancelled()
        runs.append(Raw(encode(run)[1:-1]))
    return runs


def extend_runs(runs: list[Any], more: list[Any]) -> list[Any]:
    """Both lists as a new one. Short runs are joined, so that a list which grows by a token at a time has few."""
    if runs and more and len(runs[-1]) + len(more[0]) < _JOINED_BYTES:
        return [*runs[:-1], Raw(b",".join((runs[-1], more[0]))), *more[1:]]
    return runs + more
