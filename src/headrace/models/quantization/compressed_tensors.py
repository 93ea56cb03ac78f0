"""The compressed-tensors formats that llm-compressor writes: packed or unpacked integers, FP8, MXFP4 and NVFP4."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import numpy as np
from msgspec import Struct

from headrace.backends.ops import HostArray, HostMatrix
from headrace.backends.quantized import FP8, INT8, MXFP4, NVFP4, Scheme
from headrace.config.field_types import Positive
from headrace.core.errors import LaunchError
from headrace.models.quantization.base import (
    Codes,
    QuantizationConfig,
    QuantizedWeight,
    integer_matrix,
    integer_scheme,
    modules_with,
    mxfp4_matrix,
    read_scales,
    unpack,
)
from headrace.models.quantization.fp8_mxfp4 import fp8_weights
from headrace.models.quantization.module_patterns import matches
from headrace.models.quantization.nvfp4 import read_global_scale, read_nvfp4
from headrace.models.weights.tensors import Safetensors
from headrace.utils.integers import ceil_div

_CompressionFormat = Literal[
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp4-pack-quantized",
    "nvfp4-pack-quantized", "mixed-precision",
]  # fmt: skip


class _WeightArgs(Struct, frozen=True):
    num_bits: Literal[4, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block", "tensor_group"] | None = None
    group_size: int | None = None
    block_structure: tuple[Positive, Positive] | None = None

    @property
    def scheme(self) -> Scheme:
        if self.type == "int":
            return integer_scheme(self.num_bits, self.symmetric)
        return FP8 if self.num_bits == 8 else NVFP4 if self.strategy == "tensor_group" else MXFP4


class _ConfigGroup(Struct, frozen=True):
    targets: tuple[str, ...] = ("Linear",)  # module patterns, or class names
    weights: _WeightArgs | None = None
    format: _CompressionFormat | None = None


class _Sparsity(Struct, frozen=True):
    format: Literal["dense"] = "dense"


class CompressedTensorsConfig(QuantizationConfig, frozen=True, kw_only=True):
    """The `quantization_config` of llm-compressor.

    One checkpoint may mix formats, so each module's format is inferred from the names and dtypes of its tensors.
    """

    format: _CompressionFormat
    config_groups: dict[str, _ConfigGroup]
    ignore: tuple[str, ...] = ()
    sparsity_config: _Sparsity | None = None
    transform_config: dict[str, Any] | None = None
    moe_sparsity_config: None = None

    def check(self) -> None:
        if self.transform_config:
            raise LaunchError("transform_config is not supported")
        if any(weights.type == "float" and not weights.symmetric for weights in self._weight_args):
            raise LaunchError("float weights that are not symmetric are not supported")
        for weights in self._weight_args:
            if weights.strategy == "tensor_group" and (weights.scheme, weights.group_size) != (NVFP4, NVFP4.block):
                raise LaunchError("the strategy tensor_group is supported only for NVFP4: 4-bit floats in groups of 16")

    def linear_scheme(self, module: str) -> Scheme | None:
        groups = self.config_groups.values()
        named = [group for group in groups if matches(group.targets, module)]
        chosen = named or [group for group in groups if "Linear" in group.targets]
        return next((group.weights.scheme for group in chosen if group.weights), None)

    @property
    def excluded_modules(self) -> tuple[str, ...]:
        return self.ignore

    @property
    def flag_values(self) -> set[str]:
        return {"fp8"} if any(weights.scheme == FP8 for weights in self._weight_args) else set()

    def quantized_weights(self, files: Safetensors) -> Iterator[QuantizedWeight]:
        yield from fp8_weights(files, self._group_sizes)
        for module in modules_with(files, ".weight_scale"):
            name, packed = f"{module}.weight", f"{module}.weight_packed"
            sources = [name + suffix for suffix in ("", "_packed", "_scale", "_shape", "_zero_point", "_g_idx")]
            if f"{name}_global_scale" in files:
                out_features, row_bytes = files.shape(packed, axes=2)
                read, sources = partial(_read_nvfp4, files, name), [*sources, f"{name}_global_scale"]
                yield QuantizedWeight(name, (out_features, 2 * row_bytes), NVFP4.bits_per_weight, read, sources)
            elif packed in files and files.dtype(packed) == "U8":
                out_features, row_bytes = files.shape(packed, axes=2)
                read = partial(_read_mxfp4, files, name, out_features, row_bytes)
                yield QuantizedWeight(name, (out_features, 2 * row_bytes), MXFP4.bits_per_weight, read, sources)
            elif packed in files:
                out_features, in_features = files.read_raw(f"{name}_shape", (2,), "I64", "I32").tolist()
                # An int32 holds four 8-bit codes or eight 4-bit codes, so the packed width shows which it is.
                bits = 8 if 4 * files.shape(packed, axes=2)[1] >= in_features else 4
                bits_per_weight = integer_scheme(bits, f"{name}_zero_point" not in files).bits_per_weight
                read = partial(self._read_integers, files, name, (out_features, in_features), bits)
                yield QuantizedWeight(name, (out_features, in_features), bits_per_weight, read, sources)
            elif files.dtype(name) == "I8":
                out_features, in_features = files.shape(name, axes=2)
                read = partial(self._read_integers, files, name, (out_features, in_features), 8)
                yield QuantizedWeight(name, (out_features, in_features), INT8.bits_per_weight, read, sources)

    @property
    def _weight_args(self) -> list[_WeightArgs]:
        return [group.weights for group in self.config_groups.values() if group.weights]

    @property
    def _group_sizes(self) -> list[int]:
        return [size for each in self._weight_args for size in (each.group_size, *(each.block_structure or ())) if size]

    def _read_integers(self, files: Safetensors, name: str, shape: tuple[int, int], bits: int) -> HostMatrix:
        out_features, in_features = shape
        scales, groups = read_scales(files, f"{name}_scale", shape, self._group_sizes)
        if f"{name}_packed" in files:
            words = files.read_raw(f"{name}_packed", (out_features, ceil_div(in_features * bits, 32)), "I32")
            codes = unpack(words, bits)[:, :in_features]
        else:
            codes = _to_unsigned(files.read_raw(name, shape, "I8"), bits)
        if f"{name}_g_idx" in files:
            g_idx = files.read_raw(f"{name}_g_idx", (in_features,), "I32", "I64")
            groups = groups if -1 in g_idx else g_idx  # -1 marks a g_idx that was never filled in
        return integer_matrix(
            name, codes, bits, scales, self._zeros(files, f"{name}_zero_point", scales.shape, bits), groups
        )

    def _zeros(self, files: Safetensors, name: str, shape: tuple[int, ...], bits: int) -> Codes | None:
        """Returns the zero points, [out_features, groups], or None if the quantization is symmetric.

        Newer releases of compressed-tensors pack them into int32 words along the out_features axis. Older releases
        store one int8 for each.
        """
        if name not in files and any(weights.symmetric for weights in self._weight_args):
            return None
        if files.dtype(name) == "I32":
            words = files.read_raw(name, (ceil_div(shape[0] * bits, 32), shape[1]), "I32")
            return unpack(words.T, bits).T[: shape[0]]
        single = files.shape(name) in ((), (1,))
        return np.broadcast_to(
            _to_unsigned(files.read_raw(name, files.shape(name) if single else shape, "I8"), bits), shape
        )


def _to_unsigned(values: HostArray, bits: int) -> Codes:
    return (values.view(np.uint8) + (1 << (bits - 1))).astype(np.uint8, copy=False)


def _read_nvfp4(files: Safetensors, name: str) -> HostMatrix:
    divisor = read_global_scale(files, f"{name}_global_scale")  # the reciprocal of ModelOpt's global scale
    if divisor < np.finfo(np.float32).tiny:
        raise LaunchError(f"{name}_global_scale is too small to divide by")
    return read_nvfp4(files, f"{name}_packed", f"{name}_scale", 1 / divisor)


def _read_mxfp4(files: Safetensors, name: str, out_features: int, row_bytes: int) -> HostMatrix:
    if 2 * row_bytes % MXFP4.block:
        raise LaunchError(f"{name} has {2 * row_bytes} inputs, which is not a multiple of {MXFP4.block}")
    exponents = files.read_raw(f"{name}_scale", (out_features, 2 * row_bytes // MXFP4.block), "U8")
    return mxfp4_matrix(name, files.read_raw(f"{name}_packed", (out_features, row_bytes), "U8"), exponents)
