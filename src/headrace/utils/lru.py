"""An LRU cache that is bounded by total size, and optionally by item count."""

import math
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Lru(Generic[K, V]):
    """Evicts the least recently used items. Not thread-safe."""

    def __init__(self, max_size: int, max_items: float = math.inf) -> None:
        self.max_size = max_size
        self.max_items = max_items
        self._items: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self._size = 0

    def get(self, key: K) -> V | None:
        if key not in self._items:
            return None
        self._items.move_to_end(key)
        return self._items[key][0]

    def put(self, key: K, value: V, size: int) -> bool:
        """Stores a value. Returns False, and evicts nothing, if the value is too large to keep."""
        if size > self.max_size:
            return False
        self.discard(key)
        self._items[key] = value, size
        self._size += size
        while len(self._items) > self.max_items or self._size > self.max_size:
            self.discard(next(iter(self._items)))
        return True

    def discard(self, key: K) -> None:
        if key in self._items:
            self._size -= self._items.pop(key)[1]
