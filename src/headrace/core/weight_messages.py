"""The control calls that change what a model computes.

A `weight_version` of None keeps the label. It and `abort_all` take effect with the new weights, and not if they fail.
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
    """Some tensors in one safetensors file, which the sender may delete once it has the reply."""

    call: int
    path: str
    weight_version: str | None = None
    abort_all: bool = False


class UpdateFromPickleReq(Struct, frozen=True, tag=True):
    """SGLang's form: named tensors, or one flattened bucket of them."""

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
    """The group's rank 0 broadcasts these in order, or with `flattened` their bytes end to end."""

    call: int
    group_name: str
    tensors: list[AnnouncedTensor]
    flattened: bool = False
    weight_version: str | None = None
    abort_all: bool = False


class JoinGroupReq(Struct, frozen=True, tag=True):
    call: int
    group_name: str
    master_address: str
    master_port: int
    rank_offset: int
    world_size: int
    backend: str | None = None  # None is the device's own


class LeaveGroupReq(Struct, frozen=True, tag=True):
    call: int
    group_name: str


class BeginUpdateReq(Struct, frozen=True, tag=True):
    call: int


class SpoilUpdateReq(Struct, frozen=True, tag=True):
    """A tensor call failed before it reached the engine, so an open bracket must fail too."""

    call: int
    cause: str


class EndUpdateReq(Struct, frozen=True, tag=True):
    call: int
    weight_version: str | None = None
    abort_all: bool = False


class ReadWeightReq(Struct, frozen=True, tag=True):
    """The reply's `document` is JSON: a matrix's first `count` rows, or a vector's first `count` values."""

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
    | SpoilUpdateReq
    | EndUpdateReq
    | ReadWeightReq
    | ReleaseMemoryReq
    | ResumeMemoryReq
)


class LoadAdapterReq(Struct, frozen=True, tag=True):
    """The sender chooses an empty slot, from 1 to `Limits.max_adapters`."""

    call: int
    slot: int
    path: str  # a folder or a Hugging Face id


class UnloadAdapterReq(Struct, frozen=True, tag=True):
    """The sender has seen the ending of every request that uses the slot."""

    call: int
    slot: int


AdapterCall = LoadAdapterReq | UnloadAdapterReq
