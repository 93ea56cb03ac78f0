"""Reads tensors by their checkpoint names."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Final, Protocol

import ml_dtypes
import numpy as np
from msgspec import Struct
from safetensors import SafetensorError, safe_open

from headrace.backends.ops import HostArray
from headrace.core.errors import LaunchError
from headrace.models.documents import convert, read_object

_SINGLE: Final = "model.safetensors"
_INDEX: Final = "model.safetensors.index.json"
_FOREIGN_SUFFIXES: Final = (".gguf", ".bin", ".pth", ".pt")

# Importing ml_dtypes is also what lets safetensors hand out bfloat16 arrays.
BFLOAT16: Final[np.dtype[Any]] = np.dtype(ml_dtypes.bfloat16)
_READABLE: Final = ("BF16", "F16", "F32")


class TensorSource(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...]) -> HostArray:
        """The tensor in bfloat16, float16 or float32. Raises `LaunchError` if it is absent or has another shape."""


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


class Safetensors:
    """A checkpoint's open shards."""

    def __init__(self, folder: Path, shards: Mapping[Path, Any]) -> None:
        self._folder = folder
        self._shards = shards
        self._homes = {name: path for path, shard in shards.items() for name in shard.offset_keys()}
        self.unread = set(self._homes)

    def __contains__(self, name: str) -> bool:
        return name in self._homes

    def count_values(self) -> int:
        return sum(math.prod(self._shards[path].get_slice(name).get_shape()) for name, path in self._homes.items())

    def read(self, name: str, shape: tuple[int, ...]) -> HostArray:
        if name not in self._homes:
            raise LaunchError(f"the weights in {self._folder} have no tensor {name}, which config.json calls for")
        path = self._homes[name]
        header = self._shards[path].get_slice(name)
        if header.get_dtype() not in _READABLE:
            raise LaunchError(f"{path}: {name} is {header.get_dtype()}, but only {', '.join(_READABLE)} are supported")
        if tuple(header.get_shape()) != shape:
            raise LaunchError(f"{path}: {name} has shape {header.get_shape()}, but config.json implies {list(shape)}")
        self.unread.discard(name)
        with _reading(path):
            values: HostArray = self._shards[path].get_tensor(name)
        return values


@contextmanager
def open_safetensors(folder: Path) -> Iterator[Safetensors]:
    with ExitStack() as stack:
        shards = {}
        for path in (folder / file for file in weight_files(folder)):
            if not path.is_file():
                raise absence(folder, path.name)
            with _reading(path):
                # Mapping the file would keep every page resident beside its packed copy.
                shards[path] = stack.enter_context(safe_open(path, "numpy", backend="pread"))
        yield Safetensors(folder, shards)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise LaunchError(f"{path} is truncated or damaged; download it again ({error})") from error
    except OSError as error:
        raise LaunchError(f"cannot read {path}: {error}") from error
