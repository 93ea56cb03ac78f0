"""Fused kernels that normalize queries and keys, apply RoPE, and write keys and values to the KV cache."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from headrace.backends.cuda.kernels.rowwise import AXES, LONG_ROPE, POSITION, TOKEN_COLUMNS
from headrace.backends.ops import HeadShape
from headrace.core.step import PAGE_TOKENS
from headrace.utils.integers import ceil_div

PAGE = tl.constexpr(PAGE_TOKENS)

HeadNorm = tuple[torch.Tensor | None, float]  # its weight and its epsilon


@dataclass(frozen=True, eq=False, slots=True)
class RopeParams:
    frequencies: torch.Tensor  # for LongRoPE, a row of short frequencies and a row of long ones
    scale: float
    axes: torch.Tensor | None = None


@triton.jit
def _cos_sin(out, tokens, frequencies, axes, scale, PAIRS: tl.constexpr, BLOCK: tl.constexpr, HAS_LONG: tl.constexpr):
    index = tl.program_id(0).to(tl.int64)
    pairs = tl.arange(0, BLOCK)
    inside = pairs < PAIRS
    if axes is None:
        position = tl.load(tokens + index * TOKEN_COLUMNS + POSITION)
    else:
        position = tl.load(tokens + index * TOKEN_COLUMNS + AXES + tl.load(axes + pairs, inside, 0))
    if HAS_LONG:
        frequencies += tl.load(tokens + index * TOKEN_COLUMNS + LONG_ROPE) * PAIRS
    angles = position.to(tl.float32) * tl.load(frequencies + pairs, inside, 0.0)
    tl.store(out + index * 2 * PAIRS + pairs, tl.cos(angles) * scale, inside)
    tl.store(out + index * 2 * PAIRS + PAIRS + pairs, tl.sin(angles) * scale, inside)


def cos_sin_for(tokens: torch.Tensor, rope_params: RopeParams) -> torch.Tensor:
    """Returns each token's cosines and then its sines, `[tokens, rotary size]`. All layers of a step share them.

    `tokens` is the step's token table, which holds each token's positions as well as its id (see `rowwise`).
    """
    frequencies, axes = rope_params.frequencies, rope_params.axes
    count, pairs, has_long = tokens.shape[0], frequencies.shape[-1], frequencies.ndim == 2
    out = frequencies.new_empty((count, 2 * pairs))
    _cos_sin[(count,)](
        out, tokens, frequencies, axes, float(rope_params.scale), pairs, _next_power_of_2(pairs), has_long, num_warps=2
    )
    return out


def _next_power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


@triton.jit
def _saturated(x, target):
    """Clamps `x` to float16's range if `target` is float16, so that storing it cannot give an infinity."""
    if target.dtype.element_ty == tl.float16:
        x = tl.where(x > 65504.0, 65504.0, tl.where(x < -65504.0, -65504.0, x))
    return x


@triton.jit
def _finite(value):
    """Replaces NaN and infinity by zero in a value that goes into the KV cache.

    Causal attention masks a later token by giving it the weight 0, and 0 * NaN is NaN. A NaN value would therefore
    corrupt the earlier tokens of the same prefill chunk, whose KV other requests may share. The broken token is still
    detected, because its key and its own hidden state keep the NaN.
    """
    return tl.where(tl.abs(value) < float("inf"), value, 0.0)


@triton.jit
def _rotate(
    target, source, inside, cos_sin, weight, eps,
    HEAD_SIZE: tl.constexpr, PAIRS: tl.constexpr, PAIRS_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Applies the optional RMSNorm and then RoPE to some heads. `target` and `source` point to each head's start.

    Element i is paired with element `i + PAIRS`. Elements from `2 * PAIRS` on are not rotated.
    """
    pairs = tl.arange(0, PAIRS_BLOCK)[None, :]
    paired = pairs < PAIRS
    first = tl.load(source + pairs, inside & paired, 0.0).to(tl.float32)
    second = tl.load(source + PAIRS + pairs, inside & paired, 0.0).to(tl.float32)
    squares = tl.sum(first * first + second * second, 1)
    if 2 * PAIRS < HEAD_SIZE:
        dims = 2 * PAIRS + tl.arange(0, BLOCK)[None, :]
        rest = tl.load(source + dims, inside & (dims < HEAD_SIZE), 0.0).to(tl.float32)
        squares += tl.sum(rest * rest, 1)
    if weight is not None:
        factor = tl.rsqrt(squares / HEAD_SIZE + eps)[:, None]
        first *= factor * tl.load(weight + pairs, paired)
        second *= factor * tl.load(weight + PAIRS + pairs, paired)
        if 2 * PAIRS < HEAD_SIZE:
            rest *= factor * tl.load(weight + dims, dims < HEAD_SIZE)
    cos = tl.load(cos_sin + pairs, paired)
    sin = tl.load(cos_sin + PAIRS + pairs, paired)
    tl.store(target + pairs, _saturated(first * cos - second * sin, target), inside & paired)
    tl.store(target + PAIRS + pairs, _saturated(second * cos + first * sin, target), inside & paired)
    if 2 * PAIRS < HEAD_SIZE:
        tl.store(target + dims, _saturated(rest, target), inside & (dims < HEAD_SIZE))


@triton.jit
def _rope_store(
    queries, keys, values, qkv, slots, cos_sin, query_weight, query_eps, key_weight, key_eps, value_weight, value_eps,
    NUM_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, BLOCK_HEADS: tl.constexpr, WIDTH: tl.constexpr,
    HEAD_SIZE: tl.constexpr, PAIRS: tl.constexpr, PAIRS_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program handles `BLOCK_HEADS` query heads, key heads or value heads of one token."""
    QUERY_BLOCKS: tl.constexpr = (NUM_HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    KV_BLOCKS: tl.constexpr = (KV_HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    index = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1)
    qkv += index * WIDTH
    cos_sin += index * 2 * PAIRS
    if block < QUERY_BLOCKS:
        heads = block * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
        target, source = queries + (index * NUM_HEADS + heads) * HEAD_SIZE, qkv + heads * HEAD_SIZE
        _rotate(
            target, source, heads < NUM_HEADS, cos_sin, query_weight, query_eps, HEAD_SIZE, PAIRS, PAIRS_BLOCK, BLOCK
        )
    else:
        heads = (block - QUERY_BLOCKS) % KV_BLOCKS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
        slot = tl.load(slots + index).to(tl.int64)
        at = ((slot // PAGE * KV_HEADS + heads) * PAGE + slot % PAGE) * HEAD_SIZE
        if block < QUERY_BLOCKS + KV_BLOCKS:
            key = qkv + (NUM_HEADS + heads) * HEAD_SIZE
            _rotate(
                keys + at, key, heads < KV_HEADS, cos_sin, key_weight, key_eps, HEAD_SIZE, PAIRS, PAIRS_BLOCK, BLOCK
            )
        else:
            dims = tl.arange(0, BLOCK)[None, :]
            inside = (heads < KV_HEADS) & (dims < HEAD_SIZE)
            value = tl.load(qkv + (NUM_HEADS + KV_HEADS + heads) * HEAD_SIZE + dims, inside, 0.0).to(tl.float32)
            if value_weight is not None:
                value *= tl.rsqrt(tl.sum(value * value, 1) / HEAD_SIZE + value_eps)[:, None]
                value *= tl.load(value_weight + dims, dims < HEAD_SIZE)
            tl.store(values + at + dims, _finite(_saturated(value, values)), inside)


def rope_store(
    qkv: torch.Tensor,
    slots: torch.Tensor,
    cos_sin: torch.Tensor,
    pool: tuple[torch.Tensor, torch.Tensor],
    heads: HeadShape,
    query_norm: HeadNorm,
    key_norm: HeadNorm,
    value_norm: HeadNorm = (None, 0.0),
    queries_only: bool = False,
) -> torch.Tensor:
    """Stores keys and values in `pool`, and returns the rotated queries in its dtype.

    `pool` is one layer's keys and values, each `[pages, KV heads, tokens, head size]`. `slots` has each token's slot
    in it. With `queries_only`, `qkv` holds only queries, and nothing is stored.
    """
    count, block_heads, pairs = qkv.shape[0], 8, cos_sin.shape[1] // 2
    queries = pool[0].new_empty((count, heads.query * heads.size))
    blocks = ceil_div(heads.query, block_heads) + (0 if queries_only else 2 * ceil_div(heads.kv, block_heads))
    _rope_store[count, blocks](
        queries, *pool, qkv, slots, cos_sin, *query_norm, *key_norm, *value_norm,
        heads.query, heads.kv, block_heads, qkv.shape[1],
        heads.size, pairs, _next_power_of_2(pairs), _next_power_of_2(heads.size), num_warps=2,
    )  # fmt: skip
    return queries


@triton.jit
def _latent_store(
    out, keys, queries, key, slots, cos_sin, weight, eps,
    NUM_HEADS: tl.constexpr, BLOCK_HEADS: tl.constexpr,
    LATENT: tl.constexpr, LATENT_BLOCK: tl.constexpr,
    TAIL: tl.constexpr, PAIRS: tl.constexpr, PAIRS_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program handles `BLOCK_HEADS` query heads of one token, or that token's latent key.

    An MLA head has `LATENT` latent elements, followed by `TAIL` elements to which RoPE is applied.
    """
    index, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_HEADS
    dims = tl.arange(0, LATENT_BLOCK)[None, :]
    cos_sin += index * 2 * PAIRS
    if first < NUM_HEADS:
        heads = first + tl.arange(0, BLOCK_HEADS)[:, None]
        at, inside = (index * NUM_HEADS + heads) * (LATENT + TAIL), heads < NUM_HEADS
        absorbed = tl.load(queries + at + dims, inside & (dims < LATENT)).to(tl.float32)
        tl.store(out + at + dims, _saturated(absorbed, out), inside & (dims < LATENT))
        _rotate(out + at + LATENT, queries + at + LATENT, inside, cos_sin, None, eps, TAIL, PAIRS, PAIRS_BLOCK, BLOCK)
    else:
        # `_rotate` expects `[heads, 1]` pointers and a mask, and the key is a single head. Despite its name, `one` is a
        # `[1, 1]` tensor that holds zero. Adding it gives a pointer that shape, and `one == 0` is a mask that is true.
        one = tl.full((1, 1), 0, tl.int64)
        source = key + (index + one) * (LATENT + TAIL)
        target = keys + (tl.load(slots + index) + one) * (LATENT + TAIL)
        value = tl.load(source + dims, dims < LATENT, 0.0).to(tl.float32)
        value *= tl.rsqrt(tl.sum(value * value) / LATENT + eps) * tl.load(weight + dims, dims < LATENT)
        tl.store(target + dims, _finite(_saturated(value, keys)), dims < LATENT)
        _rotate(target + LATENT, source + LATENT, one == 0, cos_sin, None, eps, TAIL, PAIRS, PAIRS_BLOCK, BLOCK)


def latent_store(
    queries: torch.Tensor,
    key: torch.Tensor,
    slots: torch.Tensor,
    cos_sin: torch.Tensor,
    keys: torch.Tensor,
    heads: HeadShape,
    norm: HeadNorm,
) -> torch.Tensor:
    """The MLA form of `rope_store`. Stores each token's latent key in `keys`, and returns the rotated queries."""
    block_heads, tail, pairs = 8, heads.size - heads.latent, cos_sin.shape[1] // 2
    out = torch.empty_like(queries, dtype=keys.dtype)
    _latent_store[len(queries), ceil_div(heads.query, block_heads) + 1](
        out, keys, queries, key, slots, cos_sin, *norm, heads.query, block_heads,
        heads.latent, _next_power_of_2(heads.latent), tail, pairs, _next_power_of_2(pairs), _next_power_of_2(tail),
    )  # fmt: skip
    return out
