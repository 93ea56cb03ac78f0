"""The KV cache for sparse attention. It stays in float32, because rounding would change which keys a token selects."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.backends.backend import Batch, KvShape
from headrace.backends.reference.kv import Floats
from headrace.backends.token_major_kv import SparsePools
from headrace.core.cache_group import BufferedDecodes, BufferMisses
from headrace.core.step import PAGE_TOKENS

Indexes = NDArray[np.int64]
Location = tuple[NDArray[np.int32], int, Indexes | int]  # pages, layer, and slots within the pages


class SparseToken(NamedTuple):
    position: int
    host_table: NDArray[np.int32]  # the page table of the latent and index keys
    device_table: NDArray[np.int32]  # the page table of the host-offloaded group, if there is one
    buffered: bool

    def on_host(self, layer: int, slots: Indexes | int) -> Location:
        return self.host_table[slots // PAGE_TOKENS], layer, slots % PAGE_TOKENS

    def on_device(self, layer: int, slots: Indexes | int) -> Location:
        return self.device_table[slots // PAGE_TOKENS], layer, slots % PAGE_TOKENS


class SparseKv:
    """Stores latent keys and index keys, and selects the keys that a token attends to.

    Under HiSparse there is also a device pool, from which all latent keys are read. A prompt fills its device pages in
    order. A *buffered* token belongs to a request that is decoding, whose first device slots are an LRU cache of its
    keys in the host pool.
    """

    def __init__(self, shape: KvShape, pools: SparsePools) -> None:
        group = shape.groups[pools.group]

        def pool(pages: int, size: int) -> Floats:
            return np.zeros((pages, len(group.layers), PAGE_TOKENS, size), np.float32)

        assert group.indexer
        self._pools, self._top_k, self._buffer = pools, group.indexer.top_k, pools.buffer
        self._latent = pool(pools.pages, group.heads.size)
        self._index = pool(pools.pages, group.indexer.size)
        self._device = pool(pools.device_pages, group.heads.size)
        # For each device slot, `_positions` holds the position of the key that is stored there, and `_last_used` holds
        # the time of its last use. The time is 2 * p when the token at position p stores its own key, and 2 * p + 1
        # when that token selects the key for attention.
        self._positions, self._last_used = np.zeros((2, *self._device.shape[:-1]), np.int64)
        as_bytes = (each.view(np.uint8) for each in (self._latent, self._index, self._device))
        self.stores = pools.stores(shape, "reference", "float32", *as_bytes)
        self._misses = 0

    def take_group_outputs(self) -> dict[int, BufferMisses]:
        misses, self._misses = self._misses, 0
        return self._pools.group_outputs(misses)

    def tokens_of(self, batch: Batch) -> Iterator[SparseToken]:
        group = self._pools.group
        device_group = self._pools.device_group or group
        decodes = batch.group_inputs.get(device_group)
        num_buffered = decodes.num_reqs if isinstance(decodes, BufferedDecodes) else 0
        sequences = zip(batch.batch_slots, batch.start_positions, np.diff(batch.query_start_loc), strict=True)
        for index, (batch_slot, start, count) in enumerate(sequences):
            tables = batch.page_tables[:, batch_slot]
            for position in range(start, start + count):
                yield SparseToken(position, tables[group], tables[device_group], index < num_buffered)

    def store(self, layer: int, token: SparseToken, key: Floats, index_key: Floats) -> None:
        position = token.position
        self._index[token.on_host(layer, position)] = index_key
        if token.buffered or not len(self._device):
            self._latent[token.on_host(layer, position)] = key
        if len(self._device):
            is_full = token.buffered and position >= self._buffer
            self._fill_slot(layer, token, self._lru_slot(layer, token) if is_full else position, position, key)

    def select_keys(self, layer: int, token: SparseToken, queries: Floats, weights: Floats) -> Floats:
        """Returns the latent keys that these index heads select, in position order."""
        scores = weights @ np.maximum(queries @ self._index[token.on_host(layer, np.arange(token.position + 1))].T, 0)
        ranked = np.argsort(np.where(np.isnan(scores), -np.inf, -scores), kind="stable")
        positions = np.sort(ranked[: self._top_k])
        slots = self._fetch(layer, token, positions) if token.buffered else positions
        pool, locate = (self._device, token.on_device) if len(self._device) else (self._latent, token.on_host)
        return np.asarray(pool[locate(layer, slots)])

    def _fetch(self, layer: int, token: SparseToken, positions: Indexes) -> Indexes:
        """Returns the buffer slots of these positions, after loading those that are missing."""
        resident = self._positions[self._filled(layer, token)].tolist()
        slots = {position: resident.index(position) for position in positions.tolist() if position in resident}
        self._last_used[token.on_device(layer, np.array(list(slots.values()), np.int64))] = 2 * token.position + 1
        for position in np.setdiff1d(positions, resident).tolist():
            slot = slots[position] = self._lru_slot(layer, token)
            self._fill_slot(layer, token, slot, position, self._latent[token.on_host(layer, position)], selected=True)
            self._misses += 1
        return np.array([slots[position] for position in positions.tolist()])

    def _filled(self, layer: int, token: SparseToken) -> Location:
        return token.on_device(layer, np.arange(min(self._buffer, token.position + 1)))

    def _lru_slot(self, layer: int, token: SparseToken) -> int:
        filled = self._filled(layer, token)
        return int(np.lexsort((self._positions[filled], self._last_used[filled]))[0])

    def _fill_slot(
        self, layer: int, token: SparseToken, slot: int, position: int, key: Floats, selected: bool = False
    ) -> None:
        at = token.on_device(layer, slot)
        self._device[at], self._positions[at], self._last_used[at] = key, position, 2 * token.position + selected
