"""Divides a tower's work into passes of bounded size, between which the engine can run other steps."""

from collections.abc import Generator, Sequence
from itertools import pairwise
from typing import Final

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.backends.backend import Batch, Forward, InputEmbeddings, KvShape
from headrace.backends.ops import Heads
from headrace.core.info import Limits
from headrace.core.step import PAGE_TOKENS, pages_for

Rows = NDArray[np.float32]
Integers = NDArray[np.int32]

PASS_ROWS: Final = 2048  # whole pages; the order of a large image's sums follows it, so no flag may change it
_PASS_SEGMENTS: Final = 64


class Stage(Struct, frozen=True):
    number: int
    products: int  # multiplications for each row
    attends: bool = False


class Layer(Struct, frozen=True):
    whole: Stage
    store: Stage  # only as far as its keys and values


class Pass(Struct):
    passes: "Passes"
    stage: int
    batch: Batch
    products: int


# Yields each pass, and is sent that pass's rows. One must end, or be dropped, before another begins.
Encoding = Generator[Pass, Rows, Rows]


class Passes:
    """The stages of a tower that have heads of one shape. Their layers take turns in one layer of KV."""

    def __init__(self, heads: Heads, most_rows: int) -> None:
        self.forwards: list[Forward] = []
        self.kv = KvShape(1, heads)
        pass_rows, span = min(most_rows, PASS_ROWS + PAGE_TOKENS), pages_for(most_rows) * PAGE_TOKENS
        pool = max(span, (pages_for(pass_rows) + _PASS_SEGMENTS) * PAGE_TOKENS)
        self.limits = Limits(span, pool, _PASS_SEGMENTS, pass_rows)
        self._table = np.zeros((1, _PASS_SEGMENTS, pages_for(most_rows)), np.int32)

    def stage(self, forward: Forward, products: int, attends: bool = False) -> Stage:
        self.forwards.append(forward)
        return Stage(len(self.forwards) - 1, products, attends)

    def each_row(self, stage: Stage, x: Rows) -> Encoding:
        """For a stage without attention."""
        pieces = []
        for start in range(0, len(x), PASS_ROWS):
            rows = x[start : start + PASS_ROWS]
            pieces.append((yield self._pass(stage, rows, None, [len(rows)])))
        return np.concatenate(pieces)

    def attend(self, layer: Layer, x: Rows, bounds: Sequence[int], positions: Integers | None = None) -> Encoding:
        """Run a layer whose rows see all others between the same two `bounds`. It overwrites `x`."""
        width = self.kv.heads.query * self.kv.heads.size  # `x` may be wider than the result
        for group in _groups(bounds):
            span = slice(group[0], group[-1])
            rows, places = x[span], None if positions is None else positions[:, span]
            if len(rows) > PASS_ROWS:
                yield from self._attend_in_slices(layer, rows, places)
            else:
                rows[:, :width] = yield self._pass(layer.whole, rows, places, np.diff(group).tolist())
        return x[:, :width]

    def _attend_in_slices(self, layer: Layer, x: Rows, positions: Integers | None) -> Generator[Pass, Rows, None]:
        """A segment sees the pages before its own, and keys have no order, so each slice takes its turn to be last.

        A page that is not full can only come last, so every slice brings that one along.
        """

        def over(stage: Stage, rows: Integers, start: int, pages: Integers) -> Pass:
            made = self._pass(stage, x[rows], None if positions is None else positions[:, rows], [len(rows)], start)
            self._table[0, 0, : len(pages)] = pages
            return made

        every, pages = np.arange(len(x), dtype=np.int32), np.arange(pages_for(len(x)), dtype=np.int32)
        for start in range(0, len(x), PASS_ROWS):
            yield over(layer.store, every[start : start + PASS_ROWS], start, pages)
        body = len(x) - len(x) % PAGE_TOKENS
        for start in range(0, body, PASS_ROWS):
            end = min(start + PASS_ROWS, body)
            rows = np.concatenate([every[start:end], every[body:]])
            own = rows[::PAGE_TOKENS] // PAGE_TOKENS
            result = yield over(layer.whole, rows, len(x) - len(rows), np.concatenate([np.delete(pages, own), own]))
            kept = len(rows) if end == body else end - start
            x[rows[:kept], : result.shape[1]] = result[:kept]

    def _pass(self, stage: Stage, x: Rows, positions: Integers | None, lengths: list[int], start: int = 0) -> Pass:
        first = 0
        for row, pages in enumerate(map(pages_for, lengths)):
            self._table[0, row, :pages] = range(first, first + pages)
            first += pages
        batch = Batch(
            tokens=np.zeros(len(x), np.int32),
            bounds=np.cumsum([0, *lengths], dtype=np.int32),
            starts=np.full(len(lengths), start, np.int32),
            rows=np.arange(len(lengths), dtype=np.int32),
            page_tables=self._table,
            logits_requests=[],
            given=InputEmbeddings(np.arange(len(x), dtype=np.int32), np.ascontiguousarray(x)),
            rotary_positions=None if positions is None else np.ascontiguousarray(positions),
        )
        pairs = sum(length * (start + length) for length in lengths) if stage.attends else 0
        heads = self.kv.heads
        return Pass(self, stage.number, batch, len(x) * stage.products + 2 * pairs * heads.query * heads.size)


def _groups(bounds: Sequence[int]) -> list[list[int]]:
    """The bounds of as many segments as a pass holds, or of one that is too long for any."""
    groups: list[list[int]] = []
    for start, end in pairwise(bounds):
        if not groups or end - groups[-1][0] > PASS_ROWS or len(groups[-1]) > _PASS_SEGMENTS:
            groups.append([start])
        groups[-1].append(end)
    return groups
