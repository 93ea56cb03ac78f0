"""The prefix cache's radix tree. Each node is a KV page, and each edge is that page's tokens."""

from headrace.core.kv_allocation import Namespace
from headrace.core.kv_events import CacheCleared, KvEvent, PageEvicted, PageStored
from headrace.core.step import PAGE_TOKENS
from headrace.kv_cache.shared_pages import SharedPages

# A node's parent is a page, or a namespace if the node is the first page of a prefix.
Parent = int | Namespace
Edge = tuple[Parent, tuple[int, ...]]


class RadixTree(SharedPages[Edge]):
    """Maps token prefixes to cached pages.

    A caller that locks a page also locks its ancestors, and unlocks them leaf first. A page therefore becomes evictable
    no later than its parent, and the oldest evictable page is a leaf.
    """

    def __init__(self, block: int = 0) -> None:
        """`block` is a diffusion model's block size in tokens, or 0 for any other model. It is not the page size."""
        super().__init__()
        self._key_tokens = max(block, PAGE_TOKENS)
        # The KV events since the last `take_events`, or None while `watch` has events turned off.
        self._events: list[KvEvent] | None = None

    def edge_of(self, parent: Parent, tokens: list[int], page_index: int) -> Edge:
        """Returns the key under which a page is cached: the page's parent, and the page's tokens.

        In a diffusion model, a token's KV depends on every token of its block. If a block is longer than a page, the
        key therefore has the tokens from the page's start to the block's end.
        """
        start = page_index * PAGE_TOKENS
        end = start - start % self._key_tokens + self._key_tokens
        return parent, tuple(tokens[start:end])

    def match(self, namespace: Namespace, tokens: list[int], max_pages: int) -> list[int]:
        """Returns the pages of the longest cached prefix. They stay valid until the next eviction, or while locked."""
        path: list[int] = []
        parent: Parent = namespace
        for index in range(max_pages):
            page = self._pages.get(self.edge_of(parent, tokens, index))
            if page is None:
                break
            path.append(page)
            parent = page
        return path

    def insert(self, key: Edge, page: int) -> None:
        super().insert(key, page)
        if self._events is not None:
            self._events.append(PageStored(page, *key))

    def evict(self) -> int:
        page = super().evict()
        if self._events is not None:
            self._events.append(PageEvicted(page))
        return page

    def clear(self) -> list[int]:
        if self._events is not None:
            self._events.append(CacheCleared())
        return super().clear()

    def watch(self, on: bool) -> None:
        """Turns events on or off. The first events rebuild the current tree, with parents before children."""
        stored = (PageStored(page, *edge) for page, edge in self._keys.items())
        self._events = [CacheCleared(), *stored] if on else None

    def take_events(self) -> list[KvEvent]:
        """Returns the KV events that were recorded since the last call, and forgets them."""
        if not self._events:
            return []
        events, self._events = self._events, []
        return events
