"""The input file, as lines that can be told again in a later run."""

import codecs
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, Final, NamedTuple

from headrace.clients.batch.errors import explained
from headrace.service.protocol.limits import MAX_BODY_BYTES

MAX_LINE_BYTES: Final = MAX_BODY_BYTES
_PIECE_BYTES: Final = 1 << 20


class Line(NamedTuple):
    number: int  # as an editor counts
    digest: str  # stored in output files, so it must never change
    text: bytes | None  # None if it is over the limit


class InputFile:
    def __init__(self, path: Path, file: BinaryIO, spooled: bool) -> None:
        self.path = path
        self.status = os.fstat(file.fileno())
        self._file = file
        self._spooled = spooled

    def lines(self) -> Iterator[Line]:
        """Those that are not blank, from the start."""
        with explained(f"read {self.path}"):
            self._file.seek(0)
            number = 0
            while text := self._file.readline(MAX_LINE_BYTES + 1):
                number += 1
                if len(text) > MAX_LINE_BYTES and not text.endswith(b"\n"):
                    self._skip_rest()
                    yield Line(number, _digest(_bare(text)[:_PIECE_BYTES]), None)
                elif text := _bare(text):
                    yield Line(number, _digest(text), text)

    def was_touched(self) -> bool:
        """Since it was opened. Editors put a new file in the old one's place."""
        with explained(f"read {self.path}"):
            return not self._spooled and _version(self.path.stat()) != _version(self.status)

    def _skip_rest(self) -> None:
        while (piece := self._file.readline(_PIECE_BYTES)) and not piece.endswith(b"\n"):
            pass


@contextmanager
def open_source(path: Path) -> Iterator[InputFile]:
    with ExitStack() as stack:
        with explained(f"read {path}"):
            file: BinaryIO = stack.enter_context(path.open("rb"))
            if spooled := not file.seekable():  # a pipe, and the lines are read twice
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
        yield InputFile(path, file, spooled)


def _bare(text: bytes) -> bytes:
    """Files that were joined have a byte-order mark on more lines than the first."""
    return text.removeprefix(codecs.BOM_UTF8).strip()


def _digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:16]


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
