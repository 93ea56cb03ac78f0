"""Pages by key: in host memory, from where a thread copies them to the folder."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Final

from headrace.core.messages import Tier
from headrace.features.hicache.file_backend import FileBackend

_CLOSING_SECONDS: Final = 20


class HostCache:
    """Any thread may call. Unless it `keeps` them, memory holds a page only until that is written."""

    def __init__(self, capacity: int, folder: FileBackend | None = None, keeps: bool = True) -> None:
        self.capacity: Final = capacity
        self._folder = folder
        self._keeps = keeps
        self._pages: OrderedDict[bytes, bytes] = OrderedDict()  # the least recently used first
        self._nbytes = 0
        self._due: OrderedDict[bytes, None] = OrderedDict()  # for the folder to write, or to mark as used
        self._changed = threading.Condition()
        self._closing = False
        self._writer = threading.Thread(target=self._write, args=[folder], name="headrace-tiers", daemon=True)
        if folder:
            self._writer.start()

    def __contains__(self, key: bytes) -> bool:
        """It does no I/O, so `get` may yet find nothing."""
        return key in self._pages or (self._folder is not None and key in self._folder)

    def room_for(self, lengths: Sequence[int]) -> int:
        """How many sets of pages of these lengths the larger tier holds."""
        in_memory = self.capacity // sum(lengths) if self._keeps else 0
        return max(in_memory, self._folder.room_for(lengths) if self._folder else 0)

    def get(self, key: bytes, length: int) -> tuple[bytes, Tier] | None:
        if page := self._pages.get(key):
            return page, "host"
        if not (page := self._folder.get(key, length) if self._folder else None):
            return None
        if self._keeps:
            self.keep(key, page)
        return page, "storage"

    def keep(self, key: bytes, page: bytes | None = None) -> None:
        """Make it the most recently used, in every tier. It never waits for the disk, so a slow one loses pages."""
        with self._changed:
            if page := self._remove(key) or page:
                self._pages[key] = page
                self._nbytes += len(page)
            if self._folder:
                self._due[key] = None
                self._changed.notify()
            while self._nbytes > self.capacity:
                self._remove(next(iter(self._pages)))

    def discard(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            with self._changed:
                self._remove(key)
            if self._folder:
                self._folder.discard(key)

    def close(self) -> None:
        """Waits for the pages that are still to be written."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        if self._folder:
            self._writer.join(_CLOSING_SECONDS)

    def _remove(self, key: bytes) -> bytes:
        self._due.pop(key, None)
        page = self._pages.pop(key, b"")
        self._nbytes -= len(page)
        return page

    def _write(self, folder: FileBackend) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._due or self._closing)
                if not self._due:
                    return
                key, _ = self._due.popitem(last=False)
            folder.keep(key, self._pages.get(key))
            with self._changed:
                if not self._keeps and key not in self._due:
                    self._remove(key)
