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
from headrace.utils.integers import ceil_div


class _MatmulTile(NamedTuple):
    rows: int
    outputs: int
    warps: int
    stages: int


_BLOCK_K: Final = 64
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
    OUT_FEATURES: tl.constexpr, IN_FEATURES: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    """Computes one `[BLOCK_M, BLOCK_N]` tile of the output. The grid's second axis selects the head."""
    # Grouped launch order: neighbouring programs take `GROUP_M` row tiles, and share both operands in the L2 cache.
    PER_GROUP: tl.constexpr = GROUP_M * ((OUT_FEATURES + BLOCK_N - 1) // BLOCK_N)
    group_start = tl.program_id(0) // PER_GROUP * GROUP_M
    group_rows = tl.minimum((count + BLOCK_M - 1) // BLOCK_M - group_start, GROUP_M)
    in_group = tl.program_id(0) % PER_GROUP
    rows = ((group_start + in_group % group_rows) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    outputs = (in_group // group_rows * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    k_offsets = tl.arange(0, BLOCK_K)
    head = tl.program_id(1) if HEADS > 1 else 0
    x += (rows.to(tl.int64) * HEADS + head) * IN_FEATURES + k_offsets[None, :]
    weight += (head * OUT_FEATURES + outputs % OUT_FEATURES).to(tl.int64) * IN_FEATURES + k_offsets[:, None]
    acc = tl.full((BLOCK_M, BLOCK_N), 0.0, tl.float32)
    for start in range(0, IN_FEATURES, BLOCK_K):
        if IN_FEATURES % BLOCK_K == 0:
            activations = tl.load(x + start, rows < count, 0.0)
            weights = tl.load(weight + start)
        else:
            activations = tl.load(x + start, (rows < count) & (start + k_offsets[None, :] < IN_FEATURES), 0.0)
            weights = tl.load(weight + start, start + k_offsets[:, None] < IN_FEATURES, 0.0)
        acc = tl.dot(activations, weights, acc, input_precision="ieee")
    if bias is not None:
        acc += tl.load(bias + outputs, outputs < OUT_FEATURES)
    tl.store(
        out + (rows.to(tl.int64) * HEADS + head) * OUT_FEATURES + outputs,
        acc,
        (rows < count) & (outputs < OUT_FEATURES),
    )


@cache
def _tile(spec: GpuSpec, rows: int, outputs: int, value_bytes: int) -> _MatmulTile:
    """Returns the largest tile that keeps most SMs busy. float32 has no tensor cores, and always gets the smallest."""

    def stages(tile: _MatmulTile) -> int:
        return min(tile.stages, spec.shared_bytes // ((tile.rows + tile.outputs) * _BLOCK_K * value_bytes))

    def suits(tile: _MatmulTile) -> bool:
        programs = ceil_div(rows, tile.rows) * ceil_div(outputs, tile.outputs)
        return value_bytes == 2 and tile.rows <= max(rows, 64) and stages(tile) > 2 and programs > 0.9 * spec.num_sms

    tile = next(filter(suits, _TILES), _TILES[-1])
    return tile._replace(stages=stages(tile))


def matmul(
    spec: GpuSpec, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype, heads: int = 1
) -> torch.Tensor:
    """Returns `x @ weight.T + bias`. With `heads`, each head's columns of `x` use that head's rows of `weight`.

    The tile size depends on the row count only after rounding it up to a power of two, so the warm-up can compile the
    kernel for every tile size that will be used.
    """
    count, outputs, inputs = x.shape[0], weight.shape[0] // heads, weight.shape[1]
    tile = _tile(spec, 1 << (count - 1).bit_length(), outputs * heads, weight.itemsize)
    out = x.new_empty((count, outputs * heads), dtype=dtype)
    _matmul[ceil_div(count, tile.rows) * ceil_div(outputs, tile.outputs), heads](
        out, x, weight, bias, count, outputs, inputs, tile.rows, tile.outputs, _BLOCK_K, heads,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out
