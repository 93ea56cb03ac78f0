"""A `KvStore` over token-major arrays, in which each token's bytes are contiguous."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.backends.backend import CacheGroup, KvShape
from headrace.core.cache_group import BufferMisses, CacheKind, PoolSpec
from headrace.core.info import Limits
from headrace.core.kv_store import PageBytes
from headrace.core.step import PAGE_TOKENS, pages_for

Slots = NDArray[np.uint8]  # [pages, layers, slots of a page, bytes]


class TokenMajorKvStore:
    """Reads and writes the KV pages of one or more arrays that use the same page numbers.

    A serialized page counts as a single KV head. Within it, each layer and token has its bytes from the first array,
    followed by its bytes from each further array.
    """

    def __init__(self, group: CacheGroup, backend: str, dtype: str, *arrays: Slots) -> None:
        self._arrays = arrays
        self._ends = np.cumsum([array.shape[-1] for array in arrays])
        self.layout = group.layout(backend, dtype, len(group.layers) * PAGE_TOKENS * int(self._ends[-1]))

    def read(self, pages: Sequence[int], tokens: int) -> PageBytes:
        data = np.concatenate([array[list(pages)] for array in self._arrays], axis=-1)
        data[-1, :, (tokens - 1) % PAGE_TOKENS + 1 :] = 0
        return data.reshape(len(pages), 1, -1)

    def write(self, pages: Sequence[int], data: PageBytes) -> None:
        parts = np.split(data.reshape(len(pages), self.layout.layers, PAGE_TOKENS, -1), self._ends[:-1], axis=-1)
        for array, part in zip(self._arrays, parts, strict=True):
            array[list(pages)] = part


class SparsePools(NamedTuple):
    """The cache groups that sparse attention uses, and the sizes of their pools."""

    group: int  # the index of the group that has the indexer
    pages: int
    device_group: int | None  # the host-offloaded group, under HiSparse
    device_pages: int
    buffer: int  # the device slots that a decoding request keeps under HiSparse

    @classmethod
    def of(cls, kv: KvShape, limits: Limits) -> "SparsePools | None":
        if (group := kv.sparse_group) is None:
            return None
        device_group = kv.find(CacheKind.HOST_OFFLOADED)
        device = PoolSpec(0) if device_group is None else limits.pools[device_group]
        return cls(group, pages_for(limits.pools[group].tokens), device_group, pages_for(device.tokens), device.window)

    def stores(
        self, kv: KvShape, backend: str, dtype: str, latent: Slots, index: Slots, device: Slots
    ) -> dict[int, TokenMajorKvStore]:
        """Returns the `KvStore` of each of these groups."""
        store = partial(TokenMajorKvStore, kv.groups[self.group], backend, dtype)
        if self.device_group is None:
            return {self.group: store(latent, index)}
        return {self.group: store(latent), self.device_group: store(device)}

    def group_outputs(self, misses: int) -> dict[int, BufferMisses]:
        return {} if self.device_group is None else {self.device_group: BufferMisses(misses)}
