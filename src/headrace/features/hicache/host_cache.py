"""HiCache's host cache: KV pages by key in host memory, which a thread writes through to the file backend."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Final

from headrace.core.messages import CacheTier
from headrace.features.hicache.file_backend import FileBackend

_CLOSING_SECONDS: Final = 20


class HostCache:
    """A thread-safe LRU cache of pages, in front of an optional file backend.

    `keep` stores a page in memory and queues its key for the writer thread. `get` falls back to the files. With
    `keeps=False` the memory is only a write buffer, and each page is dropped once it is written.
    """

    def __init__(self, capacity: int, file_backend: FileBackend | None = None, keeps: bool = True) -> None:
        self.capacity: Final = capacity
        self._file_backend = file_backend
        self._keeps = keeps
        self._pages: OrderedDict[bytes, bytes] = OrderedDict()  # the pages by key, the least recently used first
        self._nbytes = 0
        # Keys for the file backend to write or mark as used.
        self._write_queue: OrderedDict[bytes, None] = OrderedDict()
        self._changed = threading.Condition()
        self._closing = False
        self._writer = threading.Thread(target=self._write, args=[file_backend], name="headrace-hicache", daemon=True)
        if file_backend:
            self._writer.start()

    def __contains__(self, key: bytes) -> bool:
        """Checks both tiers without any I/O, so a later `get` may still miss."""
        return key in self._pages or (self._file_backend is not None and key in self._file_backend)

    def room_for(self, lengths: Sequence[int]) -> int:
        """Returns how many KV pages of each cache group fit, given the groups' page sizes in bytes.

        The count is for host memory or for the files, whichever holds more.
        """
        in_memory = self.capacity // sum(lengths) if self._keeps else 0
        return max(in_memory, self._file_backend.room_for(lengths) if self._file_backend else 0)

    def get(self, key: bytes, length: int) -> tuple[bytes, CacheTier] | None:
        if page := self._pages.get(key):
            return page, "host"
        if not (page := self._file_backend.get(key, length) if self._file_backend else None):
            return None
        if self._keeps:
            self.keep(key, page)
        return page, "storage"

    def keep(self, key: bytes, page: bytes | None = None) -> None:
        """Stores a page, or marks it as recently used, in memory and later in the files.

        This never waits for the disk. If the disk is slow, a page may be evicted from memory before it is written.
        """
        with self._changed:
            if page := self._remove(key) or page:
                self._pages[key] = page
                self._nbytes += len(page)
            if self._file_backend:
                self._write_queue[key] = None
                self._changed.notify()
            while self._nbytes > self.capacity:
                self._remove(next(iter(self._pages)))

    def discard(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            with self._changed:
                self._remove(key)
            if self._file_backend:
                self._file_backend.discard(key)

    def close(self) -> None:
        """Waits for the pages that are still to be written."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        if self._file_backend:
            self._writer.join(_CLOSING_SECONDS)

    def _remove(self, key: bytes) -> bytes:
        self._write_queue.pop(key, None)
        page = self._pages.pop(key, b"")
        self._nbytes -= len(page)
        return page

    def _write(self, file_backend: FileBackend) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._write_queue or self._closing)
                if not self._write_queue:
                    return
                key, _ = self._write_queue.popitem(last=False)
            file_backend.keep(key, self._pages.get(key))
            with self._changed:
                if not self._keeps and key not in self._write_queue:
                    self._remove(key)
