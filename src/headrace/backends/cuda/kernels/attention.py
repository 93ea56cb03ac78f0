"""Causal attention over pages.

A tile's rows are consecutive tokens of one sequence times the query heads that share a key head, so keys are read
once for the whole group. A *piece* is a tile and a range of its keys. A tile of several pieces is then *merged*.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from headrace.backends.cuda.kernels.rope import PAGE
from headrace.backends.ops import Heads

# A piece: first token, tokens, first position, row, first key, end of keys, partial result or -1, and a spare.
PIECE_COLUMNS = tl.constexpr(8)
# A merge: first token, tokens, first partial result, partial results. In both tables, a row of zeros is padding.
MERGE_COLUMNS = tl.constexpr(4)

LOG2_E = tl.constexpr(1.4426950408889634)
FLOOR = tl.constexpr(-1e30)  # finite, so that a row which sees no key of a piece computes no NaN


class Tile(NamedTuple):
    tokens: int
    rows: int
    keys: int
    warps: int
    stages: int
    skips_masks: bool  # keys that every row sees get a loop of their own
    least_span: int | None  # the fewest keys that are worth a piece; None never splits


class Work(NamedTuple):
    tile: Tile
    pieces: torch.Tensor
    merges: torch.Tensor
    partials: torch.Tensor  # [partial results, tile's tokens, query heads, head size]
    masses: torch.Tensor  # the same without the last axis: the log2 of each softmax's denominator


@triton.jit
def _walk(
    sums, mass, peak, query, positions, keys, values, pages, start, end, scale,
    KV: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Carry an online softmax over keys `start` to `end`. `start` is a multiple of `KEYS`."""
    steps = tl.arange(0, KEYS)
    dims = tl.arange(0, BLOCK)[None, :]
    in_page = (steps % PAGE * SIZE)[:, None] + dims
    for first in range(start, end, KEYS):
        if MASKED:
            page = tl.load(pages + first // PAGE + steps // PAGE, first + steps < end, 0)
            inside = (first + steps < end)[:, None] & (dims < SIZE)
        else:
            page = tl.load(pages + first // PAGE + steps // PAGE)
            inside = dims < SIZE
        at = (page.to(tl.int64) * (KV * PAGE * SIZE))[:, None] + in_page
        scores = tl.dot(query, tl.trans(tl.load(keys + at, inside, 0.0)))
        if MASKED:
            scores = tl.where((first + steps)[None, :] <= positions[:, None], scores, -float("inf"))
        # Each fused multiply-add is spelled out, so that the compiler cannot round one row unlike another.
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(tl.fma(scores, scale, -new_peak[:, None]))
        decay = tl.exp2(peak - new_peak)
        mass = tl.fma(mass, decay, tl.sum(weights, 1))
        sums = tl.dot(weights.to(query.dtype), tl.load(values + at, inside, 0.0), sums * decay[:, None])
        peak = new_peak
    return sums, mass, peak


@triton.jit(do_not_specialize=["table_width"])
def _attend(
    out, partials, masses, queries, keys, values, pieces, page_tables, table_width, scale,
    QUERY: tl.constexpr, KV: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, SKIPS_MASKS: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = QUERY // KV
    kv_head = tl.program_id(0) % KV
    piece = pieces + tl.program_id(0) // KV * PIECE_COLUMNS
    first_token = tl.load(piece).to(tl.int64)
    count = tl.load(piece + 1)
    position = tl.load(piece + 2)
    pages = page_tables + tl.load(piece + 3).to(tl.int64) * table_width
    start = tl.load(piece + 4)
    end = tl.load(piece + 5)
    partial = tl.load(piece + 6).to(tl.int64)
    if count == 0:
        return

    tokens = tl.arange(0, ROWS) // GROUP
    heads = tokens * QUERY + kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    dims = tl.arange(0, BLOCK)[None, :]
    inside = (tokens < count)[:, None] & (dims < SIZE)
    at = heads[:, None] * SIZE + dims
    query = tl.load(queries + first_token * (QUERY * SIZE) + at, inside, 0.0)
    keys += kv_head * (PAGE * SIZE)
    values += kv_head * (PAGE * SIZE)
    positions = position + tokens
    scale *= LOG2_E

    sums = tl.full((ROWS, BLOCK), 0.0, tl.float32)
    mass = tl.full((ROWS,), 0.0, tl.float32)
    peak = tl.full((ROWS,), FLOOR, tl.float32)
    if SKIPS_MASKS:
        seen = tl.maximum(start, tl.minimum(end, position + 1) // KEYS * KEYS)
        sums, mass, peak = _walk(
            sums, mass, peak, query, positions, keys, values, pages, start, seen, scale, KV, SIZE, BLOCK, KEYS, False
        )
        start = seen
    sums, mass, peak = _walk(
        sums, mass, peak, query, positions, keys, values, pages, start, end, scale, KV, SIZE, BLOCK, KEYS, True
    )

    mass = tl.where(mass == 0, 1.0, mass)
    sums *= (1 / mass)[:, None]
    if partial < 0:
        tl.store(out + first_token * (QUERY * SIZE) + at, sums, inside)
    else:
        tl.store(partials + partial * (TOKENS * QUERY * SIZE) + at, sums, inside)
        tl.store(masses + partial * (TOKENS * QUERY) + heads, peak + tl.log2(mass), tokens < count)


@triton.jit
def _merge(
    out, partials, masses, merges,
    QUERY: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, TOKENS: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """A program takes one head of one token."""
    head = tl.program_id(0)
    merge = merges + tl.program_id(1) * MERGE_COLUMNS
    first_token = tl.load(merge).to(tl.int64)
    count = tl.load(merge + 1)
    start = tl.load(merge + 2)
    end = start + tl.load(merge + 3)
    if head >= count * QUERY:
        return
    dims = tl.arange(0, BLOCK)
    sums = tl.full((BLOCK,), 0.0, tl.float32)
    mass = tl.full((), 0.0, tl.float32)
    peak = tl.full((), FLOOR, tl.float32)
    for first in range(start, end, PARTS):
        parts = first + tl.arange(0, PARTS)
        at = parts.to(tl.int64) * (TOKENS * QUERY) + head
        logs = tl.load(masses + at, parts < end, -float("inf"))
        results = tl.load(partials + at[:, None] * SIZE + dims, (parts < end)[:, None] & (dims < SIZE), 0.0)
        new_peak = tl.maximum(peak, tl.max(logs))
        weights = tl.exp2(logs - new_peak)
        decay = tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights)
        sums = sums * decay + tl.sum(results * weights[:, None], 0)
        peak = new_peak
    tl.store(out + (first_token * QUERY + head) * SIZE + dims, sums / mass, dims < SIZE)


def padded_size(heads: Heads) -> int:
    return max(16, 1 << (heads.size - 1).bit_length())


def attend(
    out: torch.Tensor,
    queries: torch.Tensor,
    pool: tuple[torch.Tensor, torch.Tensor],
    page_tables: torch.Tensor,
    work: Work,
    heads: Heads,
    scale: float,
) -> None:
    """Fill the rows of `out` that `work` covers. `scale` is positive."""
    tile, block = work.tile, padded_size(heads)
    _attend[(work.pieces.shape[0] * heads.kv,)](
        out, work.partials, work.masses, queries, *pool, work.pieces, page_tables, page_tables.shape[1], float(scale),
        heads.query, heads.kv, heads.size, block, tile.tokens, tile.rows, tile.keys, tile.skips_masks,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if merges := work.merges.shape[0]:
        _merge[tile.tokens * heads.query, merges](
            out, work.partials, work.masses, work.merges, heads.query, heads.size, block, tile.tokens, 32, num_stages=1
        )
