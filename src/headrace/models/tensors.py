"""Reads tensors by their checkpoint names."""

import json
import math
from collections.abc import Iterator, Set
from contextlib import contextmanager
from pathlib import Path
from typing import Final, Protocol

import numpy as np
from msgspec import Struct
from safetensors import SafetensorError, safe_open

from headrace.backends.dtypes import BFLOAT16, FLOAT16, FLOAT32
from headrace.backends.ops import HostArray, HostMatrix
from headrace.core.errors import LaunchError
from headrace.models.documents import convert, read_object
from headrace.models.storage import Precision

_SINGLE: Final = "model.safetensors"
_INDEX: Final = "model.safetensors.index.json"
_FOREIGN_SUFFIXES: Final = (".gguf", ".bin", ".pth", ".pt")
_DTYPES: Final = {"BF16": BFLOAT16, "F16": FLOAT16, "F32": FLOAT32}


class TensorSource(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...]) -> HostMatrix:
        """In bfloat16, float16, float32 or quantised. Raises `LaunchError` if it is absent or has another shape."""


class Tensors(TensorSource, Protocol):
    """All of a checkpoint's."""

    @property
    def unread(self) -> Set[str]:
        """The names that nobody has asked for yet."""

    def nbytes(self, precision: Precision) -> int:
        """About what they will take once loaded."""


class _Index(Struct):
    weight_map: dict[str, str]


def weight_files(folder: Path) -> list[str]:
    """The files that should hold the weights, whether or not they are there yet."""
    if (folder / _SINGLE).is_file() or not (folder / _INDEX).is_file():
        return [_SINGLE]
    files = sorted(set(convert(read_object(folder / _INDEX), _Index, folder / _INDEX).weight_map.values()))
    for file in files:
        if Path(file).name != file:
            raise LaunchError(f"{folder / _INDEX} names {file!r}, which is outside its folder")
    return files


def absence(folder: Path, file: str) -> LaunchError:
    """Explains why a folder lacks a file that every supported checkpoint has."""
    names = sorted(path.name for path in folder.glob("*"))
    foreign = [name for name in names if name.endswith(_FOREIGN_SUFFIXES)]
    if foreign and not any(name.endswith(".safetensors") for name in names):
        return LaunchError(f"{folder} holds {foreign[0]}, but only safetensors checkpoints are supported")
    return LaunchError(
        f"{folder} has no {file}: a checkpoint needs config.json and all of its safetensors files "
        "(.bin and GGUF weights are not supported)"
    )


class _Entry(Struct):
    path: Path
    dtype: str
    shape: list[int]
    offset: int  # in the file


class Safetensors:
    """A checkpoint's shards. Tensors are copied out one at a time, so no page of a file stays resident."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._entries = {name: entry for file in weight_files(folder) for name, entry in _entries(folder / file)}
        self.unread = set(self._entries)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def count_values(self) -> int:
        return sum(math.prod(entry.shape) for entry in self._entries.values())

    def nbytes(self, precision: Precision) -> int:
        return precision.nbytes(self.count_values())

    def read(self, name: str, shape: tuple[int, ...]) -> HostArray:
        entry = self._entries.get(name)
        if entry is None:
            raise LaunchError(f"the weights in {self._folder} have no tensor {name}, which config.json calls for")
        if entry.dtype not in _DTYPES:
            raise LaunchError(f"{entry.path}: {name} is {entry.dtype}, but only {', '.join(_DTYPES)} are supported")
        if entry.shape != list(shape):
            raise LaunchError(f"{entry.path}: {name} has shape {entry.shape}, but config.json implies {list(shape)}")
        self.unread.discard(name)
        with _reading(entry.path):
            return np.fromfile(entry.path, _DTYPES[entry.dtype], math.prod(shape), offset=entry.offset).reshape(shape)


def _entries(path: Path) -> Iterator[tuple[str, _Entry]]:
    if not path.is_file():
        raise absence(path.parent, path.name)
    # The library checks the header against the file, but cannot hand out bfloat16 without ml_dtypes.
    with _reading(path), path.open("rb") as file, safe_open(path, "numpy", backend="pread") as checked:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        for name in checked.offset_keys():
            fields = header[name]
            yield name, _Entry(path, fields["dtype"], fields["shape"], file.tell() + fields["data_offsets"][0])


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, ValueError) as error:
        raise LaunchError(f"{path} is truncated or damaged; download it again ({error})") from error
    except OSError as error:
        raise LaunchError(f"cannot read {path}: {error}") from error
