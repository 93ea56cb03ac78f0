"""`headrace.Engine`: the service inside the caller's own process."""

import atexit
import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import msgspec
from msgspec import Struct

from headrace.api.python.arguments import arguments
from headrace.api.python.loop_thread import LoopThread
from headrace.api.python.stream import Stream
from headrace.config.flags import parse_launch_args
from headrace.core.messages import AbortReq, ControlReply, PauseMode
from headrace.service.admin.named_tensors import pickle_or_pairs, temporary_file, write_safetensors
from headrace.service.admin.profiles import ProfileOptions
from headrace.service.admin.weights import TensorPayload
from headrace.service.dispatch.sessions import SessionOptions
from headrace.service.outputs.deferred_replies import DeferredWork
from headrace.service.outputs.generate_reply import GenerateReplies
from headrace.service.outputs.generation import Generation
from headrace.service.outputs.sample import Delta
from headrace.service.pooling import embeddings, scores
from headrace.service.pooling.rerank import RerankOptions, score_pairs
from headrace.service.protocol import weight_requests as requests
from headrace.service.protocol.adapter import AdapterName, AdapterResult, AdapterSource
from headrace.service.protocol.call import Call, PauseOptions
from headrace.service.protocol.generate_request import GenerateRequest
from headrace.service.protocol.generate_response import GenerateResponse
from headrace.service.protocol.parsing import parse
from headrace.service.service import Service

ReplyHook = Callable[[GenerateResponse], DeferredWork]
PathLike = str | os.PathLike[str]
UpdateResult = tuple[bool, str]  # success, and a message


class FlushResult(Struct, frozen=True):
    success: bool
    message: str


class _RerankArguments(RerankOptions, kw_only=True):
    prompt: list[tuple[str, str]]


class Engine:
    """A model served in this process. Keyword arguments are the flags of `headrace serve`, in snake_case.

    Each `Engine` runs its service on a background event loop, in a thread of its own. Every method can be called from
    any thread, and the async methods from any event loop. Each weight update method also takes the keyword arguments
    `weight_version` and `abort_all_requests`.
    """

    def __init__(self, **options: Any) -> None:
        self._args = parse_launch_args(options)
        self._reply_hook: ReplyHook | None = None
        self._thread = LoopThread()
        try:
            self._service = Service(self._args, self._thread.loop)
        except BaseException:
            self._thread.close()
            raise
        atexit.register(self.shutdown)
        try:
            self._thread.call(self._service.start)
        except BaseException:
            self.shutdown()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: dict[str, Any] | Sequence[dict[str, Any]] | None = None,
        input_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        **options: Any,
    ) -> Any:
        """Generates output as `/generate` does. Takes that route's fields, with `prompt` in place of `text`.

        Returns a dict, or a list of dicts for a batch or for `n > 1`. With `stream=True`, returns an iterator of dicts.
        """
        request = _generate_request(prompt, sampling_params, input_ids, options)
        return self._thread.call(partial(self._generate, request, request.to_call(), self._reply_hook))

    async def async_generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: dict[str, Any] | Sequence[dict[str, Any]] | None = None,
        input_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        **options: Any,
    ) -> Any:
        """The async form of `generate`. Cancelling it aborts its requests."""
        request = _generate_request(prompt, sampling_params, input_ids, options)
        return await self._thread.async_call(partial(self._generate, request, request.to_call(), self._reply_hook))

    def encode(self, prompt: str | Sequence[str] | None = None, **options: Any) -> Any:
        """Embeds or classifies as `/encode` does. Takes that route's fields, with `prompt` in place of `text`.

        Returns a dict, or a list of dicts for a batch.
        """
        request = arguments("encode", embeddings.EncodeRequest, text=prompt, **options)
        return self._thread.call(partial(embeddings.encode, self._service, request))

    async def async_encode(self, prompt: str | Sequence[str] | None = None, **options: Any) -> Any:
        request = arguments("async_encode", embeddings.EncodeRequest, text=prompt, **options)
        return await self._thread.async_call(partial(embeddings.encode, self._service, request))

    def rerank(self, prompt: Sequence[Sequence[str]], **options: Any) -> list[dict[str, Any]]:
        """Scores each `[query, document]` pair. Returns one dict per pair, in order, with the score in `embedding`."""
        request = arguments("rerank", _RerankArguments, prompt=prompt, **options)
        scored = self._thread.call(partial(score_pairs, self._service, request.prompt, request))
        return [{"embedding": score, "meta_info": meta_info} for score, meta_info in scored]

    def score(self, query: Any, items: Any, label_token_ids: Sequence[int], **options: Any) -> scores.ScoreResult:
        """Scores label tokens as `/v1/score` does, with its fields. The result has `scores` and `prompt_tokens`."""
        fields = {"query": query, "items": items, "label_token_ids": label_token_ids, **options}
        request = arguments("score", scores.ScoreRequest, **fields)
        return self._thread.call(partial(scores.score, self._service, request))

    async def async_score(
        self, query: Any, items: Any, label_token_ids: Sequence[int], **options: Any
    ) -> scores.ScoreResult:
        fields = {"query": query, "items": items, "label_token_ids": label_token_ids, **options}
        request = arguments("async_score", scores.ScoreRequest, **fields)
        return await self._thread.async_call(partial(scores.score, self._service, request))

    def defer_replies(self, hook: ReplyHook | None) -> None:
        """Sets a hook that sees each finished reply of later `generate` calls, and can delay that reply.

        The hook returns a future or an awaitable, and the caller gets the reply only once that work is done. The hook
        returns None to let the reply through at once. If the hook's work fails, the request fails with status 500. If
        the request is aborted first, the work is cancelled.

        The hook runs on this `Engine`'s background event loop, so it must not block. Passing None removes the hook.
        """
        self._reply_hook = hook

    def abort(self, rid: str = "", *, abort_all: bool = False, prefix: bool = False) -> None:
        """Aborts the request `rid`, along with all its samples if it is a batch or has `n > 1`.

        With `prefix`, this aborts every request whose id starts with `rid`, and with `abort_all` every request. An
        aborted request returns the output that it has generated so far.
        """
        fields = parse({"rid": rid, "abort_all": abort_all, "prefix": prefix}, AbortReq)
        self._thread.post(lambda: self._service.abort(fields))

    def flush_cache(self, timeout: float = 0.0) -> FlushResult:
        """Empties the prefix cache, waiting up to `timeout` seconds for the engine to be idle."""
        reply = self._thread.call(lambda: self._service.flush_cache(timeout))
        return FlushResult(reply.success, reply.message)

    def pause_generation(self, mode: PauseMode = "abort") -> None:
        """Stops generating, and returns once no model step is in flight. New requests wait until the pause ends."""
        options = parse({"mode": mode}, PauseOptions)
        self._thread.call(lambda: self._service.pause(options.mode))

    def continue_generation(self) -> None:
        self._thread.call(self._service.resume)

    def update_weights_from_disk(
        self, model_path: PathLike, load_format: str | None = None, **options: Any
    ) -> tuple[bool, str, int]:
        """Loads new weights from a checkpoint.

        Returns whether it succeeded, a message, and SGLang's count of paused requests, which is always 0 here.
        """
        fields = {"model_path": model_path, "load_format": load_format, **options}
        update = arguments("update_weights_from_disk", requests.DiskUpdate, **fields)
        return *self._run_update(lambda: self._service.weights.from_disk(update)), 0

    def update_weights_from_tensor(
        self, named_tensors: Any, load_format: str | None = None, flush_cache: bool = True, **options: Any
    ) -> UpdateResult:
        """Loads new weights from torch tensors or NumPy arrays.

        `named_tensors` is a list of `(name, tensor)` pairs, a dict, or the output of SGLang's serializer. `flush_cache`
        is accepted for SGLang's callers and ignored, because KV from old weights is never reused.
        """
        with self._tensor_payload() as payload:
            update = arguments("update_weights_from_tensor", requests.TensorUpdate, load_format=load_format, **options)
            tensors = pickle_or_pairs(named_tensors, update.flattened, self._service.args.tp_size)
            if isinstance(tensors, bytes):
                return self._run_update(lambda: self._service.weights.from_pickle(payload, tensors, update))
            with temporary_file() as file:
                write_safetensors(tensors, file)
                return self._run_update(lambda: self._service.weights.from_file(payload, file.name, update))

    def update_weights_from_distributed(
        self,
        names: Sequence[str],
        dtypes: Sequence[Any],
        shapes: Sequence[Sequence[int]],
        group_name: str | None = None,
        flush_cache: bool = True,
        load_format: str | None = None,
        **options: Any,
    ) -> UpdateResult:
        """Receives new weights from the process group. The trainer, as rank 0, must broadcast them during this call.

        `flush_cache` is accepted for SGLang's callers and ignored, because KV from old weights is never reused.
        """
        with self._tensor_payload() as payload:
            fields = {"names": list(names), "dtypes": list(map(str, dtypes)), "shapes": list(map(list, shapes))}
            options |= {"group_name": group_name, "load_format": load_format}
            update = arguments("update_weights_from_distributed", requests.GroupUpdate, **fields, **options)
            return self._run_update(lambda: self._service.weights.from_group(payload, update))

    def init_weights_update_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str | None = None,
        backend: str | None = None,
    ) -> UpdateResult:
        """Joins a trainer's process group. The default backend is Gloo on a CPU, and NCCL on a GPU."""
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
        return self._run_update(lambda: self._service.weights.join_group(group))

    def destroy_weights_update_group(self, group_name: str | None = None) -> UpdateResult:
        group = arguments("destroy_weights_update_group", requests.GroupName, group_name=group_name)
        return self._run_update(lambda: self._service.weights.leave_group(group))

    def begin_weight_update(self, selector: str = "all") -> UpdateResult:
        """Begins an update transaction. The tensors sent until `end_weight_update` are applied together."""
        arguments("begin_weight_update", requests.BeginOptions, selector=selector)
        return self._run_update(self._service.weights.begin)

    def end_weight_update(self, **options: Any) -> UpdateResult:
        update = arguments("end_weight_update", requests.UpdateOptions, **options)
        return self._run_update(lambda: self._service.weights.end(update))

    def update_weight_version(self, new_version: str, abort_all_requests: bool = True) -> UpdateResult:
        """Changes the version label, and leaves the weights as they are."""
        fields = {"new_version": new_version, "abort_all_requests": abort_all_requests}
        request = arguments("update_weight_version", requests.VersionUpdate, **fields)
        return self._run_update(lambda: self._service.weights.update_version(request))

    def get_weights_by_name(self, name: str, truncate_size: int = 100) -> list[Any]:
        """Returns the first `truncate_size` rows of a weight matrix, or that many values of a vector."""
        query = arguments("get_weights_by_name", requests.WeightQuery, name=name, truncate_size=truncate_size)
        return msgspec.json.decode(self._thread.call(lambda: self._service.weights.read(query)), type=list[Any])

    def release_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        options = arguments("release_memory_occupation", requests.MemoryOptions, tags=tags)
        self._thread.call(lambda: self._service.weights.release_memory(options))

    def resume_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        options = arguments("resume_memory_occupation", requests.MemoryOptions, tags=tags)
        self._thread.call(lambda: self._service.weights.resume_memory(options))

    def load_lora_adapter(self, lora_name: str, lora_path: PathLike, pinned: bool = False) -> AdapterResult:
        """Loads a LoRA adapter. The result has `success`, `error_message` and `loaded_adapters`."""
        return self._thread.call(partial(self._service.adapters.load, _adapter_source(lora_name, lora_path, pinned)))

    async def async_load_lora_adapter(self, lora_name: str, lora_path: PathLike, pinned: bool = False) -> AdapterResult:
        return await self._thread.async_call(
            partial(self._service.adapters.load, _adapter_source(lora_name, lora_path, pinned))
        )

    def unload_lora_adapter(self, lora_name: str) -> AdapterResult:
        """Unloads a LoRA adapter, and returns once the requests that use it have ended."""
        return self._thread.call(partial(self._service.adapters.unload, _adapter_name(lora_name)))

    async def async_unload_lora_adapter(self, lora_name: str) -> AdapterResult:
        return await self._thread.async_call(partial(self._service.adapters.unload, _adapter_name(lora_name)))

    def open_session(
        self,
        capacity_of_str_len: int | None = None,
        session_id: str | None = None,
        streaming: bool = False,
        timeout: float | None = None,
    ) -> str:
        """Opens a session, and returns the id to pass in `session_params`.

        `capacity_of_str_len` is accepted for SGLang's callers and ignored.
        """
        options = parse({"session_id": session_id, "streaming": streaming, "timeout": timeout}, SessionOptions)
        return self._thread.run(lambda: self._service.open_session(options))

    def close_session(self, session_id: str) -> None:
        self._thread.run(lambda: self._service.close_session(session_id))

    def start_profile(self, **options: Any) -> str:
        """Starts profiling, with the fields of `/start_profile`. Returns the path that the trace will have."""
        fields = arguments("start_profile", ProfileOptions, **options)
        return str(self._thread.call(lambda: self._service.start_profile(fields)))

    def stop_profile(self) -> str:
        """Stops profiling, and returns the path of the trace once it is written."""
        return str(self._thread.call(self._service.stop_profile))

    def get_server_info(self) -> dict[str, Any]:
        return self._service.reports.server_info()

    def get_model_info(self) -> dict[str, Any]:
        return self._service.reports.model_info()

    def shutdown(self) -> None:
        """Ends the live requests and stops the engine. Calling it again does nothing."""
        atexit.unregister(self.shutdown)
        self._thread.close(self._stop_service)

    def _run_update(self, work: Callable[[], Awaitable[ControlReply]]) -> UpdateResult:
        reply = self._thread.call(work)
        return reply.success, reply.message

    @contextmanager
    def _tensor_payload(self) -> Iterator[TensorPayload]:
        """Tells the service that tensors are on their way, while the caller's thread prepares them in the block.

        If the block raises, the open update transaction fails. Otherwise it could commit without these tensors.
        """
        payload = self._thread.run(self._service.weights.expect_payload)
        try:
            yield payload
        except BaseException as error:
            self._thread.post(partial(self._service.weights.fail_payload, payload, error))
            raise

    def _stop_service(self) -> None:
        self._service.stop()
        self._service.close()

    async def _generate(
        self, request: GenerateRequest, call: Call, hook: ReplyHook | None
    ) -> GenerateResponse | list[GenerateResponse] | Stream:
        defer = None if hook is None else partial(_call_hook, hook, request, call)
        generation = await self._service.submit(call, defer)
        replies = GenerateReplies(request, call, generation, self._args.incremental_streaming_output, as_objects=True)
        return Stream(replies, self._thread) if call.stream else await replies.whole()


def _call_hook(
    hook: ReplyHook, request: GenerateRequest, call: Call, generation: Generation, whole: Delta
) -> DeferredWork:
    return hook(GenerateReplies(request, call, generation, incremental=False, as_objects=True).reply(whole))


def _generate_request(
    prompt: object, sampling_params: object, input_ids: object, options: dict[str, Any]
) -> GenerateRequest:
    fields = {"text": prompt, "sampling_params": sampling_params, "input_ids": input_ids, **options}
    images = fields.pop("image_data", None)  # Pillow images cannot be converted to JSON.
    return msgspec.structs.replace(arguments("generate", GenerateRequest, **fields), image_data=images)


def _adapter_source(name: str, path: PathLike, pinned: bool) -> AdapterSource:
    return arguments("load_lora_adapter", AdapterSource, lora_name=name, lora_path=path, pinned=pinned)


def _adapter_name(name: str) -> AdapterName:
    return arguments("unload_lora_adapter", AdapterName, lora_name=name)
