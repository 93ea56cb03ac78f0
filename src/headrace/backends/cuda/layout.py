"""Lays a batch out as the tables that kernels read, in one array that takes one copy."""

from collections.abc import Sequence
from typing import Final, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.backends.backend import Batch
from headrace.backends.cuda.kernels.attention import Work
from headrace.backends.cuda.kernels.lora import GROUP_COLUMNS, GROUP_ROWS, Groups, programs_for
from headrace.backends.cuda.kernels.rows import SLOT, TOKEN_COLUMNS, WINDOW_SLOT
from headrace.backends.cuda.tiling import Integers, Plan, Tiling, padded, spread
from headrace.backends.ops import Heads
from headrace.core.step import PAGE_TOKENS


class AdapterLimits(NamedTuple):
    slots: int
    max_rank: int


NO_ADAPTERS: Final = AdapterLimits(0, 0)


class Pool(NamedTuple):
    """What a layout needs of one group of layers."""

    tiling: Tiling | None  # None without layers
    scratch_page: int


class RowSet(NamedTuple):
    """What is known of a tensor's rows, which are those of the step's tokens or of its readouts."""

    live: torch.Tensor  # begins with how many are not padding
    adapted: Groups | None


class Tables(NamedTuple):
    tokens: torch.Tensor  # with the columns that `kernels.rows` names
    logits_requests: torch.Tensor  # indexes into `tokens`
    attention: list[list[Work]]  # for each group of layers
    token_rows: RowSet
    readout_rows: RowSet


class Layout:
    """With a `size`, each token attends on its own and all is padded, so that every shape depends on `size` alone."""

    def __init__(self, batch: Batch, pools: Sequence[Pool], adapters: AdapterLimits, size: int | None = None) -> None:
        counts = np.diff(batch.bounds)
        sequence, nth = spread(counts)
        rows, positions = batch.rows[sequence], batch.starts[sequence] + nth
        slots = batch.page_tables[: len(pools), rows, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
        axes = [positions] * 3 if batch.rotary_positions is None else batch.rotary_positions
        long_rope = np.zeros_like(rows) if batch.long_rope is None else batch.long_rope
        columns = [batch.tokens, positions, slots[0], rows, slots[-1], long_rope, *axes]
        tokens = np.zeros((len(rows), TOKEN_COLUMNS.value), np.int64)
        tokens[:, : len(columns)] = np.stack(columns, axis=1)
        logits_requests = np.array([logits_request.index for logits_request in batch.logits_requests], np.int64)
        live = np.array([[len(tokens)] * 4, [len(logits_requests)] * 4])
        self._plans: list[list[Plan]]
        if size is None:
            sequences = np.stack([batch.bounds[:-1], counts, batch.starts, batch.rows], axis=1, dtype=np.int64)
            self._plans = [tiling.plan(sequences) if tiling else [] for tiling, _ in pools]
        else:
            singles = np.stack([np.arange(len(rows)), np.ones_like(rows), positions, rows], axis=1, dtype=np.int64)
            ends = (batch.starts + counts)[sequence]
            self._plans = [[tiling.plan_padded(singles, ends, size)] if tiling else [] for tiling, _ in pools]
            tokens = padded(tokens, size)
            for column, pool in zip((SLOT, WINDOW_SLOT), pools, strict=False):
                tokens[len(rows) :, column.value] = pool.scratch_page * PAGE_TOKENS
        self.tokens = tokens
        self.logits_requests = logits_requests
        self.ends_segment = (nth == counts[sequence] - 1)[logits_requests]
        # There is always a row to read out, so that no operation meets an empty tensor.
        read = padded(logits_requests, size or max(len(logits_requests), 1))
        self._adapters = adapters
        groups = []
        if batch.adapters is not None or (size and adapters.slots):
            of_tokens = np.zeros_like(rows) if batch.adapters is None else batch.adapters[sequence]
            groups = [
                _grouped(of_tokens, len(tokens), adapters),
                _grouped(of_tokens[logits_requests], len(read), adapters),
            ]
        self._keeps_prompts = any(tiling and tiling.keeps_prompts for tiling, _ in pools)
        answers = []
        if self._keeps_prompts:
            starts = positions + counts[sequence] if batch.answers is None else batch.answers.starts[sequence]
            answers = [padded(starts, -(-len(tokens) // 4) * 4)]
        # Readouts go last, because the other tables' rows are multiples of 16 bytes, which keeps all of them aligned.
        attention = [table for plans in self._plans for plan in plans for table in (plan.pieces, plan.merges)]
        self._tables: list[Integers] = [tokens, live, *answers, *attention, *groups, read]

    def packed(self) -> NDArray[np.int32]:
        return np.concatenate([table.ravel() for table in self._tables], dtype=np.int32)

    def unpack(self, packed: torch.Tensor, heads: Heads) -> Tables:
        """Views of the device's copy of `packed()`, with room for attention's partial results."""
        parts = packed.split_with_sizes([table.size for table in self._tables])
        tokens, live, *others, read = (part.view(table.shape) for part, table in zip(parts, self._tables, strict=True))
        unread = iter(others)
        answer_starts = next(unread) if self._keeps_prompts else None

        def work(plan: Plan) -> Work:
            masses = packed.new_empty((max(plan.partials, 1), plan.tile.tokens, heads.query), dtype=torch.float32)
            partials = masses.new_empty((*masses.shape, heads.value_size))
            return Work(plan.tile, next(unread), next(unread), partials, masses, answer_starts)

        attention = [list(map(work, plans)) for plans in self._plans]
        adapted: Sequence[Groups | None] = [Groups(table, *self._adapters) for table in unread] or [None, None]
        return Tables(tokens, read, attention, *map(RowSet, live, adapted))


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
