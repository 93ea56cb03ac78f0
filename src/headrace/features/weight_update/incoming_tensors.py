"""The tensors of a weight update, whether they come from a file, a pickle or a broadcast."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Final

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.backends.dtypes import BFLOAT16, FLOAT16, FLOAT32
from headrace.backends.ops import HostArray, HostMatrix
from headrace.core.errors import HeadraceError, LaunchError
from headrace.models.weights.tensors import Safetensors

Bytes = NDArray[np.uint8]
Load = Callable[[], HostMatrix]

# Both tables are keyed by torch's dtype names. Weights must have one of the first table's dtypes, but a trainer may
# send the others for tensors that the model ignores.
_WEIGHT_DTYPES: Final = {dtype.name: dtype for dtype in (BFLOAT16, FLOAT16, FLOAT32)}
ITEM_SIZES: Final = {name: dtype.itemsize for name, dtype in _WEIGHT_DTYPES.items()} | {
    "float64": 8, "int64": 8, "int32": 4, "int16": 2, "int8": 1, "uint8": 1, "bool": 1,
    "float8_e4m3fn": 1, "float8_e5m2": 1,
}  # fmt: skip


class UpdateError(HeadraceError):
    """A control call that concerns the weights was refused, and changed nothing."""


class IncomingTensor(Struct, frozen=True):
    """A tensor that is read lazily.

    `load` returns the values. It is called only after the name and shape have been checked. The sender may free the
    data once its control call has been answered, so `load` must not be called after that.
    """

    name: str
    shape: tuple[int, ...]
    load: Load


def tensors_in_file(path: Path) -> list[IncomingTensor]:
    """Opens a safetensors file. Errors omit its path, which is a temporary one that the sender has never seen."""
    try:
        file = Safetensors(path.parent, [path.name])
    except LaunchError as error:
        raise UpdateError(f"the tensors are not a whole safetensors file: {error.__cause__ or error}") from error

    def load(name: str, shape: tuple[int, ...]) -> HostArray:
        try:
            return file.read(name, shape)
        except LaunchError as error:
            raise UpdateError(str(error).removeprefix(f"{path}: ")) from error

    return [IncomingTensor(name, shape, partial(load, name, shape)) for name, shape in file.shapes().items()]


def tensor_from_bytes(name: str, dtype: str, shape: tuple[int, ...], data: Bytes) -> IncomingTensor:
    if len(data) != (size := byte_size(name, dtype, shape)):
        raise UpdateError(f"{name} has {len(data)} bytes, but its shape and dtype call for {size}")
    return IncomingTensor(name, shape, lambda: as_weights(name, dtype, data).reshape(shape))


def as_weights(name: str, dtype: str, data: HostArray) -> HostArray:
    if dtype not in _WEIGHT_DTYPES:
        raise UpdateError(f"{name} is {dtype}, but only {', '.join(_WEIGHT_DTYPES)} are supported")
    return data.view(_WEIGHT_DTYPES[dtype])


def byte_size(name: str, dtype: str, shape: tuple[int, ...]) -> int:
    if dtype not in ITEM_SIZES:
        raise UpdateError(f"{name} has the unknown dtype {dtype!r}")
    if min(shape, default=0) < 0:
        raise UpdateError(f"{name} has the impossible shape {list(shape)}")
    return math.prod(shape) * ITEM_SIZES[dtype]
