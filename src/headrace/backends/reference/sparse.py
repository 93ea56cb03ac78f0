"""The KV cache for sparse attention. It stays in float32, because rounding would change which keys a token selects."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.backends.backend import Batch, KvShape
from headrace.backends.reference.kv import Floats
from headrace.backends.token_major_kv import sparse_stores
from headrace.core.info import Limits
from headrace.core.step import PAGE_TOKENS, pages_for

Indexes = NDArray[np.int64]


class SparseToken(NamedTuple):
    position: int
    tables: NDArray[np.int32]  # the page table of its batch slot, for each group
    buffered: bool

    def at(self, group: int, layer: int, slots: Indexes | int) -> tuple[NDArray[np.int32], int, Indexes | int]:
        return self.tables[group, slots // PAGE_TOKENS], layer, slots % PAGE_TOKENS


def tokens_of(batch: Batch) -> Iterator[SparseToken]:
    for index, (batch_slot, start, count) in enumerate(
        zip(batch.batch_slots, batch.start_positions, np.diff(batch.query_start_loc), strict=True)
    ):
        for position in range(start, start + count):
            yield SparseToken(position, batch.page_tables[:, batch_slot], index < batch.buffered)


class SparseKv:
    def __init__(self, shape: KvShape, limits: Limits) -> None:
        def pool(tokens: int, size: int) -> Floats:
            return np.zeros((pages_for(tokens), shape.layers, PAGE_TOKENS, size), np.float32)

        assert shape.indexer
        self._top_k, self._buffer = shape.indexer.top_k, limits.device_buffer
        self._latent = pool(limits.max_total_tokens, shape.heads.size)
        self._index = pool(limits.max_total_tokens, shape.indexer.size)
        self._device = pool(limits.max_device_tokens, shape.heads.size)
        # For each device slot: its token's position, and 2 * its last user's position, plus 1 if that user selected it.
        self._positions, self._last_used = np.zeros((2, *self._device.shape[:-1]), np.int64)
        as_bytes = (each.view(np.uint8) for each in (self._latent, self._index, self._device))
        self.stores = sparse_stores(shape, "reference", "float32", *as_bytes)
        self._misses = 0

    def take_misses(self) -> int:
        misses, self._misses = self._misses, 0
        return misses

    def store(self, layer: int, token: SparseToken, key: Floats, index_key: Floats) -> None:
        position = token.position
        self._index[token.at(0, layer, position)] = index_key
        if token.buffered or not len(self._device):
            self._latent[token.at(0, layer, position)] = key
        if len(self._device):
            is_full = token.buffered and position >= self._buffer
            self._fill_slot(layer, token, self._lru_slot(layer, token) if is_full else position, position, key)

    def select_keys(self, layer: int, token: SparseToken, queries: Floats, weights: Floats) -> Floats:
        """Returns the latent keys that these index heads select, in position order."""
        scores = weights @ np.maximum(queries @ self._index[token.at(0, layer, np.arange(token.position + 1))].T, 0)
        ranked = np.argsort(np.where(np.isnan(scores), -np.inf, -scores), kind="stable")
        positions = np.sort(ranked[: self._top_k])
        slots = self._fetch(layer, token, positions) if token.buffered else positions
        pool, group = (self._device, 1) if len(self._device) else (self._latent, 0)
        return np.asarray(pool[token.at(group, layer, slots)])

    def _fetch(self, layer: int, token: SparseToken, positions: Indexes) -> Indexes:
        """Returns the buffer slots of these positions, after loading those that are missing."""
        resident = self._positions[self._filled(layer, token)].tolist()
        slots = {position: resident.index(position) for position in positions.tolist() if position in resident}
        self._last_used[token.at(1, layer, np.array(list(slots.values()), np.int64))] = 2 * token.position + 1
        for position in np.setdiff1d(positions, resident).tolist():
            slot = slots[position] = self._lru_slot(layer, token)
            self._fill_slot(layer, token, slot, position, self._latent[token.at(0, layer, position)], selected=True)
            self._misses += 1
        return np.array([slots[position] for position in positions.tolist()])

    def _filled(self, layer: int, token: SparseToken) -> tuple[NDArray[np.int32], int, Indexes | int]:
        return token.at(1, layer, np.arange(min(self._buffer, token.position + 1)))

    def _lru_slot(self, layer: int, token: SparseToken) -> int:
        filled = self._filled(layer, token)
        return int(np.lexsort((self._positions[filled], self._last_used[filled]))[0])

    def _fill_slot(
        self, layer: int, token: SparseToken, slot: int, position: int, key: Floats, selected: bool = False
    ) -> None:
        at = token.at(1, layer, slot)
        self._device[at], self._positions[at], self._last_used[at] = key, position, 2 * token.position + selected
