"""The way from a call to the engine's queue. Nothing reaches the engine unless it has been checked here."""

import asyncio
from collections.abc import Callable, Sized
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Final

from headrace.config.server_args import ServerArgs
from headrace.core.errors import InvalidRequestError
from headrace.core.messages import UnpinReq
from headrace.service.admin.adapters import Adapters
from headrace.service.dispatch.dispatcher import Dispatcher
from headrace.service.dispatch.ids import name_samples
from headrace.service.dispatch.large_calls import MANY_SAMPLES, LargeCalls
from headrace.service.dispatch.sessions import Sessions
from headrace.service.inputs.history import NO_HISTORY, SessionHistory
from headrace.service.inputs.input_processor import InputProcessor, ProcessedPrompt, effort
from headrace.service.outputs.generation import Defer, Generation
from headrace.service.outputs.sample import Sample
from headrace.service.protocol import limits
from headrace.service.protocol.call import Call, Prompt
from headrace.service.protocol.limits import check_limit
from headrace.service.protocol.sampling import Sampling, SamplingRules
from headrace.service.protocol.trace_headers import trace_headers
from headrace.service.resources.memory_budget import SAMPLE_BYTES, TOKEN_BYTES
from headrace.service.resources.workers import HEAVY_EFFORT, INLINE_EFFORT, Workers

if TYPE_CHECKING:
    from headrace.service.documents.documents import DocumentProcessor
    from headrace.service.inputs.image_inputs import ImageInputs
    from headrace.service.inputs.multimodal_inputs import MultiModalInputs

_SMALL_BATCH: Final = 64  # merely weighing a larger one would take long
_GRACE_POLLS: Final = 12
_GRACE_POLL_SECONDS: Final = 0.005


class Submissions:
    def __init__(
        self,
        args: ServerArgs,
        dispatcher: Dispatcher,
        input_processor: InputProcessor,
        adapters: Adapters,
        workers: Workers,
        images: "ImageInputs | None",
        large_calls: LargeCalls,
    ) -> None:
        replicas = dispatcher.replicas
        self.sessions = Sessions(args.max_sessions, dispatcher.loop, lambda pin: replicas.tell_all(UnpinReq(pin)))
        self._dispatcher = dispatcher
        self._input_processor = input_processor
        self._adapters = adapters
        self._workers = workers
        self._large_calls = large_calls
        self._images = images
        queue = args.max_queued_requests
        self._most_live = None if queue is None else queue + replicas.info.limits.max_running_requests
        self._rules = SamplingRules(args, replicas.info.model, input_processor.eos_token_ids)
        self._documents = self._make_documents(args, images) if images else None

    async def submit(self, call: Call, defer: Defer | None, check_accepting: Callable[[], None]) -> Generation:
        reservation = self._dispatcher.budget.hold(0)
        try:
            check_accepting()
            samplings = await self._workers.run(lambda: self._resolve_sampling(call), _sampling_effort(call))
            if call.document:
                return await self._submit_document(call, samplings[0], defer, check_accepting)
            samples = len(samplings) * samplings[0].n
            reservation.reserve(samples * SAMPLE_BYTES)
            choices: list[Sample] = []
            if samples > MANY_SAMPLES:
                self._large_calls.begin()
                reservation.on_release = lambda: self._large_calls.end(choices)
            generation = await self._workers.run(lambda: self._make_generation(call, samplings, defer), 4 * samples)
            generation.trace_headers, generation.reservation, choices = trace_headers(), reservation, generation.choices
            await self._let_predecessor_leave(generation, call)
            check_accepting()  # with no wait between this and `open`, a drain misses nobody
            self._dispatcher.open(generation, self._adapters.choose(call.adapter, len(call.prompts)))
        except BaseException as error:
            reservation.release()
            self._dispatcher.placer.turn_down(call, error)
            raise
        prompts = await self._prepare(generation, call, samplings)
        try:
            await self._dispatcher.send(generation, prompts, call.priority)
            await generation.acceptance()
        except BaseException:
            generation.close()
            raise
        return generation

    def _make_documents(self, args: ServerArgs, images: "ImageInputs") -> "DocumentProcessor":
        from headrace.service.documents.documents import DocumentProcessor  # it needs Pillow too

        return DocumentProcessor(args, self._dispatcher, images, self._input_processor, self._workers)

    async def _submit_document(
        self, call: Call, sampling: Sampling, defer: Defer | None, check_accepting: Callable[[], None]
    ) -> Generation:
        if self._documents is None:
            raise InvalidRequestError("`document` is given, but this model takes only text.", "document")
        chain = self._documents.chain(call, sampling, is_deferred=defer is not None)
        await self._let_predecessor_leave(chain.generation, call)
        check_accepting()
        chain.start(self._documents.windows(call), *self._adapters.choose(call.adapter, 1))
        chain.generation.reservation = self._dispatcher.budget.hold(SAMPLE_BYTES)
        try:
            await chain.generation.acceptance()
        except BaseException:
            chain.generation.close()
            raise
        return chain.generation

    async def _let_predecessor_leave(self, generation: Generation, call: Call) -> None:
        """A client that hangs up and resends at once can overtake its own abort, and find its id or session busy."""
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
        samples = samplings[0].n * len(samplings)
        check_limit("n", samples, limits.MAX_SAMPLES, "samples over all prompts")
        if self._most_live is not None:  # a 503 would invite retries that can never succeed
            check_limit("n", samples, self._most_live, "samples, which must all fit the batch and the queue")
        return samplings

    def _make_generation(self, call: Call, samplings: list[Sampling], defer: Defer | None) -> Generation:
        n, version = samplings[0].n, self._dispatcher.replicas.weight_version
        names, samples = name_samples(call, n)
        choices = [
            Sample(index, rid, parents, samplings[index // n], version) for index, (rid, parents) in enumerate(samples)
        ]
        self._dispatcher.placer.place(call, choices, deferred=defer is not None)
        tokenizer = self._input_processor.tokenizer
        generation = Generation(choices, names, call.stream, tokenizer, self._workers, self._dispatcher.withdraw)
        generation.defer = defer
        return generation

    async def _prepare(self, generation: Generation, call: Call, samplings: list[Sampling]) -> list[ProcessedPrompt]:
        visit = None
        try:
            if call.session:
                visit = self.sessions.enter(call.session, len(generation.choices))
                generation.pin, generation.on_ending = visit.pin, partial(self.sessions.record, visit)
                visit.session.rank = self._dispatcher.placer.gather(generation.choices, visit.session.rank)
            history = visit.history if visit else NO_HISTORY
            repeated = history.length * (len(call.prompts) - 1)
            check_limit("session_params", repeated, limits.MAX_REPEATED_HISTORY, "tokens of history over a batch")
            prompts = await self._tokenize(generation, call, samplings, history)
            if generation.reservation:
                generation.reservation.reserve(sum(len(prompt.ids) for prompt in prompts) * TOKEN_BYTES)
            return prompts
        except Exception as error:
            generation.release()
            self._dispatcher.placer.turn_down(call, error)
            self._dispatcher.discard(generation)
            if visit:
                self.sessions.leave(visit)
            raise
        except BaseException:  # the caller has left
            generation.close()
            raise

    async def _tokenize(
        self, generation: Generation, call: Call, samplings: list[Sampling], history: SessionHistory
    ) -> list[ProcessedPrompt]:
        """If the call is aborted meanwhile, give up at once with no prompts."""

        def start(prompts: list[Prompt], mm_inputs: "MultiModalInputs | None") -> asyncio.Future[list[ProcessedPrompt]]:
            wanted = takewhile(lambda _: not generation.finished, zip(prompts, samplings, strict=True))
            cost = HEAVY_EFFORT if mm_inputs else _text_effort(prompts, samplings, history)
            return self._workers.run(lambda: self._input_processor.prepare(wanted, history, mm_inputs), cost)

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


def _text_effort(prompts: list[Prompt], samplings: list[Sampling], history: SessionHistory) -> int:
    if len(prompts) > _SMALL_BATCH or any(sampling.stop.regexes for sampling in samplings):
        return INLINE_EFFORT
    return sum(effort(prompt.source) + len(prompt.query) + history.length // 8 for prompt in prompts)


def _sampling_effort(call: Call) -> int:
    if len(call.prompts) > _SMALL_BATCH:
        return INLINE_EFFORT
    values = (value for prompt in call.prompts for value in prompt.sampling.values())
    return sum(len(value) for value in values if isinstance(value, Sized)) // 4
