"""Cached pages by key, with reference counts (locks) and LRU eviction."""

from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from typing import Generic, TypeVar

Key = TypeVar("Key")


class SharedPages(Generic[Key]):
    """A set of pages that requests share, in which a cached page can be found by its key.

    Each holder of a page has one lock on it. A cached page without locks is evictable: it keeps its KV, and can still
    be found, until `evict` takes it. A page without a key becomes free when its last lock is dropped.
    """

    def __init__(self) -> None:
        self._pages: dict[Key, int] = {}
        self._keys: dict[int, Key] = {}
        self._locks: dict[int, int] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()

    @property
    def locks(self) -> Mapping[int, int]:
        return self._locks

    @property
    def evictable(self) -> Collection[int]:
        return self._evictable

    def find(self, key: Key) -> int | None:
        return self._pages.get(key)

    def insert(self, key: Key, page: int) -> None:
        """Caches `page` under `key`, with one lock on it."""
        self._pages[key] = page
        self._keys[page] = key
        self._locks[page] = 1

    def lock(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._evictable.pop(page, None)
            self._locks[page] = self._locks.get(page, 0) + 1

    def unlock(self, pages: Sequence[int]) -> list[int]:
        """Drops one lock from each page, last page first. Returns the pages left with neither a lock nor a key."""
        freed = []
        for page in reversed(pages):
            self._locks[page] -= 1
            if self._locks[page] == 0:
                del self._locks[page]
                if page in self._keys:
                    self._evictable[page] = None
                else:
                    freed.append(page)
        return freed

    def evict(self) -> int:
        """Evicts the least recently used page, and returns it."""
        page, _ = self._evictable.popitem(last=False)
        del self._pages[self._keys.pop(page)]
        return page

    def clear(self) -> list[int]:
        """Forgets every key, and returns the pages that are not locked."""
        freed = list(self._evictable)
        self._pages.clear()
        self._keys.clear()
        self._evictable.clear()
        return freed
