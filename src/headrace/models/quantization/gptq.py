"""Reads the layout of AutoGPTQ and GPTQModel, in which `qweight` is [in_features * bits / 32, out_features]."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Literal

from msgspec import Meta

from headrace.backends.dtypes import widen
from headrace.backends.ops import HostMatrix
from headrace.backends.quantized import Scheme
from headrace.core.errors import LaunchError
from headrace.models.quantization.base import (
    QuantizationConfig,
    QuantizedWeight,
    group_indexes,
    integer_matrix,
    integer_scheme,
    modules_with,
    unpack,
)
from headrace.models.weights.tensors import Safetensors


class GptqConfig(QuantizationConfig, frozen=True, kw_only=True):
    bits: Literal[4, 8] = 4
    group_size: Annotated[int, Meta(ge=-1)] = 128
    sym: bool = True
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = None
    format: Literal["gptq", "gptq_v2"] = "gptq"
    is_marlin_format: Literal[False] = False
    pack_dtype: Literal["int32"] = "int32"
    rotation: None = None
    adapter: None = None

    def linear_scheme(self, module: str) -> Scheme:
        return integer_scheme(self.bits, self.sym)

    def quantized_weights(self, files: Safetensors) -> Iterator[QuantizedWeight]:
        for module in modules_with(files, ".qweight"):
            words, out_features = files.shape(f"{module}.qweight", axes=2)
            # The config's `dynamic` field can override `bits` for a module, so infer it from the shapes.
            bits = 32 * files.shape(f"{module}.qzeros", axes=2)[1] // out_features
            if bits not in (4, 8):
                raise LaunchError(f"{module} has {bits} bits for each weight, but only 4 and 8 are supported")
            shape, bits_per_weight = (out_features, 32 * words // bits), integer_scheme(bits, self.sym).bits_per_weight
            sources = [f"{module}.{suffix}" for suffix in ("qweight", "qzeros", "scales", "g_idx")]
            yield QuantizedWeight(
                f"{module}.weight", shape, bits_per_weight, partial(self._read, files, module, shape, bits), sources
            )

    def _read(self, files: Safetensors, module: str, shape: tuple[int, int], bits: int) -> HostMatrix:
        out_features, in_features = shape
        num_groups = files.shape(f"{module}.scales", axes=2)[0]
        scales = widen(files.read(f"{module}.scales", (num_groups, out_features))).T
        codes = unpack(files.read_raw(f"{module}.qweight", (in_features * bits // 32, out_features), "I32").T, bits)
        zeros = unpack(files.read_raw(f"{module}.qzeros", (num_groups, out_features * bits // 32), "I32"), bits).T
        if (self.checkpoint_format or self.format) == "gptq":  # version 1 stores each zero point minus one
            zeros = ((zeros + 1) & ((1 << bits) - 1)).astype(zeros.dtype)
        if f"{module}.g_idx" in files:
            groups = files.read_raw(f"{module}.g_idx", (in_features,), "I32", "I64")
        else:
            groups = group_indexes(module, in_features, num_groups, [self.group_size])
        return integer_matrix(module, codes, bits, scales, zeros, groups)
