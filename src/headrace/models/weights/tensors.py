"""The interfaces through which a model reads tensors, and the safetensors reader."""

import json
import math
import os
import weakref
from collections.abc import Collection, Iterator, Sequence, Set
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final, Protocol

import numpy as np
from msgspec import Struct
from safetensors import SafetensorError, safe_open

from headrace.backends.dtypes import BFLOAT16, FLOAT16, FLOAT32
from headrace.backends.ops import HostArray, HostMatrix
from headrace.core.errors import LaunchError
from headrace.formats.checkpoint_json import convert, read_object
from headrace.models.weights.storage import Precision

SAFETENSORS_FILE: Final = "model.safetensors"
SAFETENSORS_INDEX: Final = "model.safetensors.index.json"
_DTYPES: Final = {"BF16": BFLOAT16, "F16": FLOAT16, "F32": FLOAT32}
_RAW_DTYPES: Final[dict[str, Any]] = {"I8": "i1", "U8": "u1", "F8_E4M3": "u1", "I32": "<i4", "I64": "<i8"}


class TensorSource(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...]) -> HostMatrix:
        """Returns a float or quantized tensor. Raises `LaunchError` if it is missing or has another shape."""


class Tensors(TensorSource, Protocol):
    """All tensors of a checkpoint."""

    @property
    def unread(self) -> Set[str]:
        """The names of the tensors that have not been read yet."""

    def shapes(self) -> dict[str, tuple[int, ...]]: ...

    def nbytes(self, precision: Precision) -> int:
        """Estimates the tensors' size once loaded."""


class _Index(Struct):
    weight_map: dict[str, str]


def weight_files(folder: Path, single: str = SAFETENSORS_FILE, index: str = SAFETENSORS_INDEX) -> list[str]:
    """Returns the files that should hold the weights, whether or not they exist yet: `single`, or `index`'s shards."""
    if (folder / single).is_file() or not (folder / index).is_file():
        return [single]
    files = sorted(set(convert(read_object(folder / index), _Index, folder / index).weight_map.values()))
    for file in files:
        if Path(file).name != file:
            raise LaunchError(f"{folder / index} names {file!r}, which is outside its folder")
    return files


def missing_file_error(folder: Path, file: str) -> LaunchError:
    """Returns an error that explains why `folder` lacks a file that every supported checkpoint has."""
    if (folder / "adapter_config.json").is_file():
        return LaunchError(f"{folder} holds a LoRA adapter: give it to --lora-paths or /load_lora_adapter instead")
    return LaunchError(
        f"{folder} has no {file}: a checkpoint needs config.json and all of its weights, as safetensors or as "
        "pytorch_model.bin (a GGUF file on the hub is named as OWNER/REPOSITORY/FILE.gguf)"
    )


class TensorFile:
    """An open weight file.

    Tensors are copied out instead of memory-mapped, so that the file's contents do not stay in the process's resident
    memory. The file stays open, so it can still be read if someone deletes it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with read_errors(path):
            self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)

    def read(self, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> HostArray:
        with read_errors(self.path):
            self._file.seek(offset)
            return np.fromfile(self._file, dtype, math.prod(shape)).reshape(shape)

    def read_rows(self, offsets: range, dtype: np.dtype[Any], width: int) -> HostArray:
        with read_errors(self.path):
            data = b"".join(os.pread(self._file.fileno(), width * dtype.itemsize, offset) for offset in offsets)
            return np.frombuffer(data, dtype).reshape(len(offsets), width)


class TensorEntry(Struct):
    file: TensorFile
    dtype: str  # as safetensors names it, such as BF16
    shape: tuple[int, ...]
    offset: int  # the byte offset of the tensor's data in the file


class Safetensors:
    """The tensors in a checkpoint's safetensors shards, or in the given `files` of `folder`.

    The constructor reads only the headers. Each `read*` method checks the tensor's dtype and shape, reads it from disk,
    and removes its name from `unread`.
    """

    def __init__(self, folder: Path, files: Sequence[str] | None = None) -> None:
        self.folder: Final = folder
        self._entries: dict[str, TensorEntry] = {}
        for file in files or weight_files(folder):
            if not (folder / file).is_file():
                raise missing_file_error(folder, file)
            self._entries.update(self._read_entries(folder / file))
        self.unread = set(self._entries)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: entry.shape for name, entry in self._entries.items()}

    def dtype(self, name: str) -> str:
        return self._find(name).dtype

    def shape(self, name: str, axes: int | None = None) -> tuple[int, ...]:
        entry = self._find(name)
        if axes is not None and (len(entry.shape) != axes or 0 in entry.shape):
            raise LaunchError(f"{entry.file.path}: {name} has shape {list(entry.shape)}, but should have {axes} axes")
        return entry.shape

    def missing_tensor_error(self, name: str) -> LaunchError:
        return LaunchError(f"the weights in {self.folder} have no tensor {name}, which config.json calls for")

    def count_values(self) -> int:
        return sum(map(math.prod, self.shapes().values()))

    def nbytes(self, precision: Precision) -> int:
        return precision.nbytes(self.count_values())

    def read(self, name: str, shape: tuple[int, ...]) -> HostArray:
        entry = self._entry(name, shape)
        return entry.file.read(entry.offset, _DTYPES[entry.dtype], shape)

    def read_part(self, name: str, shape: tuple[int, ...], axis: int, span: range) -> HostArray:
        """Reads only the rows (axis 0) or columns (axis 1) in `span`."""
        entry = self._entry(name, shape)
        dtype = _DTYPES[entry.dtype]
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        if axis == 0:
            return entry.file.read(entry.offset + span.start * row_bytes, dtype, (len(span), *shape[1:]))
        first = entry.offset + span.start * dtype.itemsize
        return entry.file.read_rows(range(first, first + shape[0] * row_bytes, row_bytes), dtype, len(span))

    def read_raw(self, name: str, shape: tuple[int, ...], *dtypes: str, index: int | None = None) -> HostArray:
        """Reads quantized codes or indexes, stored in one of `dtypes`. With `index`, reads only `tensor[index]`."""
        entry = self._entry(name, shape, dtypes)
        dtype, wanted = np.dtype(_RAW_DTYPES[entry.dtype]), shape if index is None else shape[1:]
        return entry.file.read(entry.offset + (index or 0) * math.prod(wanted) * dtype.itemsize, dtype, wanted)

    def _read_entries(self, path: Path) -> Iterator[tuple[str, TensorEntry]]:
        return _safetensors_entries(path)

    def _find(self, name: str) -> TensorEntry:
        if name not in self._entries:
            raise self.missing_tensor_error(name)
        return self._entries[name]

    def _entry(self, name: str, shape: tuple[int, ...], dtypes: Collection[str] = _DTYPES) -> TensorEntry:
        entry = self._find(name)
        where = f"{entry.file.path}: {name}"
        if entry.dtype not in dtypes:
            raise LaunchError(f"{where} is {entry.dtype}, but config.json calls for {' or '.join(dtypes)}")
        if entry.shape != shape:
            raise LaunchError(f"{where} has shape {list(entry.shape)}, but config.json implies {list(shape)}")
        self.unread.discard(name)
        return entry


def _safetensors_entries(path: Path) -> Iterator[tuple[str, TensorEntry]]:
    opened = TensorFile(path)
    # The library validates the header, but cannot return bfloat16 without ml_dtypes, so the data is read here.
    with read_errors(path), path.open("rb") as file, safe_open(path, "numpy", backend="pread") as checked:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_bytes))
        for name in checked.offset_keys():
            fields = header[name]
            yield (
                name,
                TensorEntry(opened, fields["dtype"], tuple(fields["shape"]), file.tell() + fields["data_offsets"][0]),
            )


@contextmanager
def read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, ValueError) as error:
        raise LaunchError(f"{path} is truncated or damaged; download it again ({error})") from error
    except OSError as error:
        raise LaunchError(f"cannot read {path}: {error}") from error
