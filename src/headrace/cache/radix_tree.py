"""Cached prefixes: a tree whose nodes are pages and whose edges are a page's worth of tokens."""

from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence

from headrace.core.kv_events import CacheCleared, KvEvent, PageEvicted, PageStored
from headrace.core.lease import Namespace
from headrace.core.step import PAGE_TOKENS

# A page, or the namespace that stands at the root.
Parent = int | Namespace
Edge = tuple[Parent, tuple[int, ...]]


def edge_of(parent: Parent, tokens: list[int], page_index: int) -> Edge:
    start = page_index * PAGE_TOKENS
    return parent, tuple(tokens[start : start + PAGE_TOKENS])


class RadixTree:
    """Whoever locks a page also locks its ancestors, and unlocks them leaf first.

    A page therefore becomes evictable no later than its parent, and the oldest evictable page is a leaf.
    """

    def __init__(self) -> None:
        self._pages: dict[Edge, int] = {}
        self._edges: dict[int, Edge] = {}
        self._locks: dict[int, int] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._events: list[KvEvent] | None = None  # None while nobody watches

    @property
    def locks(self) -> Mapping[int, int]:
        return self._locks

    @property
    def evictable(self) -> Collection[int]:
        return self._evictable

    def find(self, edge: Edge) -> int | None:
        return self._pages.get(edge)

    def match(self, namespace: Namespace, tokens: list[int], max_pages: int) -> list[int]:
        """The pages of the longest cached prefix. They stay valid until the next eviction, or while locked."""
        path: list[int] = []
        parent: Parent = namespace
        for index in range(max_pages):
            page = self._pages.get(edge_of(parent, tokens, index))
            if page is None:
                break
            path.append(page)
            parent = page
        return path

    def insert(self, edge: Edge, page: int) -> None:
        """Add a leaf, locked once."""
        self._pages[edge] = page
        self._edges[page] = edge
        self._locks[page] = 1
        if self._events is not None:
            self._events.append(PageStored(page, *edge))

    def lock(self, path: Sequence[int]) -> None:
        for page in path:
            self._evictable.pop(page, None)
            self._locks[page] = self._locks.get(page, 0) + 1

    def unlock(self, path: Sequence[int]) -> list[int]:
        """Returns the pages that are now free, because the tree was cleared while they were locked."""
        freed = []
        for page in reversed(path):
            self._locks[page] -= 1
            if self._locks[page] == 0:
                del self._locks[page]
                if page in self._edges:
                    self._evictable[page] = None
                else:
                    freed.append(page)
        return freed

    def evict(self) -> int:
        """Give up the least recently used page."""
        page, _ = self._evictable.popitem(last=False)
        del self._pages[self._edges.pop(page)]
        if self._events is not None:
            self._events.append(PageEvicted(page))
        return page

    def clear(self) -> list[int]:
        """Forget every prefix, and return the pages that nobody has locked."""
        freed = list(self._evictable)
        self._pages.clear()
        self._edges.clear()
        self._evictable.clear()
        if self._events is not None:
            self._events.append(CacheCleared())
        return freed

    def watch(self, on: bool) -> None:
        """The first events rebuild the tree as it stands. Insertion order has parents before children."""
        self._events = (
            [CacheCleared(), *(PageStored(page, *edge) for page, edge in self._edges.items())] if on else None
        )

    def take_events(self) -> list[KvEvent]:
        if not self._events:
            return []
        events, self._events = self._events, []
        return events
