"""What the sampling kernels share. Each row of logits is split into chunks, and most programs handle one chunk.

A token's *weight* is its probability divided by the likeliest token's, as a fixed-point integer. Sums of weights are
therefore exact in any order. It has nothing to do with the model's weights.

A token's *rank* is a unique 64-bit sort key that is lowest for the likeliest token (see `rank_of`). Ranks are not
consecutive numbers. A row's *cutoff* is the rank of the last token that top-k and top-p keep.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from headrace.utils.integers import ceil_div

# The columns of a logits request's settings, in float64.
#
# A `TEMPERATURE` of 0 means greedy sampling. A `TOP_K`, `TOP_P`, `MIN_P` or `TOP_LOGPROBS` of 0 turns that option off.
# `UNIFORM` is the random number in [0, 1) that selects the token. `GIVEN_TOKEN` is a known token whose logprob is
# wanted, or -1 to sample one. `BATCH_SLOT` is where in `last_tokens` to store the sampled token, or -1 for nowhere.
TEMPERATURE, TOP_K, TOP_P, MIN_P, UNIFORM, GIVEN_TOKEN, BATCH_SLOT, TOP_LOGPROBS, SETTING_COLUMNS = map(
    tl.constexpr, range(9)
)
# The columns of a chunk's summary: its largest logit, the first token with that logit, and its sum of probabilities
# relative to that token's.
MAX_LOGIT, ARGMAX, EXP_SUM, SUMMARY_COLUMNS = map(tl.constexpr, range(4))

ID_BITS = tl.constexpr(24)
FULL_WEIGHT = tl.constexpr(2.0**40)
LAST_RANK = 2**63 - 1


class SamplingInputs(NamedTuple):
    logits: torch.Tensor
    settings: torch.Tensor
    summaries: torch.Tensor

    @property
    def grid(self) -> tuple[int, int]:
        return self.summaries.shape[0], self.summaries.shape[1]

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The constants `VOCAB_SIZE`, `CHUNK`, `CHUNKS` and `BLOCK_CHUNKS`."""
        vocab_size, chunks = self.logits.shape[1], self.summaries.shape[1]
        return vocab_size, _chunk_size(vocab_size), chunks, 1 << (chunks - 1).bit_length()


def _chunk_size(vocab_size: int) -> int:
    return min(4096, max(32, 1 << (vocab_size // 4).bit_length()))


@triton.jit
def read_logits(logits, row, ids, VOCAB_SIZE: tl.constexpr):
    return tl.load(logits + row.to(tl.int64) * VOCAB_SIZE + ids, ids < VOCAB_SIZE, -float("inf"))


@triton.jit
def read_setting(settings, row, column):
    return tl.load(settings + row * SETTING_COLUMNS + column)


@triton.jit
def read_summaries(summaries, row, column, CHUNKS: tl.constexpr, BLOCK_CHUNKS: tl.constexpr):
    chunks = tl.arange(0, BLOCK_CHUNKS)
    return tl.load(summaries + (row * CHUNKS + chunks) * SUMMARY_COLUMNS + column, chunks < CHUNKS, -float("inf"))


@triton.jit
def read_inverse_temperature(settings, row):
    temperature = read_setting(settings, row, TEMPERATURE).to(tl.float32)
    return 1 / tl.where(temperature == 0, 1.0, temperature)


@triton.jit
def relative_probability(x, max_logit, inverse_temperature):
    """Returns the probability of logit `x` relative to that of `max_logit`, or zero if either is not finite."""
    probability = tl.exp((x - max_logit) * inverse_temperature)
    return tl.where(probability <= 1, probability, 0.0)


@triton.jit
def weight_of(probability):
    return (probability * FULL_WEIGHT).to(tl.int64)


@triton.jit
def rank_of(x, ids):
    """Returns a unique sort key for each token, lowest for the likeliest: 32 bits from its logit, then its id."""
    bits = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))
    order = tl.where(bits < 0, bits, 0x7FFFFFFF - bits).to(tl.uint32, bitcast=True)
    return (order.to(tl.int64) << ID_BITS) | ids


@triton.jit
def search_cumsum(amounts, wanted):
    """Returns the first index at which the cumulative sum reaches `wanted`, and how much of that entry it needs.

    `wanted` is first clamped to the total.
    """
    wanted = tl.minimum(wanted, tl.sum(amounts))
    before = tl.cumsum(amounts) < wanted
    return tl.sum(before.to(tl.int32)), wanted - tl.sum(tl.where(before, amounts, 0))


@triton.jit
def _summarize(logits, settings, summaries, VOCAB_SIZE: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr):
    row = tl.program_id(0)
    ids = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    x = read_logits(logits, row, ids, VOCAB_SIZE)
    x = tl.where(x == x, x, float("inf"))  # a NaN would get lost in a maximum
    max_logit = tl.max(x)
    summary = summaries + (row * CHUNKS + tl.program_id(1)) * SUMMARY_COLUMNS
    tl.store(summary + MAX_LOGIT, max_logit)
    tl.store(summary + ARGMAX, tl.min(tl.where(x == max_logit, ids, VOCAB_SIZE)).to(tl.float32))
    tl.store(summary + EXP_SUM, tl.sum(relative_probability(x, max_logit, read_inverse_temperature(settings, row))))


def summarize(logits: torch.Tensor, settings: torch.Tensor) -> SamplingInputs:
    """Computes each chunk's summary, which is the first pass of sampling."""
    count, vocab_size = logits.shape
    chunks = ceil_div(vocab_size, _chunk_size(vocab_size))
    inputs = SamplingInputs(logits, settings, logits.new_empty((count, chunks, SUMMARY_COLUMNS.value)))
    _summarize[inputs.grid](*inputs, *inputs.sizes[:3], num_warps=8)
    return inputs
