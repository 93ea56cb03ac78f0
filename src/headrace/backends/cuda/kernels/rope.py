"""Norms and rotates queries and keys, and stores keys and values in their pages."""

import torch
import triton
import triton.language as tl

from headrace.backends.cuda.kernels.rows import POSITION, SLOT, TOKEN_COLUMNS
from headrace.backends.ops import Heads
from headrace.core.step import PAGE_TOKENS

PAGE = tl.constexpr(PAGE_TOKENS)

HeadNorm = tuple[torch.Tensor | None, float]  # its weight and its epsilon


@triton.jit
def _turns(out, tokens, frequencies, scale, HALF: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64)
    pairs = tl.arange(0, BLOCK)
    inside = pairs < HALF
    position = tl.load(tokens + index * TOKEN_COLUMNS + POSITION)
    angles = position.to(tl.float32) * tl.load(frequencies + pairs, inside, 0.0)
    tl.store(out + index * 2 * HALF + pairs, tl.cos(angles) * scale, inside)
    tl.store(out + index * 2 * HALF + HALF + pairs, tl.sin(angles) * scale, inside)


def turns_for(tokens: torch.Tensor, frequencies: torch.Tensor, scale: float) -> torch.Tensor:
    """Each token's cosines, then its sines. Every layer of a step uses the same ones."""
    count, half = tokens.shape[0], frequencies.shape[0]
    out = frequencies.new_empty((count, 2 * half))
    _turns[(count,)](out, tokens, frequencies, float(scale), half, 1 << (half - 1).bit_length(), num_warps=2)
    return out


@triton.jit
def _saturated(x, target):
    if target.dtype.element_ty == tl.float16:
        x = tl.where(x > 65504.0, 65504.0, tl.where(x < -65504.0, -65504.0, x))
    return x


@triton.jit
def _rotate(target, source, inside, turns, weight, eps, HALF: tl.constexpr, BLOCK: tl.constexpr):
    """`target` and `source` point to the start of each head."""
    pairs = tl.arange(0, BLOCK)[None, :]
    paired = pairs < HALF
    first = tl.load(source + pairs, inside & paired, 0.0).to(tl.float32)
    second = tl.load(source + HALF + pairs, inside & paired, 0.0).to(tl.float32)
    if weight is not None:
        factor = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + eps)[:, None]
        first *= factor * tl.load(weight + pairs, paired)
        second *= factor * tl.load(weight + HALF + pairs, paired)
    cos = tl.load(turns + pairs, paired)
    sin = tl.load(turns + HALF + pairs, paired)
    tl.store(target + pairs, _saturated(first * cos - second * sin, target), inside & paired)
    tl.store(target + HALF + pairs, _saturated(second * cos + first * sin, target), inside & paired)


@triton.jit
def _rope_store(
    queries, keys, values, qkv, tokens, turns, query_weight, query_eps, key_weight, key_eps,
    QUERY: tl.constexpr, KV: tl.constexpr, SIZE: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes one token's block of query heads, of key heads or of value heads."""
    QUERY_BLOCKS: tl.constexpr = (QUERY + BLOCK_HEADS - 1) // BLOCK_HEADS
    KV_BLOCKS: tl.constexpr = (KV + BLOCK_HEADS - 1) // BLOCK_HEADS
    index = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1)
    qkv += index * (QUERY + 2 * KV) * SIZE
    turns += index * SIZE
    if block < QUERY_BLOCKS:
        heads = block * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
        target = queries + (index * QUERY + heads) * SIZE
        _rotate(target, qkv + heads * SIZE, heads < QUERY, turns, query_weight, query_eps, SIZE // 2, BLOCK)
    else:
        heads = (block - QUERY_BLOCKS) % KV_BLOCKS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
        slot = tl.load(tokens + index * TOKEN_COLUMNS + SLOT).to(tl.int64)
        at = ((slot // PAGE * KV + heads) * PAGE + slot % PAGE) * SIZE
        if block < QUERY_BLOCKS + KV_BLOCKS:
            _rotate(keys + at, qkv + (QUERY + heads) * SIZE, heads < KV, turns, key_weight, key_eps, SIZE // 2, BLOCK)
        else:
            dims = tl.arange(0, 2 * BLOCK)[None, :]
            inside = (heads < KV) & (dims < SIZE)
            value = _saturated(tl.load(qkv + (QUERY + KV + heads) * SIZE + dims, inside).to(tl.float32), values)
            # Attention weighs a later token's value by zero, which would not keep a NaN or an infinity out of a
            # prefix that other requests share. A broken token still shows, in its key and in its own row.
            tl.store(values + at + dims, tl.where(tl.abs(value) < float("inf"), value, 0.0), inside)


def rope_store(
    qkv: torch.Tensor,
    tokens: torch.Tensor,
    turns: torch.Tensor,
    pool: tuple[torch.Tensor, torch.Tensor],
    heads: Heads,
    query_norm: HeadNorm,
    key_norm: HeadNorm,
) -> torch.Tensor:
    """`pool` is a layer's keys and values, each `[pages, kv heads, tokens, head size]`. Queries take its dtype."""
    count, block_heads = qkv.shape[0], 8
    queries = pool[0].new_empty((count, heads.query * heads.size))
    blocks = -(-heads.query // block_heads) + 2 * -(-heads.kv // block_heads)
    _rope_store[count, blocks](
        queries, *pool, qkv, tokens, turns, *query_norm, *key_norm,
        heads.query, heads.kv, heads.size, block_heads, 1 << (heads.size // 2 - 1).bit_length(), num_warps=2,
    )  # fmt: skip
    return queries
