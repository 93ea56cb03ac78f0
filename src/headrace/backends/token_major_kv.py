"""A `KvStore` over token-major arrays, in which each token's bytes are contiguous."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from headrace.backends.backend import KvShape
from headrace.core.kv_store import PageBytes
from headrace.core.step import PAGE_TOKENS

Slots = NDArray[np.uint8]  # [pages, layers, slots of a page, bytes]


class TokenMajorKvStore:
    """Serializes a page as a single head, in which each slot has its bytes from every array in turn."""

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
) -> tuple[TokenMajorKvStore, TokenMajorKvStore | None]:
    """Returns `CompiledModel.kv` and `CompiledModel.device_kv` for a model with sparse attention."""
    if not len(device):
        return TokenMajorKvStore(shape, backend, dtype, latent, index), None
    return TokenMajorKvStore(shape, backend, dtype, latent), TokenMajorKvStore(shape, backend, dtype, device)
