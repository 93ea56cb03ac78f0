"""Paged attention with an online softmax and split KV.

A *tile* covers a few consecutive tokens of one sequence. It has a row for each token and each query head in the group
that shares a KV head, so keys are read once for the whole group. A *split* is a tile and a range of its keys. If a tile
has several splits, a second kernel merges their partial results. An MLA key is read once, in two parts: the latent,
which is also the value, and the rotary *tail*.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from headrace.backends.cuda.kernels.activations import tanh
from headrace.backends.cuda.kernels.rope import PAGE
from headrace.backends.cuda.kernels.rowwise import LOOKAHEAD, TOKEN_COLUMNS
from headrace.backends.ops import HeadShape

# The columns of a split: first token, token count, first position, batch slot, first key, end of keys, index of its
# partial result or -1, and its index among its tile's splits.
SPLIT_COLUMNS = tl.constexpr(8)
# The columns of a merge: first token, token count, first partial result, count of partial results. In both tables, a
# row of zeros is padding.
MERGE_COLUMNS = tl.constexpr(4)

LOG2_E = tl.constexpr(1.4426950408889634)
MIN_SCORE = tl.constexpr(-1e30)  # finite, so that a row which sees no key of a split computes no NaN


class AttentionTile(NamedTuple):
    """The compile-time shape of `_attend`'s tile, and the kind of mask that it applies."""

    tokens: int  # the most tokens in a tile
    heads: int  # query heads per token: all that share a KV head, or some of them with MLA
    rows: int  # `tokens * heads`, padded to a power of two
    keys: int  # the keys in one iteration of the online softmax
    warps: int
    stages: int
    skips_masks: bool  # whether the keys that every row sees get a separate loop without masks
    min_split_keys: int | None  # the fewest keys that are worth a split; None never splits
    window: int
    bidirectional: bool
    block: int  # the diffusion block size, as in `KvShape`
    has_answer_window: bool  # whether `window` is an answer window, so that the prompt stays visible


class AttentionWork(NamedTuple):
    """An `AttentionPlan` on the device, with the buffers for its partial results."""

    tile: AttentionTile
    splits: torch.Tensor
    merges: torch.Tensor
    partials: torch.Tensor  # [partial results, tile's tokens, query heads, value size]
    lse: torch.Tensor  # [partial results, tile's tokens, query heads]: the log-sum-exp, in base 2
    answer_starts: torch.Tensor | None  # with an answer window, the position at which each token's answer starts


@triton.jit
def _is_visible(keys, oldest, prompt_length):
    within = keys >= oldest
    if prompt_length is not None:
        within |= keys < prompt_length
    return within


@triton.jit
def _online_softmax(
    acc, denominator, row_max, query, tail, positions, last_keys, oldest, prompt_length, keys, values, pages, start,
    end, scale, cap_scale,
    KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, BLOCK_N: tl.constexpr,
    WINDOW: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Continues an online softmax over keys `start` to `end`. `start` is a multiple of `BLOCK_N`.

    `oldest` is the first key that any row's window covers. Earlier slots may hold garbage, except for the first
    `prompt_length`, which every row sees. A row sees keys up to its entry of `last_keys`, and its window counts back
    from its entry of `positions`.
    """
    key_offsets = tl.arange(0, BLOCK_N)
    dims = tl.arange(0, query.shape[1])[None, :]
    in_page = (key_offsets % PAGE * HEAD_SIZE)[:, None] + dims
    for first in range(start, end, BLOCK_N):
        if MASKED:
            present = first + key_offsets < end
            if WINDOW:
                present &= _is_visible(first + key_offsets, oldest, prompt_length)
            page = tl.load(pages + first // PAGE + key_offsets // PAGE, present, 0)
        else:
            present = tl.full((BLOCK_N,), 1, tl.int1)
            page = tl.load(pages + first // PAGE + key_offsets // PAGE)
        inside = present[:, None] & (dims < VALUE_SIZE)
        at = (page.to(tl.int64) * (KV_HEADS * PAGE * HEAD_SIZE))[:, None] + in_page
        block = tl.load(keys + at, inside, 0.0)
        scores = tl.dot(query, tl.trans(block))
        if tail is not None:
            rest = VALUE_SIZE + tl.arange(0, tail.shape[1])[None, :]
            tails = keys + (page.to(tl.int64) * (PAGE * HEAD_SIZE) + key_offsets % PAGE * HEAD_SIZE)[:, None] + rest
            scores = tl.dot(tail, tl.trans(tl.load(tails, present[:, None] & (rest < HEAD_SIZE), 0.0)), scores)
        if cap_scale is not None:
            scores = tanh(scores * cap_scale)
        if MASKED:
            seen = (first + key_offsets)[None, :] <= last_keys[:, None]
            if WINDOW:
                seen &= _is_visible((first + key_offsets)[None, :], positions[:, None] - WINDOW + 1, prompt_length)
            scores = tl.where(seen, scores, -float("inf"))
        # The fused multiply-adds are explicit, so that the compiler rounds every row in the same way.
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        weights = tl.exp2(tl.fma(scores, scale, -new_max[:, None]))
        rescale = tl.exp2(row_max - new_max)
        denominator = tl.fma(denominator, rescale, tl.sum(weights, 1))
        if tail is None:
            block = tl.load(values + at, inside, 0.0)
        acc = tl.dot(weights.to(query.dtype), block, acc * rescale[:, None])
        row_max = new_max
    return acc, denominator, row_max


@triton.jit(do_not_specialize=["table_width"])
def _attend(
    out, partials, lse, queries, keys, values, splits, page_tables, table_width, scale, cap_scale, sinks,
    answer_starts, token_table,
    NUM_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr, TAIL_BLOCK: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE_HEADS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    SKIPS_MASKS: tl.constexpr, WINDOW: tl.constexpr, BIDIRECTIONAL: tl.constexpr, DIFFUSION_BLOCK: tl.constexpr,
):  # fmt: skip
    """One program handles one split for `TILE_HEADS` query heads.

    A score is `scale * dot`, or with a soft cap, `scale * tanh(dot * cap_scale)`.
    """
    first_head = tl.program_id(0) % (NUM_HEADS // TILE_HEADS) * TILE_HEADS
    split = splits + tl.program_id(0) // (NUM_HEADS // TILE_HEADS) * SPLIT_COLUMNS
    first_token = tl.load(split).to(tl.int64)
    count = tl.load(split + 1)
    position = tl.load(split + 2)
    pages = page_tables + tl.load(split + 3).to(tl.int64) * table_width
    start = tl.load(split + 4)
    end = tl.load(split + 5)
    partial = tl.load(split + 6).to(tl.int64)
    if count == 0:
        return

    # Row r of the tile is query head `r % TILE_HEADS` of token `r // TILE_HEADS`.
    tokens = tl.arange(0, BLOCK_M) // TILE_HEADS
    heads = tokens * NUM_HEADS + first_head + tl.arange(0, BLOCK_M) % TILE_HEADS
    dims = tl.arange(0, BLOCK)[None, :]
    inside = (tokens < count)[:, None] & (dims < VALUE_SIZE)
    queries += first_token * (NUM_HEADS * HEAD_SIZE) + heads[:, None] * HEAD_SIZE
    query = tl.load(queries + dims, inside, 0.0)
    tail = None
    if VALUE_SIZE < HEAD_SIZE:
        rest = VALUE_SIZE + tl.arange(0, TAIL_BLOCK)[None, :]
        tail = tl.load(queries + rest, (tokens < count)[:, None] & (rest < HEAD_SIZE), 0.0)
    keys += first_head // (NUM_HEADS // KV_HEADS) * (PAGE * HEAD_SIZE)
    values += first_head // (NUM_HEADS // KV_HEADS) * (PAGE * HEAD_SIZE)
    positions, oldest = position + tokens, position - WINDOW + 1
    if BIDIRECTIONAL:
        position = end - 1
        positions = position + tl.full((BLOCK_M,), 0, tl.int32)
    if DIFFUSION_BLOCK > 1:
        positions = tl.minimum((positions // DIFFUSION_BLOCK + 1) * DIFFUSION_BLOCK, end) - 1
    last_keys = positions
    if token_table is not None:
        last_keys += tl.load(token_table + (first_token + tokens) * TOKEN_COLUMNS + LOOKAHEAD, tokens < count, 0)
    scale *= LOG2_E

    acc = tl.full((BLOCK_M, BLOCK), 0.0, tl.float32)
    denominator = tl.full((BLOCK_M,), 0.0, tl.float32)
    row_max = tl.full((BLOCK_M,), MIN_SCORE, tl.float32)
    # A sink counts as one more key whose value is zero. Only a tile's first split may count it.
    if sinks is not None:
        is_first_split = tl.load(split + 7) == 0
        denominator = tl.where(is_first_split, 1.0, denominator)
        row_max = tl.where(is_first_split, tl.maximum(tl.load(sinks + heads % NUM_HEADS) * LOG2_E, MIN_SCORE), row_max)
    # The keys are covered by up to three loops, so that masks are computed only where they are needed. With an answer
    # window, the loops cover the bulk of the prompt (unmasked), the prompt's last keys, and the window of recent
    # generated tokens. Otherwise they cover the oldest keys of a sliding window, the keys that every row sees
    # (unmasked), and the causal diagonal.
    prompt_length = None
    if answer_starts is not None:
        prompt_length = tl.load(answer_starts + first_token)
        unmasked_end = start
        if SKIPS_MASKS:
            unmasked_end = tl.maximum(
                start, tl.minimum(tl.minimum(end, prompt_length), position + 1) // BLOCK_N * BLOCK_N
            )
            acc, denominator, row_max = _online_softmax(
                acc, denominator, row_max, query, tail, positions, last_keys, oldest, prompt_length, keys, values,
                pages, start, unmasked_end, scale, cap_scale, KV_HEADS, HEAD_SIZE, VALUE_SIZE, BLOCK_N, WINDOW, False,
            )  # fmt: skip
        prompt_end = tl.maximum(unmasked_end, (tl.minimum(end, prompt_length) + BLOCK_N - 1) // BLOCK_N * BLOCK_N)
        acc, denominator, row_max = _online_softmax(
            acc, denominator, row_max, query, tail, positions, last_keys, oldest, prompt_length, keys, values, pages,
            unmasked_end, tl.minimum(prompt_end, end), scale, cap_scale, KV_HEADS, HEAD_SIZE, VALUE_SIZE, BLOCK_N,
            WINDOW, True,
        )  # fmt: skip
        start = tl.maximum(prompt_end, tl.maximum(oldest, 0) // BLOCK_N * BLOCK_N)
    elif SKIPS_MASKS:
        if WINDOW:
            unmasked_start = tl.maximum(start, (tl.maximum(oldest + count - 1, 0) + BLOCK_N - 1) // BLOCK_N * BLOCK_N)
            acc, denominator, row_max = _online_softmax(
                acc, denominator, row_max, query, tail, positions, last_keys, oldest, prompt_length, keys, values,
                pages, start, tl.minimum(unmasked_start, end), scale, cap_scale, KV_HEADS, HEAD_SIZE, VALUE_SIZE,
                BLOCK_N, WINDOW, True,
            )  # fmt: skip
            start = unmasked_start
        seen = tl.maximum(start, tl.minimum(end, position + 1) // BLOCK_N * BLOCK_N)
        acc, denominator, row_max = _online_softmax(
            acc, denominator, row_max, query, tail, positions, last_keys, oldest, prompt_length, keys, values, pages,
            start, seen, scale, cap_scale, KV_HEADS, HEAD_SIZE, VALUE_SIZE, BLOCK_N, WINDOW, False,
        )  # fmt: skip
        start = seen
    acc, denominator, row_max = _online_softmax(
        acc, denominator, row_max, query, tail, positions, last_keys, oldest, prompt_length, keys, values, pages, start,
        end, scale, cap_scale, KV_HEADS, HEAD_SIZE, VALUE_SIZE, BLOCK_N, WINDOW, True,
    )  # fmt: skip

    denominator = tl.where(denominator == 0, 1.0, denominator)
    acc *= (1 / denominator)[:, None]
    at = heads[:, None] * VALUE_SIZE + dims
    if partial < 0:
        tl.store(out + first_token * (NUM_HEADS * VALUE_SIZE) + at, acc, inside)
    else:
        tl.store(partials + partial * (TILE_TOKENS * NUM_HEADS * VALUE_SIZE) + at, acc, inside)
        tl.store(lse + partial * (TILE_TOKENS * NUM_HEADS) + heads, row_max + tl.log2(denominator), tokens < count)


@triton.jit
def _merge(
    out, partials, lse, merges,
    NUM_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, BLOCK: tl.constexpr, TILE_TOKENS: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
):  # fmt: skip
    """Merges the partial results of a tile's splits. One program handles one head of one token."""
    head = tl.program_id(0)
    merge = merges + tl.program_id(1) * MERGE_COLUMNS
    first_token = tl.load(merge).to(tl.int64)
    count = tl.load(merge + 1)
    start = tl.load(merge + 2)
    end = start + tl.load(merge + 3)
    if head >= count * NUM_HEADS:
        return
    dims = tl.arange(0, BLOCK)
    acc = tl.full((BLOCK,), 0.0, tl.float32)
    denominator = tl.full((), 0.0, tl.float32)
    row_max = tl.full((), MIN_SCORE, tl.float32)
    for first in range(start, end, BLOCK_SPLITS):
        parts = first + tl.arange(0, BLOCK_SPLITS)
        at = parts.to(tl.int64) * (TILE_TOKENS * NUM_HEADS) + head
        split_lse = tl.load(lse + at, parts < end, -float("inf"))
        results = tl.load(partials + at[:, None] * HEAD_SIZE + dims, (parts < end)[:, None] & (dims < HEAD_SIZE), 0.0)
        new_max = tl.maximum(row_max, tl.max(split_lse))
        weights = tl.exp2(split_lse - new_max)
        rescale = tl.exp2(row_max - new_max)
        denominator = denominator * rescale + tl.sum(weights)
        acc = acc * rescale + tl.sum(results * weights[:, None], 0)
        row_max = new_max
    tl.store(out + (first_token * NUM_HEADS + head) * HEAD_SIZE + dims, acc / denominator, dims < HEAD_SIZE)


def padded_size(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


def attend(
    out: torch.Tensor,
    queries: torch.Tensor,
    pool: tuple[torch.Tensor, torch.Tensor],
    page_tables: torch.Tensor,
    work: AttentionWork,
    heads: HeadShape,
    scale: float,
    cap: float | None = None,
    sinks: torch.Tensor | None = None,
    token_table: torch.Tensor | None = None,
) -> None:
    """Writes the rows of `out` that `work` covers. `scale` and `cap` must be positive.

    With the step's `token_table`, each token also attends to as many later tokens as its `LOOKAHEAD` column says.
    """
    tile, size, block = work.tile, heads.value_size, padded_size(heads.value_size)
    _attend[(work.splits.shape[0] * (heads.query // tile.heads),)](
        out, work.partials, work.lse, queries, *pool, work.splits, page_tables, page_tables.shape[1],
        float(cap or scale), scale / cap if cap else None, sinks, work.answer_starts, token_table,
        heads.query, heads.kv, heads.size, size, block, padded_size(heads.size - size),
        tile.tokens, tile.heads, tile.rows, tile.keys, tile.skips_masks, tile.window, tile.bidirectional, tile.block,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if merges := work.merges.shape[0]:
        _merge[tile.tokens * heads.query, merges](
            out, work.partials, work.lse, work.merges, heads.query, size, block, tile.tokens, 32, num_stages=1
        )
