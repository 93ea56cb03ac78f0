"""One async API over the engines."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Final

from headrace.config.model_args import ModelArgs
from headrace.core.errors import Field, InvalidRequestError, LaunchError, RequestError
from headrace.core.messages import (
    ABORTED_BY_PAUSE,
    SHUTTING_DOWN,
    AbortReq,
    ContinueReq,
    ControlReply,
    EngineUpdate,
    FlushReq,
    PauseMode,
    PauseReq,
    UnpinReq,
)
from headrace.engine.launch import launch_engine
from headrace.engine.replicas import host_memory
from headrace.service.admin.adapters import AdapterRegistry
from headrace.service.admin.profiles import ProfileOptions, Profiler
from headrace.service.admin.weights import WeightUpdater
from headrace.service.dispatch.aborter import Aborter
from headrace.service.dispatch.control_calls import ControlCalls
from headrace.service.dispatch.dispatcher import Dispatcher
from headrace.service.dispatch.gc_postponer import GcPostponer
from headrace.service.dispatch.output_router import OutputRouter
from headrace.service.dispatch.pacing import SlicePacer
from headrace.service.dispatch.placement import PlacementManager
from headrace.service.dispatch.registry import CallRegistry
from headrace.service.dispatch.replicas import Launch, Replica, Replicas
from headrace.service.dispatch.sessions import SessionManager, SessionOptions
from headrace.service.inputs.fim_inputs import FimInputs, FimPrompt, SourceFile
from headrace.service.inputs.input_processor import InputProcessor, text_length
from headrace.service.outputs.deferred_replies import DeferredReplies
from headrace.service.outputs.generation import DeferHook, Generation
from headrace.service.outputs.response_store import ResponseStore
from headrace.service.protocol import limits
from headrace.service.protocol.adapter import launch_source
from headrace.service.protocol.call import Call, Conversation, Prompt
from headrace.service.protocol.limits import check_limit
from headrace.service.protocol.priorities import Priorities
from headrace.service.reports.info import Reports, served_name
from headrace.service.reports.kv_feed import KvFeed
from headrace.service.reports.overview_builder import OverviewBuilder
from headrace.service.resources.memory_budget import MemoryBudget, default_limit
from headrace.service.resources.workers import HUGE, LARGE, InputSize, WorkerThreads
from headrace.service.submission import Submitter
from headrace.service.telemetry.recorder import RequestRecorder
from headrace.service.telemetry.stats import RequestStats
from headrace.text.served import require_tokenizer

if TYPE_CHECKING:
    from headrace.service.documents.documents import DocumentProcessor
    from headrace.service.inputs.image_inputs import ImageInputs

_DRAIN_CHECK_SECONDS: Final = 0.02
_PROFILE_SECONDS: Final = 10.0


class Service:
    """The entry point of every API: it submits and aborts calls, and exposes the administration and the reports.

    A call is one API request (`protocol/call.py`), and a sample is one of the output sequences that it asks for. A call
    goes to an engine through `Submitter` and `Dispatcher`. The engine delivers its updates on whichever thread holds
    its lock, and `_on_engine_update` passes them to the `OutputRouter` on the event loop.

    The constructor creates and connects these parts, and blocks while the model loads. After that, use the service only
    on `loop`, starting with `start`.
    """

    def __init__(self, args: ModelArgs, loop: asyncio.AbstractEventLoop, launch: Launch = launch_engine) -> None:
        started_at = time.time()
        self.args = args
        self._launch_adapters = list(map(launch_source, args.lora_paths))
        self._draining = self.stopped = False
        # A large embedding or scoring batch (`pooling/split.py`), or a compaction, is submitted in several parts. This
        # set holds one abort callback for each such request that is in progress.
        self._calls_in_parts: set[Callable[[AbortReq], None]] = set()
        self._loop = loop
        self._calls = calls = CallRegistry()
        self._gc_postponer = GcPostponer(loop)
        self.responses = ResponseStore()
        self.workers = WorkerThreads(loop)
        self.budget = MemoryBudget(args.server.max_request_memory or default_limit(host_memory(args)))
        priorities, pacer = Priorities(args), SlicePacer(loop)
        self.stats = RequestStats(priorities.labels)

        with ExitStack() as undo:  # a launch that fails leaves no thread or engine behind
            self._recorder = recorder = RequestRecorder(args)
            undo.callback(recorder.close)
            self._replicas = replicas = Replicas(args, launch, self._on_engine_update)
            undo.callback(replicas.close)
            self.info = replicas.info

            # Between the service and the engines.
            self._controls = controls = ControlCalls(replicas, loop)
            self._placement = placement = PlacementManager(args, replicas)
            self._aborter = aborter = Aborter(calls, replicas, pacer)
            self.kv_feed = KvFeed(self.info.model, controls, loop)
            self._router = OutputRouter(
                calls,
                aborter,
                controls,
                DeferredReplies(replicas.broadcast),
                self.budget,
                self.stats,
                recorder,
                on_kv_events=self.kv_feed.take,
                is_decode_worker=args.disaggregation_mode == "decode",
            )
            dispatcher = Dispatcher(args, calls, replicas, placement, priorities, self._router, recorder, pacer)

            # Administration.
            load_format = replicas[0].engine.info.model.load_format
            self.weights = WeightUpdater(args, load_format, controls, aborter, self._check_accepting)
            self.adapters = AdapterRegistry(served_name(args), replicas, controls, self._check_accepting)
            self._profiler = Profiler(controls)

            # From a call to its samples.
            self._input_processor = InputProcessor(args, self.info)
            self.chat = self._input_processor.chat
            self.rerank_inputs = self._input_processor.rerank_inputs
            self._fim_inputs = FimInputs(self._input_processor.tokenizer, self.info)
            self._sessions = SessionManager(
                args.server.max_sessions, loop, lambda pin: replicas.broadcast(UnpinReq(pin))
            )
            self._images, documents = self._image_processors(dispatcher)
            self._submitter = Submitter(
                args,
                input_processor=self._input_processor,
                images=self._images,
                documents=documents,
                sessions=self._sessions,
                adapters=self.adapters,
                replicas=replicas,
                placement=placement,
                calls=calls,
                dispatcher=dispatcher,
                aborter=aborter,
                budget=self.budget,
                gc_postponer=self._gc_postponer,
                workers=self.workers,
            )

            # Reports.
            self.reports = Reports(
                args, replicas, self.stats, priorities, self.weights, self.adapters, self.chat, started_at
            )
            self.overview_builder = OverviewBuilder(
                served_name(args), replicas, controls, calls, self.stats, recorder, lambda: self.refusal
            )
            undo.pop_all()

    async def start(self) -> None:
        for source in self._launch_adapters:
            if not (result := await self.adapters.load(source)).success:
                raise LaunchError(f"--lora-paths: cannot load {source.lora_name!r}: {result.error_message}")

    @property
    def failure(self) -> str | None:
        """Why no request can be served, or None. Being busy or paused is not a failure."""
        if self.stopped:
            return SHUTTING_DOWN.message
        timeout = self.args.server.watchdog_timeout
        for replica in self._replicas:
            started_at = replica.snapshot.step_started_at
            if started_at is not None and time.monotonic() - started_at > timeout:
                return self._replicas.prefix_rank(replica, f"A model step has run for more than {timeout:g} s.")
        return self._replicas.failure

    @property
    def refusal(self) -> str | None:
        """Why new requests are refused, or None."""
        return SHUTTING_DOWN.message if self._draining else self.failure

    @property
    def not_ready_reason(self) -> str | None:
        """Why the readiness probe should fail, or None."""
        pause = "The model's memory is released." if self._replicas.asleep else "Generation is paused."
        return self.refusal or (pause if self._replicas.paused else None)

    async def submit(self, call: Call, defer: DeferHook | None = None) -> Generation:
        """Submits a call, and returns its `Generation`, which the caller must close.

        It returns only once the engine has accepted the whole call, so that any refusal comes before a reply starts.
        """
        if not call.embed:
            self.check_generates()
        # A nonzero `first_index` marks a later part of a request whose first part was already accepted. Such a part
        # is let through even while the server is draining.
        check = self._check_working if call.first_index else self._check_accepting
        async with self._placement.expect_peers(call, self.workers):
            return await self._submitter.submit(call, defer, check)

    @contextmanager
    def call_in_parts(self, rid: str | list[str] | None) -> Iterator[list[AbortReq]]:
        """Keeps track of a request that is submitted as several calls, for as long as the `with` block runs.

        Between two of those calls, the request is not in the call registry. So that it is not missed, a drain waits for
        the block to end, and the list that this yields receives the first abort that matches `rid`.
        """
        aborts: list[AbortReq] = []
        names = [rid] if isinstance(rid, str) else rid or []

        def on_abort(abort: AbortReq) -> None:
            if not aborts and any(abort.matches(name) for name in names):
                aborts.append(abort)

        self._calls_in_parts.add(on_abort)
        try:
            yield aborts
        finally:
            self._calls_in_parts.remove(on_abort)

    def check_generates(self) -> None:
        if self.info.model.embedding:
            raise InvalidRequestError("This is an embedding model, which generates no text.")

    def check_has_text(self, field: str) -> None:
        require_tokenizer(self._input_processor.tokenizer, field)

    def abort(self, abort: AbortReq) -> None:
        for on_abort in self._calls_in_parts:
            on_abort(abort)
        self._aborter.abort(abort)

    def open_session(self, options: SessionOptions) -> str:
        self._check_accepting()
        self.check_generates()
        return self._sessions.open(options)

    def close_session(self, session_id: str) -> None:
        self._sessions.close(session_id)

    async def flush_cache(self, timeout: float = 0.0) -> ControlReply:
        self._check_accepting()
        if not 0 <= timeout <= limits.MAX_WAIT_SECONDS:
            raise InvalidRequestError((Field("timeout"), f" must be from 0 to {limits.MAX_WAIT_SECONDS} seconds."))
        return await self._controls.ask(lambda call_id: FlushReq(call_id, timeout))

    async def pause(self, mode: PauseMode) -> str:
        """Pauses generation, and returns once no step is in flight."""
        self._check_accepting()
        if mode == "abort":  # the engine has not seen the calls that are still being tokenized
            self.abort(AbortReq(abort_all=True, reason=ABORTED_BY_PAUSE))
        return _message_or_raise(await self._controls.ask(lambda call_id: PauseReq(call_id, mode)))

    async def resume(self) -> str:
        return _message_or_raise(await self._controls.ask(ContinueReq))

    async def start_profile(self, options: ProfileOptions) -> Path:
        self._check_accepting()
        return await self._profiler.start(options)

    async def stop_profile(self) -> Path:
        return await self._profiler.stop()

    async def tokenize(
        self, sources: list[str] | list[Conversation], add_special_tokens: bool, image_mode: str | None = None
    ) -> list[Sequence[int]]:
        check_limit("prompt", len(sources), limits.MAX_SAMPLES, "texts")
        if self._images and sources and isinstance(sources[0], Conversation):
            given = [Prompt(source=source, sampling={}, image_mode=image_mode) for source in sources]
            async with self._images.gather(given) as ((prompt,), mm_inputs):
                if mm_inputs:
                    return [
                        await self.workers.run(
                            lambda: self._input_processor.tokenize_with_images(prompt, mm_inputs), HUGE
                        )
                    ]
        size = sum(map(text_length, sources))
        check_limit("prompt", size, limits.MAX_TOKENIZE_SIZE, "characters")
        return await self.workers.run(
            lambda: [self._input_processor.tokenize(source, add_special_tokens) for source in sources],
            InputSize(items=len(sources), costly_values=size),
        )

    async def fim_prompt(
        self, prefix: str, suffix: str, files: Sequence[SourceFile] = (), output_tokens: int = 0
    ) -> FimPrompt:
        """Returns the fill-in-the-middle prompt that `FimInputs.prompt` describes."""
        self.check_generates()
        # Even a short prompt goes to a worker thread, because the first one finds the tokens and builds an encoder.
        return await self.workers.run(lambda: self._fim_inputs.prompt(prefix, suffix, files, output_tokens), LARGE)

    async def detokenize(self, sequences: list[list[int]], skip_special_tokens: bool) -> list[str]:
        check_limit("tokens", len(sequences), limits.MAX_SAMPLES, "lists")
        size = sum(map(len, sequences))
        check_limit("tokens", size, limits.MAX_TOKENIZE_SIZE, "tokens")
        return await self.workers.run(
            lambda: [self._input_processor.detokenize(ids, skip_special_tokens) for ids in sequences],
            InputSize(items=len(sequences), costly_values=size),
        )

    async def drain(self) -> None:
        """Refuses new calls, and waits until the live calls have finished.

        Any pause is lifted, so that the live calls can finish. The wait ends early if an engine has failed or has
        released its memory.
        """
        self._draining = True
        self._controls.ask(ContinueReq)
        while self._has_live_calls and self.failure is None and not self._replicas.asleep:
            await asyncio.sleep(_DRAIN_CHECK_SECONDS)
        with suppress(RequestError, TimeoutError):  # save a running profile before the process exits
            await asyncio.wait_for(self._profiler.stop(), _PROFILE_SECONDS)

    def stop(self) -> None:
        """Refuses new calls, and aborts the live calls. Their clients still receive a reply, which is a 503."""
        self.stopped = True
        self.abort(AbortReq(abort_all=True, reason=SHUTTING_DOWN))
        self._controls.abandon(SHUTTING_DOWN.message)

    def close(self) -> None:
        """Frees the engines, blocking until the current step or update ends. Call it before the loop is closed."""
        self.workers.close()
        self._gc_postponer.close()
        self._recorder.close()
        self._replicas.close()

    @property
    def _has_live_calls(self) -> bool:
        return bool(self._calls_in_parts) or not self._calls.is_idle

    def _on_engine_update(self, replica: Replica, update: EngineUpdate) -> None:
        """Passes an engine's update to the output router, on the event loop.

        This may run on any thread, under the engine's lock. An engine has nothing but snapshots to report before it
        gets its first message, and those do not come here, so the router exists by the time that this runs.
        """
        self._loop.call_soon_threadsafe(self._router.receive, replica, update)

    def _image_processors(self, dispatcher: Dispatcher) -> "tuple[ImageInputs | None, DocumentProcessor | None]":
        if self.info.model.images is None:
            return None, None
        # These import Pillow, which would slow other launches.
        from headrace.service.documents.documents import DocumentProcessor
        from headrace.service.inputs.image_inputs import ImageInputs

        images = ImageInputs(self.args, self.info.model.images, self._input_processor.tokenizer, self.workers)
        return images, DocumentProcessor(
            self.args,
            images,
            self._input_processor,
            self.workers,
            self._replicas,
            self._placement,
            self._calls,
            dispatcher,
            self._aborter,
        )

    def _check_working(self) -> None:
        if (failure := self.failure) is not None:
            raise RequestError(failure, 503)

    def _check_accepting(self) -> None:
        if (refusal := self.refusal) is not None:
            raise RequestError(refusal, 503)


def _message_or_raise(reply: ControlReply) -> str:
    if not reply.success:
        raise RequestError(reply.message, 503)
    return reply.message
