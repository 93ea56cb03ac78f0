"""Finds the tensors in a file that `torch.save` wrote, without importing torch or running any of the file's code.

The file is a zip archive with one folder. Its member `data.pkl` is a pickled dictionary, in which each tensor is a view
of a *storage*: a flat array that several tensors may share. Each storage is the uncompressed member `data/KEY`, so a
contiguous tensor is one range of the file's bytes.
"""

import io
import math
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, BinaryIO, Final

from msgspec import Meta, Struct, convert

from headrace.core.errors import LaunchError
from headrace.formats.safe_unpickle import STORAGE_DTYPES, Record, RefusedPickleError, load_records

MAX_PICKLE_BYTES: Final = 8 << 20  # a tensor takes about 150 bytes
# Maps torch's name for a dtype to safetensors' name and the size of an element.
_DTYPES: Final = {
    "bfloat16": ("BF16", 2), "float16": ("F16", 2), "float32": ("F32", 4), "float64": ("F64", 8),
    "int64": ("I64", 8), "int32": ("I32", 4), "int16": ("I16", 2), "int8": ("I8", 1), "uint8": ("U8", 1),
    "bool": ("BOOL", 1), "float8_e4m3fn": ("F8_E4M3", 1), "float8_e5m2": ("F8_E5M2", 1),
}  # fmt: skip
_ALLOWED: Final = {
    "collections": {"OrderedDict"},
    "torch": {*_DTYPES, *STORAGE_DTYPES},
    "torch._utils": {"_rebuild_parameter", "_rebuild_tensor_v2", "_rebuild_tensor_v3"},
    "torch.storage": {"UntypedStorage"},
}
_STORAGE_DTYPES: Final = STORAGE_DTYPES | {"UntypedStorage": "uint8"}
_ZIP_MAGIC: Final = b"PK\3\4"
# The header before a member's data: the magic number, and the lengths of the name and the padding that follow it.
_MEMBER_HEADER: Final = struct.Struct("<4s22xHH")
_LEGACY_MAGIC: Final = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_ENCRYPTED_FLAG: Final = 1

_Count = Annotated[int, Meta(ge=0, le=1 << 62)]
_Counts = Annotated[tuple[_Count, ...], Meta(max_length=8)]


class SavedTensor(Struct, frozen=True):
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    member: str  # the name of its storage in the archive
    offset: int  # in bytes, from the start of that member's data


class _UnsupportedError(Exception):
    """The file is sound, but holds something that this module does not read."""


class TorchZip:
    """The tensors of an open file, which errors call `name`. Anything unsupported or damaged raises `LaunchError`.

    The constructor reads only the archive's directory and the pickle, so it is cheap on a remote file too.
    """

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._name = file, name
        with self._errors():
            head = file.read(32)
            if not head.startswith(_ZIP_MAGIC):
                if _LEGACY_MAGIC in head:
                    raise _UnsupportedError("it has torch.save's legacy format, from before PyTorch 1.6")
                raise ValueError("it is not a zip archive")
            self._size = file.seek(0, io.SEEK_END)
            with zipfile.ZipFile(file) as archive:
                self._members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
            if "byteorder" in self._members and self._read("byteorder", 16) != b"little":
                raise _UnsupportedError("its tensors are not little-endian")
            self.tensors: Final = self._parse(self._read("data.pkl", MAX_PICKLE_BYTES))

    def file_offset(self, tensor: SavedTensor) -> int:
        """Returns the position of the tensor's first byte in the file."""
        with self._errors():
            return self._data_offset(self._member(tensor.member)) + tensor.offset

    def _member(self, name: str) -> zipfile.ZipInfo:
        if (member := self._members.get(name)) is None:
            raise ValueError(f"the archive has no {name}")
        if member.compress_type != zipfile.ZIP_STORED or member.flag_bits & _ENCRYPTED_FLAG:
            raise _UnsupportedError(f"its member {name} is compressed or encrypted")
        if member.compress_size != member.file_size or not 0 <= member.header_offset <= self._size - member.file_size:
            raise ValueError(f"{name} does not fit in the file")
        return member

    def _data_offset(self, member: zipfile.ZipInfo) -> int:
        # Torch pads each member's own header to align the data, and the archive's directory omits that padding.
        self._file.seek(member.header_offset)
        magic, name_bytes, padding = _MEMBER_HEADER.unpack(self._file.read(_MEMBER_HEADER.size))
        offset = member.header_offset + _MEMBER_HEADER.size + int(name_bytes + padding)
        if magic != _ZIP_MAGIC or offset + member.file_size > self._size:
            raise ValueError(f"{member.filename} is not where the archive's directory says")
        return offset

    def _read(self, name: str, limit: int) -> bytes:
        if (member := self._member(name)).file_size > limit:
            raise _UnsupportedError(f"its {name} has {member.file_size:,} bytes, and the limit is {limit:,}")
        self._file.seek(self._data_offset(member))
        return self._file.read(member.file_size)

    def _parse(self, pickled: bytes) -> dict[str, SavedTensor]:
        try:
            content = load_records(io.BytesIO(pickled), _ALLOWED)
            if not isinstance(content, dict):
                raise _UnsupportedError("it does not hold a dictionary of tensors")
            return {name: self._tensor(convert(name, str)[:200], record) for name, record in content.items()}
        except (_UnsupportedError, RefusedPickleError, ValueError):
            raise
        except Exception as error:  # a damaged pickle can raise nearly any exception
            raise ValueError(f"{type(error).__name__} in its pickle: {error}") from error

    def _tensor(self, name: str, record: Any) -> SavedTensor:
        match record:
            case Record("_rebuild_parameter", (data, *_)):
                return self._tensor(name, data)
            case Record("_rebuild_tensor_v2", (storage, offset, shape, strides, _, _, *flags)):
                dtype = _STORAGE_DTYPES[storage[1].__name__]
            # Newer dtypes, such as FP8, have no storage class of their own.
            case Record("_rebuild_tensor_v3", (storage, offset, shape, strides, _, _, torch_dtype, *flags)):
                dtype = torch_dtype.__name__
            case _:
                raise _UnsupportedError(f"its entry {name!r} is not a tensor")
        if any(flags):
            raise _UnsupportedError(f"{name} is a negated or conjugated view")
        _, storage_class, key, _, storage_items = convert(storage, tuple[str, Any, str, str, _Count])
        offset, shape, strides = convert((offset, shape, strides), tuple[_Count, _Counts, _Counts])
        if not _is_contiguous(shape, strides):
            raise _UnsupportedError(f"{name} is not contiguous")
        member, (safetensors_dtype, item_bytes) = f"data/{key}", _DTYPES[dtype]
        storage_bytes = storage_items * _DTYPES[_STORAGE_DTYPES[storage_class.__name__]][1]
        if storage_bytes != self._member(member).file_size:
            raise ValueError(f"the storage of {name} does not have the size that the pickle states")
        if 0 not in shape and (offset + math.prod(shape)) * item_bytes > storage_bytes:
            raise ValueError(f"{name} reaches outside its storage")
        return SavedTensor(safetensors_dtype, shape, member, 0 if 0 in shape else offset * item_bytes)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (_UnsupportedError, RefusedPickleError) as error:
            raise LaunchError(f"cannot load {self._name}: {error}; convert the checkpoint to safetensors") from error
        except (zipfile.BadZipFile, NotImplementedError, struct.error, ValueError) as error:
            cause = str(error)[:300]
            raise LaunchError(f"{self._name} is truncated or damaged; download it again ({cause})") from error


def _is_contiguous(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """As in torch, an empty tensor may have any strides, and so may an axis of size 1."""
    if len(shape) != len(strides):
        raise ValueError("a tensor's shape and strides differ in length")
    return 0 in shape or all(
        size == 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape)
    )
