"""Kernels that normalize queries and keys over all heads, and that scale queries by their position."""

import torch
import triton
import triton.language as tl

from headrace.backends.cuda.kernels.rowwise import POSITION, TOKEN_COLUMNS
from headrace.backends.ops import NormShard, PositionScale
from headrace.utils.integers import ceil_div

_BLOCK = 1024


@triton.jit
def _sum_of_squares(row, FIRST: tl.constexpr, END: tl.constexpr, BLOCK: tl.constexpr):
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(FIRST, END, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(row + columns, columns < END, 0.0).to(tl.float32)
        sums += x * x
    return tl.sum(sums)


@triton.jit
def _mean_squares(
    means, qkv, query_factor, key_factor,
    WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    row = qkv + token * WIDTH
    tl.store(means + 2 * token, _sum_of_squares(row, 0, QUERIES, BLOCK) * query_factor)
    tl.store(means + 2 * token + 1, _sum_of_squares(row, QUERIES, QUERIES + KEYS, BLOCK) * key_factor)


@triton.jit
def _normalize(
    out, qkv, means, query_weight, query_eps, key_weight, key_eps,
    WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_query, is_key = columns < QUERIES, (columns >= QUERIES) & (columns < QUERIES + KEYS)
    query_gain = tl.load(query_weight + columns, is_query, 0.0) * tl.rsqrt(tl.load(means + 2 * token) + query_eps)
    key_gain = tl.load(key_weight + columns - QUERIES, is_key, 0.0) * tl.rsqrt(tl.load(means + 2 * token + 1) + key_eps)
    gain = tl.where(is_query, query_gain, tl.where(is_key, key_gain, 1.0))
    x = tl.load(qkv + token * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, x * gain, columns < WIDTH)


def qk_norm(
    qkv: torch.Tensor,
    query_norm: tuple[torch.Tensor, float],
    key_norm: tuple[torch.Tensor, float],
    shard: NormShard | None,
) -> torch.Tensor:
    """Computes `Ops.qk_norm`. Each norm is its weight and its epsilon."""
    (count, width), queries, keys = qkv.shape, len(query_norm[0]), len(key_norm[0])
    factors = (shard.query_factor, shard.key_factor) if shard else (1 / queries, 1 / keys)
    means, out = qkv.new_empty((count, 2), dtype=torch.float32), torch.empty_like(qkv)
    _mean_squares[(count,)](means, qkv, *factors, width, queries, keys, _BLOCK)
    if shard:
        shard.reduce(means)
    _normalize[count, ceil_div(width, _BLOCK)](out, qkv, means, *query_norm, *key_norm, width, queries, keys, _BLOCK)
    return out


@triton.jit
def _scale_by_position(out, x, tokens, beta, PERIOD: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    periods = tl.load(tokens + token * TOKEN_COLUMNS + POSITION) // PERIOD
    scale = 1.0 + beta * tl.log(1.0 + periods.to(tl.float32))
    values = tl.load(x + token * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, values * scale, columns < WIDTH)


def scale_by_position(x: torch.Tensor, tokens: torch.Tensor, scale: PositionScale) -> torch.Tensor:
    """Computes `Ops.scale_by_position`. `tokens` is the step's token table."""
    (count, width), out = x.shape, torch.empty_like(x)
    _scale_by_position[count, ceil_div(width, _BLOCK)](out, x, tokens, float(scale.beta), scale.period, width, _BLOCK)
    return out
