"""How keys and values are stored."""

import numpy as np
from numpy.typing import NDArray

from headrace.backends.backend import KvShape

Floats = NDArray[np.float32]


class Kv:
    """Keys and values as `[layers, slots, kv heads, head size]`, rounded to float16."""

    def __init__(self, shape: KvShape, slots: int) -> None:
        self.keys, self.values = np.zeros((2, shape.layers, slots, shape.heads.kv, shape.heads.size), np.float32)

    def turned(self, heads: Floats) -> Floats:
        """Queries or keys, in the basis that keys are stored in."""
        return heads

    def store(self, layer: int, slot: int, key: Floats, value: Floats) -> None:
        self.keys[layer, slot], self.values[layer, slot] = self._rounded(self.turned(key)), self._rounded(value)

    def _rounded(self, heads: Floats) -> Floats:
        largest = float(np.finfo(np.float16).max)
        return np.clip(heads, -largest, largest).astype(np.float16).astype(np.float32)


class Int8Kv(Kv):
    """Each head is rounded to whole multiples of 1/127 of its largest value."""

    def turned(self, heads: Floats) -> Floats:
        """A Hadamard transform, which spreads a key's few large channels over the head and leaves scores alone."""
        size = heads.shape[-1]
        while size % 2 == 0:
            even, odd = heads[..., 0::2], heads[..., 1::2]
            heads = np.concatenate([even + odd, even - odd], axis=-1) * np.float32(0.5**0.5)
            size //= 2
        return heads

    def _rounded(self, heads: Floats) -> Floats:
        unit: Floats = np.abs(heads).max(axis=-1, keepdims=True) / 127 + 1e-20
        rounded: Floats = np.rint(heads / unit) * unit
        return rounded
