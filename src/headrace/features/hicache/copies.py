"""Copies between the KV pools and the host cache. No copy holds the scheduler's lock or fails a request."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby
from typing import Final, NamedTuple

import numpy as np

from headrace.core.kv_store import KvStore, KvStores
from headrace.core.messages import CacheTier
from headrace.core.step import PAGE_TOKENS
from headrace.features.hicache.host_cache import HostCache

logger = logging.getLogger(__name__)

# Pages are copied in batches of about this size. The batches are small because `revoke` has to wait for the current
# one, and because a GPU needs device memory to gather each one.
_BATCH_BYTES: Final = 8 << 20


class PageRef(NamedTuple):
    key: bytes  # the page's key in the host cache
    group: int  # the index of the cache group
    page: int  # the page's number in that group's KV pool


def save(refs: list[PageRef], pools: KvStores, host_cache: HostCache) -> None:
    """Copies the pages that the host cache lacks into it, and marks all of `refs` as recently used.

    The pages are stored from last to first, so that LRU eviction removes the end of a prefix before its start.
    """
    try:
        stores = pools()
        missing = [ref for ref in refs if ref.key not in host_cache]
        running_bytes = accumulate(stores[ref.group].layout.page_bytes for ref in missing)
        missing = [
            ref for ref, total_bytes in zip(missing, running_bytes, strict=True) if total_bytes <= host_cache.capacity
        ]
        pages: dict[bytes, bytes] = {}
        for batch in _batches(sorted(missing, key=lambda ref: ref.group), stores):
            data = stores[batch[0].group].read([ref.page for ref in batch], len(batch) * PAGE_TOKENS)
            pages |= {ref.key: page.tobytes() for ref, page in zip(batch, data, strict=True)}
        for ref in reversed(refs):
            host_cache.keep(ref.key, pages.get(ref.key))
    except Exception:
        logger.exception("A step's KV could not be saved")


class Restore:
    """A `KvCopy` that fills an allocation's pages in order, and stops at the first missing or damaged one."""

    def __init__(self, span: range, refs: list[PageRef]) -> None:
        self.span: Final = span  # the indexes of the pages that need no prefill if the restore succeeds
        self.refs: Final = refs
        self.restored_pages = 0  # the number of `refs` that have been restored
        self.tier: CacheTier = "host"  # the slowest tier that was read
        self.done = False
        self._revoked = False
        self._lock = threading.Lock()

    def run(self, pools: KvStores, host_cache: HostCache, wake: Callable[[], None]) -> None:
        try:
            self._copy(pools, host_cache)
        except Exception:
            logger.exception("Stored KV could not be restored, so it is computed again")
        if not self._revoked:
            # The pages after a damaged one may be damaged too, and prefill is about to recompute them all.
            host_cache.discard(ref.key for ref in self.refs[self.restored_pages :])
        self.done = True
        wake()

    def revoke(self) -> None:
        with self._lock:
            self._revoked = True

    def _copy(self, pools: KvStores, host_cache: HostCache) -> None:
        with self._lock:
            if self._revoked:
                return
            layouts, batches = [store.layout for store in pools()], list(_batches(self.refs, pools()))
        for batch in batches:
            layout, found = layouts[batch[0].group], 0
            data = np.empty((len(batch), layout.heads, layout.head_bytes), np.uint8)
            while found < len(batch) and (entry := host_cache.get(batch[found].key, layout.page_bytes)):
                page, tier = entry
                data[found] = np.frombuffer(page, np.uint8).reshape(layout.heads, layout.head_bytes)
                if tier == "storage":
                    self.tier = tier
                found += 1
            with self._lock:
                if self._revoked or not found:
                    return
                pools()[batch[0].group].write([ref.page for ref in batch[:found]], data[:found])
            self.restored_pages += found
            if found < len(batch):
                return


def _batches(refs: list[PageRef], stores: Sequence[KvStore]) -> Iterator[list[PageRef]]:
    """Splits `refs` into batches of about `_BATCH_BYTES`, each within one cache group."""
    for group, run in groupby(refs, lambda ref: ref.group):
        group_refs, batch_pages = list(run), max(_BATCH_BYTES // stores[group].layout.page_bytes, 1)
        yield from (group_refs[start : start + batch_pages] for start in range(0, len(group_refs), batch_pages))
