"""The copy of a computed prompt from the device pool to the host pool."""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Final

from headrace.core.kv_store import KvStores
from headrace.core.step import PAGE_TOKENS, pages_for

logger = logging.getLogger(__name__)

# Pages are copied in batches of this size, because `revoke` has to wait for the current batch.
_BATCH_BYTES: Final = 8 << 20


class Offload:
    """A `KvCopy` that runs on its own thread while steps continue."""

    def __init__(self, host_pages: Sequence[int], device_pages: Sequence[int], tokens: int) -> None:
        self.done = False
        self.error: Exception | None = None
        self._host_pages, self._device_pages = host_pages[: pages_for(tokens)], device_pages[: pages_for(tokens)]
        self._tokens = tokens
        self._copied = 0  # the number of pages copied so far
        self._revoked = False
        self._lock = threading.Lock()

    def run(self, pools: KvStores, wake: Callable[[], None]) -> None:
        try:
            while self._copied < len(self._host_pages):
                with self._lock:
                    if self._revoked:
                        return
                    self._copy_batch(pools)
        except Exception as error:
            logger.exception("A request's KV could not be copied to the host pool")
            self.error = error
        self.done = True
        wake()

    def revoke(self) -> None:
        # The flag is set before the lock is taken, or the copying thread could keep winning the lock for one batch
        # after another. Taking the lock then waits for the current batch to end.
        self._revoked = True
        with self._lock:
            pass

    def _copy_batch(self, pools: KvStores) -> None:
        host, device = pools()
        first = self._copied
        batch_pages = max(_BATCH_BYTES // host.layout.page_bytes, 1)
        end = self._copied = min(first + batch_pages, len(self._host_pages))
        tokens = min(self._tokens, end * PAGE_TOKENS) - first * PAGE_TOKENS
        host.write(self._host_pages[first:end], device.read(self._device_pages[first:end], tokens))
