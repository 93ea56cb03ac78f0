"""compressed-tensors, which llm-compressor writes: integers packed into words or not, FP8 and MXFP4."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import numpy as np
from msgspec import Struct

from headrace.backends.ops import HostArray, HostMatrix
from headrace.backends.quantized import INT8, MXFP4
from headrace.config.server_args import Positive
from headrace.core.errors import LaunchError
from headrace.models.loading.tensors import Safetensors
from headrace.models.quantization.fp8_mxfp4 import fp8_matrices
from headrace.models.quantization.matrix import (
    Codes,
    Format,
    Packed,
    integer_scheme,
    integers,
    modules_with,
    mxfp4,
    read_grid,
    unpack,
)

_Layout = Literal[
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp4-pack-quantized", "mixed-precision"
]


class _Weights(Struct, frozen=True):
    num_bits: Literal[4, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block"] | None = None
    group_size: int | None = None
    block_structure: tuple[Positive, Positive] | None = None


class _Group(Struct, frozen=True):
    weights: _Weights | None = None
    format: _Layout | None = None


class _Sparsity(Struct, frozen=True):
    format: Literal["dense"] = "dense"


class CompressedTensors(Format, frozen=True, kw_only=True):
    format: _Layout
    config_groups: dict[str, _Group]
    sparsity_config: _Sparsity | None = None
    transform_config: dict[str, Any] | None = None
    moe_sparsity_config: None = None

    def check(self) -> None:
        if self.transform_config:
            raise LaunchError("transform_config is not supported")
        if any(weights.type == "float" and not weights.symmetric for weights in self._weights):
            raise LaunchError("float weights that are not symmetric are not supported")

    def matrices(self, files: Safetensors) -> Iterator[Packed]:
        yield from fp8_matrices(files, self._sizes)
        for module in modules_with(files, ".weight_scale"):
            name, packed = f"{module}.weight", f"{module}.weight_packed"
            sources = [name + end for end in ("", "_packed", "_scale", "_shape", "_zero_point", "_g_idx")]
            if packed in files and files.dtype(packed) == "U8":
                outputs, pairs = files.shape(packed, axes=2)
                read = partial(_read_mxfp4, files, name, outputs, pairs)
                yield Packed(name, (outputs, 2 * pairs), MXFP4.bits_per_weight, read, sources)
            elif packed in files:
                outputs, inputs = files.read_raw(f"{name}_shape", (2,), "I64", "I32").tolist()
                bits = 8 if 4 * files.shape(packed, axes=2)[1] >= inputs else 4
                size = integer_scheme(bits, f"{name}_zero_point" not in files).bits_per_weight
                read = partial(self._read_integers, files, name, (outputs, inputs), bits)
                yield Packed(name, (outputs, inputs), size, read, sources)
            elif files.dtype(name) == "I8":
                outputs, inputs = files.shape(name, axes=2)
                read = partial(self._read_integers, files, name, (outputs, inputs), 8)
                yield Packed(name, (outputs, inputs), INT8.bits_per_weight, read, sources)

    @property
    def _weights(self) -> list[_Weights]:
        return [group.weights for group in self.config_groups.values() if group.weights]

    @property
    def _sizes(self) -> list[int]:
        return [size for each in self._weights for size in (each.group_size, *(each.block_structure or ())) if size]

    def _read_integers(self, files: Safetensors, name: str, shape: tuple[int, int], bits: int) -> HostMatrix:
        (outputs, inputs), (scales, groups) = shape, read_grid(files, f"{name}_scale", shape, self._sizes)
        if f"{name}_packed" in files:
            words = files.read_raw(f"{name}_packed", (outputs, -(-inputs * bits // 32)), "I32")
            codes = unpack(words, bits)[:, :inputs]
        else:
            codes = _unsigned(files.read_raw(name, shape, "I8"), bits)
        if f"{name}_g_idx" in files:
            given = files.read_raw(f"{name}_g_idx", (inputs,), "I32", "I64")
            groups = groups if -1 in given else given
        return integers(name, codes, bits, scales, self._zeros(files, f"{name}_zero_point", scales.shape, bits), groups)

    def _zeros(self, files: Safetensors, name: str, shape: tuple[int, ...], bits: int) -> Codes | None:
        """Newer releases pack them along the outputs."""
        if name not in files and any(weights.symmetric for weights in self._weights):
            return None
        if files.dtype(name) == "I32":
            words = files.read_raw(name, (-(-shape[0] * bits // 32), shape[1]), "I32")
            return unpack(words.T, bits).T[: shape[0]]
        single = files.shape(name) in ((), (1,))
        return np.broadcast_to(
            _unsigned(files.read_raw(name, files.shape(name) if single else shape, "I8"), bits), shape
        )


def _unsigned(values: HostArray, bits: int) -> Codes:
    return (values.view(np.uint8) + (1 << bits - 1)).astype(np.uint8, copy=False)


def _read_mxfp4(files: Safetensors, name: str, outputs: int, pairs: int) -> HostMatrix:
    if 2 * pairs % MXFP4.block:
        raise LaunchError(f"{name} has {2 * pairs} inputs, which are no whole blocks of {MXFP4.block}")
    exponents = files.read_raw(f"{name}_scale", (outputs, 2 * pairs // MXFP4.block), "U8")
    return mxfp4(name, files.read_raw(f"{name}_packed", (outputs, pairs), "U8"), exponents)
