"""Converts a trainer's tensors to a form that the engine reads: a safetensors file, or SGLang's pickle."""

import base64
import pickle
import struct
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import IO, Any, Final

import msgspec
import numpy as np

from headrace.core.errors import InvalidRequestError
from headrace.service.protocol.parsing import slices

Pairs = list[tuple[str, Any]]

_FIELD: Final = "named_tensors"
_MAX_HANDLE_BYTES: Final = 16 << 20  # A larger pickle holds tensor data, and not shared memory handles.
_DTYPES: Final = {
    "float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16",
    "int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8", "uint8": "U8", "bool": "BOOL",
}  # fmt: skip


def temporary_file() -> IO[bytes]:
    """Returns a file for incoming weights, which is deleted when it is closed."""
    return tempfile.NamedTemporaryFile(prefix="headrace-weights-", suffix=".safetensors")


def join_rank_pickles(field: str, payloads: Sequence[str | memoryview | bytes], ranks: int) -> bytes:
    """Returns rank 0's pickle, followed by the other ranks' distinct pickles.

    SGLang's trainers send one payload for each tensor parallel rank, and every payload has the same unsharded tensors.
    A payload is in base64 unless it is `bytes`. The engine loads only the first pickle, and uses the other pickles to
    release the shared memory that they refer to.
    """
    if len(payloads) not in (1, ranks):
        has = f"{ranks} ranks" if ranks > 1 else "1 rank"
        raise InvalidRequestError(f"`{field}` has {len(payloads)} payloads, but this server has {has}.", field)
    pickles = [_from_base64(field, payloads[0])]
    for payload in payloads[1:]:
        with suppress(InvalidRequestError):
            if len(payload) <= _MAX_HANDLE_BYTES and (other := _from_base64(field, payload)) not in pickles:
                pickles.append(other)
    return b"".join(pickles)


def _from_base64(field: str, payload: str | memoryview | bytes) -> bytes:
    if isinstance(payload, bytes):
        return payload
    try:
        return b"".join(base64.b64decode(piece, validate=True) for piece in slices(payload))
    except ValueError:
        raise InvalidRequestError(f"`{field}` is not valid base64.", field) from None


def pickle_or_pairs(given: Any, flattened: bool, ranks: int = 1) -> bytes | Pairs:
    """Converts the argument of `Engine.update_weights_from_tensor` to a pickle or to (name, tensor) pairs."""
    if isinstance(given, Mapping):
        return pickle.dumps(given) if flattened else _pairs(list(given.items()))
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    if items and all(isinstance(item, str | bytes) for item in items):
        return join_rank_pickles(_FIELD, items, ranks)
    pairs = _pairs(items)
    return pickle.dumps(pairs) if any(type(value).__name__ == "LocalSerializedTensor" for _, value in pairs) else pairs


def write_safetensors(pairs: Pairs, file: IO[bytes]) -> None:
    """Writes the tensors to `file` in safetensors format.

    Unlike the library, this copies one tensor at a time off its device, and lets other threads run while it writes.
    """
    dtypes = {name: _dtype(name, tensor) for name, tensor in pairs}
    pairs = sorted(pairs, key=lambda pair: -pair[1].itemsize)  # With the widest type first, every tensor is aligned.
    header, end = {}, 0
    for name, tensor in pairs:
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": dtypes[name], "shape": list(tensor.shape), "data_offsets": (start, end)}
    text = msgspec.json.encode(header)
    # Pad the header to a multiple of 8 bytes.
    text += b" " * (-len(text) % 8)
    file.write(struct.pack("<Q", len(text)) + text)
    for _, tensor in pairs:
        file.write(_bytes(tensor))
    file.flush()


def _pairs(items: list[Any]) -> Pairs:
    if not all(isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str) for item in items):
        raise InvalidRequestError(f"`{_FIELD}` must be pairs of a name and a tensor, or a dict of them.", _FIELD)
    if len(dict(items)) < len(items):
        raise InvalidRequestError(f"`{_FIELD}` has two tensors of one name.", _FIELD)
    return items


def _dtype(name: str, tensor: Any) -> str:
    dtype = str(getattr(tensor, "dtype", "")).removeprefix("torch.")
    if dtype not in _DTYPES:
        raise InvalidRequestError(f"{name!r} must be a tensor or an array of one of {', '.join(_DTYPES)}.", _FIELD)
    return _DTYPES[dtype]


def _bytes(tensor: Any) -> memoryview:
    if isinstance(tensor, np.ndarray | np.generic):
        return np.ravel(tensor).view(np.uint8).data
    # Viewing a tensor as bytes needs a stride of 1, which `contiguous` does not ensure for a single element.
    flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
    uint8 = flat[:0].byte().dtype  # torch.uint8, without importing torch
    return memoryview(flat.view(uint8).numpy())
