"""Finds the rank of the last token that top-k or top-p keeps, without a sort.

The search fixes the logit's bits four at a time. At each level, every chunk tallies its tokens that match so far, by
their next digit: their number for top-k, their weight for top-p. After the first levels most chunks have no such
token, and read no logits. What is left at the end are equal logits, which go by id.
"""

import torch
import triton
import triton.language as tl

from headrace.backends.cuda.kernels.scores import (
    ID_BITS,
    PEAK,
    TOP_P,
    Scores,
    locate,
    rank_of,
    read_logits,
    read_setting,
    read_sharpness,
    read_summaries,
    share_of,
    weight_of,
)

DIGIT_BITS = tl.constexpr(4)
DIGITS = tl.constexpr(16)
LEVELS = tl.constexpr(8)


@triton.jit
def _descend(tallies, trail, row, level, goal, BY_WEIGHT: tl.constexpr, CHUNKS: tl.constexpr, BLOCK: tl.constexpr):
    """From the level before: the digits so far, how much is wanted of the tokens that match, and each chunk's part."""
    before = row * LEVELS + level - 1
    chunks = tl.arange(0, BLOCK)[:, None]
    digits = tl.arange(0, DIGITS)[None, :]
    tally = tl.load(tallies + (before * CHUNKS + chunks) * DIGITS + digits, chunks < CHUNKS, 0)
    totals = tl.sum(tally, 0)
    if BY_WEIGHT:
        goal = tl.ceil(goal * tl.sum(totals).to(tl.float64))
    prefix = tl.load(trail + 2 * before, level > 1, 0)
    wanted = tl.where(level > 1, tl.load(trail + 2 * before + 1, level > 1, 0), goal.to(tl.int64))
    digit, wanted = locate(totals, wanted)
    return prefix * DIGITS + digit, wanted, tl.sum(tl.where(digits == digit, tally, 0), 1)


@triton.jit
def _amounts(x, matching, peak, sharpness, BY_WEIGHT: tl.constexpr):
    return tl.where(matching, weight_of(share_of(x, peak, sharpness)), 0) if BY_WEIGHT else matching.to(tl.int32)


@triton.jit(do_not_specialize=["column", "level"])
def _tally(
    logits, settings, summaries, cutoffs, tallies, trail, column, level, BY_WEIGHT: tl.constexpr,
    VOCABULARY: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr, BLOCK_CHUNKS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    chunk = tl.program_id(1)
    goal = read_setting(settings, row, column)
    if goal == 0:
        return
    here = row * LEVELS + level
    prefix = tl.full((), 0, tl.int64)
    part = tl.full((), 1, tl.int64)
    if level > 0:
        prefix, wanted, parts = _descend(tallies, trail, row, level, goal, BY_WEIGHT, CHUNKS, BLOCK_CHUNKS)
        part = tl.sum(tl.where(tl.arange(0, BLOCK_CHUNKS) == chunk, parts, 0))
        tl.store(trail + 2 * here, prefix, chunk == 0)
        tl.store(trail + 2 * here + 1, wanted, chunk == 0)
    digits = tl.arange(0, DIGITS)
    tally = tl.full((DIGITS,), 0, tl.int64)
    if part > 0:
        ids = chunk * CHUNK + tl.arange(0, CHUNK)
        x = read_logits(logits, row, ids, VOCABULARY)
        ranks = rank_of(x, ids)
        known = ranks >> (ID_BITS + (LEVELS - 1 - level) * DIGIT_BITS)
        matching = (known >> DIGIT_BITS == prefix) & (ranks <= tl.load(cutoffs + row))
        next_digits = (known & (DIGITS - 1)).to(tl.int32)
        peak = tl.max(read_summaries(summaries, row, PEAK, CHUNKS, BLOCK_CHUNKS))
        amounts = _amounts(x, matching, peak, read_sharpness(settings, row), BY_WEIGHT)
        for digit in tl.static_range(DIGITS):
            tally = tl.where(digits == digit, tl.sum(tl.where(next_digits == digit, amounts, 0)), tally)
    tl.store(tallies + (here * CHUNKS + chunk) * DIGITS + digits, tally)


@triton.jit(do_not_specialize=["column"])
def _break_ties(
    logits, settings, summaries, cutoffs, tallies, trail, column, BY_WEIGHT: tl.constexpr,
    VOCABULARY: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr, BLOCK_CHUNKS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    goal = read_setting(settings, row, column)
    if goal == 0:
        return
    order, wanted, parts = _descend(tallies, trail, row, LEVELS, goal, BY_WEIGHT, CHUNKS, BLOCK_CHUNKS)
    chunk, wanted = locate(parts, wanted)
    ids = chunk * CHUNK + tl.arange(0, CHUNK)
    x = read_logits(logits, row, ids, VOCABULARY)
    peak = tl.max(read_summaries(summaries, row, PEAK, CHUNKS, BLOCK_CHUNKS))
    amounts = _amounts(x, rank_of(x, ids) >> ID_BITS == order, peak, read_sharpness(settings, row), BY_WEIGHT)
    index, _ = locate(amounts, wanted)
    tl.store(cutoffs + row, (order << ID_BITS) | (chunk * CHUNK + index))


def tighten(scores: Scores, cutoffs: torch.Tensor, column: int) -> None:
    """Lower `cutoffs` to what the setting in `column` keeps of the tokens within them."""
    count, chunks = scores.grid
    tallies = cutoffs.new_empty((count, LEVELS.value, chunks, DIGITS.value))
    trail = cutoffs.new_empty((count, LEVELS.value, 2))
    search, constants = (*scores, cutoffs, tallies, trail, column), (column == TOP_P.value, *scores.sizes)
    for level in range(LEVELS.value):
        _tally[scores.grid](*search, level, *constants, num_warps=4)
    _break_ties[(count,)](*search, *constants, num_warps=8)
