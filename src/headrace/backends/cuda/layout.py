"""Lays a batch out as the tables that kernels read, in one array that takes one copy."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.backends.backend import Batch
from headrace.backends.cuda.kernels.attention import Work
from headrace.backends.cuda.kernels.low_rank import GROUP_COLUMNS, GROUP_ROWS, Groups, programs_for
from headrace.backends.cuda.tiling import Integers, Plan, Tiling, padded, spread
from headrace.backends.ops import Heads
from headrace.core.step import PAGE_TOKENS


class AdapterLimits(NamedTuple):
    slots: int
    max_rank: int


class Tables(NamedTuple):
    tokens: torch.Tensor  # each one's id, position, KV slot and row
    readouts: torch.Tensor  # indexes into `tokens`
    attention: list[Work]
    adapted_tokens: Groups | None = None
    adapted_readouts: Groups | None = None


class Layout:
    """With a `size`, each token attends on its own and all is padded, so that every shape depends on `size` alone."""

    def __init__(
        self, batch: Batch, tiling: Tiling, scratch_page: int, adapters: AdapterLimits, size: int | None = None
    ) -> None:
        counts = np.diff(batch.bounds)
        segment, nth = spread(counts)
        rows, positions = batch.rows[segment], batch.starts[segment] + nth
        slots = batch.page_tables[0, rows, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
        tokens = np.stack([batch.tokens, positions, slots, rows], axis=1)
        readouts = np.array([readout.index for readout in batch.readouts], np.int64)
        self._plans: list[Plan]
        if size is None:
            segments = np.stack([batch.bounds[:-1], counts, batch.starts, batch.rows], axis=1, dtype=np.int64)
            self._plans = tiling.plan(segments)
        else:
            singles = np.stack([np.arange(len(rows)), np.ones_like(rows), positions, rows], axis=1, dtype=np.int64)
            self._plans = [tiling.plan_padded(singles, size)]
            tokens = padded(tokens, size)
            tokens[len(slots) :, 2] = scratch_page * PAGE_TOKENS
        self.tokens = tokens
        self.readouts = readouts
        self.ends_segment = (nth == counts[segment] - 1)[readouts]
        # There is always a row to read out, so that no operation meets an empty tensor.
        read = padded(readouts, size or max(len(readouts), 1))
        self._adapters = adapters
        groups = []
        if batch.adapters is not None or (size and adapters.slots):
            of_tokens = np.zeros_like(rows) if batch.adapters is None else batch.adapters[segment]
            groups = [_grouped(of_tokens, len(tokens), adapters), _grouped(of_tokens[readouts], len(read), adapters)]
        # Readouts go last, because the other tables' rows are multiples of 16 bytes, which keeps all of them aligned.
        attention = [table for plan in self._plans for table in (plan.pieces, plan.merges)]
        self._tables: list[Integers] = [tokens, *attention, *groups, read]

    def packed(self) -> NDArray[np.int32]:
        return np.concatenate([table.ravel() for table in self._tables], dtype=np.int32)

    def unpack(self, packed: torch.Tensor, heads: Heads) -> Tables:
        """Views of the device's copy of `packed()`, with room for attention's partial results."""
        parts = packed.split_with_sizes([table.size for table in self._tables])
        tokens, *others, readouts = (part.view(table.shape) for part, table in zip(parts, self._tables, strict=True))
        attention, groups = others[: 2 * len(self._plans)], others[2 * len(self._plans) :]
        work = []
        for plan, pieces, merges in zip(self._plans, attention[::2], attention[1::2], strict=True):
            masses = packed.new_empty((max(plan.partials, 1), plan.tile.tokens, heads.query), dtype=torch.float32)
            work.append(Work(plan.tile, pieces, merges, masses.new_empty((*masses.shape, heads.size)), masses))
        return Tables(tokens, readouts, work, *(Groups(table, *self._adapters) for table in groups))


def _grouped(slots: Integers, rows: int, limits: AdapterLimits) -> Integers:
    """Sorts the rows that have an adapter into groups, in a table whose shape depends on `rows` alone."""
    order = np.argsort(slots, kind="stable")[np.count_nonzero(slots == 0) :]
    _, nth = spread(np.bincount(slots[order]))
    place = nth % GROUP_ROWS.value
    group = np.cumsum(place == 0) - 1
    most = min(rows, rows // GROUP_ROWS.value + limits.slots)
    table = np.full((most + programs_for(rows), GROUP_COLUMNS.value), -1, np.int32)
    table[group, place] = order
    table[group, GROUP_ROWS.value] = slots[order]
    return table
