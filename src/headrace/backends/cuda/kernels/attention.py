"""Attention over pages.

A tile's rows are consecutive tokens of one sequence times the query heads that share a key head, so keys are read
once for the whole group. A *piece* is a tile and a range of its keys. A tile of several pieces is then *merged*.
A latent key is read once, in two runs: the one that is also its value, and its *tail*.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from headrace.backends.cuda.kernels.activations import tanh
from headrace.backends.cuda.kernels.rope import PAGE
from headrace.backends.ops import Heads

# A piece: first token, tokens, first position, row, first key, end of keys, partial result or -1, and how many
# of its tile's pieces come before it.
PIECE_COLUMNS = tl.constexpr(8)
# A merge: first token, tokens, first partial result, partial results. In both tables, a row of zeros is padding.
MERGE_COLUMNS = tl.constexpr(4)

LOG2_E = tl.constexpr(1.4426950408889634)
FLOOR = tl.constexpr(-1e30)  # finite, so that a row which sees no key of a piece computes no NaN


class Tile(NamedTuple):
    tokens: int
    heads: int  # of one token; all that share a key head, unless they are latent
    rows: int
    keys: int
    warps: int
    stages: int
    skips_masks: bool  # keys that every row sees get a loop of their own
    least_span: int | None  # the fewest keys that are worth a piece; None never splits
    window: int
    two_way: bool
    block: int  # as in `KvShape`
    keeps_prompts: bool  # the window hides only what was generated


class Work(NamedTuple):
    tile: Tile
    pieces: torch.Tensor
    merges: torch.Tensor
    partials: torch.Tensor  # [partial results, tile's tokens, query heads, value size]
    masses: torch.Tensor  # the same without the last axis: the log2 of each softmax's denominator
    answer_starts: torch.Tensor | None  # for each token, if the tile keeps prompts


@triton.jit
def _within(keys, oldest, kept):
    within = keys >= oldest
    if kept is not None:
        within |= keys < kept
    return within


@triton.jit
def _walk(
    sums, mass, peak, query, tail, positions, oldest, kept, keys, values, pages, start, end, scale, squeeze,
    KV: tl.constexpr, SIZE: tl.constexpr, VALUE: tl.constexpr, KEYS: tl.constexpr, WINDOW: tl.constexpr,
    MASKED: tl.constexpr,
):  # fmt: skip
    """Carry an online softmax over keys `start` to `end`. `start` is a multiple of `KEYS`.

    Slots before `oldest`, the first that any row sees, may hold anything, but for the first `kept`, which all see.
    """
    steps = tl.arange(0, KEYS)
    dims = tl.arange(0, query.shape[1])[None, :]
    in_page = (steps % PAGE * SIZE)[:, None] + dims
    for first in range(start, end, KEYS):
        if MASKED:
            present = first + steps < end
            if WINDOW:
                present &= _within(first + steps, oldest, kept)
            page = tl.load(pages + first // PAGE + steps // PAGE, present, 0)
        else:
            present = tl.full((KEYS,), 1, tl.int1)
            page = tl.load(pages + first // PAGE + steps // PAGE)
        inside = present[:, None] & (dims < VALUE)
        at = (page.to(tl.int64) * (KV * PAGE * SIZE))[:, None] + in_page
        block = tl.load(keys + at, inside, 0.0)
        scores = tl.dot(query, tl.trans(block))
        if tail is not None:
            rest = VALUE + tl.arange(0, tail.shape[1])[None, :]
            tails = keys + (page.to(tl.int64) * (PAGE * SIZE) + steps % PAGE * SIZE)[:, None] + rest
            scores = tl.dot(tail, tl.trans(tl.load(tails, present[:, None] & (rest < SIZE), 0.0)), scores)
        if squeeze is not None:
            scores = tanh(scores * squeeze)
        if MASKED:
            seen = (first + steps)[None, :] <= positions[:, None]
            if WINDOW:
                seen &= _within((first + steps)[None, :], positions[:, None] - WINDOW + 1, kept)
            scores = tl.where(seen, scores, -float("inf"))
        # Each fused multiply-add is spelled out, so that the compiler cannot round one row unlike another.
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(tl.fma(scores, scale, -new_peak[:, None]))
        decay = tl.exp2(peak - new_peak)
        mass = tl.fma(mass, decay, tl.sum(weights, 1))
        if tail is None:
            block = tl.load(values + at, inside, 0.0)
        sums = tl.dot(weights.to(query.dtype), block, sums * decay[:, None])
        peak = new_peak
    return sums, mass, peak


@triton.jit(do_not_specialize=["table_width"])
def _attend(
    out, partials, masses, queries, keys, values, pieces, page_tables, table_width, scale, squeeze, sinks,
    answer_starts,
    QUERY: tl.constexpr, KV: tl.constexpr, SIZE: tl.constexpr, VALUE: tl.constexpr,
    BLOCK: tl.constexpr, TAIL_BLOCK: tl.constexpr,
    TOKENS: tl.constexpr, HEADS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    SKIPS_MASKS: tl.constexpr, WINDOW: tl.constexpr, TWO_WAY: tl.constexpr, REACH: tl.constexpr,
):  # fmt: skip
    """A score is `scale` times a product, or with `squeeze`, `scale * tanh(product * squeeze)`."""
    first_head = tl.program_id(0) % (QUERY // HEADS) * HEADS
    piece = pieces + tl.program_id(0) // (QUERY // HEADS) * PIECE_COLUMNS
    first_token = tl.load(piece).to(tl.int64)
    count = tl.load(piece + 1)
    position = tl.load(piece + 2)
    pages = page_tables + tl.load(piece + 3).to(tl.int64) * table_width
    start = tl.load(piece + 4)
    end = tl.load(piece + 5)
    partial = tl.load(piece + 6).to(tl.int64)
    if count == 0:
        return

    tokens = tl.arange(0, ROWS) // HEADS
    heads = tokens * QUERY + first_head + tl.arange(0, ROWS) % HEADS
    dims = tl.arange(0, BLOCK)[None, :]
    inside = (tokens < count)[:, None] & (dims < VALUE)
    queries += first_token * (QUERY * SIZE) + heads[:, None] * SIZE
    query = tl.load(queries + dims, inside, 0.0)
    tail = None
    if VALUE < SIZE:
        rest = VALUE + tl.arange(0, TAIL_BLOCK)[None, :]
        tail = tl.load(queries + rest, (tokens < count)[:, None] & (rest < SIZE), 0.0)
    keys += first_head // (QUERY // KV) * (PAGE * SIZE)
    values += first_head // (QUERY // KV) * (PAGE * SIZE)
    positions, oldest = position + tokens, position - WINDOW + 1
    if TWO_WAY:
        position = end - 1
        positions = position + tl.full((ROWS,), 0, tl.int32)
    if REACH > 1:
        positions = tl.minimum((positions // REACH + 1) * REACH, end) - 1
    scale *= LOG2_E

    sums = tl.full((ROWS, BLOCK), 0.0, tl.float32)
    mass = tl.full((ROWS,), 0.0, tl.float32)
    peak = tl.full((ROWS,), FLOOR, tl.float32)
    if sinks is not None:
        opens = tl.load(piece + 7) == 0
        mass = tl.where(opens, 1.0, mass)
        peak = tl.where(opens, tl.maximum(tl.load(sinks + heads % QUERY) * LOG2_E, FLOOR), peak)
    kept = None
    if answer_starts is not None:
        kept = tl.load(answer_starts + first_token)
        whole = start
        if SKIPS_MASKS:
            whole = tl.maximum(start, tl.minimum(tl.minimum(end, kept), position + 1) // KEYS * KEYS)
            sums, mass, peak = _walk(
                sums, mass, peak, query, tail, positions, oldest, kept, keys, values, pages, start, whole,
                scale, squeeze, KV, SIZE, VALUE, KEYS, WINDOW, False,
            )  # fmt: skip
        past = tl.maximum(whole, (tl.minimum(end, kept) + KEYS - 1) // KEYS * KEYS)
        sums, mass, peak = _walk(
            sums, mass, peak, query, tail, positions, oldest, kept, keys, values, pages, whole, tl.minimum(past, end),
            scale, squeeze, KV, SIZE, VALUE, KEYS, WINDOW, True,
        )  # fmt: skip
        start = tl.maximum(past, tl.maximum(oldest, 0) // KEYS * KEYS)
    elif SKIPS_MASKS:
        if WINDOW:
            shared = tl.maximum(start, (tl.maximum(oldest + count - 1, 0) + KEYS - 1) // KEYS * KEYS)
            sums, mass, peak = _walk(
                sums, mass, peak, query, tail, positions, oldest, kept, keys, values, pages, start,
                tl.minimum(shared, end), scale, squeeze, KV, SIZE, VALUE, KEYS, WINDOW, True,
            )  # fmt: skip
            start = shared
        seen = tl.maximum(start, tl.minimum(end, position + 1) // KEYS * KEYS)
        sums, mass, peak = _walk(
            sums, mass, peak, query, tail, positions, oldest, kept, keys, values, pages, start, seen,
            scale, squeeze, KV, SIZE, VALUE, KEYS, WINDOW, False,
        )  # fmt: skip
        start = seen
    sums, mass, peak = _walk(
        sums, mass, peak, query, tail, positions, oldest, kept, keys, values, pages, start, end,
        scale, squeeze, KV, SIZE, VALUE, KEYS, WINDOW, True,
    )  # fmt: skip

    mass = tl.where(mass == 0, 1.0, mass)
    sums *= (1 / mass)[:, None]
    at = heads[:, None] * VALUE + dims
    if partial < 0:
        tl.store(out + first_token * (QUERY * VALUE) + at, sums, inside)
    else:
        tl.store(partials + partial * (TOKENS * QUERY * VALUE) + at, sums, inside)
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


def padded_size(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


def attend(
    out: torch.Tensor,
    queries: torch.Tensor,
    pool: tuple[torch.Tensor, torch.Tensor],
    page_tables: torch.Tensor,
    work: Work,
    heads: Heads,
    scale: float,
    cap: float | None = None,
    sinks: torch.Tensor | None = None,
) -> None:
    """Fill the rows of `out` that `work` covers. `scale` and `cap` are positive."""
    tile, size, block = work.tile, heads.value_size, padded_size(heads.value_size)
    _attend[(work.pieces.shape[0] * (heads.query // tile.heads),)](
        out, work.partials, work.masses, queries, *pool, work.pieces, page_tables, page_tables.shape[1],
        float(cap or scale), scale / cap if cap else None, sinks, work.answer_starts,
        heads.query, heads.kv, heads.size, size, block, padded_size(heads.size - size),
        tile.tokens, tile.heads, tile.rows, tile.keys, tile.skips_masks, tile.window, tile.two_way, tile.block,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if merges := work.merges.shape[0]:
        _merge[tile.tokens * heads.query, merges](
            out, work.partials, work.masses, work.merges, heads.query, size, block, tile.tokens, 32, num_stages=1
        )
