"""Chooses each readout's token, and lists its likeliest ones."""

import torch
import triton
import triton.language as tl

from headrace.backends.backend import NO_TOKEN
from headrace.backends.cuda.kernels.scores import (
    BEST,
    GIVEN,
    LISTED,
    MASS,
    MIN_P,
    PEAK,
    ROW,
    TEMPERATURE,
    UNIFORM,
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

NONE = tl.constexpr(NO_TOKEN)
# A choice, in float32: the token, its logit, the largest logit, and the sum of all probabilities relative to that one.
CHOICE_COLUMNS = tl.constexpr(4)


@triton.jit
def _kept_weights(logits, settings, cutoffs, row, ids, peak, VOCABULARY: tl.constexpr):
    x = read_logits(logits, row, ids, VOCABULARY)
    share = share_of(x, peak, read_sharpness(settings, row))
    kept = (rank_of(x, ids) <= tl.load(cutoffs + row)) & (share >= read_setting(settings, row, MIN_P).to(tl.float32))
    return tl.where(kept, weight_of(share), 0)


@triton.jit
def _weigh(
    logits, settings, summaries, cutoffs, weights,
    VOCABULARY: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr, BLOCK_CHUNKS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    if read_setting(settings, row, TEMPERATURE) == 0:
        return
    ids = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    peak = tl.max(read_summaries(summaries, row, PEAK, CHUNKS, BLOCK_CHUNKS))
    total = tl.sum(_kept_weights(logits, settings, cutoffs, row, ids, peak, VOCABULARY))
    tl.store(weights + row * CHUNKS + tl.program_id(1), total)


@triton.jit
def _choose(
    logits, settings, summaries, cutoffs, weights, choices, drawn,
    VOCABULARY: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr, BLOCK_CHUNKS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    chunks = tl.arange(0, BLOCK_CHUNKS)
    peaks = read_summaries(summaries, row, PEAK, CHUNKS, BLOCK_CHUNKS)
    peak = tl.max(peaks)
    given = read_setting(settings, row, GIVEN).to(tl.int32)
    if tl.abs(peak) == float("inf"):
        token = tl.full((), NONE, tl.int32)
    elif given >= 0:
        token = given
    elif read_setting(settings, row, TEMPERATURE) == 0:
        bests = read_summaries(summaries, row, BEST, CHUNKS, BLOCK_CHUNKS)
        token = tl.min(tl.where(peaks == peak, bests, float("inf"))).to(tl.int32)
    else:
        parts = tl.load(weights + row * CHUNKS + chunks, chunks < CHUNKS, 0)
        point = read_setting(settings, row, UNIFORM) * tl.sum(parts).to(tl.float64)
        chunk, wanted = locate(parts, point.to(tl.int64) + 1)
        ids = chunk * CHUNK + tl.arange(0, CHUNK)
        index, _ = locate(_kept_weights(logits, settings, cutoffs, row, ids, peak, VOCABULARY), wanted)
        token = chunk * CHUNK + index
    masses = tl.maximum(read_summaries(summaries, row, MASS, CHUNKS, BLOCK_CHUNKS), 0.0)
    choice = choices + row * CHOICE_COLUMNS
    tl.store(choice, token.to(tl.float32))
    tl.store(choice + 1, read_logits(logits, row, tl.maximum(token, 0), VOCABULARY))
    tl.store(choice + 2, peak)
    tl.store(choice + 3, tl.sum(masses * share_of(peaks, peak, read_sharpness(settings, row))))
    owner = read_setting(settings, row, ROW).to(tl.int32)
    tl.store(drawn + owner, token, (given < 0) & (owner >= 0))


def choose(scores: Scores, cutoffs: torch.Tensor, drawn: torch.Tensor, all_greedy: bool) -> torch.Tensor:
    """A draw walks the kept tokens by rising id. Its token also goes to `drawn`, unless its row is -1."""
    count = scores.grid[0]
    weights = cutoffs.new_empty(scores.grid)
    choices = scores.logits.new_empty((count, CHOICE_COLUMNS.value))
    if not all_greedy:
        _weigh[scores.grid](*scores, cutoffs, weights, *scores.sizes, num_warps=8)
    _choose[(count,)](*scores, cutoffs, weights, choices, drawn, *scores.sizes, num_warps=8)
    return choices


@triton.jit(do_not_specialize=["width"])
def _list(logits, settings, cutoffs, lists, lengths, width, VOCABULARY: tl.constexpr, CHUNK: tl.constexpr):
    row = tl.program_id(0)
    if read_setting(settings, row, LISTED) == 0:
        return
    ids = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    x = read_logits(logits, row, ids, VOCABULARY)
    kept = rank_of(x, ids) <= tl.load(cutoffs + row)
    count = tl.sum(kept.to(tl.int32))
    if count > 0:
        places = tl.atomic_add(lengths + row, count) + tl.cumsum(kept.to(tl.int32)) - 1
        entries = lists + (row * width + places) * 2
        tl.store(entries, ids.to(tl.float32), kept & (places < width))
        tl.store(entries + 1, x, kept & (places < width))


def list_within(scores: Scores, cutoffs: torch.Tensor, width: int) -> torch.Tensor:
    """For each readout that lists any, the tokens within its cutoff and their logits, in no order."""
    count = scores.grid[0]
    lists = scores.logits.new_empty((count, width, 2))
    lengths = cutoffs.new_zeros(count, dtype=torch.int32)
    _list[scores.grid](scores.logits, scores.settings, cutoffs, lists, lengths, width, *scores.sizes[:2], num_warps=8)
    return lists
