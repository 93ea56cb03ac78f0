"""The KV of a model with an indexer. It stays in float32, since rounding would change which keys a token chooses."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.backends.backend import Batch, KvShape
from headrace.backends.reference.kv import Floats
from headrace.backends.slot_store import sparse_stores
from headrace.core.info import Limits
from headrace.core.step import PAGE_TOKENS, pages_for

Integers = NDArray[np.int64]


class Token(NamedTuple):
    position: int
    tables: NDArray[np.int32]  # its row's pages, by group
    buffered: bool

    def at(self, group: int, layer: int, slots: Integers | int) -> tuple[NDArray[np.int32], int, Integers | int]:
        return self.tables[group, slots // PAGE_TOKENS], layer, slots % PAGE_TOKENS


def tokens_of(batch: Batch) -> Iterator[Token]:
    for index, (row, start, count) in enumerate(zip(batch.rows, batch.starts, np.diff(batch.bounds), strict=True)):
        for position in range(start, start + count):
            yield Token(position, batch.page_tables[:, row], index < batch.buffered)


class SparseKv:
    def __init__(self, shape: KvShape, limits: Limits) -> None:
        def pool(tokens: int, size: int) -> Floats:
            return np.zeros((pages_for(tokens), shape.layers, PAGE_TOKENS, size), np.float32)

        assert shape.indexer
        self._chosen, self._buffer = shape.indexer.chosen, limits.device_buffer
        self._latent = pool(limits.max_total_tokens, shape.heads.size)
        self._index = pool(limits.max_total_tokens, shape.indexer.size)
        self._device = pool(limits.max_device_tokens, shape.heads.size)
        # Of each device slot: its token, and twice the position of the last to store it, plus one for choosing it.
        self._positions, self._used = np.zeros((2, *self._device.shape[:-1]), np.int64)
        as_bytes = (each.view(np.uint8) for each in (self._latent, self._index, self._device))
        self.stores = sparse_stores(shape, "reference", "float32", *as_bytes)
        self._misses = 0

    def take_misses(self) -> int:
        misses, self._misses = self._misses, 0
        return misses

    def store(self, layer: int, token: Token, key: Floats, index_key: Floats) -> None:
        position = token.position
        self._index[token.at(0, layer, position)] = index_key
        if token.buffered or not len(self._device):
            self._latent[token.at(0, layer, position)] = key
        if len(self._device):
            is_full = token.buffered and position >= self._buffer
            self._keep(layer, token, self._least_used(layer, token) if is_full else position, position, key)

    def choose(self, layer: int, token: Token, queries: Floats, weights: Floats) -> Floats:
        """The latent keys that these index heads choose, by position."""
        scores = weights @ np.maximum(queries @ self._index[token.at(0, layer, np.arange(token.position + 1))].T, 0)
        ranked = np.argsort(np.where(np.isnan(scores), -np.inf, -scores), kind="stable")
        positions = np.sort(ranked[: self._chosen])
        slots = self._fetch(layer, token, positions) if token.buffered else positions
        pool, group = (self._device, 1) if len(self._device) else (self._latent, 0)
        return np.asarray(pool[token.at(group, layer, slots)])

    def _fetch(self, layer: int, token: Token, positions: Integers) -> Integers:
        """Their slots in the buffer."""
        held = self._positions[self._filled(layer, token)].tolist()
        slots = {position: held.index(position) for position in positions.tolist() if position in held}
        self._used[token.at(1, layer, np.array(list(slots.values()), np.int64))] = 2 * token.position + 1
        for position in np.setdiff1d(positions, held).tolist():
            slot = slots[position] = self._least_used(layer, token)
            self._keep(layer, token, slot, position, self._latent[token.at(0, layer, position)], chosen=True)
            self._misses += 1
        return np.array([slots[position] for position in positions.tolist()])

    def _filled(self, layer: int, token: Token) -> tuple[NDArray[np.int32], int, Integers | int]:
        return token.at(1, layer, np.arange(min(self._buffer, token.position + 1)))

    def _least_used(self, layer: int, token: Token) -> int:
        filled = self._filled(layer, token)
        return int(np.lexsort((self._positions[filled], self._used[filled]))[0])

    def _keep(self, layer: int, token: Token, slot: int, position: int, key: Floats, chosen: bool = False) -> None:
        at = token.at(1, layer, slot)
        self._device[at], self._positions[at], self._used[at] = key, position, 2 * token.position + chosen
