"""SGLang's requests that change the weights, which HTTP and the Python API share."""

from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

from headrace.core.errors import Field, InvalidRequestError
from headrace.core.weight_messages import AnnouncedTensor, MemoryTag
from headrace.service.protocol.limits import MAX_LABEL_CHARS, MAX_PATH_CHARS

Label = Annotated[str, Meta(max_length=MAX_LABEL_CHARS)]
Location = Annotated[str, Meta(min_length=1, max_length=MAX_PATH_CHARS)]
Count = Annotated[int, Meta(ge=0, lt=2**31)]
TensorFormat = Literal["flattened_bucket", "direct"] | None


class UpdateOptions(Struct, frozen=True, kw_only=True):
    weight_version: Label | None = None
    abort_all_requests: bool = False
    # `flush_cache` and `torch_empty_cache` are ignored, because an update never leaves stale KV or old weights behind.
    flush_cache: bool = True
    torch_empty_cache: bool = False

    @property
    def effects(self) -> tuple[str | None, bool]:
        """The new weight version and whether to abort all requests.

        Every update message takes these as its last two arguments.
        """
        return self.weight_version, self.abort_all_requests


class DiskUpdate(UpdateOptions, frozen=True, kw_only=True):
    model_path: Location
    load_format: Literal["auto", "safetensors", "gguf"] = "auto"  # ignored: the format is detected from the files


class TensorUpdate(UpdateOptions, frozen=True, kw_only=True):
    load_format: TensorFormat = None

    @property
    def flattened(self) -> bool:
        return self.load_format == "flattened_bucket"


class PickledUpdate(TensorUpdate, frozen=True, kw_only=True):
    serialized_named_tensors: list[str]


class GroupName(Struct, frozen=True, kw_only=True):
    group_name: Label = "weight_update_group"


class GroupUpdate(TensorUpdate, frozen=True, kw_only=True):
    names: list[str]
    dtypes: list[str]
    shapes: list[tuple[Count, ...]]
    group_name: Label = GroupName().group_name

    def tensors(self) -> list[AnnouncedTensor]:
        if not len(self.names) == len(self.dtypes) == len(self.shapes):
            raise InvalidRequestError(
                (Field("names"), ", ", Field("dtypes"), " and ", Field("shapes"), " must be of one length.")
            )
        return list(map(AnnouncedTensor, self.names, self.dtypes, self.shapes))


class GroupOptions(GroupName, frozen=True, kw_only=True):
    master_address: Location
    master_port: Annotated[int, Meta(ge=1, le=65535)]
    rank_offset: Count
    world_size: Count
    backend: Label | None = None


class BeginOptions(Struct, frozen=True):
    selector: Literal["all", "target"] = "all"  # a draft model is never updated


class VersionUpdate(Struct, frozen=True):
    new_version: Label
    abort_all_requests: bool = True


class WeightQuery(Struct, frozen=True):
    name: Location
    truncate_size: Count = 100


class MemoryOptions(Struct, frozen=True):
    tags: tuple[MemoryTag, ...] = ()

    @property
    def chosen(self) -> tuple[MemoryTag, ...]:
        return self.tags or get_args(MemoryTag)
