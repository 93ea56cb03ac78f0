"""Lays a batch out as the tables that kernels read, in one array that takes one copy."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.backends.backend import Batch
from headrace.backends.cuda.kernels.attention import Work
from headrace.backends.cuda.tiling import Integers, Plan, Tiling, padded, spread
from headrace.backends.ops import Heads
from headrace.core.step import PAGE_TOKENS


class Tables(NamedTuple):
    tokens: torch.Tensor  # each one's id, position, KV slot and row
    readouts: torch.Tensor  # indexes into `tokens`
    attention: list[Work]


class Layout:
    """With a `size`, the batch is of single tokens and is padded, so that every shape depends on `size` alone."""

    def __init__(self, batch: Batch, tiling: Tiling, scratch_page: int, size: int | None = None) -> None:
        counts = np.diff(batch.bounds)
        segment, nth = spread(counts)
        rows, positions = batch.rows[segment], batch.starts[segment] + nth
        slots = batch.page_tables[0, rows, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
        tokens = np.stack([batch.tokens, positions, slots, rows], axis=1)
        readouts = np.array([readout.index for readout in batch.readouts], np.int64)
        segments = np.stack([batch.bounds[:-1], counts, batch.starts, batch.rows], axis=1, dtype=np.int64)
        self._plans: list[Plan]
        if size is None:
            self._plans = tiling.plan(segments)
        else:
            self._plans = [tiling.plan_padded(segments, size)]
            tokens = padded(tokens, size)
            tokens[len(slots) :, 2] = scratch_page * PAGE_TOKENS
        self.tokens = tokens
        self.readouts = readouts
        # There is always a row to read out, so that no operation meets an empty tensor. These go last, because
        # the other tables' rows are multiples of 16 bytes, which keeps all of them aligned.
        attention = [table for plan in self._plans for table in (plan.pieces, plan.merges)]
        self._tables: list[Integers] = [tokens, *attention, padded(readouts, size or max(len(readouts), 1))]

    def packed(self) -> NDArray[np.int32]:
        return np.concatenate([table.ravel() for table in self._tables], dtype=np.int32)

    def unpack(self, packed: torch.Tensor, heads: Heads) -> Tables:
        """Views of the device's copy of `packed()`, with room for attention's partial results."""
        parts = packed.split_with_sizes([table.size for table in self._tables])
        tokens, *attention, readouts = (part.view(table.shape) for part, table in zip(parts, self._tables, strict=True))
        work = []
        for plan, pieces, merges in zip(self._plans, attention[::2], attention[1::2], strict=True):
            masses = packed.new_empty((max(plan.partials, 1), plan.tile.tokens, heads.query), dtype=torch.float32)
            work.append(Work(plan.tile, pieces, merges, masses.new_empty((*masses.shape, heads.size)), masses))
        return Tables(tokens, readouts, work)
