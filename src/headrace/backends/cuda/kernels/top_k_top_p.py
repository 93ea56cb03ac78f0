"""Finds the rank of the last token that top-k or top-p keeps, by radix select instead of a sort.

`sampling_common` defines chunk, weight, rank and cutoff. The search determines the 32 bits of that token's logit from
the top down, one 4-bit digit at each of eight levels. At each level, every chunk builds a histogram over the next digit
of its tokens that match the digits found so far. The histogram holds *amounts*: numbers of tokens for top-k, and sums
of their weights for top-p. After the first levels most chunks have no such token, and read no logits. The tokens left
at the end have equal logits, and the lowest ids win.
"""

import torch
import triton
import triton.language as tl

from headrace.backends.cuda.kernels.sampling_common import (
    ID_BITS,
    MAX_LOGIT,
    TOP_P,
    SamplingInputs,
    rank_of,
    read_inverse_temperature,
    read_logits,
    read_setting,
    read_summaries,
    relative_probability,
    search_cumsum,
    weight_of,
)

DIGIT_BITS = tl.constexpr(4)
DIGITS = tl.constexpr(16)
LEVELS = tl.constexpr(8)


@triton.jit
def _pick_digit(
    histograms, progress, row, level, threshold, BY_WEIGHT: tl.constexpr, CHUNKS: tl.constexpr, BLOCK: tl.constexpr
):
    """Picks a digit from the previous level's histograms.

    Returns the digits so far, the amount still wanted from the tokens that match them, and each chunk's amount.
    """
    before = row * LEVELS + level - 1
    chunks = tl.arange(0, BLOCK)[:, None]
    digits = tl.arange(0, DIGITS)[None, :]
    histogram = tl.load(histograms + (before * CHUNKS + chunks) * DIGITS + digits, chunks < CHUNKS, 0)
    totals = tl.sum(histogram, 0)
    if BY_WEIGHT:
        threshold = tl.ceil(threshold * tl.sum(totals).to(tl.float64))
    prefix = tl.load(progress + 2 * before, level > 1, 0)
    wanted = tl.where(level > 1, tl.load(progress + 2 * before + 1, level > 1, 0), threshold.to(tl.int64))
    digit, wanted = search_cumsum(totals, wanted)
    return prefix * DIGITS + digit, wanted, tl.sum(tl.where(digits == digit, histogram, 0), 1)


@triton.jit
def _amounts(x, matching, max_logit, inverse_temperature, BY_WEIGHT: tl.constexpr):
    """Returns what each matching token adds to a histogram: its weight for top-p, or 1 for top-k."""
    return (
        tl.where(matching, weight_of(relative_probability(x, max_logit, inverse_temperature)), 0)
        if BY_WEIGHT
        else matching.to(tl.int32)
    )


@triton.jit(do_not_specialize=["column", "level"])
def _histogram(
    logits, settings, summaries, cutoffs, histograms, progress, column, level, BY_WEIGHT: tl.constexpr,
    VOCAB_SIZE: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr, BLOCK_CHUNKS: tl.constexpr,
):  # fmt: skip
    """Runs one level of the search for one chunk. `progress` passes the digits found so far to the next level."""
    row = tl.program_id(0)
    chunk = tl.program_id(1)
    threshold = read_setting(settings, row, column)
    if threshold == 0:
        return
    here = row * LEVELS + level
    prefix = tl.full((), 0, tl.int64)
    chunk_amount = tl.full((), 1, tl.int64)
    if level > 0:
        prefix, wanted, chunk_amounts = _pick_digit(
            histograms, progress, row, level, threshold, BY_WEIGHT, CHUNKS, BLOCK_CHUNKS
        )
        chunk_amount = tl.sum(tl.where(tl.arange(0, BLOCK_CHUNKS) == chunk, chunk_amounts, 0))
        tl.store(progress + 2 * here, prefix, chunk == 0)
        tl.store(progress + 2 * here + 1, wanted, chunk == 0)
    digits = tl.arange(0, DIGITS)
    histogram = tl.full((DIGITS,), 0, tl.int64)
    if chunk_amount > 0:
        ids = chunk * CHUNK + tl.arange(0, CHUNK)
        x = read_logits(logits, row, ids, VOCAB_SIZE)
        ranks = rank_of(x, ids)
        known = ranks >> (ID_BITS + (LEVELS - 1 - level) * DIGIT_BITS)
        matching = (known >> DIGIT_BITS == prefix) & (ranks <= tl.load(cutoffs + row))
        next_digits = (known & (DIGITS - 1)).to(tl.int32)
        max_logit = tl.max(read_summaries(summaries, row, MAX_LOGIT, CHUNKS, BLOCK_CHUNKS))
        amounts = _amounts(x, matching, max_logit, read_inverse_temperature(settings, row), BY_WEIGHT)
        for digit in tl.static_range(DIGITS):
            histogram = tl.where(digits == digit, tl.sum(tl.where(next_digits == digit, amounts, 0)), histogram)
    tl.store(histograms + (here * CHUNKS + chunk) * DIGITS + digits, histogram)


@triton.jit(do_not_specialize=["column"])
def _break_ties(
    logits, settings, summaries, cutoffs, histograms, progress, column, BY_WEIGHT: tl.constexpr,
    VOCAB_SIZE: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr, BLOCK_CHUNKS: tl.constexpr,
):  # fmt: skip
    """Picks the last digit, finds the last kept token among those with that exact logit, and stores its rank."""
    row = tl.program_id(0)
    threshold = read_setting(settings, row, column)
    if threshold == 0:
        return
    order, wanted, chunk_amounts = _pick_digit(
        histograms, progress, row, LEVELS, threshold, BY_WEIGHT, CHUNKS, BLOCK_CHUNKS
    )
    chunk, wanted = search_cumsum(chunk_amounts, wanted)
    ids = chunk * CHUNK + tl.arange(0, CHUNK)
    x = read_logits(logits, row, ids, VOCAB_SIZE)
    max_logit = tl.max(read_summaries(summaries, row, MAX_LOGIT, CHUNKS, BLOCK_CHUNKS))
    amounts = _amounts(
        x, rank_of(x, ids) >> ID_BITS == order, max_logit, read_inverse_temperature(settings, row), BY_WEIGHT
    )
    index, _ = search_cumsum(amounts, wanted)
    tl.store(cutoffs + row, (order << ID_BITS) | (chunk * CHUNK + index))


def apply_filter(inputs: SamplingInputs, cutoffs: torch.Tensor, column: int) -> None:
    """Lowers `cutoffs` in place, by applying the filter in settings column `column` to the tokens within them."""
    count, chunks = inputs.grid
    histograms = cutoffs.new_empty((count, LEVELS.value, chunks, DIGITS.value))
    progress = cutoffs.new_empty((count, LEVELS.value, 2))
    search, constants = (*inputs, cutoffs, histograms, progress, column), (column == TOP_P.value, *inputs.sizes)
    for level in range(LEVELS.value):
        _histogram[inputs.grid](*search, level, *constants, num_warps=4)
    _break_ties[(count,)](*search, *constants, num_warps=8)
