"""FP8 experts that are stacked in one tensor for each layer, as in Qwen3-VL's checkpoints."""

from collections.abc import Collection, Iterator
from functools import partial

import numpy as np

from headrace.backends.dtypes import widen
from headrace.backends.ops import HostMatrix
from headrace.backends.quantized import FP8, FP8_32
from headrace.core.errors import LaunchError
from headrace.models.quantization.base import QuantizedWeight, fp8_matrix, group_indexes, modules_with
from headrace.models.weights.tensors import Safetensors


def stacked_fp8_experts(files: Safetensors, group_sizes: Collection[int]) -> Iterator[QuantizedWeight]:
    """Yields each expert's two matrices. A stack, and its scales, may be [experts, inputs, outputs] or the reverse."""
    for experts in modules_with(files, ".gate_up_proj_scale_inv"):
        stacks = f"{experts}.gate_up_proj", f"{experts}.down_proj"
        gate_up, down = (files.shape(stack, axes=3) for stack in stacks)
        # The gate and up projections together have twice as many outputs as the down projection has inputs.
        transposed = gate_up[1:] == (down[2], 2 * down[1])
        for stack, (count, rows, columns) in zip(stacks, (gate_up, down), strict=True):
            sources, shape = [stack, f"{stack}_scale_inv"], (columns, rows) if transposed else (rows, columns)
            if files.shape(sources[1], axes=3)[0] != count:
                raise LaunchError(f"{sources[1]} does not have scales for each expert of {stack}")
            bits_per_weight = (FP8_32 if shape[1] % FP8.block else FP8).bits_per_weight
            for expert in range(count):
                name = f"{experts}.{expert}.{stack.rpartition('.')[2]}.weight"
                read = partial(_read_expert, files, stack, expert, transposed, group_sizes)
                yield QuantizedWeight(name, shape, bits_per_weight, read, sources)


def _read_expert(
    files: Safetensors, stack: str, expert: int, transposed: bool, group_sizes: Collection[int]
) -> HostMatrix:
    name = f"{stack}_scale_inv"
    codes = files.read_raw(stack, files.shape(stack), "F8_E4M3", index=expert)
    grid = widen(files.read_part(name, files.shape(name), 0, range(expert, expert + 1)))[0]
    if transposed:
        codes, grid = np.ascontiguousarray(codes.T), grid.T
    rows, columns = (group_indexes(name, *sizes, group_sizes) for sizes in zip(codes.shape, grid.shape, strict=True))
    return fp8_matrix(stack, codes, grid[rows], columns)
