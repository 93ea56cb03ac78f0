"""Reads weights in any storage, and multiplies by them. Codes are widened in registers, a tile at a time.

The weights are the left operand, which tensor cores take from registers, so a tile may have as few as 16 tokens. As in
`matmul`, every tile walks the inner dimension in the same steps, and a token's result depends on no other token.
"""

from typing import Final, NamedTuple

import torch
import triton
import triton.language as tl

from headrace.backends.cuda.device import Chip
from headrace.backends.quantized import Scheme


class Band(NamedTuple):
    """Rows of a matrix that are stored alike. Codes fill each byte from its lowest bit."""

    values: torch.Tensor  # the weights, or codes of 8 bits, or the low 4 bits of narrower codes
    highs: torch.Tensor | None = None  # the other bits of codes of 5 or 6
    scales: torch.Tensor | None = None
    offsets: torch.Tensor | None = None


class Tile(NamedTuple):
    rows: int
    outputs: int
    warps: int
    stages: int
    step: int


_TILES: Final = (16, 64, 4), (64, 64, 4), (128, 128, 8)


def coding(scheme: Scheme | None) -> tuple[int, int, str]:
    """The constants `BITS`, `BLOCK` and `CODE`."""
    return (scheme.bits, scheme.block, scheme.code) if scheme else (0, 0, "")


@triton.jit
def _fields(plane, rows, step, INPUTS: tl.constexpr, STEP: tl.constexpr, BITS: tl.constexpr):
    WIDTH: tl.constexpr = INPUTS * BITS // 8
    at = step * (STEP * BITS // 8) + tl.arange(0, STEP * BITS // 8)[None, :]
    fields = tl.load(plane + rows * WIDTH + at, at < WIDTH, 0)
    for level in tl.static_range(3):
        if 4 >> level >= BITS:
            fields = tl.interleave(fields & (1 << (4 >> level)) - 1, fields >> (4 >> level))
    return fields


@triton.jit
def _numbers(codes, BITS: tl.constexpr, CODE: tl.constexpr, ZERO: tl.constexpr):
    """Moves each code's bits into a float, which is far quicker than a conversion, and needs no FP8 hardware."""
    if CODE == "integer":
        numbers = (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + ZERO)
    else:
        SHIFT: tl.constexpr = 7 if CODE == "e4m3" else 9
        UNIT: tl.constexpr = 256.0 if CODE == "e4m3" else 16384.0  # makes up for float16's larger bias
        wide = codes.to(tl.uint16)
        halves = wide >> BITS - 1 << 15 | (wide & (1 << BITS - 1) - 1) << SHIFT
        numbers = halves.to(tl.float16, bitcast=True).to(tl.float32) * UNIT
    return numbers


@triton.jit
def load_weights(
    values, highs, scales, offsets, rows, step,
    INPUTS: tl.constexpr, STEP: tl.constexpr, BITS: tl.constexpr, BLOCK: tl.constexpr, CODE: tl.constexpr,
):  # fmt: skip
    """The inputs from `step * STEP` on of `rows`, which is a column of int64. Past `INPUTS` they are zero."""
    if BITS == 0:
        at = step * STEP + tl.arange(0, STEP)[None, :]
        weights = tl.load(values + rows * INPUTS + at, at < INPUTS, 0.0)
    else:
        codes = _fields(values, rows, step, INPUTS, STEP, 8 if BITS == 8 else 4)
        if highs is not None:
            codes |= _fields(highs, rows, step, INPUTS, STEP, BITS - 4) << 4
        numbers = _numbers(codes, BITS, CODE, 1 << BITS - 1 if offsets is None else 0)
        blocks = step * (STEP // BLOCK) + tl.arange(0, STEP // BLOCK)[None, :]
        at, inside = rows * (INPUTS // BLOCK) + blocks, blocks < INPUTS // BLOCK
        scaled = tl.reshape(numbers, (rows.shape[0], STEP // BLOCK, BLOCK))
        scaled *= tl.load(scales + at, inside, 0.0).to(tl.float32)[:, :, None]
        if offsets is not None:
            scaled += tl.load(offsets + at, inside, 0.0).to(tl.float32)[:, :, None]
        weights = tl.reshape(scaled, (rows.shape[0], STEP))
    return weights


@triton.jit
def multiply_tile(
    out, x, wanted, values, highs, scales, offsets, bias, first_output,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, TILE_OUTPUTS: tl.constexpr, STEP: tl.constexpr,
    BITS: tl.constexpr, BLOCK: tl.constexpr, CODE: tl.constexpr,
):  # fmt: skip
    """`out` and `x` are rows of pointers, to the start of each token's row."""
    outputs = first_output + tl.arange(0, TILE_OUTPUTS)[:, None]
    rows = (outputs % OUTPUTS).to(tl.int64)
    sums = tl.full((TILE_OUTPUTS, wanted.shape[1]), 0.0, tl.float32)
    for step in range((INPUTS + STEP - 1) // STEP):
        at = step * STEP + tl.arange(0, STEP)[:, None]
        right = tl.load(x + at, wanted & (at < INPUTS), 0.0)
        left = load_weights(values, highs, scales, offsets, rows, step, INPUTS, STEP, BITS, BLOCK, CODE)
        sums = tl.dot(left.to(right.dtype), right, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + rows)
    tl.store(out + outputs, sums, wanted & (outputs < OUTPUTS))


@triton.jit(do_not_specialize=["count"])
def _multiply_band(
    out, x, values, highs, scales, offsets, bias, count,
    WIDTH: tl.constexpr, FIRST: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_OUTPUTS: tl.constexpr, STEP: tl.constexpr,
    BITS: tl.constexpr, BLOCK: tl.constexpr, CODE: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)[None, :]).to(tl.int64)
    if bias is not None:
        bias += FIRST
    multiply_tile(
        out + rows * WIDTH + FIRST, x + rows * INPUTS, rows < count, values, highs, scales, offsets, bias,
        tl.program_id(0) * TILE_OUTPUTS, OUTPUTS, INPUTS, TILE_OUTPUTS, STEP, BITS, BLOCK, CODE,
    )  # fmt: skip


def tile_for(chip: Chip, rows: int, x: torch.Tensor, scheme: Scheme | None) -> Tile:
    """For a matrix that about `rows` tokens use. float32 runs without tensor cores, and only in the smallest."""
    largest = 0 if x.itemsize > 2 else 1 if scheme and not chip.is_hopper else 2
    rows, outputs, warps = _TILES[min((rows > 32) + (rows > 128), largest)]
    step, weight_bytes = (128, 1) if scheme else (64, x.itemsize)
    widened = outputs * step * x.itemsize if scheme else 0
    stages = (chip.shared_bytes - widened) // (step * (rows * x.itemsize + outputs * weight_bytes))
    return Tile(rows, outputs, warps, min(stages, 4), step)


def multiply_band(
    chip: Chip,
    out: torch.Tensor,
    x: torch.Tensor,
    band: Band,
    scheme: Scheme | None,
    bias: torch.Tensor | None,
    first: int,
) -> None:
    """Fill the band's columns of `out`, which begin at `first`. The tile changes only at powers of two."""
    (count, inputs), outputs = x.shape, len(band.values)
    tile = tile_for(chip, count, x, scheme)
    _multiply_band[-(-outputs // tile.outputs), -(-count // tile.rows)](
        out, x, *band, bias, count, out.shape[1], first, outputs, inputs, tile.rows, tile.outputs, tile.step,
        *coding(scheme), num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
