"""`headrace.Engine`: the service inside the caller's own process."""

import atexit
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

from msgspec import Struct

from headrace.core.flags import parse_server_args
from headrace.core.messages import AbortReq, PauseMode
from headrace.service import embeddings, scores
from headrace.service.arguments import arguments
from headrace.service.call import Call, PauseOptions
from headrace.service.choice import Delta
from headrace.service.deferrals import Pending
from headrace.service.embedded_trainer import TrainerMethods
from headrace.service.generate_reply import GenerateReplies, Reply
from headrace.service.generate_request import GenerateRequest
from headrace.service.generation import Generation
from headrace.service.loop_thread import LoopThread
from headrace.service.parsing import parse
from headrace.service.profiles import ProfileOptions
from headrace.service.service import Service
from headrace.service.sessions import SessionOptions
from headrace.service.stream import Stream

ReplyHook = Callable[[Reply], Pending]

# `/generate` takes these too, and they change nothing on this server.
_IGNORED_OPTIONS = frozenset({"routing_key", "session_id"})


class FlushResult(Struct, frozen=True):
    success: bool
    message: str


class _Pairs(embeddings.Routing, kw_only=True):
    prompt: list[tuple[str, str]]


class Engine(TrainerMethods):
    """A model served in this process. Keyword arguments are the flags of `headrace serve`, in snake_case.

    Every method is safe from any thread, and the async ones from any event loop.
    """

    def __init__(self, **options: Any) -> None:
        self._args = parse_server_args(options)
        self._hook: ReplyHook | None = None
        self._thread = LoopThread()
        try:
            self._service = Service(self._args, self._thread.loop)
        except BaseException:
            self._thread.close()
            raise
        super().__init__(self._service, self._thread)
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
        """Take the fields of `/generate`, with `prompt` for `text`, and return its reply.

        That is a dict, a list of them for a batch or for `n > 1`, or with `stream=True` an iterator of them.
        """
        request = _request(prompt, sampling_params, input_ids, options)
        return self._thread.call(partial(self._generate, request, request.to_call(), self._hook))

    async def async_generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: dict[str, Any] | Sequence[dict[str, Any]] | None = None,
        input_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        **options: Any,
    ) -> Any:
        """As `generate`. Cancelling the call aborts its requests."""
        request = _request(prompt, sampling_params, input_ids, options)
        return await self._thread.async_call(partial(self._generate, request, request.to_call(), self._hook))

    def encode(self, prompt: str | Sequence[str] | None = None, **options: Any) -> Any:
        """Take the fields of `/encode`, with `prompt` for `text`, and return its reply: a dict, or a list of them."""
        request = arguments("encode", embeddings.EncodeRequest, text=prompt, **options)
        return self._thread.call(partial(embeddings.encode, self._service, request))

    async def async_encode(self, prompt: str | Sequence[str] | None = None, **options: Any) -> Any:
        request = arguments("async_encode", embeddings.EncodeRequest, text=prompt, **options)
        return await self._thread.async_call(partial(embeddings.encode, self._service, request))

    def rerank(self, prompt: Sequence[Sequence[str]], **options: Any) -> list[Reply]:
        """Score each `[query, document]` pair. The replies keep their order, and `embedding` holds the score."""
        request = arguments("rerank", _Pairs, prompt=prompt, **options)
        scored = self._thread.call(partial(embeddings.score_pairs, self._service, request.prompt, request))
        return [{"embedding": score, "meta_info": meta_info} for score, meta_info in scored]

    def score(self, query: Any, items: Any, label_token_ids: Sequence[int], **options: Any) -> scores.ScoreResult:
        """Take the fields of `/v1/score`. The result has `scores` and `prompt_tokens`."""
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
        """From now on, hand each finished reply to `hook`, and withhold it until what `hook` returns is done.

        That is a future or an awaitable, or None for no delay. If it fails, so does the request, with status 500.
        If the request is aborted first, it is cancelled. `hook` runs on the engine's event loop, so it must not block.
        """
        self._hook = hook

    def abort(self, rid: str = "", *, abort_all: bool = False, prefix: bool = False) -> None:
        """End a request with its children, all whose id starts with `rid`, or all. Each returns what it has."""
        fields = parse({"rid": rid, "abort_all": abort_all, "prefix": prefix}, AbortReq)
        self._thread.post(lambda: self._service.abort(fields))

    def flush_cache(self, timeout: float = 0.0) -> FlushResult:
        """Empty the prefix cache, waiting up to `timeout` seconds for the engine to be idle."""
        reply = self._thread.call(lambda: self._service.flush_cache(timeout))
        return FlushResult(reply.success, reply.message)

    def pause_generation(self, mode: PauseMode = "abort") -> None:
        """Stop generating, and return once no step is in flight. New requests wait."""
        options = parse({"mode": mode}, PauseOptions)
        self._thread.call(lambda: self._service.pause(options.mode))

    def continue_generation(self) -> None:
        self._thread.call(self._service.resume)

    def open_session(
        self,
        capacity_of_str_len: int | None = None,
        session_id: str | None = None,
        streaming: bool = False,
        timeout: float | None = None,
    ) -> str:
        """Return the id for `session_params`. The first argument is SGLang's, and has no effect."""
        options = parse({"session_id": session_id, "streaming": streaming, "timeout": timeout}, SessionOptions)
        return self._thread.run(lambda: self._service.open_session(options))

    def close_session(self, session_id: str) -> None:
        self._thread.run(lambda: self._service.close_session(session_id))

    def start_profile(self, **options: Any) -> str:
        """Take the fields of `/start_profile`, and return the path that the trace will have."""
        fields = arguments("start_profile", ProfileOptions, **options)
        return str(self._thread.call(lambda: self._service.start_profile(fields)))

    def stop_profile(self) -> str:
        """Return the path of the trace, once it is written."""
        return str(self._thread.call(self._service.stop_profile))

    def get_server_info(self) -> dict[str, Any]:
        return self._service.reports.server_info()

    def get_model_info(self) -> dict[str, Any]:
        return self._service.reports.model_info()

    def shutdown(self) -> None:
        """End the live requests and stop the engine. Calling it again does nothing."""
        atexit.unregister(self.shutdown)
        self._thread.close(self._wind_down)

    def _wind_down(self) -> None:
        self._service.stop()
        self._service.close()

    async def _generate(
        self, request: GenerateRequest, call: Call, hook: ReplyHook | None
    ) -> Reply | list[Reply] | Stream:
        defer = None if hook is None else partial(_show_reply, hook, request, call)
        generation = await self._service.submit(call, defer)
        replies = GenerateReplies(request, call, generation, self._args.incremental_streaming_output)
        return Stream(replies, self._thread) if call.stream else await replies.whole()


def _show_reply(hook: ReplyHook, request: GenerateRequest, call: Call, generation: Generation, whole: Delta) -> Pending:
    return hook(GenerateReplies(request, call, generation, incremental=False).reply(whole))


def _request(prompt: object, sampling_params: object, input_ids: object, options: dict[str, Any]) -> GenerateRequest:
    wanted = {name: value for name, value in options.items() if name not in _IGNORED_OPTIONS}
    fields = {"text": prompt, "sampling_params": sampling_params, "input_ids": input_ids, **wanted}
    return arguments("generate", GenerateRequest, **fields)
