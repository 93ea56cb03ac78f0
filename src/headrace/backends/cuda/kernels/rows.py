"""Operations that treat each token's row on its own."""

import torch
import triton
import triton.language as tl

from headrace.backends.cuda.kernels.quantized_matmul import Band, coding, load_weights
from headrace.backends.quantized import Scheme
from headrace.core.step import PENDING_TOKEN

# The columns of a step's table of tokens. From `AXES` on, there is a rotary position for each of three axes.
TOKEN, POSITION, SLOT, ROW, WINDOW_SLOT, LONG_ROPE, AXES = map(tl.constexpr, range(7))
TOKEN_COLUMNS = tl.constexpr(12)  # padded, so that a row is a multiple of 16 bytes
PENDING = tl.constexpr(PENDING_TOKEN)


@triton.jit
def _embed(
    out, values, highs, scales, offsets, tokens, drawn, scale,
    WIDTH: tl.constexpr, STEP: tl.constexpr, BITS: tl.constexpr, BLOCK: tl.constexpr, CODE: tl.constexpr,
):  # fmt: skip
    index, step = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token = tl.load(tokens + index * TOKEN_COLUMNS + TOKEN)
    if token == PENDING:
        # A row that drew no token has failed, and any embedding will do for it.
        token = tl.maximum(tl.load(drawn + tl.load(tokens + index * TOKEN_COLUMNS + ROW)), 0)
    row = token + tl.full((1, 1), 0, tl.int64)
    weights = load_weights(values, highs, scales, offsets, row, step, WIDTH, STEP, BITS, BLOCK, CODE)
    columns = step * STEP + tl.arange(0, STEP)[None, :]
    tl.store(out + index * WIDTH + columns, weights.to(tl.float32) * scale, columns < WIDTH)


def embed(
    table: Band, scheme: Scheme | None, width: int, tokens: torch.Tensor, drawn: torch.Tensor, scale: float
) -> torch.Tensor:
    """In float32, which the residual stream keeps. `drawn` holds the token that each row drew last."""
    count, step = tokens.shape[0], 1024
    out = tokens.new_empty((count, width), dtype=torch.float32)
    _embed[count, -(-width // step)](out, *table, tokens, drawn, float(scale), width, step, *coding(scheme))
    return out


@triton.jit
def _add_norm(out, stream, update, weight, bias, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ADDS: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = tl.load(weight + columns, inside)
    total = tl.load(stream + at, inside, 0.0).to(tl.float32)
    if update is not None:
        total += tl.load(update + at, inside, 0.0).to(tl.float32)
    x = total
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    before = 0.0
    if ADDS:  # read ahead of the sum, which all threads wait for, since they may share an element
        before = tl.load(out + at, inside)
    x = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain
    if bias is not None:
        x += tl.load(bias + columns, inside)
    if ADDS:
        x += before
    tl.store(out + at, x, inside)
    if update is not None:
        tl.store(stream + at, total, inside)


def add_norm(
    out: torch.Tensor,
    stream: torch.Tensor,
    update: torch.Tensor | None,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    eps: float,
    adds: bool,
) -> None:
    """Add `update` to `stream` in place, and write or add the sum's norm to `out`. A `bias` makes it a layer norm."""
    count, width = stream.shape
    block = 1 << (width - 1).bit_length()
    warps = min(max(block // 512, 1), 16)
    _add_norm[(count,)](out, stream, update, weight, bias, float(eps), width, block, adds, num_warps=warps)
