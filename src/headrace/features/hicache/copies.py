"""Copies between the pools and the shelves. None runs under the scheduler's lock, and none fails a request."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby
from typing import Final, NamedTuple

import numpy as np

from headrace.core.kv_store import KvStore, Pools
from headrace.core.messages import Tier
from headrace.core.step import PAGE_TOKENS
from headrace.features.hicache.host_cache import HostCache

logger = logging.getLogger(__name__)

_BATCH_BYTES: Final = 8 << 20  # a revocation waits for one, and a GPU gathers one in its own memory


class Place(NamedTuple):
    key: bytes
    group: int
    page: int


def save(places: list[Place], pools: Pools, shelves: HostCache) -> None:
    """Last to first, so that a text's start is what stays longest."""
    try:
        stores = pools()
        missing = [place for place in places if place.key not in shelves]
        sizes = accumulate(stores[place.group].layout.page_bytes for place in missing)
        missing = [place for place, size in zip(missing, sizes, strict=True) if size <= shelves.capacity]
        pages: dict[bytes, bytes] = {}
        for batch in _batches(sorted(missing, key=lambda place: place.group), stores):
            data = stores[batch[0].group].read([place.page for place in batch], len(batch) * PAGE_TOKENS)
            pages |= {place.key: page.tobytes() for place, page in zip(batch, data, strict=True)}
        for place in reversed(places):
            shelves.keep(place.key, pages.get(place.key))
    except Exception:
        logger.exception("A step's KV could not be saved")


class Restore:
    """A `Copy` that fills some of a lease's pages, in order, until it meets one that is gone or damaged."""

    def __init__(self, span: range, places: list[Place]) -> None:
        self.span: Final = span  # the pages of the text that it spares the steps
        self.places: Final = places
        self.landed = 0  # of `places`
        self.tier: Tier = "host"  # the slowest that it needed
        self.done = False
        self._revoked = False
        self._lock = threading.Lock()

    def run(self, pools: Pools, shelves: HostCache, wake: Callable[[], None]) -> None:
        try:
            self._copy(pools, shelves)
        except Exception:
            logger.exception("Stored KV could not be restored, so it is computed again")
        if not self._revoked:
            # Whatever harmed one may have harmed the rest, and the steps are about to compute them all.
            shelves.discard(place.key for place in self.places[self.landed :])
        self.done = True
        wake()

    def revoke(self) -> None:
        with self._lock:
            self._revoked = True

    def _copy(self, pools: Pools, shelves: HostCache) -> None:
        with self._lock:
            if self._revoked:
                return
            layouts, batches = [store.layout for store in pools()], list(_batches(self.places, pools()))
        for batch in batches:
            layout, found = layouts[batch[0].group], 0
            data = np.empty((len(batch), layout.heads, layout.head_bytes), np.uint8)
            while found < len(batch) and (entry := shelves.get(batch[found].key, layout.page_bytes)):
                data[found] = np.frombuffer(entry[0], np.uint8).reshape(data.shape[1:])
                self.tier = "storage" if entry[1] == "storage" else self.tier
                found += 1
            with self._lock:
                if self._revoked or not found:
                    return
                pools()[batch[0].group].write([place.page for place in batch[:found]], data[:found])
            self.landed += found
            if found < len(batch):
                return


def _batches(places: list[Place], stores: Sequence[KvStore]) -> Iterator[list[Place]]:
    for group, run in groupby(places, lambda place: place.group):
        alike, size = list(run), max(_BATCH_BYTES // stores[group].layout.page_bytes, 1)
        yield from (alike[start : start + size] for start in range(0, len(alike), size))
