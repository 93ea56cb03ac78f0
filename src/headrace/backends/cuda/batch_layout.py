"""Builds a batch's metadata tables for the kernels, in one array that a single copy uploads."""

from collections.abc import Sequence
from typing import Final, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.backends.backend import AnswerWindows, Batch
from headrace.backends.cuda.attention_planner import AttentionPlan, AttentionPlanner, Integers, expand_counts, padded
from headrace.backends.cuda.kernels.attention import AttentionWork
from headrace.backends.cuda.kernels.lora import BLOCK_COLUMNS, BLOCK_ROWS, LoraBlocks, programs_for
from headrace.backends.cuda.kernels.recurrent import RecurrentTables
from headrace.backends.cuda.kernels.rowwise import LOOKAHEAD, TOKEN_COLUMNS
from headrace.backends.cuda.recurrent import StatePool
from headrace.backends.ops import HeadShape
from headrace.core.step import PAGE_TOKENS
from headrace.utils.integers import ceil_div


class AdapterLimits(NamedTuple):
    slots: int
    max_rank: int


NO_ADAPTERS: Final = AdapterLimits(0, 0)


class GroupLayout(NamedTuple):
    """One cache group's attention planner, and its scratch page: the spare KV page that padding tokens write to."""

    planner: AttentionPlanner | None  # None if the group has no attention layers
    scratch_page: int
    states: StatePool | None = None  # set for the recurrent group, which plans its own tables


class RowMetadata(NamedTuple):
    """Metadata for the rows of an activation tensor, which has a row for each token or for each logits request."""

    num_valid: torch.Tensor  # the first element counts the rows that are not padding
    lora_blocks: LoraBlocks | None


class BatchTables(NamedTuple):
    tokens: torch.Tensor  # the token table, whose columns `kernels.rowwise` names
    logits_requests: torch.Tensor  # each logits request's index in `tokens`
    slots: list[torch.Tensor]  # for each cache group, each token's KV slot
    attention: list[list[AttentionWork]]  # each cache group's attention launches
    recurrent: RecurrentTables | None
    token_rows: RowMetadata
    logits_rows: RowMetadata


class BatchLayout:
    """The tables that tell the kernels about a batch: its tokens, KV slots, attention plans and LoRA blocks.

    The tables are built on the host. `flatten` joins them into one array for the upload, and `unflatten` cuts the
    uploaded array into `BatchTables`. The two must list the tables in the same order.

    `size` is the size of a CUDA graph. If it is given, each token attends as a sequence of its own and every table is
    padded, so that all shapes depend on `size` alone.
    """

    def __init__(
        self, batch: Batch, pools: Sequence[GroupLayout], adapters: AdapterLimits, size: int | None = None
    ) -> None:
        counts = np.diff(batch.query_start_loc)
        sequence, offset = expand_counts(counts)
        batch_slots, positions = batch.batch_slots[sequence], batch.start_positions[sequence] + offset
        pages = batch.page_tables[: len(pools), batch_slots, positions // PAGE_TOKENS]
        # A table with one entry for each token is padded to a multiple of 16 bytes. Padding tokens write their KV to
        # the pool's scratch page, which no request uses.
        width = ceil_div(size or len(positions), 4) * 4
        slots = np.repeat([[pool.scratch_page * PAGE_TOKENS] for pool in pools], width, axis=1)
        slots[:, : len(positions)] = pages * PAGE_TOKENS + positions % PAGE_TOKENS
        axes = [positions] * 3 if batch.rotary_positions is None else batch.rotary_positions
        long_rope = np.zeros_like(batch_slots) if batch.long_rope is None else batch.long_rope
        columns = [batch.tokens, positions, long_rope, batch_slots, *axes]
        tokens = np.zeros((len(batch_slots), TOKEN_COLUMNS.value), np.int64)
        tokens[:, : len(columns)] = np.stack(columns, axis=1)
        if batch.image_lookahead is not None:
            tokens[:, LOOKAHEAD.value] = batch.image_lookahead
        logits_requests = np.array([logits_request.index for logits_request in batch.logits_requests], np.int64)
        # Each count is repeated to fill 16 bytes, which keeps the next table aligned.
        num_valid = np.array([[len(tokens)] * 4, [len(logits_requests)] * 4])
        self._planners = [pool.planner for pool in pools]
        self._recurrent = next((pool.states.plan(batch, size) for pool in pools if pool.states), None)
        self._plans: list[list[AttentionPlan]]
        if size is None:
            sequences = np.stack(
                [batch.query_start_loc[:-1], counts, batch.start_positions, batch.batch_slots], axis=1, dtype=np.int64
            )
            self._plans = [
                planner.plan(sequences, batch.image_lookahead) if planner else [] for planner in self._planners
            ]
        else:
            singles = np.stack(
                [np.arange(len(batch_slots)), np.ones_like(batch_slots), positions, batch_slots], axis=1, dtype=np.int64
            )
            ends = (batch.start_positions + counts)[sequence]
            self._plans = [[planner.plan_padded(singles, ends, size)] if planner else [] for planner in self._planners]
            tokens = padded(tokens, size)
        self.tokens = tokens
        self.logits_requests = logits_requests
        self.ends_sequence = (offset == counts[sequence] - 1)[logits_requests]
        # Keep at least one logits row, so that no operation gets an empty tensor.
        logits_rows = padded(logits_requests, size or max(len(logits_requests), 1))
        self._adapters = adapters
        block_tables = []
        if batch.adapters is not None or (size and adapters.slots):
            lora_slots = np.zeros_like(batch_slots) if batch.adapters is None else batch.adapters[sequence]
            block_tables = [
                _group_by_lora_slot(lora_slots, len(tokens), adapters),
                _group_by_lora_slot(lora_slots[logits_requests], len(logits_rows), adapters),
            ]
        answer_starts = []
        for group, planner in enumerate(self._planners):
            if planner and planner.has_answer_window:
                windows = batch.group_inputs.get(group)
                starts = (
                    windows.starts[sequence] if isinstance(windows, AnswerWindows) else positions + counts[sequence]
                )
                answer_starts.append(padded(starts, width))
        # The logits indexes go last. The rows of the other tables are multiples of 16 bytes, so every table stays
        # aligned.
        attention = [table for plans in self._plans for plan in plans for table in (plan.splits, plan.merges)]
        self._tables: list[Integers] = [
            tokens,
            num_valid,
            *slots,
            *answer_starts,
            *attention,
            *(self._recurrent.tables if self._recurrent else ()),
            *block_tables,
            logits_rows,
        ]

    def flatten(self) -> NDArray[np.int32]:
        return np.concatenate([table.ravel() for table in self._tables], dtype=np.int32)

    def unflatten(self, flat: torch.Tensor) -> BatchTables:
        """Returns views of the uploaded `flatten()` array, and allocates buffers for attention's partial results."""
        parts = flat.split_with_sizes([table.size for table in self._tables])
        tokens, num_valid, *others, logits_rows = (
            part.view(table.shape) for part, table in zip(parts, self._tables, strict=True)
        )
        remaining = iter(others)
        slots = [next(remaining) for _ in self._planners]
        answer_starts = [next(remaining) if each and each.has_answer_window else None for each in self._planners]

        def work(plan: AttentionPlan, heads: HeadShape, starts: torch.Tensor | None) -> AttentionWork:
            lse = flat.new_empty((max(plan.partials, 1), plan.tile.tokens, heads.query), dtype=torch.float32)
            partials = lse.new_empty((*lse.shape, heads.value_size))
            return AttentionWork(plan.tile, next(remaining), next(remaining), partials, lse, starts)

        attention = [
            [work(plan, planner.heads, starts) for plan in plans] if planner else []
            for planner, plans, starts in zip(self._planners, self._plans, answer_starts, strict=True)
        ]
        recurrent = None
        if self._recurrent:
            recurrent = RecurrentTables(next(remaining), next(remaining), next(remaining), self._recurrent.history_rows)
        lora_blocks: Sequence[LoraBlocks | None] = [LoraBlocks(table, *self._adapters) for table in remaining]
        lora_blocks = lora_blocks or [None, None]
        return BatchTables(tokens, logits_rows, slots, attention, recurrent, *map(RowMetadata, num_valid, lora_blocks))


def _group_by_lora_slot(slots: Integers, rows: int, limits: AdapterLimits) -> Integers:
    """Builds the block table of `kernels.lora` from each row's LoRA slot. Its shape depends on `rows` alone."""
    # Sort the rows by LoRA slot, and drop the rows with no adapter (slot 0). Then cut each slot's rows into blocks of
    # up to 16.
    order = np.argsort(slots, kind="stable")[np.count_nonzero(slots == 0) :]
    _, offset = expand_counts(np.bincount(slots[order]))
    index_in_block = offset % BLOCK_ROWS.value
    block = np.cumsum(index_in_block == 0) - 1
    max_blocks = min(rows, rows // BLOCK_ROWS.value + limits.slots)
    table = np.full((max_blocks + programs_for(rows), BLOCK_COLUMNS.value), -1, np.int32)
    table[block, index_in_block] = order
    table[block, BLOCK_ROWS.value] = slots[order]
    return table
