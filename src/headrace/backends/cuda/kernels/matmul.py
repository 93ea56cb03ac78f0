"""A batch-invariant matmul: a row's result depends neither on the other rows nor on their number.

cuBLAS picks its order of summation by the batch size. Here every tile walks the inner dimension from start to end in
the same steps, and has at least 64 rows, so that all tiles use one kind of tensor-core instruction.
"""

from functools import cache
from typing import Final, NamedTuple

import torch
import triton
import triton.language as tl

from headrace.backends.cuda.device import GpuSpec


class _MatmulTile(NamedTuple):
    rows: int
    outputs: int
    warps: int
    stages: int


_STEP: Final = 64
_TILES: Final = (
    _MatmulTile(128, 256, 8, 4),
    _MatmulTile(128, 128, 8, 4),
    _MatmulTile(64, 128, 4, 4),
    _MatmulTile(64, 64, 4, 6),
    _MatmulTile(64, 32, 4, 8),  # narrow and deeply pipelined, so that even a small matrix keeps every SM loading
)
GROUP_M = tl.constexpr(8)


@triton.jit(do_not_specialize=["count"])
def _matmul(
    out, x, weight, bias, count,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_OUTPUTS: tl.constexpr,
    STEP: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    # Grouped launch order: neighbouring programs take `GROUP_M` row tiles, and share both operands in the L2 cache.
    PER_GROUP: tl.constexpr = GROUP_M * ((OUTPUTS + TILE_OUTPUTS - 1) // TILE_OUTPUTS)
    group_start = tl.program_id(0) // PER_GROUP * GROUP_M
    group_height = tl.minimum((count + TILE_ROWS - 1) // TILE_ROWS - group_start, GROUP_M)
    in_group = tl.program_id(0) % PER_GROUP
    rows = ((group_start + in_group % group_height) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    outputs = (in_group // group_height * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[None, :]
    steps = tl.arange(0, STEP)
    head = tl.program_id(1) if HEADS > 1 else 0
    x += (rows.to(tl.int64) * HEADS + head) * INPUTS + steps[None, :]
    weight += (head * OUTPUTS + outputs % OUTPUTS).to(tl.int64) * INPUTS + steps[:, None]
    acc = tl.full((TILE_ROWS, TILE_OUTPUTS), 0.0, tl.float32)
    for start in range(0, INPUTS, STEP):
        if INPUTS % STEP == 0:
            left = tl.load(x + start, rows < count, 0.0)
            right = tl.load(weight + start)
        else:
            left = tl.load(x + start, (rows < count) & (start + steps[None, :] < INPUTS), 0.0)
            right = tl.load(weight + start, start + steps[:, None] < INPUTS, 0.0)
        acc = tl.dot(left, right, acc, input_precision="ieee")
    if bias is not None:
        acc += tl.load(bias + outputs, outputs < OUTPUTS)
    tl.store(out + (rows.to(tl.int64) * HEADS + head) * OUTPUTS + outputs, acc, (rows < count) & (outputs < OUTPUTS))


@cache
def _tile(spec: GpuSpec, rows: int, outputs: int, value_bytes: int) -> _MatmulTile:
    """Returns the largest tile that keeps most SMs busy. float32 has no tensor cores, and always gets the smallest."""

    def stages(tile: _MatmulTile) -> int:
        return min(tile.stages, spec.shared_bytes // ((tile.rows + tile.outputs) * _STEP * value_bytes))

    def suits(tile: _MatmulTile) -> bool:
        programs = -(-rows // tile.rows) * -(-outputs // tile.outputs)
        return value_bytes == 2 and tile.rows <= max(rows, 64) and stages(tile) > 2 and programs > 0.9 * spec.num_sms

    tile = next(filter(suits, _TILES), _TILES[-1])
    return tile._replace(stages=stages(tile))


def matmul(
    spec: GpuSpec, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype, heads: int = 1
) -> torch.Tensor:
    """Returns `x @ weight.T + bias`. With `heads`, each head's columns of `x` use that head's rows of `weight`.

    The tile changes only at powers of two of the row count, so the warm-up can compile every one.
    """
    count, outputs, inputs = x.shape[0], weight.shape[0] // heads, weight.shape[1]
    tile = _tile(spec, 1 << (count - 1).bit_length(), outputs * heads, weight.itemsize)
    out = x.new_empty((count, outputs * heads), dtype=dtype)
    _matmul[-(-count // tile.rows) * -(-outputs // tile.outputs), heads](
        out, x, weight, bias, count, outputs, inputs, tile.rows, tile.outputs, _STEP, heads,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out
