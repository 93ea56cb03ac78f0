"""Takes a call through validation and tokenization to the engine's queue. Every request passes through here."""

import asyncio
from collections.abc import Callable, Sized
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Final

from headrace.config.model_args import ModelArgs
from headrace.core.errors import InvalidRequestError
from headrace.core.messages import UnpinReq
from headrace.service.admin.adapters import AdapterRegistry
from headrace.service.dispatch.dispatcher import Dispatcher
from headrace.service.dispatch.ids import name_samples
from headrace.service.dispatch.large_calls import MANY_SAMPLES, LargeCalls
from headrace.service.dispatch.sessions import SessionManager
from headrace.service.inputs.history import NO_HISTORY, SessionHistory
from headrace.service.inputs.input_processor import InputProcessor, ProcessedPrompt, tokenize_size
from headrace.service.outputs.generation import DeferHook, Generation
from headrace.service.outputs.sample import Sample
from headrace.service.protocol import limits
from headrace.service.protocol.call import Call, Prompt
from headrace.service.protocol.limits import check_limit
from headrace.service.protocol.sampling import Sampling, SamplingRules
from headrace.service.protocol.trace_headers import trace_headers
from headrace.service.resources.memory_budget import SAMPLE_BYTES, TOKEN_BYTES
from headrace.service.resources.workers import HUGE, InputSize, WorkerThreads

if TYPE_CHECKING:
    from headrace.service.documents.documents import DocumentProcessor
    from headrace.service.inputs.image_inputs import ImageInputs
    from headrace.service.inputs.multimodal_inputs import MultiModalInputs

_GRACE_POLLS: Final = 12
_GRACE_POLL_SECONDS: Final = 0.005


class Submitter:
    def __init__(
        self,
        args: ModelArgs,
        dispatcher: Dispatcher,
        input_processor: InputProcessor,
        adapters: AdapterRegistry,
        workers: WorkerThreads,
        images: "ImageInputs | None",
        large_calls: LargeCalls,
    ) -> None:
        replicas = dispatcher.replicas
        self.sessions = SessionManager(
            args.server.max_sessions, dispatcher.loop, lambda pin: replicas.broadcast(UnpinReq(pin))
        )
        self._dispatcher = dispatcher
        self._input_processor = input_processor
        self._adapters = adapters
        self._workers = workers
        self._large_calls = large_calls
        self._images = images
        queue = args.max_queued_requests
        self._max_live_samples = None if queue is None else queue + replicas.info.limits.max_running_requests
        self._rules = SamplingRules(args, replicas.info.model, input_processor.eos_token_ids)
        self._documents = self._make_documents(args, images) if images else None

    async def submit(self, call: Call, defer: DeferHook | None, check_accepting: Callable[[], None]) -> Generation:
        reservation = self._dispatcher.budget.hold(0)
        try:
            check_accepting()
            samplings = await self._workers.run(lambda: self._resolve_sampling(call), _sampling_size(call))
            if call.document:
                return await self._submit_document(call, samplings[0], defer, check_accepting)
            num_samples = len(samplings) * samplings[0].n
            reservation.reserve(num_samples * SAMPLE_BYTES)
            samples: list[Sample] = []
            if num_samples > MANY_SAMPLES:
                self._large_calls.begin()
                reservation.on_release = lambda: self._large_calls.end(samples)
            generation = await self._workers.run(
                lambda: self._make_generation(call, samplings, defer), InputSize(items=num_samples)
            )
            generation.trace_headers, generation.reservation, samples = trace_headers(), reservation, generation.samples
            await self._wait_for_predecessor(generation, call)
            check_accepting()  # there is no await between this and `open`, so a drain misses no call
            self._dispatcher.open(generation, self._adapters.choose(call.adapter, len(call.prompts)))
        except BaseException as error:
            reservation.release()
            self._dispatcher.placement.abort_peers(call, error)
            raise
        prompts = await self._prepare(generation, call, samplings)
        try:
            await self._dispatcher.send(generation, prompts, call.priority)
            await generation.acceptance()
        except BaseException:
            generation.close()
            raise
        return generation

    def _make_documents(self, args: ModelArgs, images: "ImageInputs") -> "DocumentProcessor":
        from headrace.service.documents.documents import DocumentProcessor  # imports Pillow

        return DocumentProcessor(args, self._dispatcher, images, self._input_processor, self._workers)

    async def _submit_document(
        self, call: Call, sampling: Sampling, defer: DeferHook | None, check_accepting: Callable[[], None]
    ) -> Generation:
        if self._documents is None:
            raise InvalidRequestError("`document` is given, but this model takes only text.", "document")
        chain = self._documents.chain(call, sampling, is_deferred=defer is not None)
        await self._wait_for_predecessor(chain.generation, call)
        check_accepting()
        chain.start(self._documents.page_groups(call), *self._adapters.choose(call.adapter, 1))
        chain.generation.reservation = self._dispatcher.budget.hold(SAMPLE_BYTES)
        try:
            await chain.generation.acceptance()
        except BaseException:
            chain.generation.close()
            raise
        return chain.generation

    async def _wait_for_predecessor(self, generation: Generation, call: Call) -> None:
        """Waits briefly while the call's id or session is busy.

        A client that resends at once can overtake its own abort.
        """
        for _ in range(_GRACE_POLLS):
            if not (self._dispatcher.is_live(generation.names[0]) or self.sessions.is_busy(call.session)):
                return
            await asyncio.sleep(_GRACE_POLL_SECONDS)

    def _resolve_sampling(self, call: Call) -> list[Sampling]:
        check_limit("text", len(call.prompts), limits.MAX_SAMPLES, "prompts")
        if not call.prompts:
            raise InvalidRequestError("`text` is empty.", "text")
        distinct = {id(prompt.sampling): prompt.sampling for prompt in call.prompts}
        resolved = {key: self._rules.resolve(given, call) for key, given in distinct.items()}
        samplings = [resolved[id(prompt.sampling)] for prompt in call.prompts]
        if any(sampling.n != samplings[0].n for sampling in resolved.values()):
            raise InvalidRequestError("`n` must be the same for every prompt of a batch.", "n")
        num_samples = samplings[0].n * len(samplings)
        check_limit("n", num_samples, limits.MAX_SAMPLES, "samples over all prompts")
        if self._max_live_samples is not None:  # a 503 would invite retries that can never succeed
            check_limit("n", num_samples, self._max_live_samples, "samples, which must all fit the batch and the queue")
        return samplings

    def _make_generation(self, call: Call, samplings: list[Sampling], defer: DeferHook | None) -> Generation:
        n, version = samplings[0].n, self._dispatcher.replicas.weight_version
        names, sample_ids = name_samples(call, n)
        samples = [
            Sample(index, rid, parents, samplings[index // n], version)
            for index, (rid, parents) in enumerate(sample_ids)
        ]
        self._dispatcher.placement.place(call, samples, deferred=defer is not None)
        tokenizer = self._input_processor.tokenizer
        generation = Generation(samples, names, call.stream, tokenizer, self._workers, self._dispatcher.withdraw)
        generation.defer = defer
        return generation

    async def _prepare(self, generation: Generation, call: Call, samplings: list[Sampling]) -> list[ProcessedPrompt]:
        use = None
        try:
            if call.session:
                use = self.sessions.enter(call.session, len(generation.samples))
                generation.pin, generation.on_sample_finished = use.pin, partial(self.sessions.record, use)
                use.session.rank = self._dispatcher.placement.assign_session_rank(generation.samples, use.session.rank)
            history = use.history if use else NO_HISTORY
            repeated = history.length * (len(call.prompts) - 1)
            check_limit("session_params", repeated, limits.MAX_REPEATED_HISTORY, "tokens of history over a batch")
            prompts = await self._tokenize(generation, call, samplings, history)
            if generation.reservation:
                generation.reservation.reserve(sum(len(prompt.ids) for prompt in prompts) * TOKEN_BYTES)
            return prompts
        except Exception as error:
            generation.release()
            self._dispatcher.placement.abort_peers(call, error)
            self._dispatcher.discard(generation)
            if use:
                self.sessions.leave(use)
            raise
        except BaseException:  # the caller has left
            generation.close()
            raise

    async def _tokenize(
        self, generation: Generation, call: Call, samplings: list[Sampling], history: SessionHistory
    ) -> list[ProcessedPrompt]:
        """Returns the processed prompts, or at once an empty list if the call is aborted meanwhile."""

        def start(prompts: list[Prompt], mm_inputs: "MultiModalInputs | None") -> asyncio.Future[list[ProcessedPrompt]]:
            wanted = takewhile(lambda _: not generation.finished, zip(prompts, samplings, strict=True))
            size = HUGE if mm_inputs else tokenize_size(prompts, samplings, history)
            return self._workers.run(lambda: self._input_processor.prepare(wanted, history, mm_inputs), size)

        images = self._images
        job = (
            asyncio.create_task(images.prepare(generation, call.prompts, start))
            if images
            else start(call.prompts, None)
        )
        try:
            if not job.done():
                job.add_done_callback(lambda _: generation.wake())
                await generation.until(lambda: job.done() or generation.finished)
            return [] if generation.finished else job.result()
        finally:
            job.cancel()


def _sampling_size(call: Call) -> InputSize:
    if (size := InputSize(items=len(call.prompts))).is_large:  # measuring each prompt would itself be slow
        return size
    values = (value for prompt in call.prompts for value in prompt.sampling.values())
    return InputSize(items=size.items, tokens=sum(len(value) for value in values if isinstance(value, Sized)))
