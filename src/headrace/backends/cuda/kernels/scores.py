"""What the sampling kernels share. Each row of logits is cut into chunks, and most programs take one chunk.

A token's weight is an integer, so sums of weights are exact in any order, and the parts of a sum always add up to it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

# The columns of a readout's settings, in float64. Zero turns off the temperature, a filter, or the list of likeliest.
TEMPERATURE, TOP_K, TOP_P, MIN_P, UNIFORM, GIVEN, ROW, LISTED, SETTING_COLUMNS = map(tl.constexpr, range(9))
# The columns of a chunk's summary: its largest logit, the first token that has it, and the sum of weights under it.
PEAK, BEST, MASS, SUMMARY_COLUMNS = map(tl.constexpr, range(4))

ID_BITS = tl.constexpr(24)
FULL_WEIGHT = tl.constexpr(2.0**40)
LAST_RANK = 2**63 - 1


class Scores(NamedTuple):
    logits: torch.Tensor
    settings: torch.Tensor
    summaries: torch.Tensor

    @property
    def grid(self) -> tuple[int, int]:
        return self.summaries.shape[0], self.summaries.shape[1]

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The constants `VOCABULARY`, `CHUNK`, `CHUNKS` and `BLOCK_CHUNKS`."""
        vocabulary, chunks = self.logits.shape[1], self.summaries.shape[1]
        return vocabulary, _chunk_size(vocabulary), chunks, 1 << (chunks - 1).bit_length()


def _chunk_size(vocabulary: int) -> int:
    return min(4096, max(32, 1 << (vocabulary // 4).bit_length()))


@triton.jit
def read_logits(logits, row, ids, VOCABULARY: tl.constexpr):
    return tl.load(logits + row.to(tl.int64) * VOCABULARY + ids, ids < VOCABULARY, -float("inf"))


@triton.jit
def read_setting(settings, row, column):
    return tl.load(settings + row * SETTING_COLUMNS + column)


@triton.jit
def read_summaries(summaries, row, column, CHUNKS: tl.constexpr, BLOCK_CHUNKS: tl.constexpr):
    chunks = tl.arange(0, BLOCK_CHUNKS)
    return tl.load(summaries + (row * CHUNKS + chunks) * SUMMARY_COLUMNS + column, chunks < CHUNKS, -float("inf"))


@triton.jit
def read_sharpness(settings, row):
    temperature = read_setting(settings, row, TEMPERATURE).to(tl.float32)
    return 1 / tl.where(temperature == 0, 1.0, temperature)


@triton.jit
def share_of(x, peak, sharpness):
    """A probability, relative to that of `peak`. Zero where either is not a finite number."""
    share = tl.exp((x - peak) * sharpness)
    return tl.where(share <= 1, share, 0.0)


@triton.jit
def weight_of(share):
    return (share * FULL_WEIGHT).to(tl.int64)


@triton.jit
def rank_of(x, ids):
    """A distinct integer for each token, least for the likeliest: 32 bits from its logit, then its id."""
    bits = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))
    order = tl.where(bits < 0, bits, 0x7FFFFFFF - bits).to(tl.uint32, bitcast=True)
    return (order.to(tl.int64) << ID_BITS) | ids


@triton.jit
def locate(amounts, wanted):
    """The first index at which the running sum reaches `wanted`, or its total, and how much is wanted of that one."""
    wanted = tl.minimum(wanted, tl.sum(amounts))
    before = tl.cumsum(amounts) < wanted
    return tl.sum(before.to(tl.int32)), wanted - tl.sum(tl.where(before, amounts, 0))


@triton.jit
def _summarise(logits, settings, summaries, VOCABULARY: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr):
    row = tl.program_id(0)
    ids = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    x = read_logits(logits, row, ids, VOCABULARY)
    x = tl.where(x == x, x, float("inf"))  # a NaN would get lost in a maximum
    peak = tl.max(x)
    summary = summaries + (row * CHUNKS + tl.program_id(1)) * SUMMARY_COLUMNS
    tl.store(summary + PEAK, peak)
    tl.store(summary + BEST, tl.min(tl.where(x == peak, ids, VOCABULARY)).to(tl.float32))
    tl.store(summary + MASS, tl.sum(share_of(x, peak, read_sharpness(settings, row))))


def summarise(logits: torch.Tensor, settings: torch.Tensor) -> Scores:
    count, vocabulary = logits.shape
    chunks = -(-vocabulary // _chunk_size(vocabulary))
    scores = Scores(logits, settings, logits.new_empty((count, chunks, SUMMARY_COLUMNS.value)))
    _summarise[scores.grid](*scores, *scores.sizes[:3], num_warps=8)
    return scores
