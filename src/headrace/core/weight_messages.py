"""The control calls that change a model's weights, LoRA adapters or memory.

Each message gets one `ControlReply`, which repeats the number in the message's `call` field.

The weight updates have two fields in common. `weight_version` labels the new weights, and None keeps the current label.
`abort_all` aborts every live request. Both fields take effect together with the new weights, and not at all if the
update fails.
"""

from typing import Literal

from msgspec import Struct

MemoryTag = Literal["kv_cache", "weights", "cuda_graph"]


class UpdateFromDiskReq(Struct, frozen=True, tag=True):
    call: int
    model_path: str
    weight_version: str | None = None
    abort_all: bool = False


class UpdateFromFileReq(Struct, frozen=True, tag=True):
    """Update weights from a safetensors file, which the sender may delete once it has the reply."""

    call: int
    path: str
    weight_version: str | None = None
    abort_all: bool = False


class UpdateFromPickleReq(Struct, frozen=True, tag=True):
    """Update weights from a pickle in SGLang's format: named tensors, or one flattened bucket of them."""

    call: int
    pickle: bytes
    flattened: bool = False
    weight_version: str | None = None
    abort_all: bool = False


class AnnouncedTensor(Struct, frozen=True):
    name: str
    dtype: str  # torch's name, with or without "torch."
    shape: tuple[int, ...]


class UpdateFromGroupReq(Struct, frozen=True, tag=True):
    """Receive `tensors` from rank 0 of the trainer's process group that is named `group_name`.

    Rank 0 broadcasts the tensors one by one in this order, or concatenated into one buffer if `flattened` is set.
    """

    call: int
    group_name: str
    tensors: list[AnnouncedTensor]
    flattened: bool = False
    weight_version: str | None = None
    abort_all: bool = False


class JoinGroupReq(Struct, frozen=True, tag=True):
    """Join a trainer's `torch.distributed` process group, over which it will broadcast weights."""

    call: int
    group_name: str
    master_address: str
    master_port: int
    rank_offset: int
    world_size: int
    backend: str | None = None  # None picks the device's default


class LeaveGroupReq(Struct, frozen=True, tag=True):
    call: int
    group_name: str


class BeginUpdateReq(Struct, frozen=True, tag=True):
    """Open an update transaction. The updates that follow take effect together, at the `EndUpdateReq`."""

    call: int


class FailUpdateReq(Struct, frozen=True, tag=True):
    """An update call failed before it reached the engine, so any open update transaction must fail too."""

    call: int
    cause: str


class EndUpdateReq(Struct, frozen=True, tag=True):
    call: int
    weight_version: str | None = None
    abort_all: bool = False


class ReadWeightReq(Struct, frozen=True, tag=True):
    """Read a matrix's first `count` rows or a vector's first `count` values, as JSON in the reply's `document`."""

    call: int
    name: str
    count: int


class ReleaseMemoryReq(Struct, frozen=True, tag=True):
    call: int
    tags: tuple[MemoryTag, ...]


class ResumeMemoryReq(Struct, frozen=True, tag=True):
    call: int
    tags: tuple[MemoryTag, ...]


WeightCall = (
    UpdateFromDiskReq
    | UpdateFromFileReq
    | UpdateFromPickleReq
    | UpdateFromGroupReq
    | JoinGroupReq
    | LeaveGroupReq
    | BeginUpdateReq
    | FailUpdateReq
    | EndUpdateReq
    | ReadWeightReq
    | ReleaseMemoryReq
    | ResumeMemoryReq
)


class LoadAdapterReq(Struct, frozen=True, tag=True):
    """Load a LoRA adapter into an empty slot, which the sender chooses from 1 to `Limits.max_adapters`."""

    call: int
    slot: int
    path: str  # a folder or a Hugging Face id


class UnloadAdapterReq(Struct, frozen=True, tag=True):
    """Empty an adapter slot. The sender must first wait until every request that uses the adapter has ended."""

    call: int
    slot: int


AdapterCall = LoadAdapterReq | UnloadAdapterReq
