"""Fused kernels that normalize queries and keys, apply RoPE, and write keys and values to the KV cache."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from headrace.backends.cuda.kernels.rowwise import AXES, LONG_ROPE, POSITION, TOKEN_COLUMNS
from headrace.backends.ops import HeadShape
from headrace.core.step import PAGE_TOKENS

PAGE = tl.constexpr(PAGE_TOKENS)

HeadNorm = tuple[torch.Tensor | None, float]  # its weight and its epsilon


@dataclass(frozen=True, eq=False, slots=True)
class RopeParams:
    frequencies: torch.Tensor  # for LongRoPE, a row of short frequencies and a row of long ones
    scale: float
    axes: torch.Tensor | None = None


@triton.jit
def _cos_sin(out, tokens, frequencies, axes, scale, HALF: tl.constexpr, BLOCK: tl.constexpr, HAS_LONG: tl.constexpr):
    index = tl.program_id(0).to(tl.int64)
    pairs = tl.arange(0, BLOCK)
    inside = pairs < HALF
    if axes is None:
        position = tl.load(tokens + index * TOKEN_COLUMNS + POSITION)
    else:
        position = tl.load(tokens + index * TOKEN_COLUMNS + AXES + tl.load(axes + pairs, inside, 0))
    if HAS_LONG:
        frequencies += tl.load(tokens + index * TOKEN_COLUMNS + LONG_ROPE) * HALF
    angles = position.to(tl.float32) * tl.load(frequencies + pairs, inside, 0.0)
    tl.store(out + index * 2 * HALF + pairs, tl.cos(angles) * scale, inside)
    tl.store(out + index * 2 * HALF + HALF + pairs, tl.sin(angles) * scale, inside)


def cos_sin_for(tokens: torch.Tensor, rope_params: RopeParams) -> torch.Tensor:
    """Returns each token's cosines and then its sines, `[tokens, rotary size]`. All layers of a step share them."""
    frequencies, axes = rope_params.frequencies, rope_params.axes
    count, half, has_long = tokens.shape[0], frequencies.shape[-1], frequencies.ndim == 2
    out = frequencies.new_empty((count, 2 * half))
    _cos_sin[(count,)](
        out, tokens, frequencies, axes, float(rope_params.scale), half, _block(half), has_long, num_warps=2
    )
    return out


def _block(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


@triton.jit
def _saturated(x, target):
    if target.dtype.element_ty == tl.float16:
        x = tl.where(x > 65504.0, 65504.0, tl.where(x < -65504.0, -65504.0, x))
    return x


@triton.jit
def _finite(value):
    """Replaces NaN and infinity by zero in a value that goes into the KV cache.

    Attention multiplies a later token's value by zero, so a NaN there would reach a prefix that other requests share.
    The broken token is still detected, through its key and its own row.
    """
    return tl.where(tl.abs(value) < float("inf"), value, 0.0)


@triton.jit
def _rotate(
    target, source, inside, cos_sin, weight, eps,
    SIZE: tl.constexpr, HALF: tl.constexpr, HALF_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`target` and `source` point to the start of each head."""
    pairs = tl.arange(0, HALF_BLOCK)[None, :]
    paired = pairs < HALF
    first = tl.load(source + pairs, inside & paired, 0.0).to(tl.float32)
    second = tl.load(source + HALF + pairs, inside & paired, 0.0).to(tl.float32)
    squares = tl.sum(first * first + second * second, 1)
    if 2 * HALF < SIZE:
        dims = 2 * HALF + tl.arange(0, BLOCK)[None, :]
        rest = tl.load(source + dims, inside & (dims < SIZE), 0.0).to(tl.float32)
        squares += tl.sum(rest * rest, 1)
    if weight is not None:
        factor = tl.rsqrt(squares / SIZE + eps)[:, None]
        first *= factor * tl.load(weight + pairs, paired)
        second *= factor * tl.load(weight + HALF + pairs, paired)
        if 2 * HALF < SIZE:
            rest *= factor * tl.load(weight + dims, dims < SIZE)
    cos = tl.load(cos_sin + pairs, paired)
    sin = tl.load(cos_sin + HALF + pairs, paired)
    tl.store(target + pairs, _saturated(first * cos - second * sin, target), inside & paired)
    tl.store(target + HALF + pairs, _saturated(second * cos + first * sin, target), inside & paired)
    if 2 * HALF < SIZE:
        tl.store(target + dims, _saturated(rest, target), inside & (dims < SIZE))


@triton.jit
def _rope_store(
    queries, keys, values, qkv, slots, cos_sin, query_weight, query_eps, key_weight, key_eps,
    QUERY: tl.constexpr, KV: tl.constexpr, BLOCK_HEADS: tl.constexpr, WIDTH: tl.constexpr,
    SIZE: tl.constexpr, HALF: tl.constexpr, HALF_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program handles one token's block of query heads, key heads or value heads."""
    QUERY_BLOCKS: tl.constexpr = (QUERY + BLOCK_HEADS - 1) // BLOCK_HEADS
    KV_BLOCKS: tl.constexpr = (KV + BLOCK_HEADS - 1) // BLOCK_HEADS
    index = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1)
    qkv += index * WIDTH
    cos_sin += index * 2 * HALF
    if block < QUERY_BLOCKS:
        heads = block * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
        target, source = queries + (index * QUERY + heads) * SIZE, qkv + heads * SIZE
        _rotate(target, source, heads < QUERY, cos_sin, query_weight, query_eps, SIZE, HALF, HALF_BLOCK, BLOCK)
    else:
        heads = (block - QUERY_BLOCKS) % KV_BLOCKS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
        slot = tl.load(slots + index).to(tl.int64)
        at = ((slot // PAGE * KV + heads) * PAGE + slot % PAGE) * SIZE
        if block < QUERY_BLOCKS + KV_BLOCKS:
            key = qkv + (QUERY + heads) * SIZE
            _rotate(keys + at, key, heads < KV, cos_sin, key_weight, key_eps, SIZE, HALF, HALF_BLOCK, BLOCK)
        else:
            dims = tl.arange(0, BLOCK)[None, :]
            inside = (heads < KV) & (dims < SIZE)
            value = _saturated(tl.load(qkv + (QUERY + KV + heads) * SIZE + dims, inside).to(tl.float32), values)
            tl.store(values + at + dims, _finite(value), inside)


def rope_store(
    qkv: torch.Tensor,
    slots: torch.Tensor,
    cos_sin: torch.Tensor,
    pool: tuple[torch.Tensor, torch.Tensor],
    heads: HeadShape,
    query_norm: HeadNorm,
    key_norm: HeadNorm,
    queries_only: bool = False,
) -> torch.Tensor:
    """Stores keys and values in `pool`, and returns the rotated queries in its dtype.

    `pool` is one layer's keys and values, each `[pages, KV heads, tokens, head size]`. `slots` has each token's slot
    in it. With `queries_only`, `qkv` holds only queries, and nothing is stored.
    """
    count, block_heads, half = qkv.shape[0], 8, cos_sin.shape[1] // 2
    queries = pool[0].new_empty((count, heads.query * heads.size))
    blocks = -(-heads.query // block_heads) + (0 if queries_only else 2 * -(-heads.kv // block_heads))
    _rope_store[count, blocks](
        queries, *pool, qkv, slots, cos_sin, *query_norm, *key_norm,
        heads.query, heads.kv, block_heads, qkv.shape[1],
        heads.size, half, _block(half), _block(heads.size), num_warps=2,
    )  # fmt: skip
    return queries


@triton.jit
def _latent_store(
    out, keys, queries, key, slots, cos_sin, weight, eps,
    QUERY: tl.constexpr, BLOCK_HEADS: tl.constexpr,
    RANK: tl.constexpr, RANK_BLOCK: tl.constexpr,
    TAIL: tl.constexpr, HALF: tl.constexpr, HALF_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program handles one token's block of query heads, or its latent key."""
    index, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_HEADS
    dims = tl.arange(0, RANK_BLOCK)[None, :]
    cos_sin += index * 2 * HALF
    if first < QUERY:
        heads = first + tl.arange(0, BLOCK_HEADS)[:, None]
        at, inside = (index * QUERY + heads) * (RANK + TAIL), heads < QUERY
        absorbed = tl.load(queries + at + dims, inside & (dims < RANK)).to(tl.float32)
        tl.store(out + at + dims, _saturated(absorbed, out), inside & (dims < RANK))
        _rotate(out + at + RANK, queries + at + RANK, inside, cos_sin, None, eps, TAIL, HALF, HALF_BLOCK, BLOCK)
    else:
        one = tl.full((1, 1), 0, tl.int64)
        source = key + (index + one) * (RANK + TAIL)
        target = keys + (tl.load(slots + index) + one) * (RANK + TAIL)
        value = tl.load(source + dims, dims < RANK, 0.0).to(tl.float32)
        value *= tl.rsqrt(tl.sum(value * value) / RANK + eps) * tl.load(weight + dims, dims < RANK)
        tl.store(target + dims, _finite(_saturated(value, keys)), dims < RANK)
        _rotate(target + RANK, source + RANK, one == 0, cos_sin, None, eps, TAIL, HALF, HALF_BLOCK, BLOCK)


def latent_store(
    queries: torch.Tensor,
    key: torch.Tensor,
    slots: torch.Tensor,
    cos_sin: torch.Tensor,
    keys: torch.Tensor,
    heads: HeadShape,
    norm: HeadNorm,
) -> torch.Tensor:
    block_heads, tail, half = 8, heads.size - heads.latent, cos_sin.shape[1] // 2
    out = torch.empty_like(queries, dtype=keys.dtype)
    _latent_store[len(queries), -(-heads.query // block_heads) + 1](
        out, keys, queries, key, slots, cos_sin, *norm, heads.query, block_heads,
        heads.latent, _block(heads.latent), tail, half, _block(half), _block(tail),
    )  # fmt: skip
    return out
