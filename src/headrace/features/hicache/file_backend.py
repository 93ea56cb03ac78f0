"""HiCache's file backend: a folder of bounded size, with one file for each KV page."""

import logging
import os
import re
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Final

from headrace.features.hicache.file_format import HEADER_BYTES, header_of
from headrace.utils.integers import ceil_div

logger = logging.getLogger(__name__)

# The name of a page's file, with a suffix while it is being written. No other file is counted or deleted.
_KV_FILE: Final = re.compile(r"[0-9a-f]{64}\.kv(\.[0-9a-f]{8})?")
_BLOCK_BYTES: Final = 4096  # the assumed block size of the file system, to which each file's size is rounded up
_REST_PER_SCAN: Final = 20  # the pause between scans, as a multiple of a scan's duration


class FileBackend:
    """Stores pages as files, and evicts the least recently used file first.

    An index in memory lists the files. Other processes may add and delete files at any time, so the index is rebuilt
    when the folder's mtime shows a change. A file is written under a temporary name and then renamed.

    Only one thread may call `keep`, but any thread may call the other methods. Only the constructor raises.
    """

    def __init__(self, path: Path, capacity: int) -> None:
        self._path = path
        self._capacity = capacity
        self._lock = threading.Lock()
        self._sizes: OrderedDict[str, int] = OrderedDict()  # each file's size by name, the oldest first
        self.nbytes = 0
        self._is_stale = self._has_warned = False
        self._scan_after = 0.0
        self._changed_at = self._ensure_folder()
        self._scan()
        self._trim(0)

    def __contains__(self, key: bytes) -> bool:
        """Checks this process's index, without I/O, so the answer may be stale."""
        return _name(key) in self._sizes

    def room_for(self, lengths: Iterable[int]) -> int:
        """Returns how many KV pages of each cache group fit, given the groups' page sizes in bytes."""
        return self._capacity // sum(_on_disk(HEADER_BYTES + length) for length in lengths)

    def get(self, key: bytes, length: int) -> bytes | None:
        try:
            with (self._path / _name(key)).open("rb", buffering=0) as file:
                header, page = file.read(HEADER_BYTES), file.read(length + 1)
        except OSError:
            return None
        if len(page) == length and header == header_of(key, page):
            return page
        logger.warning("%s is damaged, so its KV is computed again", self._path / _name(key))
        return None

    def keep(self, key: bytes, page: bytes | None) -> None:
        """Marks the entry as most recently used, or writes `page` if the entry is absent."""
        name = _name(key)
        if not self._touch(name) and page is not None:
            try:
                self._write(name, header_of(key, page), page)
            except OSError as error:
                if not self._has_warned:
                    logger.warning("KV is not being saved in %s: %s", self._path, error)
                self._has_warned = True

    def discard(self, key: bytes) -> None:
        self._delete(_name(key))

    def _touch(self, name: str) -> bool:
        with self._lock:
            if name not in self._sizes:
                return False
            self._sizes.move_to_end(name)
        try:
            _stamp(self._path / name)
        except FileNotFoundError:
            self._delete(name)
            return False
        except OSError:
            # A read-only folder still serves the files that it has.
            pass
        return True

    def _write(self, name: str, header: bytes, page: bytes) -> None:
        if (size := _on_disk(len(header) + len(page))) > self._capacity:
            return
        self._is_stale |= self._ensure_folder() != self._changed_at
        if self._is_stale and time.monotonic() >= self._scan_after:
            self._scan()
        self._trim(size)
        unfinished = self._path / f"{name}.{os.urandom(4).hex()}"
        try:
            with open(unfinished, "xb", opener=partial(os.open, mode=0o600)) as file:
                file.writelines([header, page])
            _stamp(unfinished)
            unfinished.replace(self._path / name)
        finally:
            unfinished.unlink(missing_ok=True)
            self._changed_at = self._ensure_folder()
        with self._lock:
            self.nbytes += size - self._sizes.pop(name, 0)
            self._sizes[name] = size

    def _ensure_folder(self) -> int:
        """Creates the folder if needed, and returns its mtime.

        Only the folder's owner gets access, because a prompt can be recovered from its KV.
        """
        self._path.mkdir(0o700, parents=True, exist_ok=True)
        return self._path.stat().st_mtime_ns

    def _scan(self) -> None:
        """Rebuilds the index from the files in the folder, in order of their mtimes."""
        started, files = time.monotonic(), []
        with os.scandir(self._path) as found:
            for file in found:
                with suppress(FileNotFoundError):
                    if _KV_FILE.fullmatch(file.name) and file.is_file():
                        files.append((file.stat().st_mtime_ns, file.name, _on_disk(file.stat().st_size)))
        sizes = OrderedDict((name, size) for _, name, size in sorted(files))
        with self._lock:
            self._sizes, self.nbytes, self._is_stale = sizes, sum(sizes.values()), False
        self._scan_after = started + _REST_PER_SCAN * (time.monotonic() - started)

    def _trim(self, room: int) -> None:
        """Deletes the oldest files until another `room` bytes fit."""
        while True:
            with self._lock:
                if self.nbytes + room <= self._capacity:
                    return
                oldest = next(iter(self._sizes))
            self._delete(oldest)

    def _delete(self, name: str) -> None:
        with self._lock:
            self.nbytes -= self._sizes.pop(name, 0)
        with suppress(OSError):
            (self._path / name).unlink()


def _name(key: bytes) -> str:
    return f"{key.hex()}.kv"


def _on_disk(size: int) -> int:
    return ceil_div(size, _BLOCK_BYTES) * _BLOCK_BYTES


def _stamp(file: Path) -> None:
    """Sets the mtime explicitly, because a file system's own clock is too coarse to order a prompt's pages."""
    now = time.time_ns()
    os.utime(file, ns=(now, now))
