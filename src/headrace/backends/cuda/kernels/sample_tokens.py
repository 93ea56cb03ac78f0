"""Samples a token for each logits request, and collects its top logprobs.

`sampling_common` defines the terms: a chunk of the vocabulary, a token's weight and rank, and a row's cutoff.
"""

import torch
import triton
import triton.language as tl

from headrace.backends.backend import NO_TOKEN
from headrace.backends.cuda.kernels.sampling_common import (
    ARGMAX,
    BATCH_SLOT,
    EXP_SUM,
    GIVEN_TOKEN,
    MAX_LOGIT,
    MIN_P,
    TEMPERATURE,
    TOP_LOGPROBS,
    UNIFORM,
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

NONE = tl.constexpr(NO_TOKEN)
# The columns of a result, in float32: the token, its logit, the largest logit, and the softmax denominator relative to
# the largest logit.
RESULT_COLUMNS = tl.constexpr(4)


@triton.jit
def _kept_weights(logits, settings, cutoffs, row, ids, max_logit, VOCAB_SIZE: tl.constexpr):
    """Returns the weight of each token, or zero if the row's cutoff or its min-p excludes the token."""
    x = read_logits(logits, row, ids, VOCAB_SIZE)
    probability = relative_probability(x, max_logit, read_inverse_temperature(settings, row))
    kept = (rank_of(x, ids) <= tl.load(cutoffs + row)) & (
        probability >= read_setting(settings, row, MIN_P).to(tl.float32)
    )
    return tl.where(kept, weight_of(probability), 0)


@triton.jit
def _sum_chunk_weights(
    logits, settings, summaries, cutoffs, weights,
    VOCAB_SIZE: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr, BLOCK_CHUNKS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    if read_setting(settings, row, TEMPERATURE) == 0:
        return
    ids = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    max_logit = tl.max(read_summaries(summaries, row, MAX_LOGIT, CHUNKS, BLOCK_CHUNKS))
    total = tl.sum(_kept_weights(logits, settings, cutoffs, row, ids, max_logit, VOCAB_SIZE))
    tl.store(weights + row * CHUNKS + tl.program_id(1), total)


@triton.jit
def _sample(
    logits, settings, summaries, cutoffs, weights, results, last_tokens,
    VOCAB_SIZE: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr, BLOCK_CHUNKS: tl.constexpr,
):  # fmt: skip
    """Chooses one row's token. Random sampling searches first the chunks' total weights, and then one chunk."""
    row = tl.program_id(0)
    chunks = tl.arange(0, BLOCK_CHUNKS)
    chunk_maxes = read_summaries(summaries, row, MAX_LOGIT, CHUNKS, BLOCK_CHUNKS)
    max_logit = tl.max(chunk_maxes)
    given = read_setting(settings, row, GIVEN_TOKEN).to(tl.int32)
    if tl.abs(max_logit) == float("inf"):
        token = tl.full((), NONE, tl.int32)
    elif given >= 0:
        token = given
    elif read_setting(settings, row, TEMPERATURE) == 0:
        argmaxes = read_summaries(summaries, row, ARGMAX, CHUNKS, BLOCK_CHUNKS)
        token = tl.min(tl.where(chunk_maxes == max_logit, argmaxes, float("inf"))).to(tl.int32)
    else:
        chunk_weights = tl.load(weights + row * CHUNKS + chunks, chunks < CHUNKS, 0)
        point = read_setting(settings, row, UNIFORM) * tl.sum(chunk_weights).to(tl.float64)
        chunk, wanted = search_cumsum(chunk_weights, point.to(tl.int64) + 1)
        ids = chunk * CHUNK + tl.arange(0, CHUNK)
        index, _ = search_cumsum(_kept_weights(logits, settings, cutoffs, row, ids, max_logit, VOCAB_SIZE), wanted)
        token = chunk * CHUNK + index
    exp_sums = tl.maximum(read_summaries(summaries, row, EXP_SUM, CHUNKS, BLOCK_CHUNKS), 0.0)
    result = results + row * RESULT_COLUMNS
    tl.store(result, token.to(tl.float32))
    tl.store(result + 1, read_logits(logits, row, tl.maximum(token, 0), VOCAB_SIZE))
    tl.store(result + 2, max_logit)
    tl.store(
        result + 3,
        tl.sum(exp_sums * relative_probability(chunk_maxes, max_logit, read_inverse_temperature(settings, row))),
    )
    batch_slot = read_setting(settings, row, BATCH_SLOT).to(tl.int32)
    tl.store(last_tokens + batch_slot, token, (given < 0) & (batch_slot >= 0))


def sample(inputs: SamplingInputs, cutoffs: torch.Tensor, last_tokens: torch.Tensor, all_greedy: bool) -> torch.Tensor:
    """Samples by inverse CDF over the kept tokens in id order, and returns a result row for each logits request.

    Each token is also stored in `last_tokens`, unless its batch slot is -1.
    """
    count = inputs.grid[0]
    weights = cutoffs.new_empty(inputs.grid)
    results = inputs.logits.new_empty((count, RESULT_COLUMNS.value))
    if not all_greedy:
        _sum_chunk_weights[inputs.grid](*inputs, cutoffs, weights, *inputs.sizes, num_warps=8)
    _sample[(count,)](*inputs, cutoffs, weights, results, last_tokens, *inputs.sizes, num_warps=8)
    return results


@triton.jit(do_not_specialize=["width"])
def _collect_top(logits, settings, cutoffs, lists, lengths, width, VOCAB_SIZE: tl.constexpr, CHUNK: tl.constexpr):
    """Appends one chunk's tokens that are within the row's cutoff, and their logits, to the row's list."""
    row = tl.program_id(0)
    if read_setting(settings, row, TOP_LOGPROBS) == 0:
        return
    ids = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    x = read_logits(logits, row, ids, VOCAB_SIZE)
    kept = rank_of(x, ids) <= tl.load(cutoffs + row)
    count = tl.sum(kept.to(tl.int32))
    if count > 0:
        indexes = tl.atomic_add(lengths + row, count) + tl.cumsum(kept.to(tl.int32)) - 1
        entries = lists + (row * width + indexes) * 2
        tl.store(entries, ids.to(tl.float32), kept & (indexes < width))
        tl.store(entries + 1, x, kept & (indexes < width))


def top_logits(inputs: SamplingInputs, cutoffs: torch.Tensor, width: int) -> torch.Tensor:
    """Returns `[logits requests, width, 2]`: the tokens within each cutoff and their logits, unsorted."""
    count = inputs.grid[0]
    lists = inputs.logits.new_empty((count, width, 2))
    lengths = cutoffs.new_zeros(count, dtype=torch.int32)
    _collect_top[inputs.grid](
        inputs.logits, inputs.settings, cutoffs, lists, lengths, width, *inputs.sizes[:2], num_warps=8
    )
    return lists
