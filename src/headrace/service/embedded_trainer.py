"""`Engine`'s methods for a trainer, with SGLang's names, arguments and results."""

import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec

from headrace.core.messages import ControlReply
from headrace.service import weight_requests as requests
from headrace.service.adapter import AdapterName, AdapterResult, AdapterSource
from headrace.service.arguments import arguments
from headrace.service.loop_thread import LoopThread
from headrace.service.named_tensors import pickle_or_pairs, temporary_file, write_safetensors
from headrace.service.service import Service
from headrace.service.weights import Parcel

PathLike = str | os.PathLike[str]
Verdict = tuple[bool, str]  # success, and a message


class TrainerMethods:
    """They hold no state. Each update also takes `weight_version` and `abort_all_requests`."""

    def __init__(self, service: Service, thread: LoopThread) -> None:
        self._weights = service.weights
        self._adapters = service.adapters
        self._thread = thread

    def update_weights_from_disk(
        self, model_path: PathLike, load_format: str | None = None, **options: Any
    ) -> tuple[bool, str, int]:
        """The last of the result is SGLang's count of paused requests, and none is ever paused."""
        fields = {"model_path": model_path, "load_format": load_format, **options}
        update = arguments("update_weights_from_disk", requests.DiskUpdate, **fields)
        return *self._verdict(lambda: self._weights.from_disk(update)), 0

    def update_weights_from_tensor(
        self, named_tensors: Any, load_format: str | None = None, flush_cache: bool = True, **options: Any
    ) -> Verdict:
        """Take pairs or a dict of torch tensors or NumPy arrays, or what SGLang's serializer made of them."""
        with self._parcel() as parcel:
            update = arguments("update_weights_from_tensor", requests.TensorUpdate, load_format=load_format, **options)
            tensors = pickle_or_pairs(named_tensors, update.flattened)
            if isinstance(tensors, bytes):
                return self._verdict(lambda: self._weights.from_pickle(parcel, tensors, update))
            with temporary_file() as file:
                write_safetensors(tensors, file)
                return self._verdict(lambda: self._weights.from_file(parcel, file.name, update))

    def update_weights_from_distributed(
        self,
        names: Sequence[str],
        dtypes: Sequence[Any],
        shapes: Sequence[Sequence[int]],
        group_name: str | None = None,
        flush_cache: bool = True,
        load_format: str | None = None,
        **options: Any,
    ) -> Verdict:
        """Receive these tensors, which the group's rank 0 broadcasts meanwhile."""
        with self._parcel() as parcel:
            fields = {"names": list(names), "dtypes": list(map(str, dtypes)), "shapes": list(map(list, shapes))}
            options |= {"group_name": group_name, "load_format": load_format}
            update = arguments("update_weights_from_distributed", requests.GroupUpdate, **fields, **options)
            return self._verdict(lambda: self._weights.from_group(parcel, update))

    def init_weights_update_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str | None = None,
        backend: str | None = None,
    ) -> Verdict:
        """Join a trainer's process group. The default backend is Gloo on a CPU, and NCCL on a GPU."""
        group = arguments(
            "init_weights_update_group",
            requests.GroupOptions,
            master_address=master_address,
            master_port=master_port,
            rank_offset=rank_offset,
            world_size=world_size,
            group_name=group_name,
            backend=backend,
        )
        return self._verdict(lambda: self._weights.join_group(group))

    def destroy_weights_update_group(self, group_name: str | None = None) -> Verdict:
        group = arguments("destroy_weights_update_group", requests.GroupName, group_name=group_name)
        return self._verdict(lambda: self._weights.leave_group(group))

    def begin_weight_update(self, selector: str = "all") -> Verdict:
        """Make the tensors of the calls up to `end_weight_update` one update."""
        arguments("begin_weight_update", requests.BeginOptions, selector=selector)
        return self._verdict(self._weights.begin)

    def end_weight_update(self, **options: Any) -> Verdict:
        update = arguments("end_weight_update", requests.UpdateOptions, **options)
        return self._verdict(lambda: self._weights.end(update))

    def update_weight_version(self, new_version: str, abort_all_requests: bool = True) -> Verdict:
        """Change only the label."""
        fields = {"new_version": new_version, "abort_all_requests": abort_all_requests}
        request = arguments("update_weight_version", requests.Relabelling, **fields)
        return self._verdict(lambda: self._weights.relabel(request))

    def get_weights_by_name(self, name: str, truncate_size: int = 100) -> list[Any]:
        """The first rows of a matrix, or the first values of a vector."""
        query = arguments("get_weights_by_name", requests.WeightQuery, name=name, truncate_size=truncate_size)
        return msgspec.json.decode(self._thread.call(lambda: self._weights.read(query)), type=list[Any])

    def release_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        options = arguments("release_memory_occupation", requests.MemoryOptions, tags=tags)
        self._thread.call(lambda: self._weights.release_memory(options))

    def resume_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        options = arguments("resume_memory_occupation", requests.MemoryOptions, tags=tags)
        self._thread.call(lambda: self._weights.resume_memory(options))

    def load_lora_adapter(self, lora_name: str, lora_path: PathLike, pinned: bool = False) -> AdapterResult:
        """The result has `success`, `error_message` and `loaded_adapters`."""
        return self._thread.call(partial(self._adapters.load, _source(lora_name, lora_path, pinned)))

    async def async_load_lora_adapter(self, lora_name: str, lora_path: PathLike, pinned: bool = False) -> AdapterResult:
        return await self._thread.async_call(partial(self._adapters.load, _source(lora_name, lora_path, pinned)))

    def unload_lora_adapter(self, lora_name: str) -> AdapterResult:
        """Return once the adapter's requests have ended."""
        return self._thread.call(partial(self._adapters.unload, _named(lora_name)))

    async def async_unload_lora_adapter(self, lora_name: str) -> AdapterResult:
        return await self._thread.async_call(partial(self._adapters.unload, _named(lora_name)))

    def _verdict(self, work: Callable[[], Awaitable[ControlReply]]) -> Verdict:
        reply = self._thread.call(work)
        return reply.success, reply.message

    @contextmanager
    def _parcel(self) -> Iterator[Parcel]:
        """`Weights.parcel`, for the caller's thread."""
        parcel = self._thread.run(self._weights.expect)
        try:
            yield parcel
        except BaseException as error:
            self._thread.post(partial(self._weights.lose, parcel, error))
            raise


def _source(name: str, path: PathLike, pinned: bool) -> AdapterSource:
    return arguments("load_lora_adapter", AdapterSource, lora_name=name, lora_path=path, pinned=pinned)


def _named(name: str) -> AdapterName:
    return arguments("unload_lora_adapter", AdapterName, lora_name=name)
