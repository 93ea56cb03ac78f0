"""Operations that treat each token's row on its own."""

import torch
import triton
import triton.language as tl

from headrace.core.step import PENDING_TOKEN

# The columns of a step's table of tokens.
TOKEN, POSITION, SLOT, ROW, TOKEN_COLUMNS = map(tl.constexpr, range(5))
PENDING = tl.constexpr(PENDING_TOKEN)


@triton.jit
def _embed(out, table, tokens, drawn, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64)
    token = tl.load(tokens + index * TOKEN_COLUMNS + TOKEN)
    if token == PENDING:
        # A row that drew no token has failed, and any embedding will do for it.
        token = tl.maximum(tl.load(drawn + tl.load(tokens + index * TOKEN_COLUMNS + ROW)), 0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(table + token.to(tl.int64) * WIDTH + columns, columns < WIDTH)
    tl.store(out + index * WIDTH + columns, values.to(tl.float32), columns < WIDTH)


def embed(table: torch.Tensor, tokens: torch.Tensor, drawn: torch.Tensor) -> torch.Tensor:
    """In float32, which the residual stream keeps. `drawn` holds the token that each row drew last."""
    count, width, block = tokens.shape[0], table.shape[1], 1024
    out = table.new_empty((count, width), dtype=torch.float32)
    _embed[count, -(-width // block)](out, table, tokens, drawn, width, block)
    return out


@triton.jit
def _add_norm(out, stream, update, weight, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = tl.load(weight + columns, inside)
    x = tl.load(stream + at, inside, 0.0).to(tl.float32)
    if update is not None:
        x += tl.load(update + at, inside, 0.0).to(tl.float32)
    tl.store(out + at, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain, inside)
    if update is not None:
        tl.store(stream + at, x, inside)


def add_norm(
    stream: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float, dtype: torch.dtype
) -> torch.Tensor:
    """Add `update` to `stream` in place, and return the sum's norm."""
    count, width = stream.shape
    block = 1 << (width - 1).bit_length()
    out = torch.empty_like(stream, dtype=dtype)
    _add_norm[(count,)](out, stream, update, weight, float(eps), width, block, num_warps=min(max(block // 512, 1), 16))
    return out


@triton.jit
def _silu_gate(out, both, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(both + index * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(both + index * 2 * WIDTH + WIDTH + columns, inside).to(tl.float32)
    tl.store(out + index * WIDTH + columns, gate / (1 + tl.exp(-gate)) * up, inside)


def silu_gate(both: torch.Tensor) -> torch.Tensor:
    """A row of `both` holds the gate's values, then up's."""
    count, width, block = both.shape[0], both.shape[1] // 2, 1024
    out = both.new_empty((count, width))
    _silu_gate[count, -(-width // block)](out, both, width, block)
    return out
