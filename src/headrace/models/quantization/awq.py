"""Reads AutoAWQ's GEMM layout.

`qweight` is [in_features, out_features / 8], and each int32 packs eight 4-bit codes, with the even-numbered outputs
first.
"""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Final, Literal

import numpy as np
from msgspec import Meta

from headrace.backends.dtypes import widen
from headrace.backends.ops import HostArray, HostMatrix
from headrace.backends.quantized import INT4_OFFSET, Scheme
from headrace.models.quantization.base import (
    Codes,
    QuantizationConfig,
    QuantizedWeight,
    group_indexes,
    integer_matrix,
    modules_with,
)
from headrace.models.weights.tensors import Safetensors

_NIBBLE_ORDER: Final = (0, 2, 4, 6, 1, 3, 5, 7)  # the output that each nibble holds, from the lowest up


class AwqConfig(QuantizationConfig, frozen=True, kw_only=True):
    bits: Literal[4] = 4
    group_size: Annotated[int, Meta(ge=-1)] = 128
    zero_point: Literal[True] = True
    version: Literal["gemm", "GEMM"] = "gemm"
    format: Literal["gemm", "GEMM"] = "gemm"
    checkpoint_format: Literal["gemm", "GEMM"] = "gemm"
    backend: Annotated[str, Meta(pattern="^(?!llm-awq)")] = "autoawq"

    def linear_scheme(self, module: str) -> Scheme:
        return INT4_OFFSET

    def quantized_weights(self, files: Safetensors) -> Iterator[QuantizedWeight]:
        for module in modules_with(files, ".qweight"):
            in_features, words = files.shape(f"{module}.qweight", axes=2)
            sources = [f"{module}.{suffix}" for suffix in ("qweight", "qzeros", "scales")]
            read = partial(self._read, files, module, in_features, words)
            yield QuantizedWeight(
                f"{module}.weight", (8 * words, in_features), INT4_OFFSET.bits_per_weight, read, sources
            )

    def _read(self, files: Safetensors, module: str, in_features: int, words: int) -> HostMatrix:
        num_groups = files.shape(f"{module}.scales", axes=2)[0]
        scales = widen(files.read(f"{module}.scales", (num_groups, 8 * words))).T
        codes = _unpack_transposed(files.read_raw(f"{module}.qweight", (in_features, words), "I32"))
        zeros = _unpack_transposed(files.read_raw(f"{module}.qzeros", (num_groups, words), "I32"))
        return integer_matrix(
            module, codes, 4, scales, zeros, group_indexes(module, in_features, num_groups, [self.group_size])
        )


def _unpack_transposed(words: HostArray) -> Codes:
    """Unpacks [rows, out_features / 8] int32 words into [out_features, rows] codes."""
    # Transposing before unpacking moves an eighth as many values.
    transposed = np.ascontiguousarray(words.T)
    codes = np.empty((8 * len(transposed), len(words)), np.uint8)
    for nibble, output in enumerate(_NIBBLE_ORDER):
        codes[output::8] = (transposed >> (4 * nibble)) & 15
    return codes
