"""Parses a GGUF file's header. The `gguf` package is not used, because it takes 7 s to read Qwen's vocabulary."""

import mmap
import struct
from pathlib import Path
from typing import Any, Final, TypeVar

import msgspec
from msgspec import Struct

from headrace.core.errors import LaunchError

T = TypeVar("T")

MAGIC: Final = b"GGUF"

_VERSIONS: Final = (2, 3)
MAX_HEADER_BYTES: Final = 64 << 20  # a vocabulary of 260,000 tokens takes about 15 MiB
_MAX_DIMENSIONS: Final = 4
_DEFAULT_ALIGNMENT: Final = 32

# GGUF numbers its value types. `_NUMBERS` gives the `struct` format of each numeric one.
_FLOAT32, _STRING, _ARRAY = 6, 8, 9
_NUMBERS: Final = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", _FLOAT32: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH: Final = struct.Struct("<Q")


class TensorInfo(Struct, frozen=True):
    shape: tuple[int, ...]  # the dimensions, outermost first as in NumPy
    type: int
    offset: int  # the byte offset from `GgufHeader.data_start`


class GgufHeader(Struct, frozen=True):
    path: Path
    fields: dict[str, Any]
    tensors: dict[str, TensorInfo]
    data_start: int
    file_size: int

    def under(self, prefix: str) -> dict[str, Any]:
        """Returns the fields whose keys start with `prefix`, with the prefix removed."""
        return {key.removeprefix(prefix): value for key, value in self.fields.items() if key.startswith(prefix)}

    def section(self, prefix: str, struct_type: type[T]) -> T:
        try:
            return msgspec.convert(self.under(prefix), struct_type)
        except msgspec.ValidationError as error:
            raise LaunchError(f"{self.path}: under {prefix}*: {error}") from None


def unsupported(path: Path, what: str, supported: str | None = None) -> LaunchError:
    return LaunchError(f"{path}: {what} is not supported" + (f" (supported: {supported})" if supported else ""))


def damaged(path: Path, cause: str) -> LaunchError:
    return LaunchError(f"{path} is truncated or damaged; download it again ({cause})")


def read_header(path: Path) -> GgufHeader:
    try:
        with path.open("rb") as file:
            if file.read(len(MAGIC)) != MAGIC:
                raise LaunchError(f"{path} is not a GGUF file: it does not start with {MAGIC.decode()}")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(path, data).header()
    except OSError as error:
        raise LaunchError(f"cannot read {path}: {error.strerror}") from None


class _Parser:
    """Reads a header from front to back: the version, two counts, the metadata fields and the tensor entries.

    The file is not trusted, so every count and length is checked against the remaining bytes before anything is
    allocated.
    """

    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data = path, data
        self._offset, self._end = len(MAGIC), min(len(data), MAX_HEADER_BYTES)
        self._current_key = "the header"  # what an error message names

    def header(self) -> GgufHeader:
        version = self._number("I")
        if version not in _VERSIONS:
            which = "big-endian GGUF" if version >> 24 in _VERSIONS else f"GGUF version {version}"
            raise unsupported(self._path, which, "versions 2 and 3, little-endian")
        tensor_count, field_count = self._numbers("Q", 2)
        self._require(tensor_count + field_count)
        fields: dict[str, Any] = {}
        for _ in range(field_count):
            key = self._name(fields)
            fields[key] = self._value(self._number("I"))
        tensors: dict[str, TensorInfo] = {}
        for _ in range(tensor_count):
            name = self._name(tensors)
            tensors[name] = self._tensor()
        alignment = fields.get("general.alignment", _DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise damaged(self._path, "general.alignment is not a power of two")
        padding = -self._offset % alignment
        return GgufHeader(self._path, fields, tensors, self._offset + padding, len(self._data))

    def _name(self, seen: dict[str, Any]) -> str:
        (name,) = self._strings(1)
        if not (0 < len(name) < 256 and name.isprintable()):
            raise self._error("is not followed by a valid name")
        self._current_key = name
        if name in seen:
            raise self._error("occurs twice")
        return name

    def _value(self, value_type: int) -> Any:
        if value_type == _ARRAY:
            return self._values(self._number("I"), self._number("Q"))
        (value,) = self._values(value_type, 1)
        # Rounding a float32 to seven digits recovers the value as it was written: 0.7, not 0.699999988.
        return float(f"{value:.7g}") if value_type == _FLOAT32 else value

    def _values(self, value_type: int, count: int) -> list[Any]:
        if value_type == _STRING:
            return self._strings(count)
        if value_type not in _NUMBERS:
            raise self._error(f"has the unknown value type {value_type}")
        return self._numbers(_NUMBERS[value_type], count)

    def _tensor(self) -> TensorInfo:
        dimensions = self._number("I")
        if not 1 <= dimensions <= _MAX_DIMENSIONS:
            raise self._error(f"has {dimensions} dimensions")
        return TensorInfo(tuple(reversed(self._numbers("Q", dimensions))), self._number("I"), self._number("Q"))

    def _number(self, code: str) -> int:
        number: int = self._numbers(code, 1)[0]
        return number

    def _numbers(self, code: str, count: int) -> list[Any]:
        start, size = self._offset, count * struct.calcsize(f"<{code}")
        self._require(size)
        self._offset += size
        return list(struct.unpack_from(f"<{count}{code}", self._data, start))

    def _strings(self, count: int) -> list[str]:
        self._require(count * _LENGTH.size)
        data, offset, end, strings = self._data, self._offset, self._end, []
        try:
            for _ in range(count):
                start = offset + _LENGTH.size
                offset = start + _LENGTH.unpack_from(data, offset)[0] if start <= end else start
                if offset > end:
                    break
                strings.append(data[start:offset].decode())
        except UnicodeDecodeError:
            raise self._error("holds text that is not UTF-8") from None
        self._require(offset - self._offset)
        self._offset = offset
        return strings

    def _require(self, size: int) -> None:
        if self._offset + size > len(self._data):
            raise self._error("runs past the end of the file")
        if self._offset + size > self._end:
            raise self._error(f"runs past the {MAX_HEADER_BYTES >> 20} MiB that a header may take")

    def _error(self, problem: str) -> LaunchError:
        return damaged(self._path, f"{self._current_key} {problem}")
