"""Reads the tensors that SGLang's clients pickle for a weight update, without running any of the pickle's code.

Torch pickles a tensor as a call to one of its rebuild functions. `safe_unpickle` turns each such call into a `Record`
of the function's name and arguments, and this module finds the tensor's bytes from that record.

A pickle holds either a list of (name, tensor) pairs or a *flattened bucket*: one 1-D tensor with all the data, and
metadata that says where each named tensor lies in it.
"""

import io
import mmap
import os
import re
from contextlib import suppress
from typing import Any, Final

import msgspec
import numpy as np
from msgspec import Struct

from headrace.backends.ops import HostArray
from headrace.core.errors import HeadraceError
from headrace.features.weight_update.descriptors import fetch_descriptor
from headrace.features.weight_update.incoming_tensors import (
    ITEM_SIZES,
    Bytes,
    IncomingTensor,
    UpdateError,
    as_weights,
    tensor_from_bytes,
)
from headrace.features.weight_update.trainer import require_torch
from headrace.formats.safe_unpickle import STORAGE_DTYPES, Record, RefusedPickleError, load_records

_ALLOWED: Final = {
    "builtins": {"list"},
    "collections": {"OrderedDict"},
    "multiprocessing.resource_sharer": {"DupFd"},
    "sglang.srt.model_executor.model_runner": {"LocalSerializedTensor", "FlattenedTensorMetadata"},
    "sglang.srt.utils.patch_torch": {"_rebuild_cuda_tensor_modified"},
    "sglang.srt.patch_torch": {"_rebuild_cuda_tensor_modified"},
    "sglang.srt.weight_sync.tensor_bucket": {"FlattenedTensorMetadata"},
    "torch": {"Size", "Tensor", *ITEM_SIZES, *STORAGE_DTYPES},
    "torch._utils": {"_rebuild_parameter", "_rebuild_tensor_v2"},
    "torch.multiprocessing.reductions": {
        "rebuild_cuda_tensor", "rebuild_storage_fd", "rebuild_storage_filename", "rebuild_tensor",
        "rebuild_typed_storage",
    },
    "torch.nn.parameter": {"Parameter"},
    "torch.storage": {"TypedStorage", "UntypedStorage", "_load_from_bytes"},
}  # fmt: skip
_TORCH_SEGMENT: Final = re.compile(rb"/torch_\d+_\d+_\d+")


class _Layout(Struct, array_like=True):
    """A tensor's position in its storage, in elements of `dtype`."""

    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def span(self, storage_bytes: int) -> tuple[int, int]:
        """Returns the range of storage bytes that the tensor covers."""
        # `reach` is the distance, in elements, from the tensor's first element to its last.
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        start, stop = (ITEM_SIZES[self.dtype] * at for at in (self.offset, self.offset + reach + 1))
        if min(self.offset, *self.shape, *self.strides, 0) < 0 or stop > storage_bytes:
            raise UpdateError("a tensor's offset, shape and strides reach outside its storage")
        return start, stop


class _View(Struct):
    layout: _Layout
    data: Bytes  # the bytes of the storage that the tensor covers

    def incoming(self, name: str) -> IncomingTensor:
        return IncomingTensor(name, self.layout.shape, lambda: self._values(name))

    def _values(self, name: str) -> HostArray:
        items = as_weights(name, self.layout.dtype, self.data)
        strides = [stride * items.itemsize for stride in self.layout.strides]
        return np.ascontiguousarray(np.ndarray(self.layout.shape, items.dtype, self.data, strides=strides))


class _BucketEntry(Struct):
    """A tensor's position in a flattened bucket, in elements of the bucket's dtype."""

    name: str
    shape: Any
    dtype: Any
    start_idx: int
    end_idx: int


def tensors_in_pickle(pickled: bytes, flattened: bool) -> list[IncomingTensor]:
    """Returns the tensors of the first pickle in `pickled`.

    Any further pickles are meant for other tensor-parallel ranks. They are opened only to release their shared memory.
    """
    try:
        content, reader = load_records(file := io.BytesIO(pickled), _ALLOWED), _Reader()
        if flattened:
            tensors = _unflatten(reader.view(content["flattened_tensor"]), content["metadata"])
        else:
            tensors = [reader.view(tensor).incoming(msgspec.convert(name, str)) for name, tensor in content]
        reader.release_rest(file, flattened)
        return tensors
    except HeadraceError:
        raise
    except RefusedPickleError as error:
        raise UpdateError(str(error)) from error
    # A damaged pickle can raise nearly any exception.
    except Exception as error:
        expected = "a flattened bucket" if flattened else "a list of (name, tensor) pairs"
        raise UpdateError(f"the pickle is not {expected} ({type(error).__name__}: {str(error)[:200]})") from error


def _unflatten(bucket: _View, metadata: Any) -> list[IncomingTensor]:
    if bucket.layout.strides != (1,):
        raise UpdateError("flattened_tensor is not one contiguous row")
    size, tensors = ITEM_SIZES[bucket.layout.dtype], []
    for entry in metadata:
        part = msgspec.convert(entry.state if isinstance(entry, Record) else entry, _BucketEntry)
        if not 0 <= part.start_idx <= part.end_idx <= bucket.layout.shape[0]:
            raise UpdateError(f"{part.name} lies outside flattened_tensor")
        data = bucket.data[part.start_idx * size : part.end_idx * size]
        shape = msgspec.convert(_sizes(part.shape), tuple[int, ...])
        tensors.append(tensor_from_bytes(part.name, part.dtype.__name__, shape, data))
    return tensors


class _Reader:
    """Turns the records of torch's rebuild functions into views of the tensors' bytes.

    A tensor's storage may be inside the pickle, in shared memory or on a GPU.
    """

    def __init__(self) -> None:
        # The dtype and bytes of each opened storage. Tied tensors share a storage, and a handle opens only once.
        self._storages: dict[Record, tuple[str, Bytes]] = {}
        self._opened: set[bytes] = set()  # the inner pickles of `LocalSerializedTensor`s
        self._other_ranks_pickles: list[bytes] = []  # inner pickles for other ranks
        self._reads_values = True

    def release_rest(self, file: io.BytesIO, flattened: bool) -> None:
        """Opens the tensors that were meant for other ranks, without reading their values.

        The sender keeps a tensor's shared memory until a receiver has opened it, so skipping these tensors would leak
        that memory. Errors are ignored, since the update needs none of them.
        """
        self._reads_values = False
        # The loop ends with the exception that the end of the file raises.
        with suppress(Exception):
            while True:
                content = load_records(file, _ALLOWED)
                for tensor in [content["flattened_tensor"]] if flattened else [tensor for _, tensor in content]:
                    self.view(tensor)
        with suppress(Exception):
            for spare in self._other_ranks_pickles:
                if spare not in self._opened:
                    self._view_inner(spare)

    def _view_inner(self, pickled: bytes) -> _View:
        self._opened.add(pickled)
        return self.view(load_records(io.BytesIO(pickled), _ALLOWED))

    def view(self, tensor: Any) -> _View:
        match tensor:
            case Record("LocalSerializedTensor"):
                # The record holds one inner pickle for each rank.
                first, *others = msgspec.convert(tensor.state["values"], list[bytes])
                self._other_ranks_pickles += others
                return self._view_inner(first)
            case Record("_rebuild_parameter", (data, *_)):
                return self.view(data)
            case Record("_rebuild_tensor_v2", (storage, offset, shape, strides, *_)) | Record(
                "rebuild_tensor", (_, storage, (offset, shape, strides, _))
            ):
                dtype, data = self._storage(storage)
                layout = _layout(dtype, offset, shape, strides)
                return _View(layout, data[slice(*layout.span(len(data)))])
            case Record("rebuild_cuda_tensor" | "_rebuild_cuda_tensor_modified", args):
                return _cuda_view(self._reads_values, *args)
        raise TypeError("something other than a tensor stands in a tensor's place")

    def _storage(self, storage: Record) -> tuple[str, Bytes]:
        if storage not in self._storages:
            match storage:
                case Record("_load_from_bytes", (bytes(saved),)):
                    opened = _saved_storage(saved)
                case Record("rebuild_typed_storage", (untyped, dtype)):
                    opened = dtype.__name__, self._storage(untyped)[1]
                case Record("rebuild_storage_fd", (_, Record("DupFd") as handle, int(size))):
                    opened = "uint8", _shared_descriptor(handle, size)
                case Record("rebuild_storage_filename", (_, bytes(manager), bytes(handle), int(size))):
                    opened = "uint8", _shared_segment(manager, handle, size)
                case _:
                    raise TypeError("something other than a storage stands in a storage's place")
            self._storages[storage] = opened
        return self._storages[storage]


def _sizes(shape: Any) -> Any:
    """Unwraps a shape that was pickled as a `torch.Size`."""
    return shape.args[0] if isinstance(shape, Record) else shape


def _layout(dtype: str, offset: Any, shape: Any, strides: Any) -> _Layout:
    return msgspec.convert([dtype, offset, _sizes(shape), strides], _Layout)


def _saved_storage(saved: bytes) -> tuple[str, Bytes]:
    """Parses torch's legacy format: five pickles (the fourth describes the storage), a count, and the data."""
    file = io.BytesIO(saved)
    pickles = [load_records(file, _ALLOWED) for _ in range(5)]
    _, kind, *_ = pickles[3]
    return STORAGE_DTYPES[kind.__name__], np.frombuffer(saved, np.uint8, offset=file.tell() + 8)


def _shared_descriptor(handle: Record, size: int) -> Bytes:
    descriptor = fetch_descriptor(*msgspec.convert(handle.state["_id"], tuple[str, int]))
    try:
        return np.frombuffer(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ), np.uint8)
    finally:
        os.close(descriptor)


def _shared_segment(manager: bytes, handle: bytes, size: int) -> Bytes:
    if not _TORCH_SEGMENT.fullmatch(handle):
        raise UpdateError("the pickle names shared memory that is not torch's")
    require_torch("a tensor in named shared memory")
    from headrace.features.weight_update.trainer.shared import named_segment

    return named_segment(manager, handle, size)


def _cuda_view(
    reads_values: bool, _: Any, shape: Any, strides: Any, offset: Any, __: Any, dtype: Any, device: Any, *handles: Any
) -> _View:
    """Copies a GPU tensor to the host. After `reads_values`, the arguments are those of `rebuild_cuda_tensor`."""
    require_torch("a tensor in a GPU's memory")
    from headrace.features.weight_update.trainer.shared import cuda_span

    layout = _layout(dtype.__name__, offset, shape, strides)
    # `handles[1]` is the argument `storage_size_bytes`.
    start, stop = layout.span(handles[1])
    return _View(layout, cuda_span(device, handles, start, stop if reads_values else start))
