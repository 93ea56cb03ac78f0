"""Unpickles without running code: each allowed name resolves to a class that only records how it was used."""

import pickle
from collections import OrderedDict
from typing import IO, Any, Final, Self

from headrace.features.weight_update.incoming_tensors import ITEM_SIZES, UpdateError

STORAGE_DTYPES: Final = {
    "BFloat16Storage": "bfloat16", "HalfStorage": "float16", "FloatStorage": "float32", "DoubleStorage": "float64",
    "LongStorage": "int64", "IntStorage": "int32", "ShortStorage": "int16", "CharStorage": "int8",
    "ByteStorage": "uint8", "BoolStorage": "bool",
}  # fmt: skip
_RECORDED: Final = {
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
_CONTAINERS: Final = {("builtins", "list"): list, ("collections", "OrderedDict"): OrderedDict}


class Record:
    """A call that a pickle would have made: its name, its arguments, and the state set on its result."""

    __match_args__ = ("name", "args")
    name: str
    args: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *args: Any) -> Self:
        record = super().__new__(cls)
        record.name, record.args = cls.__name__, args
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle._Unpickler):
    """Resolves only the allowed names.

    It extends the pure-Python unpickler, which lets other threads take the GIL. The C unpickler would also allocate
    gigabytes for a large memo index.
    """

    def find_class(self, module: str, name: str) -> type:
        if name in _RECORDED.get(module, ()):
            # Each lookup makes a new class, so that a pickle cannot alter anything that outlives it.
            return type(name, (Record,), {})
        if container := _CONTAINERS.get((module, name)):
            return container
        raise UpdateError(f"the pickle names {f'{module}.{name}'[:200]!r}, which is not on the allowlist")

    def persistent_load(self, identity: Any) -> Any:
        return identity


def load_records(file: IO[bytes]) -> Any:
    """Reads one pickle as `Record`s, and leaves the file at its end."""
    return _Unpickler(file).load()
