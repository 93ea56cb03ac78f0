"""Matrices in float32, whatever form they came in."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from numpy.typing import NDArray

from headrace.backends.dtypes import widen
from headrace.backends.ops import HostArray, HostMatrix, LoraWeights, Matrix
from headrace.backends.quantized import Quantized, Scheme, dense


class Stack:
    def __init__(self, parts: Sequence[HostMatrix]) -> None:
        self.values = np.concatenate([widen(dense(part)) for part in parts])
        self._cuts = np.cumsum([part.shape[0] for part in parts])[:-1]
        self.parts = np.split(self.values, self._cuts)  # views
        self.adapters: dict[int, list[LoraWeights | None]] = {}

    def times(self, row: NDArray[np.float32], slot: int) -> NDArray[np.float32]:
        product = self.values @ row
        for outputs, pair in zip(np.split(product, self._cuts), self.adapters.get(slot, ()), strict=False):
            if pair:
                outputs += widen(pair.up) @ (widen(pair.down) @ row) * pair.scale
        return product


def stack_of(matrix: Matrix) -> Stack:
    return cast(Stack, matrix)


def quantize(values: HostArray, scheme: Scheme) -> Quantized:
    """Rounds to the nearest step of a range that just holds each block."""
    blocks, top = widen(values).reshape(len(values), -1, scheme.block), (1 << scheme.bits) - 1
    if scheme.offsets:
        offsets = blocks.min(axis=-1).astype(np.float16)
        scales = (np.ptp(blocks, axis=-1) / top).astype(np.float16)
        blocks, zero = blocks - offsets[..., None], 0
    else:
        offsets, scales, zero = None, (np.abs(blocks).max(axis=-1) / (top // 2)).astype(np.float16), top // 2 + 1
    codes = np.rint(blocks / np.where(scales == 0, 1, scales)[..., None]) + zero
    return Quantized(scheme, codes.clip(0, top).astype(np.uint8).reshape(values.shape), scales, offsets)
