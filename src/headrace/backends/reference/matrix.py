"""The reference backend's matrices, held in float32 whatever their format was."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from numpy.typing import NDArray

from headrace.backends.dtypes import widen
from headrace.backends.ops import HostArray, HostMatrix, LoraWeights, Matrix
from headrace.backends.quantized import Quantized, Scheme, dequantize


class StackedMatrix:
    def __init__(self, parts: Sequence[HostMatrix]) -> None:
        self.values = np.concatenate([widen(dequantize(part)) for part in parts])
        self._cuts = np.cumsum([part.shape[0] for part in parts])[:-1]
        self.parts = np.split(self.values, self._cuts)  # views of `values`
        self.adapters: dict[int, list[LoraWeights | None]] = {}

    def multiply(self, row: NDArray[np.float32], slot: int) -> NDArray[np.float32]:
        product = self.values @ row
        for outputs, pair in zip(np.split(product, self._cuts), self.adapters.get(slot, ()), strict=False):
            if pair:
                outputs += widen(pair.up) @ (widen(pair.down) @ row) * pair.scale
        return product


def unwrap_matrix(matrix: Matrix) -> StackedMatrix:
    return cast(StackedMatrix, matrix)


def quantize(values: HostArray, scheme: Scheme) -> Quantized:
    """Round-to-nearest quantization, with the smallest range that holds each block."""
    blocks, max_code = widen(values).reshape(len(values), -1, scheme.block), (1 << scheme.bits) - 1
    if scheme.offsets:
        offsets = blocks.min(axis=-1).astype(np.float16)
        scales = (np.ptp(blocks, axis=-1) / max_code).astype(np.float16)
        blocks, zero = blocks - offsets[..., None], 0
    else:
        scales = (np.abs(blocks).max(axis=-1) / (max_code // 2)).astype(np.float16)
        offsets, zero = None, max_code // 2 + 1
    codes = np.rint(blocks / np.where(scales == 0, 1, scales)[..., None]) + zero
    return Quantized(scheme, codes.clip(0, max_code).astype(np.uint8).reshape(values.shape), scales, offsets)
