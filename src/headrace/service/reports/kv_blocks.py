"""Translates the engine's prefix cache events into the events that a cache-aware router needs.

The engine's page events identify a KV page by its number, which means nothing outside that engine. The router's block
events identify the same page, which they call a block, by a hash of its content.
"""

import struct
from collections.abc import Iterable
from hashlib import blake2b

import msgspec
from msgspec import Struct

from headrace.core.kv_allocation import Namespace
from headrace.core.kv_events import CacheCleared, KvEvent, PageEvicted, PageStored
from headrace.core.multimodal import FIRST_PSEUDO_TOKEN
from headrace.core.step import PAGE_TOKENS


class BlockStored(Struct, frozen=True, gc=False):
    hash: int  # a hash of the namespace and the whole prefix, which is the same on every worker and after a restart
    parent: int | None  # the previous block's hash, or None for a prefix's first block
    tokens: tuple[int, ...]
    namespace: Namespace


class BlockRemoved(Struct, frozen=True, gc=False):
    hash: int


BlockEvent = BlockStored | BlockRemoved | CacheCleared


class CacheMirror:
    """Keeps a copy of which KV pages are in the engine's prefix cache, by applying the engine's page events.

    Events before the first `CacheCleared` are ignored, because they may refer to pages that the mirror has not seen.
    """

    def __init__(self, placeholder: int = 0) -> None:
        # The prefix cache has pseudo tokens at an image's positions. Block events show this token id there instead, as
        # a router's prompts do.
        self._image_token_id = placeholder
        self._blocks: dict[int, BlockStored] = {}  # the cached blocks, by page number
        self._following = False

    def blocks(self) -> list[BlockStored]:
        """Returns every cached block, parents before their children."""
        return list(self._blocks.values())

    def apply(self, events: Iterable[KvEvent]) -> list[BlockEvent]:
        block_events: list[BlockEvent] = []
        for event in events:
            if isinstance(event, CacheCleared):
                self._blocks.clear()
                self._following = True
                block_events.append(event)
            elif self._following:
                block_events.append(self._evict(event) if isinstance(event, PageEvicted) else self._store(event))
        return block_events

    def _evict(self, event: PageEvicted) -> BlockRemoved:
        return BlockRemoved(self._blocks.pop(event.page).hash)

    def _store(self, event: PageStored) -> BlockStored:
        # For a diffusion model, the event also has later tokens that the page's KV depends on. They go into the hash,
        # but not into the block's `tokens`.
        tokens = event.tokens[:PAGE_TOKENS]
        if max(tokens) >= FIRST_PSEUDO_TOKEN:
            tokens = tuple(self._image_token_id if token >= FIRST_PSEUDO_TOKEN else token for token in tokens)
        if isinstance(event.parent, int):
            parent = self._blocks[event.parent]
            block = BlockStored(_chain_hash(parent.hash, event.tokens), parent.hash, tokens, parent.namespace)
        else:
            root = _hash(msgspec.json.encode(event.parent))
            block = BlockStored(_chain_hash(root, event.tokens), None, tokens, event.parent)
        self._blocks[event.page] = block
        return block


def _chain_hash(parent: int, tokens: tuple[int, ...]) -> int:
    width = "q" if max(tokens) >= FIRST_PSEUDO_TOKEN else "I"
    return _hash(struct.pack(f"<q{len(tokens)}{width}", parent, *tokens))


def _hash(content: bytes) -> int:
    return int.from_bytes(blake2b(content, digest_size=8).digest(), "little", signed=True)
