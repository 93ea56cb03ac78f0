"""A `KvStore` over arrays in which each token's numbers lie together."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from headrace.backends.backend import KvShape
from headrace.core.kv_store import PageBytes
from headrace.core.step import PAGE_TOKENS

Slots = NDArray[np.uint8]  # [pages, layers, slots of a page, bytes]


class SlotStore:
    """A page travels as one head, in which each slot has its bytes of every array in turn."""

    def __init__(self, shape: KvShape, backend: str, dtype: str, *arrays: Slots) -> None:
        self._arrays = arrays
        self._ends = np.cumsum([array.shape[-1] for array in arrays])
        self.layout = shape.layout(backend, dtype, shape.layers * PAGE_TOKENS * int(self._ends[-1]))

    def read(self, pages: Sequence[int], tokens: int) -> PageBytes:
        data = np.concatenate([array[list(pages)] for array in self._arrays], axis=-1)
        data[-1, :, (tokens - 1) % PAGE_TOKENS + 1 :] = 0
        return data.reshape(len(pages), 1, -1)

    def write(self, pages: Sequence[int], data: PageBytes) -> None:
        parts = np.split(data.reshape(len(pages), self.layout.layers, PAGE_TOKENS, -1), self._ends[:-1], axis=-1)
        for array, part in zip(self._arrays, parts, strict=True):
            array[list(pages)] = part


def sparse_stores(
    shape: KvShape, backend: str, dtype: str, latent: Slots, index: Slots, device: Slots
) -> tuple[SlotStore, SlotStore | None]:
    """`Program.kv` and `Program.device_kv`."""
    if not len(device):
        return SlotStore(shape, backend, dtype, latent, index), None
    return SlotStore(shape, backend, dtype, latent), SlotStore(shape, backend, dtype, device)
