"""AutoAWQ's GEMM layout: a row for each input, in which a word holds eight outputs, the even ones first."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Final, Literal

import numpy as np
from msgspec import Meta

from headrace.backends.dtypes import widen
from headrace.backends.ops import HostArray, HostMatrix
from headrace.backends.quantized import INT4_OFFSET
from headrace.models.loading.tensors import Safetensors
from headrace.models.quantization.matrix import Codes, Format, Packed, integers, modules_with, spread

_OUTPUTS: Final = (0, 2, 4, 6, 1, 3, 5, 7)  # of a word's nibbles, from the lowest up


class Awq(Format, frozen=True, kw_only=True):
    bits: Literal[4] = 4
    group_size: Annotated[int, Meta(ge=-1)] = 128
    zero_point: Literal[True] = True
    version: Literal["gemm", "GEMM"] = "gemm"
    format: Literal["gemm", "GEMM"] = "gemm"
    checkpoint_format: Literal["gemm", "GEMM"] = "gemm"
    backend: Annotated[str, Meta(pattern="^(?!llm-awq)")] = "autoawq"

    def matrices(self, files: Safetensors) -> Iterator[Packed]:
        for module in modules_with(files, ".qweight"):
            inputs, words = files.shape(f"{module}.qweight", axes=2)
            sources = [f"{module}.{kind}" for kind in ("qweight", "qzeros", "scales")]
            read = partial(self._read, files, module, inputs, words)
            yield Packed(f"{module}.weight", (8 * words, inputs), INT4_OFFSET.bits_per_weight, read, sources)

    def _read(self, files: Safetensors, module: str, inputs: int, words: int) -> HostMatrix:
        count = files.shape(f"{module}.scales", axes=2)[0]
        scales = widen(files.read(f"{module}.scales", (count, 8 * words))).T
        codes = _by_output(files.read_raw(f"{module}.qweight", (inputs, words), "I32"))
        zeros = _by_output(files.read_raw(f"{module}.qzeros", (count, words), "I32"))
        return integers(module, codes, 4, scales, zeros, spread(module, inputs, count, [self.group_size]))


def _by_output(words: HostArray) -> Codes:
    # Turning the words moves an eighth as many values as turning the codes would.
    turned = np.ascontiguousarray(words.T)
    codes = np.empty((8 * len(turned), len(words)), np.uint8)
    for nibble, output in enumerate(_OUTPUTS):
        codes[output::8] = turned >> 4 * nibble & 15
    return codes
