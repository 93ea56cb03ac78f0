"""The parts that all quantization methods share.

A *code* is one quantized weight, held here in a byte of its own. A *group* is a set of input features whose codes share
a scale and a zero point in the checkpoint. Each method unpacks its checkpoint layout into codes and scales, and the
`*_matrix` functions repack those in a `Scheme` that the backends support. A scheme has one scale for each *block*,
which is a fixed number of adjacent input features. A group's scale is repeated for each of its blocks.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Final

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from headrace.backends.dtypes import widen
from headrace.backends.ops import HostArray, HostMatrix
from headrace.backends.quantized import (
    CODE_VALUES,
    FP8,
    FP8_32,
    INPUT_MULTIPLE,
    INT4,
    INT4_OFFSET,
    INT8,
    MXFP4,
    Quantized,
    Scheme,
)
from headrace.core.errors import LaunchError
from headrace.models.quantization.module_patterns import matches
from headrace.models.weights.tensors import Safetensors
from headrace.utils.integers import ceil_div

Codes = NDArray[np.uint8]
# The group of each input feature, like GPTQ's `g_idx`. Its shape is [in_features].
GroupIndexes = NDArray[np.integer]
Floats = NDArray[np.float32]

# Checkpoints rarely quantize the LM head, and routers and `kv_b_proj` are always expanded.
_USUALLY_FLOAT: Final = frozenset({"lm_head", "gate", "router", "kv_b_proj"})
_E8M0_BIAS: Final = 127
_MAX_EXPONENT: Final = 13  # the limit at which MXFP4 weights still fit in float16; gpt-oss-20b reaches 9
_MAX_SCALE: Final = float(np.finfo(np.float16).max) / 256  # the limit at which scale * zero point fits in float16


class QuantizedWeight(Struct, frozen=True):
    """A quantized matrix that a checkpoint stores as several tensors: codes, scales and zero points."""

    name: str
    shape: tuple[int, int]
    bits_per_weight: float  # the size once loaded, including the scales
    # This reads the matrix. The result is float32 if no `Scheme` represents it exactly.
    read: Callable[[], HostMatrix]
    sources: list[str]  # the tensors that it may be stored in; not all need exist


class QuantizationConfig(Struct, frozen=True, kw_only=True):
    """The fields of a `quantization_config`. The tensors themselves show which modules are quantized."""

    modules_to_not_convert: tuple[str, ...] = ()

    def check(self) -> None:
        """Raises `LaunchError` for unsupported settings that the fields' types cannot rule out."""

    def quantized_weights(self, files: Safetensors) -> Iterator[QuantizedWeight]:
        raise NotImplementedError

    def expected_bits(self, module: str) -> float | None:
        """Estimates a module's bits per weight in memory from the config alone, or returns None if it is unquantized.

        `module` is a linear layer or an embedding table, under the name that the model loads, such as
        "model.layers.3.mlp.down_proj".
        """
        kind = module.rpartition(".")[2]
        if kind in _USUALLY_FLOAT or "embed" in kind or matches(self.excluded_modules, module):
            return None
        scheme = self.linear_scheme(module)
        return scheme.bits_per_weight if scheme else None

    def linear_scheme(self, module: str) -> Scheme | None:
        """Returns the scheme that the config implies for a linear layer that it does not exclude."""
        raise NotImplementedError

    @property
    def excluded_modules(self) -> tuple[str, ...]:
        """The patterns of the modules that the checkpoint leaves unquantized."""
        return self.modules_to_not_convert

    @property
    def flag_values(self) -> set[str]:
        """The values of --quantization that name this checkpoint's format."""
        return set()


def modules_with(files: Safetensors, suffix: str) -> Iterator[str]:
    return (name.removesuffix(suffix) for name in files.shapes() if name.endswith(suffix))


def unpack(words: HostArray, bits: int) -> Codes:
    """Unpacks 4-bit or 8-bit codes along the last axis, lowest bits first."""
    octets: Codes = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return octets
    pairs = octets.astype(np.uint16)
    # Each byte 0xHL becomes the 16-bit word 0x0H0L, whose two bytes are the two codes.
    return ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)


def group_indexes(name: str, length: int, count: int, group_sizes: Collection[int]) -> GroupIndexes:
    """Returns which of `count` scales each of `length` values uses. `group_sizes` are those in the config."""
    # Find the group size that gives `count` groups. The candidates are one scale for each value, one scale for all
    # values, and the config's sizes. Sizes that divide `length` evenly are tried first.
    for size in sorted({1, length, *group_sizes}, key=lambda size: size < 1 or length % size > 0):
        if size > 0 and ceil_div(length, size) == count:
            return np.arange(length) // size
    raise LaunchError(f"{name} has {count} scales for {length} values, which quantization_config does not explain")


def read_scales(
    files: Safetensors, name: str, shape: tuple[int, int], group_sizes: Collection[int], expert: int | None = None
) -> tuple[Floats, GroupIndexes]:
    """Reads per-tensor, per-channel or per-block scales as [outputs, groups], with the group of each input.

    With `expert`, the tensor stacks the scales of a layer's experts, and only that expert's are read.
    """
    if expert is None:
        saved = widen(files.read(name, files.shape(name)))
    else:
        saved = widen(files.read_part(name, files.shape(name), 0, range(expert, expert + 1)))[0, ...]
    if saved.ndim == 4 and saved.shape[1::2] == (1, 1):  # ModelOpt keeps an axis for the rows and columns of a block
        saved = saved[:, 0, :, 0]
    if saved.ndim > 2 or not saved.size:
        raise LaunchError(f"{name} has shape {list(saved.shape)}, which does not fit a matrix's scales")
    grid = saved if saved.ndim == 2 else saved.reshape(-1, 1)
    row_groups = group_indexes(name, shape[0], len(grid), group_sizes)
    column_groups = group_indexes(name, shape[1], grid.shape[1], group_sizes)
    return grid[row_groups], column_groups


def integer_scheme(bits: int, symmetric: bool) -> Scheme:
    four_bit_scheme = INT4 if symmetric else INT4_OFFSET
    return replace(INT8 if bits == 8 else four_bit_scheme, a16=True)


def integer_matrix(
    name: str, codes: Codes, bits: int, scales: Floats, zeros: Codes | None, groups: GroupIndexes
) -> HostMatrix:
    """Builds a matrix whose weights are `scale * (code - zero)`. Without `zeros`, the zero point is the middle code.

    `codes` is [outputs, inputs], and `scales` and `zeros` are [outputs, groups].
    """
    if not np.abs(scales).max() < _MAX_SCALE:
        raise LaunchError(f"{name} has scales that are not finite, or implausibly large")
    if groups.min() < 0 or groups.max() >= scales.shape[1]:
        raise LaunchError(f"the g_idx of {name} names groups that have no scales")
    middle = 1 << (bits - 1)
    zeros = np.full(scales.shape, middle, np.uint8) if zeros is None else zeros
    # With GPTQ's activation order a group's columns are scattered. Sorting by group makes them adjacent.
    symmetric, order = bool((zeros == middle).all()), np.argsort(groups, kind="stable")
    group_of_block = _block_groups(groups[order], INPUT_MULTIPLE)
    # A block has only one scale, so no scheme can hold a matrix in which a block would span two groups. Nor does any
    # scheme have 8-bit codes with zero points. Such a matrix is dequantized.
    if group_of_block is None or (bits == 8 and not symmetric):
        return (codes.astype(np.float32) - zeros[:, groups]) * scales[:, groups]
    in_order = bool((np.diff(groups) >= 0).all())
    fp16_scales = scales.astype(np.float16)
    return Quantized(
        integer_scheme(bits, symmetric),
        codes if in_order else codes.take(order, axis=1),
        fp16_scales.take(group_of_block, axis=1),
        None if symmetric else (-widen(fp16_scales) * zeros).astype(np.float16).take(group_of_block, axis=1),
        b"" if in_order else order.astype(np.int32).tobytes(),
    )


def fp8_matrix(name: str, codes: Codes, scales: Floats, groups: GroupIndexes) -> HostMatrix:
    # In E4M3, the codes 0x7F and 0xFF are NaN.
    if not np.isfinite(scales).all() or codes.max() == 0xFF or codes.view(np.int8).max() == 0x7F:
        raise LaunchError(f"{name} holds values that are not finite")
    for scheme in (FP8, FP8_32):
        if (group_of_block := _block_groups(groups, scheme.block)) is not None:
            return Quantized(scheme, codes, scales.take(group_of_block, axis=1))
    return CODE_VALUES["e4m3"][codes] * scales[:, groups]


def mxfp4_matrix(name: str, pairs: Codes, exponents: Codes) -> Quantized:
    """Builds an MXFP4 matrix. A scale too small for float16 belongs to weights under 4e-7, which become zero."""
    if exponents.max() > _E8M0_BIAS + _MAX_EXPONENT:
        raise LaunchError(f"{name} has scales that are not finite, or implausibly large")
    powers = np.exp2(np.minimum(np.arange(256.0) - _E8M0_BIAS, _MAX_EXPONENT)).astype(np.float16)
    return Quantized(MXFP4, unpack(pairs, 4), powers[exponents])


def _block_groups(groups: GroupIndexes, block: int) -> GroupIndexes | None:
    """Returns the group of each block of inputs, or None if a block would span two groups."""
    aligned = len(groups) % block == 0 and np.array_equal(groups[::block], groups[block - 1 :: block])
    return groups[::block] if aligned else None
