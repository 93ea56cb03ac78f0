"""Activation functions, and the other elementwise kernels."""

import torch
import triton
import triton.language as tl

from headrace.backends.ops import CLAMPED_LIMIT, CLAMPED_SLOPE, GatedActivation, UngatedActivation
from headrace.utils.integers import ceil_div

LIMIT, SLOPE = tl.constexpr(CLAMPED_LIMIT), tl.constexpr(CLAMPED_SLOPE)
ROOT_8_OVER_PI, ROOT_HALF = tl.constexpr(1.5957691216057308), tl.constexpr(0.7071067811865476)


@triton.jit
def tanh(x):
    return 1 - 2 / (tl.exp(2 * x) + 1)


@triton.jit
def _activation(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        x /= 1 + tl.exp(-x)
    elif ACTIVATION == "clamped":
        x = tl.where(x > LIMIT, LIMIT, x)  # unlike a minimum, this keeps a NaN
        x /= 1 + tl.exp(-x * SLOPE)
    elif ACTIVATION == "quick_gelu":
        x /= 1 + tl.exp(-x * SLOPE)
    elif ACTIVATION == "gelu_tanh":
        x /= 1 + tl.exp(-(x + 0.044715 * x * x * x) * ROOT_8_OVER_PI)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * ROOT_HALF)
    elif ACTIVATION == "tanh":
        x = tanh(x)
    elif ACTIVATION == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    return x


@triton.jit
def _gate(out, gate_up, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ACTIVATION: tl.constexpr):
    index = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gates = tl.load(gate_up + index * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up + index * 2 * WIDTH + WIDTH + columns, inside).to(tl.float32)
    if ACTIVATION == "clamped":
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
    tl.store(out + index * WIDTH + columns, _activation(gates, ACTIVATION) * up, inside)


def gate(gate_up: torch.Tensor, activation: GatedActivation) -> torch.Tensor:
    """Applies a gated activation. A row of `gate_up` holds the gate projection, then the up projection."""
    count, width, block = gate_up.shape[0], gate_up.shape[1] // 2, 1024
    out = gate_up.new_empty((count, width))
    _gate[count, ceil_div(width, block)](out, gate_up, width, block, activation)
    return out


@triton.jit
def _activate(out, x, scale, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ACTIVATION: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    values = tl.load(x + at, columns < WIDTH).to(tl.float32)
    tl.store(out + at, _activation(values / scale, ACTIVATION) * scale, columns < WIDTH)


def activate(x: torch.Tensor, activation: UngatedActivation, scale: float = 1.0) -> torch.Tensor:
    """Returns `scale * activation(x / scale)`."""
    (count, width), block, out = x.shape, 1024, torch.empty_like(x)
    _activate[count, ceil_div(width, block)](out, x, float(scale), width, block, activation)
    return out


@triton.jit
def _apply_gate(
    out, x, gates, WIDTH: tl.constexpr, GATE_WIDTH: tl.constexpr, BLOCK: tl.constexpr, ACTIVATION: tl.constexpr
):
    index = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    factors = _activation(tl.load(gates + index * GATE_WIDTH + columns % GATE_WIDTH).to(tl.float32), ACTIVATION)
    values = tl.load(x + index * WIDTH + columns, inside).to(tl.float32)
    tl.store(out + index * WIDTH + columns, factors * values, inside)


def apply_gate(x: torch.Tensor, gates: torch.Tensor, activation: UngatedActivation) -> torch.Tensor:
    """Returns `activation(gates) * x`. `gates` is as wide as `x`, or is a single column."""
    (count, width), block, out = x.shape, 1024, torch.empty_like(x)
    _apply_gate[count, ceil_div(width, block)](out, x, gates, width, gates.shape[1], block, activation)
    return out


@triton.jit
def _scale_add(out, x, scale, scales, residual, WIDTH: tl.constexpr, NUM_SCALES: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    values = tl.load(x + at, inside).to(tl.float32)
    if scales is None:
        values *= scale
    else:
        values *= tl.load(scales + columns % NUM_SCALES)
    if residual is not None:
        values += tl.load(residual + at, inside).to(tl.float32)
    tl.store(out + at, values, inside)


def scale_add(x: torch.Tensor, scale: float | torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
    """Returns `x * scale + residual` in float32. A tensor holds a scale for each column, or a single one."""
    (count, width), block, out = x.shape, 1024, torch.empty_like(x, dtype=torch.float32)
    scalar, scales, num_scales = (1.0, scale, len(scale)) if isinstance(scale, torch.Tensor) else (scale, None, 1)
    _scale_add[count, ceil_div(width, block)](out, x, float(scalar), scales, residual, width, num_scales, block)
    return out
