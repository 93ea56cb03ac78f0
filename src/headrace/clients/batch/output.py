"""The output file. Results are only appended, and the only thing ever removed is a partly written last line."""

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

from headrace.clients.batch.errors import BatchError, os_errors_as_batch_error
from headrace.clients.batch.result import ID_PREFIX, BatchResult
from headrace.clients.batch.source import InputFile

_LINE_START: Final = b'{"id":"%b' % ID_PREFIX.encode()  # the start of every output line
# This matches the start of a result line, even one that ends partway through its id.
_RESULT_START: Final = re.compile(re.escape(_LINE_START) + rb'(\d+(_[0-9a-f]{0,16})?$|\d+_[0-9a-f]{16}")')
_HEAD_BYTES: Final = 1 << 20


class OutputFile:
    """The open, locked output file.

    Read `earlier_results` to its end first, because that finds where the last complete line ends. Then call
    `repair_tail`, and only then `add`.
    """

    def __init__(self, path: Path, file: FileIO) -> None:
        self.path = path
        self._file = file
        self._status = os.fstat(file.fileno())
        self._complete_bytes = 0  # the file's length, without a partly written last line
        self._lacks_newline = False

    def earlier_results(self) -> Iterator[tuple[int, BatchResult]]:
        """Yields the results already in the file, each with its line number there."""
        with os_errors_as_batch_error(f"read {self.path}"), open(self._file.fileno(), "rb", closefd=False) as reader:
            reader.seek(0)
            for number, text in enumerate(iter(lambda: _read_line(reader), b""), 1):
                if bare := text.removeprefix(codecs.BOM_UTF8).strip():
                    if result := _parse_result(bare):
                        yield number, result
                    elif _is_cut_short(text, self._complete_bytes) and not reader.read(1):
                        return
                    else:
                        raise self.mismatch(f"its line {number} is not a result of `headrace batch`")
                self._complete_bytes += len(text)
                self._lacks_newline = not text.endswith(b"\n")

    def mismatch(self, cause: str, extra_line: int | None = None) -> BatchError:
        remedy = f"Delete its line {extra_line}, or name" if extra_line else "Name"
        return BatchError(f"Cannot go on with {self.path}: {cause}. It is untouched. {remedy} another --output.")

    def repair_tail(self) -> None:
        """Makes the file end in a complete line. Call it only once the results are known to match the input."""
        with os_errors_as_batch_error(f"write {self.path}"):
            if self._complete_bytes < self._status.st_size:
                self._file.truncate(self._complete_bytes)
            if self._lacks_newline:
                self._file.write(b"\n")

    def add(self, result: BatchResult) -> None:
        unwritten = memoryview(msgspec.json.encode(result) + b"\n")
        self._check_not_deleted()
        with os_errors_as_batch_error(f"write {self.path}"):
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]

    def sync(self) -> None:
        with os_errors_as_batch_error(f"write {self.path}"):
            os.fsync(self._file.fileno())

    def _check_not_deleted(self) -> None:
        if not os.fstat(self._file.fileno()).st_nlink:
            raise BatchError(f"{self.path} was removed or replaced during the run.")


@contextmanager
def open_output(path: Path, source: InputFile) -> Iterator[OutputFile]:
    with os_errors_as_batch_error(f"write {path}"):
        if path.exists() and not path.is_file():
            raise BatchError(f"The output {path} must be a plain file, because a later run reads it to go on.")
        if path.exists() and os.path.samestat(path.stat(), source.status):
            raise BatchError(f"The output {path} is the input. Name another --output.")
        file = path.open("a+b", buffering=0)
    with file:
        with os_errors_as_batch_error(f"lock {path}"):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise BatchError(f"Another run is writing {path}.") from None
        yield OutputFile(path, file)


def _read_line(reader: BinaryIO) -> bytes:
    """Reads one line, or only its start if it is not a result.

    A wrong file could have no newline for gigabytes, so only a result is read to any length.
    """
    text = reader.readline(_HEAD_BYTES)
    if not text.endswith(b"\n") and ID_PREFIX.encode() in text:
        text += reader.readline()
    return text


def _parse_result(text: bytes) -> BatchResult | None:
    try:
        result = msgspec.json.decode(text, type=BatchResult)
    except (ValueError, RecursionError):
        return None
    return result if result.origin else None


def _is_cut_short(text: bytes, position: int) -> bool:
    """Returns whether `text`, a line that starts at byte `position`, is the remains of an interrupted write.

    A killed process leaves the start of a result without a newline. A power cut can also leave zero bytes at the end of
    the file. Zeros are accepted only after the first line, because a file that starts with them may not be ours.
    """
    written = text.rstrip(b"\0") if position else text
    return not text.endswith(b"\n") and (_LINE_START.startswith(written) or bool(_RESULT_START.match(written)))
