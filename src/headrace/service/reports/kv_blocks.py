"""Translates the engine's prefix cache events, which name page numbers, to the content hashes that a router needs."""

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
    """Follows the engine's prefix cache.

    Events before the first `CacheCleared` are ignored: their parents are unknown.
    """

    def __init__(self, placeholder: int = 0) -> None:
        self._placeholder = placeholder  # the token id that stands for an image's tokens, as in a router's prompts
        self._blocks: dict[int, BlockStored] = {}  # the cached blocks, by page number
        self._following = False

    def blocks(self) -> list[BlockStored]:
        """Returns every cached block, parents before their children."""
        return list(self._blocks.values())

    def apply(self, events: Iterable[KvEvent]) -> list[BlockEvent]:
        changes: list[BlockEvent] = []
        for event in events:
            if isinstance(event, CacheCleared):
                self._blocks.clear()
                self._following = True
                changes.append(event)
            elif self._following:
                changes.append(self._evict(event) if isinstance(event, PageEvicted) else self._store(event))
        return changes

    def _evict(self, event: PageEvicted) -> BlockRemoved:
        return BlockRemoved(self._blocks.pop(event.page).hash)

    def _store(self, event: PageStored) -> BlockStored:
        tokens = event.tokens[:PAGE_TOKENS]
        if max(tokens) >= FIRST_PSEUDO_TOKEN:
            tokens = tuple(self._placeholder if token >= FIRST_PSEUDO_TOKEN else token for token in tokens)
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
