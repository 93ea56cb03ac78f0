"""Applies penalties, biases and grammar masks to logits in place.

A token is banned by adding -inf, so that a NaN or +inf logit is still detected afterwards.
"""

import torch
import triton
import triton.language as tl

from headrace.backends.cuda.kernels.rowwise import PENDING
from headrace.utils.integers import ceil_div

# The columns of an edit, in float64: logits row, batch slot, start and end of its history, start and end of its biases,
# and the repetition, frequency and presence penalties.
EDIT_COLUMNS = tl.constexpr(9)


@triton.jit
def _history(histories, at, end, pending):
    """Loads history tokens, and replaces `PENDING_TOKEN` with `pending`, the token that the previous step sampled.
    Entries past `end` are negative.
    """
    tokens = tl.load(histories + at, at < end, PENDING - 1)
    return tl.where(tokens == PENDING, pending, tokens)


@triton.jit
def _edit(logits, counts, edits, histories, biases, last_tokens, VOCAB_SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Edits one row: counts the tokens of its history in `counts`, applies their penalties, and adds the biases."""
    edit = edits + tl.program_id(0) * EDIT_COLUMNS
    logits += tl.load(edit).to(tl.int64) * VOCAB_SIZE
    counts += tl.program_id(0).to(tl.int64) * VOCAB_SIZE
    pending = tl.load(last_tokens + tl.load(edit + 1).to(tl.int32))
    start = tl.load(edit + 2).to(tl.int32)
    end = tl.load(edit + 3).to(tl.int32)
    repetition = tl.load(edit + 6).to(tl.float32)
    frequency = tl.load(edit + 7).to(tl.float32)
    presence = tl.load(edit + 8).to(tl.float32)
    offsets = tl.arange(0, BLOCK)

    for first in range(start, end, BLOCK):
        tokens = _history(histories, first + offsets, end, pending)
        tl.atomic_add(counts + tokens, 1, tokens >= 0)
    tl.debug_barrier()
    for first in range(start, end, BLOCK):
        tokens = _history(histories, first + offsets, end, pending)
        # A token may occur many times in the history, but must be penalized once. The exchange returns its count to
        # exactly one occurrence, and zero to the others.
        count = tl.atomic_xchg(counts + tokens, 0, tokens >= 0)
        taken = (tokens >= 0) & (count > 0)
        x = tl.load(logits + tokens, taken)
        x = tl.where(x > 0, x / repetition, x * repetition) - (frequency * count + presence)
        tl.store(logits + tokens, x, taken)
    tl.debug_barrier()
    end = tl.load(edit + 5).to(tl.int32)
    for first in range(tl.load(edit + 4).to(tl.int32), end, BLOCK):
        at = first + offsets
        target = logits + tl.load(biases + 2 * at, at < end, 0.0).to(tl.int32)
        tl.store(target, tl.load(target, at < end) + tl.load(biases + 2 * at + 1, at < end), at < end)


def edit(
    logits: torch.Tensor, edits: torch.Tensor, histories: torch.Tensor, biases: torch.Tensor, last_tokens: torch.Tensor
) -> None:
    """Applies penalties, then `biases`: `(token, bias)` pairs, in which a token occurs at most once for each row."""
    count, vocab_size = edits.shape[0], logits.shape[1]
    counts = logits.new_zeros((count, vocab_size), dtype=torch.int32)
    # `BLOCK` is 512, the number of threads in 16 warps. With a smaller block, Triton would give the same element to
    # several threads, and one of them could read a logit that another has already changed.
    _edit[(count,)](logits, counts, edits, histories, biases, last_tokens, vocab_size, 512, num_warps=16, num_stages=1)


@triton.jit
def _mask(logits, logits_requests, masks, VOCAB_SIZE: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64)
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = ids < VOCAB_SIZE
    bits = tl.load(masks + index * ((VOCAB_SIZE + 7) // 8) + ids // 8, inside, 0).to(tl.int32)
    at = logits + tl.load(logits_requests + index).to(tl.int64) * VOCAB_SIZE + ids
    tl.store(at, tl.load(at, inside) + tl.where((bits >> (ids % 8)) & 1 == 1, 0.0, -float("inf")), inside)


def mask(logits: torch.Tensor, logits_requests: torch.Tensor, masks: torch.Tensor) -> None:
    """Bans the tokens whose bits in `masks` are clear."""
    vocab_size, block = logits.shape[1], 2048
    _mask[logits_requests.shape[0], ceil_div(vocab_size, block)](logits, logits_requests, masks, vocab_size, block)
