"""Reads the input file as lines, each with a digest by which a later run recognizes it."""

import codecs
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, Final, NamedTuple

from headrace.clients.batch.errors import os_errors_as_batch_error
from headrace.service.protocol.limits import MAX_BODY_BYTES

MAX_LINE_BYTES: Final = MAX_BODY_BYTES
_CHUNK_BYTES: Final = 1 << 20


class Line(NamedTuple):
    number: int  # from 1, counting blank lines
    digest: str  # stored in output files, so it must never change
    text: bytes | None  # None if it is over the limit


class InputFile:
    def __init__(self, path: Path, file: BinaryIO, spooled: bool) -> None:
        self.path = path
        self.status = os.fstat(file.fileno())
        self._file = file
        self._spooled = spooled

    def lines(self) -> Iterator[Line]:
        """Yields the non-blank lines, from the start of the file."""
        with os_errors_as_batch_error(f"read {self.path}"):
            self._file.seek(0)
            number = 0
            while text := self._file.readline(MAX_LINE_BYTES + 1):
                number += 1
                if len(text) > MAX_LINE_BYTES and not text.endswith(b"\n"):
                    self._skip_rest()
                    yield Line(number, _digest(_strip(text)[:_CHUNK_BYTES]), None)
                elif text := _strip(text):
                    yield Line(number, _digest(text), text)

    def was_touched(self) -> bool:
        """Returns whether the file has changed since it was opened.

        This looks at the path instead of the open file, because many editors save by replacing the file.
        """
        with os_errors_as_batch_error(f"read {self.path}"):
            return not self._spooled and _version(self.path.stat()) != _version(self.status)

    def _skip_rest(self) -> None:
        while (chunk := self._file.readline(_CHUNK_BYTES)) and not chunk.endswith(b"\n"):
            pass


@contextmanager
def open_source(path: Path) -> Iterator[InputFile]:
    with ExitStack() as stack:
        with os_errors_as_batch_error(f"read {path}"):
            file: BinaryIO = stack.enter_context(path.open("rb"))
            # The input is read more than once, so a pipe is first copied to a temporary file.
            if spooled := not file.seekable():
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
        yield InputFile(path, file, spooled)


def _strip(text: bytes) -> bytes:
    """Strips whitespace and a UTF-8 BOM. Concatenated files can have a BOM on any line."""
    return text.removeprefix(codecs.BOM_UTF8).strip()


def _digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:16]


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
