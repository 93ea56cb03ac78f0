"""Multi-LoRA kernels: `_shrink` projects each row down to its adapter's rank, and `_expand` adds the up projection.

Both kernels find adapters through a table on the device, so one CUDA graph serves any mix of adapters. A row's order of
summation depends only on the matrix and the rank, and rows without an adapter are not touched.
"""

import math
from collections.abc import Sequence
from typing import Final, NamedTuple

import torch
import triton
import triton.language as tl

# The table has an int64 entry for each LoRA slot and matrix part. `ADDRESS` points to the `[rank, inputs]` down matrix,
# followed by the `[rank, height]` up matrix. The rank is padded to whole blocks, and is 0 if there is no adapter.
# `SCALE` holds the bits of a float32.
ADDRESS, RANK_BLOCKS, FIRST_OUTPUT, HEIGHT, SCALE, ENTRY_COLUMNS = map(tl.constexpr, range(6))
RANK_BLOCK = tl.constexpr(16)
# A group holds row indexes, padded with -1, and then the LoRA slot that those rows share. Unused groups come last.
GROUP_ROWS = tl.constexpr(16)
GROUP_COLUMNS = tl.constexpr(20)  # a multiple of 16 bytes
_MAX_SPANS: Final = 4  # split-K, since a few rows would otherwise keep only one SM busy
_STEP: Final = 128
_SPARE_PROGRAMS: Final = 8  # for groups that are not full


class LoraGroups(NamedTuple):
    """One step's rows that have an adapter."""

    table: torch.Tensor
    slots: int
    max_rank: int


@triton.jit
def _shrink(
    partials, x, groups, entries,
    INPUTS: tl.constexpr, PARTS: tl.constexpr, SPANS: tl.constexpr, MAX_RANK: tl.constexpr, STEP: tl.constexpr,
    SPAN: tl.constexpr,
):  # fmt: skip
    part, span = tl.program_id(1), tl.program_id(2)
    ranks, steps = tl.arange(0, RANK_BLOCK)[None, :], span * SPAN + tl.arange(0, STEP)
    group = tl.program_id(0)
    slot = tl.load(groups + group * GROUP_COLUMNS + GROUP_ROWS)
    while slot > 0:
        rows = tl.load(groups + group * GROUP_COLUMNS + tl.arange(0, GROUP_ROWS)).to(tl.int64)[:, None]
        entry = entries + (slot * PARTS + part) * ENTRY_COLUMNS
        down = tl.multiple_of(tl.load(entry + ADDRESS).to(x.dtype), 16)
        for first in range(0, tl.load(entry + RANK_BLOCKS).to(tl.int32) * RANK_BLOCK, RANK_BLOCK):
            acc = tl.full((GROUP_ROWS, RANK_BLOCK), 0.0, tl.float32)
            for start in range(0, SPAN, STEP):
                at = start + steps
                left = tl.load(x + rows * INPUTS + at[None, :], (rows >= 0) & (at[None, :] < INPUTS), 0.0)
                right = tl.load(down + (first + ranks) * INPUTS + at[:, None], at[:, None] < INPUTS, 0.0)
                acc = tl.dot(left, right, acc, input_precision="ieee")
            tl.store(partials + ((rows * PARTS + part) * SPANS + span) * MAX_RANK + first + ranks, acc, rows >= 0)
        group += tl.num_programs(0)
        slot = tl.load(groups + group * GROUP_COLUMNS + GROUP_ROWS)


@triton.jit
def _expand(
    out, partials, x, groups, entries,
    INPUTS: tl.constexpr, PARTS: tl.constexpr, SPANS: tl.constexpr, MAX_RANK: tl.constexpr, STEP: tl.constexpr,
    OUTPUTS: tl.constexpr, UNIT: tl.constexpr,
):  # fmt: skip
    """`x` is passed only to give the adapter weights' pointer type."""
    part = tl.program_id(1)
    ranks, outputs = tl.arange(0, RANK_BLOCK), (tl.program_id(2) * STEP + tl.arange(0, STEP))[None, :]
    group = tl.program_id(0)
    slot = tl.load(groups + group * GROUP_COLUMNS + GROUP_ROWS)
    while slot > 0:
        entry = entries + (slot * PARTS + part) * ENTRY_COLUMNS
        rank = tl.load(entry + RANK_BLOCKS).to(tl.int32) * RANK_BLOCK
        # Dividing and multiplying tells the compiler that rows are aligned.
        height = tl.load(entry + HEIGHT).to(tl.int32) // UNIT * UNIT
        if tl.program_id(2) * STEP < height:
            rows = tl.load(groups + group * GROUP_COLUMNS + tl.arange(0, GROUP_ROWS)).to(tl.int64)[:, None]
            up = tl.multiple_of(tl.load(entry + ADDRESS).to(x.dtype), 16) + rank * INPUTS
            spans = partials + (rows * PARTS + part) * SPANS * MAX_RANK + ranks[None, :]
            acc = tl.full((GROUP_ROWS, STEP), 0.0, tl.float32)
            for first in range(0, rank, RANK_BLOCK):
                left = tl.load(spans + first, rows >= 0, 0.0)
                for span in tl.static_range(1, SPANS):
                    left += tl.load(spans + span * MAX_RANK + first, rows >= 0, 0.0)
                right = tl.load(up + (first + ranks[:, None]) * height + outputs, outputs < height, 0.0)
                acc = tl.dot(left.to(right.dtype), right, acc, input_precision="ieee")
            scale = tl.load(entry + SCALE).to(tl.int32).to(tl.float32, bitcast=True)
            target = out + rows * OUTPUTS + tl.load(entry + FIRST_OUTPUT).to(tl.int32) // UNIT * UNIT + outputs
            inside = (rows >= 0) & (outputs < height)
            before = tl.load(target, inside, 0.0).to(tl.float32)
            tl.debug_barrier()  # threads may share an element, and all must have read it
            tl.store(target, before + acc * scale, inside)
        group += tl.num_programs(0)
        slot = tl.load(groups + group * GROUP_COLUMNS + GROUP_ROWS)


def programs_for(rows: int) -> int:
    """Returns how many programs stride over the group table.

    Each stops at its first unused group, so the table must end with this many unused groups.
    """
    return min(rows, rows // GROUP_ROWS.value + _SPARE_PROGRAMS)


def add_lora(
    out: torch.Tensor, x: torch.Tensor, entries: torch.Tensor, heights: Sequence[int], groups: LoraGroups
) -> None:
    """Adds each row's LoRA output to `out`, which holds `x` times a base matrix whose parts have `heights` rows."""
    (count, inputs), parts = x.shape, len(heights)
    programs, max_rank = programs_for(count), padded_rank(groups.max_rank)
    span = -(-inputs // (_MAX_SPANS * _STEP)) * _STEP
    spans = -(-inputs // span)
    partials = x.new_empty((count, parts, spans, max_rank), dtype=torch.float32)
    shared = groups.table, entries, inputs, parts, spans, max_rank, _STEP
    _shrink[programs, parts, spans](partials, x, *shared, span)
    _expand[programs, parts, -(-max(heights) // _STEP)](out, partials, x, *shared, sum(heights), math.gcd(16, *heights))


def padded_rank(rank: int) -> int:
    return rank + -rank % int(RANK_BLOCK.value)
