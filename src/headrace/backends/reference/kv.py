"""The reference backend's KV pools."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from headrace.backends.backend import CacheGroup
from headrace.core.kv_store import PageBytes
from headrace.core.step import PAGE_TOKENS

Floats = NDArray[np.float32]


class Kv:
    """Keys and values as `[layers, slots, kv heads, head size]`, rounded to float16."""

    dtype = "float16"

    def __init__(self, group: CacheGroup, slots: int) -> None:
        heads, layers, copies = group.heads, len(group.layers), 1 if group.heads.latent else 2
        both = np.zeros((copies, layers, slots, heads.kv, heads.size), np.float32)
        self.keys, self.values = both[0], both[-1, ..., : heads.value_size]
        # A view, as [page, kv head, key or value, layer, slot, head size].
        self._pages = both.reshape(copies, layers, slots // PAGE_TOKENS, PAGE_TOKENS, heads.kv, heads.size)
        self._pages = self._pages.transpose(2, 4, 0, 1, 3, 5)
        self.layout = group.layout("reference", self.dtype, self._pages[0, 0].nbytes)

    def read(self, pages: Sequence[int], tokens: int) -> PageBytes:
        data = np.ascontiguousarray(self._pages[list(pages)])
        data[-1, ..., (tokens - 1) % PAGE_TOKENS + 1 :, :] = 0
        return data.view(np.uint8).reshape(len(pages), self.layout.heads, self.layout.head_bytes)

    def write(self, pages: Sequence[int], data: PageBytes) -> None:
        self._pages[list(pages)] = data.view(np.float32).reshape(len(pages), *self._pages.shape[1:])

    def to_key_basis(self, heads: Floats) -> Floats:
        """Returns queries or keys in the basis that keys are stored in."""
        return heads

    def store(self, layer: int, slot: int, key: Floats, value: Floats) -> None:
        self.keys[layer, slot], self.values[layer, slot] = self._rounded(self.to_key_basis(key)), self._rounded(value)

    def _rounded(self, heads: Floats) -> Floats:
        largest = float(np.finfo(np.float16).max)
        return np.clip(heads, -largest, largest).astype(np.float16).astype(np.float32)


class Int8Kv(Kv):
    """Rounds each head to integer multiples of 1/127 of its largest magnitude."""

    dtype = "int8"

    def to_key_basis(self, heads: Floats) -> Floats:
        """Applies a Hadamard transform, which spreads a key's outlier channels and leaves the scores unchanged."""
        size = heads.shape[-1]
        while size % 2 == 0:
            even, odd = heads[..., 0::2], heads[..., 1::2]
            heads = np.concatenate([even + odd, even - odd], axis=-1) * np.float32(0.5**0.5)
            size //= 2
        return heads

    def _rounded(self, heads: Floats) -> Floats:
        scale: Floats = np.abs(heads).max(axis=-1, keepdims=True) / 127 + 1e-20
        rounded: Floats = np.rint(heads / scale) * scale
        return rounded
