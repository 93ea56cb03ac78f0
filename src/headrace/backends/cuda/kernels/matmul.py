"""A matrix product whose rows do not depend on each other, or on how many there are.

cuBLAS picks its order of summation by the batch's size. Here every tile walks the inner dimension from start to end
in the same steps, and has at least 64 rows, so that all tiles use one kind of tensor-core instruction.
"""

from functools import cache
from typing import Final, NamedTuple

import torch
import triton
import triton.language as tl

from headrace.backends.cuda.device import Chip


class _Tile(NamedTuple):
    rows: int
    outputs: int
    warps: int
    stages: int


_STEP: Final = 64
_TILES: Final = (
    _Tile(128, 256, 8, 4),
    _Tile(128, 128, 8, 4),
    _Tile(64, 128, 4, 4),
    _Tile(64, 64, 4, 6),
    _Tile(64, 32, 4, 8),  # narrow and deep: even a small matrix keeps every processor's loads in flight
)
BAND = tl.constexpr(8)


@triton.jit(do_not_specialize=["count"])
def _matmul(
    out, x, weight, bias, count,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_OUTPUTS: tl.constexpr,
    STEP: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    # Programs that run together take a band of rows, so that they share both operands in the L2 cache.
    PER_BAND: tl.constexpr = BAND * ((OUTPUTS + TILE_OUTPUTS - 1) // TILE_OUTPUTS)
    band_start = tl.program_id(0) // PER_BAND * BAND
    band_height = tl.minimum((count + TILE_ROWS - 1) // TILE_ROWS - band_start, BAND)
    in_band = tl.program_id(0) % PER_BAND
    rows = ((band_start + in_band % band_height) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    outputs = (in_band // band_height * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[None, :]
    steps = tl.arange(0, STEP)
    head = tl.program_id(1) if HEADS > 1 else 0
    x += (rows.to(tl.int64) * HEADS + head) * INPUTS + steps[None, :]
    weight += (head * OUTPUTS + outputs % OUTPUTS).to(tl.int64) * INPUTS + steps[:, None]
    sums = tl.full((TILE_ROWS, TILE_OUTPUTS), 0.0, tl.float32)
    for start in range(0, INPUTS, STEP):
        if INPUTS % STEP == 0:
            left = tl.load(x + start, rows < count, 0.0)
            right = tl.load(weight + start)
        else:
            left = tl.load(x + start, (rows < count) & (start + steps[None, :] < INPUTS), 0.0)
            right = tl.load(weight + start, start + steps[:, None] < INPUTS, 0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + outputs, outputs < OUTPUTS)
    tl.store(out + (rows.to(tl.int64) * HEADS + head) * OUTPUTS + outputs, sums, (rows < count) & (outputs < OUTPUTS))


@cache
def _tile(chip: Chip, rows: int, outputs: int, value_bytes: int) -> _Tile:
    """The largest that keeps most of the chip busy. float32 runs without tensor cores, and only in the smallest."""

    def stages(tile: _Tile) -> int:
        return min(tile.stages, chip.shared_bytes // ((tile.rows + tile.outputs) * _STEP * value_bytes))

    def suits(tile: _Tile) -> bool:
        programs = -(-rows // tile.rows) * -(-outputs // tile.outputs)
        return value_bytes == 2 and tile.rows <= max(rows, 64) and stages(tile) > 2 and programs > 0.9 * chip.processors

    tile = next(filter(suits, _TILES), _TILES[-1])
    return tile._replace(stages=stages(tile))


def matmul(
    chip: Chip, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype, heads: int = 1
) -> torch.Tensor:
    """`x @ weight.T + bias`. With `heads`, each run of `x` meets its own share of the weight's rows.

    The tile changes only at powers of two, so a warm-up can meet every one.
    """
    count, outputs, inputs = x.shape[0], weight.shape[0] // heads, weight.shape[1]
    tile = _tile(chip, 1 << (count - 1).bit_length(), outputs * heads, weight.itemsize)
    out = x.new_empty((count, outputs * heads), dtype=dtype)
    _matmul[-(-count // tile.rows) * -(-outputs // tile.outputs), heads](
        out, x, weight, bias, count, outputs, inputs, tile.rows, tile.outputs, _STEP, heads,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out
