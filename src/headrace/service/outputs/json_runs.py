"""Encodes the long lists of a JSON reply as they are built. As Python objects they would take far more memory."""

from collections.abc import Iterable
from itertools import islice
from typing import Any, Final

from msgspec import Raw
from msgspec.json import encode

from headrace.utils.cancellation import check_cancelled

_RUN_VALUES: Final = 1 << 12
_JOINED_BYTES: Final = 1 << 16


def encoded_runs(items: Iterable[object], values_per_item: int = 1) -> list[Any]:
    """Returns a list that msgspec encodes to the same JSON as `items`.

    Each element is a run: several consecutive items, already encoded and joined by commas, without the brackets.
    `values_per_item` is the size of one item, so that a run holds about `_RUN_VALUES` values.
    """
    runs, rest = [], iter(items)
    while run := list(islice(rest, max(1, _RUN_VALUES // (values_per_item or 1)))):
        check_cancelled()
        runs.append(Raw(encode(run)[1:-1]))
    return runs


def extend_runs(runs: list[Any], more: list[Any]) -> list[Any]:
    """Concatenates two results of `encoded_runs`.

    The two runs that meet are merged if they are short. Otherwise a stream would add one run for every token.
    """
    if runs and more and len(runs[-1]) + len(more[0]) < _JOINED_BYTES:
        return [*runs[:-1], Raw(b",".join((runs[-1], more[0]))), *more[1:]]
    return runs + more
