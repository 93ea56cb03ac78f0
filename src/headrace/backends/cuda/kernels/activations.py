"""Activation functions."""

import torch
import triton
import triton.language as tl

from headrace.backends.ops import CLAMPED_LIMIT, CLAMPED_SLOPE, GatedActivation, UngatedActivation

LIMIT, SLOPE = tl.constexpr(CLAMPED_LIMIT), tl.constexpr(CLAMPED_SLOPE)
ROOT_8_OVER_PI, ROOT_HALF = tl.constexpr(1.5957691216057308), tl.constexpr(0.7071067811865476)


@triton.jit
def tanh(x):
    return 1 - 2 / (tl.exp(2 * x) + 1)


@triton.jit
def _curve(x, CURVE: tl.constexpr):
    if CURVE == "silu":
        x /= 1 + tl.exp(-x)
    elif CURVE == "clamped":
        x = tl.where(x > LIMIT, LIMIT, x)  # unlike a minimum, this keeps a NaN
        x /= 1 + tl.exp(-x * SLOPE)
    elif CURVE == "quick_gelu":
        x /= 1 + tl.exp(-x * SLOPE)
    elif CURVE == "gelu_tanh":
        x /= 1 + tl.exp(-(x + 0.044715 * x * x * x) * ROOT_8_OVER_PI)
    elif CURVE == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * ROOT_HALF)
    else:
        x = tanh(x)
    return x


@triton.jit
def _gate(out, both, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CURVE: tl.constexpr):
    index = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gates = tl.load(both + index * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(both + index * 2 * WIDTH + WIDTH + columns, inside).to(tl.float32)
    if CURVE == "clamped":
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
    tl.store(out + index * WIDTH + columns, _curve(gates, CURVE) * up, inside)


def gate(both: torch.Tensor, activation: GatedActivation) -> torch.Tensor:
    """A row of `both` holds the gate's values, then up's."""
    count, width, block = both.shape[0], both.shape[1] // 2, 1024
    out = both.new_empty((count, width))
    _gate[count, -(-width // block)](out, both, width, block, activation)
    return out


@triton.jit
def _activate(out, x, scale, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CURVE: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    values = tl.load(x + at, columns < WIDTH).to(tl.float32)
    tl.store(out + at, _curve(values / scale, CURVE) * scale, columns < WIDTH)


def activate(x: torch.Tensor, curve: UngatedActivation, scale: float = 1.0) -> torch.Tensor:
    """`scale * curve(x / scale)`."""
    (count, width), block, out = x.shape, 1024, torch.empty_like(x)
    _activate[count, -(-width // block)](out, x, float(scale), width, block, curve)
    return out
