"""The columns of a step's token table, and the row-wise kernels: embedding lookup and fused add and norm."""

import torch
import triton
import triton.language as tl

from headrace.backends.cuda.kernels.quantized_matmul import WeightSlab, load_weights, scheme_arguments
from headrace.backends.quantized import Scheme
from headrace.core.step import PENDING_TOKEN
from headrace.utils.integers import ceil_div

# The token table has a row for each token of the step. Its columns are the token's id, its position, 1 if it uses
# LongRoPE's long frequencies, and its batch slot. From `AXES` on, it holds a position for each of M-RoPE's three axes.
# The last column is the token's entry of `Batch.image_lookahead`.
TOKEN, POSITION, LONG_ROPE, BATCH_SLOT, AXES = map(tl.constexpr, range(5))
LOOKAHEAD = tl.constexpr(7)
TOKEN_COLUMNS = tl.constexpr(8)  # a row must be a multiple of 16 bytes
PENDING = tl.constexpr(PENDING_TOKEN)


@triton.jit
def _embed(
    out, values, highs, scales, offsets, factors, signs, tokens, last_tokens, scale,
    WIDTH: tl.constexpr, BLOCK_K: tl.constexpr, codebook, BITS: tl.constexpr, QUANT_BLOCK: tl.constexpr,
    CODE: tl.constexpr, FACTOR: tl.constexpr, SUPERBLOCK: tl.constexpr,
):  # fmt: skip
    index, step = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token = tl.load(tokens + index * TOKEN_COLUMNS + TOKEN)
    if token == PENDING:
        # The previous step sampled this token, and left it in `last_tokens`. A negative id there means that sampling
        # failed. The request then fails too, so token 0 can stand in.
        token = tl.maximum(tl.load(last_tokens + tl.load(tokens + index * TOKEN_COLUMNS + BATCH_SLOT)), 0)
    row = token + tl.full((1, 1), 0, tl.int64)
    weights = load_weights(
        values, highs, scales, offsets, factors, signs, codebook, row, step,
        WIDTH, BLOCK_K, BITS, QUANT_BLOCK, CODE, FACTOR, SUPERBLOCK,
    )  # fmt: skip
    columns = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    tl.store(out + index * WIDTH + columns, weights.to(tl.float32) * scale, columns < WIDTH)


def embed(
    table: WeightSlab, scheme: Scheme | None, width: int, tokens: torch.Tensor, last_tokens: torch.Tensor, scale: float
) -> torch.Tensor:
    """Returns the embeddings in float32, the residual stream's dtype.

    `last_tokens` holds each batch slot's last sampled token, which stands in for `PENDING_TOKEN`.
    """
    count, step = tokens.shape[0], 1024
    out = tokens.new_empty((count, width), dtype=torch.float32)
    _embed[count, ceil_div(width, step)](
        out, *table, tokens, last_tokens, float(scale), width, step, *scheme_arguments(scheme, tokens.device)
    )
    return out


@triton.jit
def _add_norm(out, residual, update, weight, bias, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ADDS: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = tl.load(weight + columns, inside)
    total = tl.load(residual + at, inside, 0.0).to(tl.float32)
    if update is not None:
        total += tl.load(update + at, inside, 0.0).to(tl.float32)
    x = total
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    before = 0.0
    # Several threads may hold the same element of `out`, and all must read it before any writes it. The load therefore
    # comes before the sum below, which acts as a barrier.
    if ADDS:
        before = tl.load(out + at, inside)
    x = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain
    if bias is not None:
        x += tl.load(bias + columns, inside)
    if ADDS:
        x += before
    tl.store(out + at, x, inside)
    if update is not None:
        tl.store(residual + at, total, inside)


def add_norm(
    out: torch.Tensor,
    residual: torch.Tensor,
    update: torch.Tensor | None,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    eps: float,
    adds: bool,
) -> None:
    """Adds `update` to `residual` in place, and writes the norm of the sum to `out`, or adds it if `adds`.

    The norm is RMSNorm, or LayerNorm if there is a `bias`.
    """
    count, width = residual.shape
    block = 1 << (width - 1).bit_length()
    warps = min(max(block // 512, 1), 16)
    _add_norm[(count,)](out, residual, update, weight, bias, float(eps), width, block, adds, num_warps=warps)
