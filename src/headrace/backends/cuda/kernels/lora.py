"""Multi-LoRA kernels, in the style of Punica: `_shrink` multiplies by lora_A, and `_expand` by lora_B.

The kernels read two tables on the device, so one CUDA graph serves any mix of adapters. The *adapter table* belongs to
a matrix, and locates the weights of each LoRA slot for each of the matrix's parts (such as Q, K and V). The *block
table* belongs to a step, and divides its rows into blocks of up to 16 rows that share an adapter. It has nothing to do
with the KV cache's page tables.

A row's order of summation depends only on the matrix and the rank, and rows without an adapter are not touched.
"""

import math
from collections.abc import Sequence
from typing import Final, NamedTuple

import torch
import triton
import triton.language as tl

from headrace.utils.integers import ceil_div

# The adapter table has an entry of five int64s for each LoRA slot and each part of the matrix. `ADDRESS` points to
# lora_A as `[rank, in_features]`, which is followed by the transpose of lora_B as `[rank, part width]`. `RANK_BLOCKS`
# is the rank divided by `RANK_BLOCK` and rounded up, or 0 if the part has no adapter. `FIRST_OUTPUT` and `PART_WIDTH`
# give the part's columns of the output. `SCALE` holds the bits of a float32.
ADDRESS, RANK_BLOCKS, FIRST_OUTPUT, PART_WIDTH, SCALE, ENTRY_COLUMNS = map(tl.constexpr, range(6))
RANK_BLOCK = tl.constexpr(16)
# An entry of the block table holds 16 row indexes, padded with -1, and then the LoRA slot that those rows share. Unused
# blocks come last, and are filled with -1.
BLOCK_ROWS = tl.constexpr(16)
BLOCK_COLUMNS = tl.constexpr(20)  # 16 rows and the slot, padded so that each entry is 16-byte aligned
# `_shrink` splits the inner dimension (split-K), since a few rows would otherwise keep only one SM busy.
_MAX_SPLIT_K: Final = 4
_TILE_SIZE: Final = 128  # the `BLOCK_K` of `_shrink`, and the `BLOCK_N` of `_expand`
_SPARE_PROGRAMS: Final = 8  # extra programs, for blocks that are not full


class LoraBlocks(NamedTuple):
    """One step's rows that have an adapter."""

    block_table: torch.Tensor
    slots: int  # the number of LoRA slots
    max_rank: int


@triton.jit
def _shrink(
    partials, x, block_table, adapter_table,
    IN_FEATURES: tl.constexpr, PARTS: tl.constexpr, SPLIT_K: tl.constexpr, MAX_RANK: tl.constexpr,
    BLOCK_K: tl.constexpr, K_PER_SPLIT: tl.constexpr,
):  # fmt: skip
    """Multiplies rows by lora_A, into `partials`, which is `[rows, parts, SPLIT_K, MAX_RANK]`.

    A program handles one part and one split of the inner dimension, and strides over the block table.
    """
    part, split = tl.program_id(1), tl.program_id(2)
    ranks, k_offsets = tl.arange(0, RANK_BLOCK)[None, :], split * K_PER_SPLIT + tl.arange(0, BLOCK_K)
    block = tl.program_id(0)
    slot = tl.load(block_table + block * BLOCK_COLUMNS + BLOCK_ROWS)
    while slot > 0:  # slot 0 means no adapter, and an unused block has -1
        rows = tl.load(block_table + block * BLOCK_COLUMNS + tl.arange(0, BLOCK_ROWS)).to(tl.int64)[:, None]
        entry = adapter_table + (slot * PARTS + part) * ENTRY_COLUMNS
        lora_a = tl.multiple_of(tl.load(entry + ADDRESS).to(x.dtype), 16)
        for first in range(0, tl.load(entry + RANK_BLOCKS).to(tl.int32) * RANK_BLOCK, RANK_BLOCK):
            acc = tl.full((BLOCK_ROWS, RANK_BLOCK), 0.0, tl.float32)
            for start in range(0, K_PER_SPLIT, BLOCK_K):
                at = start + k_offsets
                activations = tl.load(
                    x + rows * IN_FEATURES + at[None, :], (rows >= 0) & (at[None, :] < IN_FEATURES), 0.0
                )
                weights = tl.load(lora_a + (first + ranks) * IN_FEATURES + at[:, None], at[:, None] < IN_FEATURES, 0.0)
                acc = tl.dot(activations, weights, acc, input_precision="ieee")
            tl.store(partials + ((rows * PARTS + part) * SPLIT_K + split) * MAX_RANK + first + ranks, acc, rows >= 0)
        block += tl.num_programs(0)
        slot = tl.load(block_table + block * BLOCK_COLUMNS + BLOCK_ROWS)


@triton.jit
def _expand(
    out, partials, x, block_table, adapter_table,
    IN_FEATURES: tl.constexpr, PARTS: tl.constexpr, SPLIT_K: tl.constexpr, MAX_RANK: tl.constexpr,
    BLOCK_N: tl.constexpr, OUT_FEATURES: tl.constexpr, ALIGNMENT: tl.constexpr,
):  # fmt: skip
    """Sums the splits in `partials`, multiplies the sum by lora_B, and adds the scaled result to `out`.

    A program handles `BLOCK_N` columns of one part, and strides over the block table. `x` is passed only to give the
    pointer type of the adapter's weights.
    """
    part = tl.program_id(1)
    ranks, outputs = tl.arange(0, RANK_BLOCK), (tl.program_id(2) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    block = tl.program_id(0)
    slot = tl.load(block_table + block * BLOCK_COLUMNS + BLOCK_ROWS)
    while slot > 0:  # slot 0 means no adapter, and an unused block has -1
        entry = adapter_table + (slot * PARTS + part) * ENTRY_COLUMNS
        rank = tl.load(entry + RANK_BLOCKS).to(tl.int32) * RANK_BLOCK
        # The width is already a multiple of `ALIGNMENT`. Dividing and multiplying proves that to the compiler, which
        # can then use vector loads and stores.
        part_width = tl.load(entry + PART_WIDTH).to(tl.int32) // ALIGNMENT * ALIGNMENT
        if tl.program_id(2) * BLOCK_N < part_width:
            rows = tl.load(block_table + block * BLOCK_COLUMNS + tl.arange(0, BLOCK_ROWS)).to(tl.int64)[:, None]
            lora_b = tl.multiple_of(tl.load(entry + ADDRESS).to(x.dtype), 16) + rank * IN_FEATURES
            row_partials = partials + (rows * PARTS + part) * SPLIT_K * MAX_RANK + ranks[None, :]
            acc = tl.full((BLOCK_ROWS, BLOCK_N), 0.0, tl.float32)
            for first in range(0, rank, RANK_BLOCK):
                activations = tl.load(row_partials + first, rows >= 0, 0.0)
                for split in tl.static_range(1, SPLIT_K):
                    activations += tl.load(row_partials + split * MAX_RANK + first, rows >= 0, 0.0)
                weights = tl.load(lora_b + (first + ranks[:, None]) * part_width + outputs, outputs < part_width, 0.0)
                acc = tl.dot(activations.to(weights.dtype), weights, acc, input_precision="ieee")
            scale = tl.load(entry + SCALE).to(tl.int32).to(tl.float32, bitcast=True)
            target = (
                out
                + rows * OUT_FEATURES
                + tl.load(entry + FIRST_OUTPUT).to(tl.int32) // ALIGNMENT * ALIGNMENT
                + outputs
            )
            inside = (rows >= 0) & (outputs < part_width)
            before = tl.load(target, inside, 0.0).to(tl.float32)
            # Several threads may hold the same element, and all of them must read it before any of them writes it.
            tl.debug_barrier()
            tl.store(target, before + acc * scale, inside)
        block += tl.num_programs(0)
        slot = tl.load(block_table + block * BLOCK_COLUMNS + BLOCK_ROWS)


def programs_for(rows: int) -> int:
    """Returns how many programs stride over the block table.

    Each program stops at the first unused block that it meets, so the table must end with this many unused blocks.
    """
    return min(rows, rows // BLOCK_ROWS.value + _SPARE_PROGRAMS)


def add_lora(
    out: torch.Tensor, x: torch.Tensor, adapter_table: torch.Tensor, part_widths: Sequence[int], blocks: LoraBlocks
) -> None:
    """Adds each row's LoRA output to `out`, which holds `x` times the base matrix.

    `part_widths` gives the out_features of each part of that matrix.
    """
    (count, in_features), parts = x.shape, len(part_widths)
    programs, max_rank = programs_for(count), padded_rank(blocks.max_rank)
    k_per_split = ceil_div(in_features, _MAX_SPLIT_K * _TILE_SIZE) * _TILE_SIZE
    split_k = ceil_div(in_features, k_per_split)
    partials = x.new_empty((count, parts, split_k, max_rank), dtype=torch.float32)
    shared = blocks.block_table, adapter_table, in_features, parts, split_k, max_rank, _TILE_SIZE
    _shrink[programs, parts, split_k](partials, x, *shared, k_per_split)
    _expand[programs, parts, ceil_div(max(part_widths), _TILE_SIZE)](
        out, partials, x, *shared, sum(part_widths), math.gcd(16, *part_widths)
    )


def padded_rank(rank: int) -> int:
    return rank + -rank % int(RANK_BLOCK.value)
