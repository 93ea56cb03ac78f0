"""The output file. Results are only ever added to it, and nothing but half a result is ever taken away."""

import codecs
import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import BinaryIO, Final

import msgspec

from headrace.clients.batch.errors import BatchError, explained
from headrace.clients.batch.result import ID_PREFIX, Result
from headrace.clients.batch.source import InputFile

_OPENING: Final = b'{"id":"%b' % ID_PREFIX.encode()  # of every line that is written here
_OWN_ID: Final = re.compile(re.escape(_OPENING) + rb'(\d+(_[0-9a-f]{0,16})?$|\d+_[0-9a-f]{16}")')
_HEAD_BYTES: Final = 1 << 20


class Output:
    def __init__(self, path: Path, file: FileIO) -> None:
        self.path = path
        self._file = file
        self._status = os.fstat(file.fileno())
        self._whole_bytes = 0  # before a line that a kill cut short
        self._lacks_newline = False

    def earlier_results(self) -> Iterator[tuple[int, Result]]:
        """Each with its line's number in this file."""
        with explained(f"read {self.path}"), open(self._file.fileno(), "rb", closefd=False) as reader:
            reader.seek(0)
            for number, text in enumerate(iter(lambda: _line(reader), b""), 1):
                if bare := text.removeprefix(codecs.BOM_UTF8).strip():
                    if result := _result(bare):
                        yield number, result
                    elif _is_cut_short(text, self._whole_bytes) and not reader.read(1):
                        return
                    else:
                        raise self.mismatch(f"its line {number} is not a result of `headrace batch`")
                self._whole_bytes += len(text)
                self._lacks_newline = not text.endswith(b"\n")

    def mismatch(self, cause: str, spare_line: int | None = None) -> BatchError:
        remedy = f"Delete its line {spare_line}, or name" if spare_line else "Name"
        return BatchError(f"Cannot go on with {self.path}: {cause}. It is untouched. {remedy} another --output.")

    def mend(self) -> None:
        """Make the file end in a whole line, once all its results are known to be this input's."""
        with explained(f"write {self.path}"):
            if self._whole_bytes < self._status.st_size:
                self._file.truncate(self._whole_bytes)
            if self._lacks_newline:
                self._file.write(b"\n")

    def add(self, result: Result) -> None:
        unwritten = memoryview(msgspec.json.encode(result) + b"\n")
        self._check_in_place()
        with explained(f"write {self.path}"):
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]

    def sync(self) -> None:
        with explained(f"write {self.path}"):
            os.fsync(self._file.fileno())

    def _check_in_place(self) -> None:
        if not os.fstat(self._file.fileno()).st_nlink:
            raise BatchError(f"{self.path} was removed or replaced during the run.")


@contextmanager
def open_output(path: Path, source: InputFile) -> Iterator[Output]:
    with explained(f"write {path}"):
        if path.exists() and not path.is_file():
            raise BatchError(f"The output {path} must be a plain file, because a later run reads it to go on.")
        if path.exists() and os.path.samestat(path.stat(), source.status):
            raise BatchError(f"The output {path} is the input. Name another --output.")
        file = path.open("a+b", buffering=0)
    with file:
        with explained(f"lock {path}"):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise BatchError(f"Another run is writing {path}.") from None
        yield Output(path, file)


def _line(reader: BinaryIO) -> bytes:
    """A result is as long as a reply, but a wrong file may have no newline in gigabytes."""
    text = reader.readline(_HEAD_BYTES)
    return text + reader.readline() if not text.endswith(b"\n") and ID_PREFIX.encode() in text else text


def _result(text: bytes) -> Result | None:
    try:
        result = msgspec.json.decode(text, type=Result)
    except (ValueError, RecursionError):
        return None
    return result if result.origin else None


def _is_cut_short(text: bytes, position: int) -> bool:
    """By a kill in the middle of a write. After a power cut, the results may also be followed by zeros."""
    written = text.rstrip(b"\0") if position else text
    return not text.endswith(b"\n") and (_OPENING.startswith(written) or bool(_OWN_ID.match(written)))
