"""Takes a call through validation and tokenization to the engine's queue. Every request passes through here.

A call is one API request. It has one or more prompts, and `n` samples (output sequences) for each prompt. Each sample
becomes one request in an engine.
"""

import asyncio
from collections.abc import Callable, Sized
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Final

from headrace.config.model_args import ModelArgs
from headrace.core.errors import Field, InvalidRequestError
from headrace.core.messages import ABANDONED, AbortReq
from headrace.service.admin.adapters import AdapterRegistry
from headrace.service.dispatch.aborter import Aborter
from headrace.service.dispatch.dispatcher import Dispatcher
from headrace.service.dispatch.gc_postponer import GcPostponer
from headrace.service.dispatch.ids import CallIds, name_samples
from headrace.service.dispatch.pending import PendingCall
from headrace.service.dispatch.placement import Assignment, PlacementManager
from headrace.service.dispatch.registry import CallRegistry
from headrace.service.dispatch.replicas import Replicas
from headrace.service.dispatch.sessions import SessionManager, SessionUse
from headrace.service.inputs.history import NO_HISTORY, SessionHistory
from headrace.service.inputs.image_memory import ImageReservation
from headrace.service.inputs.input_processor import InputProcessor, ProcessedPrompt, tokenize_size
from headrace.service.outputs.generation import DeferHook, Generation
from headrace.service.outputs.sample import Sample
from headrace.service.protocol import limits
from headrace.service.protocol.call import Call, Prompt, SessionParams
from headrace.service.protocol.limits import check_limit
from headrace.service.protocol.sampling import Sampling, SamplingRules
from headrace.service.protocol.trace_headers import trace_headers
from headrace.service.resources.memory_budget import SAMPLE_BYTES, TOKEN_BYTES, MemoryBudget, Reservation
from headrace.service.resources.workers import HUGE, InputSize, WorkerThreads

if TYPE_CHECKING:
    from headrace.service.documents.documents import DocumentProcessor
    from headrace.service.inputs.image_inputs import ImageInputs
    from headrace.service.inputs.multimodal_inputs import MultiModalInputs

_GRACE_POLLS: Final = 12
_GRACE_POLL_SECONDS: Final = 0.005


class Submitter:
    """Takes each call from an API to the engine's queue.

    `submit` validates the options and registers a `PendingCall`, so that aborts can find the call while it is being
    tokenized. It then hands the prompts to the `Dispatcher`, and waits until the engine has queued every sample.

    A call that turns out to be invalid is undone, and is neither logged nor counted. A call that is aborted still goes
    to the dispatcher, which finishes its samples instead of sending them.
    """

    def __init__(
        self,
        args: ModelArgs,
        *,
        input_processor: InputProcessor,
        images: "ImageInputs | None",
        documents: "DocumentProcessor | None",
        sessions: SessionManager,
        adapters: AdapterRegistry,
        replicas: Replicas,
        placement: PlacementManager,
        calls: CallRegistry,
        dispatcher: Dispatcher,
        aborter: Aborter,
        budget: MemoryBudget,
        gc_postponer: GcPostponer,
        workers: WorkerThreads,
    ) -> None:
        self._input_processor = input_processor
        self._images = images
        self._documents = documents
        self._sessions = sessions
        self._adapters = adapters
        self._replicas = replicas
        self._placement = placement
        self._calls = calls
        self._dispatcher = dispatcher
        self._aborter = aborter
        self._budget = budget
        self._gc_postponer = gc_postponer
        self._workers = workers
        queue = args.max_queued_requests
        self._max_live_samples = None if queue is None else queue + replicas.info.limits.max_running_requests
        self._rules = SamplingRules(args, replicas.info.model, input_processor.eos_token_ids)

    async def submit(self, call: Call, defer: DeferHook | None, check_accepting: Callable[[], None]) -> Generation:
        """Validates, registers, tokenizes and sends a call. Returns once the engine has accepted all of it.

        It empties `call.prompts` once they are tokenized, so that a large call's samples can reuse their memory.
        """

        def abort_peers_on_error(_type: object, error: BaseException | None, _traceback: object) -> None:
            if error:
                self._placement.abort_peers(call, error)

        with ExitStack() as undo:  # The callbacks on this stack undo a call that fails before it is sent.
            undo.push(abort_peers_on_error)
            reservation = undo.enter_context(self._budget.hold(0))

            # Validate the options, and give each sample its id, its replica and its bootstrap room.
            check_accepting()
            samplings = await self._workers.run(
                lambda: self._resolve_sampling(call), _sampling_size(call), ahead_of_tokenizing=True
            )
            if call.document:
                return await self._submit_document(call, samplings[0], defer, check_accepting)
            num_samples = len(samplings) * samplings[0].n
            reservation.reserve(num_samples * SAMPLE_BYTES)
            # This list is empty until the dispatcher fills it. It comes from the postponer because, after a very large
            # call, the postponer frees the samples in it a few at a time.
            samples = self._gc_postponer.register_call(num_samples, reservation)
            name_and_place = partial(self._name_and_place, call, samplings, is_deferred=defer is not None)
            ids, assignments = await self._workers.run(name_and_place, InputSize(items=num_samples))

            # Register the call. From here on, aborts reach it, `GET /requests` lists it, and a drain waits for it.
            await self._wait_for_predecessor(ids.all_ids[0], call.session)
            # No `await` comes between this check and `self._calls.open`, so a drain cannot begin in between and miss
            # the call.
            check_accepting()
            pending = PendingCall(ids, samplings, self._adapters.choose(call.adapter, len(call.prompts)), assignments)
            self._calls.open(pending)
            undo.callback(self._calls.discard, pending)
            if session_use := self._enter_session(call.session, pending):
                undo.callback(self._sessions.leave, session_use)

            # Tokenize the prompts.
            send = partial(self._send, call, pending, samples, reservation, session_use, defer)
            try:
                prompts = await self._tokenize(call, pending, session_use.history if session_use else NO_HISTORY)
            except asyncio.CancelledError:  # The client has left, which is logged and counted as an abort.
                undo.pop_all()
                pending.abort(AbortReq(abort_all=True, reason=ABANDONED), self._replicas.weight_version)
                aborted = send(prompts=[])  # This sends nothing, and finishes every sample as aborted.
                aborted.close()
                raise
            if prompts:
                reservation.reserve(sum(len(prompt.ids) for prompt in prompts) * TOKEN_BYTES)
            undo.pop_all()

        if prompts:  # After an abort there are none, and a worker thread may still be reading the call's.
            call.prompts.clear()

        # Build the samples and send them.
        generation = send(prompts)
        del prompts  # The dispatcher frees them one by one.
        return await _wait_until_accepted(generation)

    def _resolve_sampling(self, call: Call) -> list[Sampling]:
        """Returns each prompt's validated sampling parameters. An object that prompts share is validated only once."""
        check_limit("text", len(call.prompts), limits.MAX_SAMPLES, "prompts")
        if not call.prompts:
            raise InvalidRequestError((Field("text"), " is empty."))
        distinct = {id(prompt.sampling): prompt.sampling for prompt in call.prompts}
        resolved = {key: self._rules.resolve(given, call) for key, given in distinct.items()}
        samplings = [resolved[id(prompt.sampling)] for prompt in call.prompts]
        if any(sampling.n != samplings[0].n for sampling in resolved.values()):
            raise InvalidRequestError((Field("n"), " must be the same for every prompt of a batch."))
        num_samples = samplings[0].n * len(samplings)
        check_limit("n", num_samples, limits.MAX_SAMPLES, "samples over all prompts")
        # A call with more samples than the batch and the queue hold together can never be accepted. It gets a 400,
        # because a 503 would invite the client to retry.
        if self._max_live_samples is not None:
            check_limit("n", num_samples, self._max_live_samples, "samples, which must all fit the batch and the queue")
        return samplings

    def _name_and_place(
        self, call: Call, samplings: list[Sampling], is_deferred: bool
    ) -> tuple[CallIds, list[Assignment]]:
        return name_samples(call, samplings[0].n), self._placement.assign(call, samplings, is_deferred)

    async def _wait_for_predecessor(self, rid: str, session: SessionParams | None) -> None:
        """Waits briefly while an earlier call still holds this call's id or session.

        A client may abort a request and resend it at once, and the new request can arrive before the abort is done.
        """
        for _ in range(_GRACE_POLLS):
            if not (rid in self._calls.ids or self._sessions.is_busy(session)):
                return
            await asyncio.sleep(_GRACE_POLL_SECONDS)

    def _enter_session(self, params: SessionParams | None, pending: PendingCall) -> SessionUse | None:
        """Starts the call's turn in its session, if it has one, and moves its samples to the session's replica."""
        if params is None:
            return None
        session_use = self._sessions.enter(params, pending.ids.num_samples)
        if session_use.session.rank is None:
            asked_rank, _ = pending.assignments[0]
            session_use.session.rank = self._placement.choose_rank(asked_rank)
        pending.assignments = [(session_use.session.rank, None)] * pending.ids.num_samples
        return session_use

    async def _tokenize(self, call: Call, pending: PendingCall, history: SessionHistory) -> list[ProcessedPrompt]:
        """Returns the processed prompts, or at once an empty list if the whole call is aborted meanwhile."""
        repeated_history_tokens = history.length * (len(call.prompts) - 1)
        check_limit(
            "session_params", repeated_history_tokens, limits.MAX_REPEATED_HISTORY, "tokens of history over a batch"
        )

        def start(prompts: list[Prompt], mm_inputs: "MultiModalInputs | None") -> asyncio.Future[list[ProcessedPrompt]]:
            pairs = zip(prompts, pending.samplings, strict=True)
            size = HUGE if mm_inputs else tokenize_size(prompts, pending.samplings, history)
            return self._workers.run(lambda: self._input_processor.prepare(pairs, history, mm_inputs), size)

        if self._images:
            pending.images = ImageReservation(self._images.memory)
            job: asyncio.Future[list[ProcessedPrompt]] = asyncio.create_task(
                self._images.prepare(call.prompts, start, pending.images)
            )
        else:
            job = start(call.prompts, None)
        pending.on_aborted = job.cancel
        try:
            if not job.done():
                await asyncio.wait([job])
            return [] if pending.is_aborted else job.result()
        finally:
            job.cancel()

    def _send(
        self,
        call: Call,
        pending: PendingCall,
        samples: list[Sample],
        reservation: Reservation,
        session_use: SessionUse | None,
        defer: DeferHook | None,
        prompts: list[ProcessedPrompt],
    ) -> Generation:
        generation = Generation(
            samples,
            num_samples=pending.ids.num_samples,
            all_ids=pending.ids.all_ids,
            stream=call.stream,
            tokenizer=self._input_processor.tokenizer,
            workers=self._workers,
            withdraw=self._aborter.withdraw,
            arrived_at=pending.arrived_at,
            trace_headers=trace_headers(),
            reservation=reservation,
            defer=defer,
            pin=session_use.pin if session_use else None,
            on_sample_finished=partial(self._sessions.record, session_use) if session_use else None,
        )
        self._dispatcher.send(pending, generation, prompts, call.priority)
        return generation

    async def _submit_document(
        self, call: Call, sampling: Sampling, defer: DeferHook | None, check_accepting: Callable[[], None]
    ) -> Generation:
        if self._documents is None:
            raise self._input_processor.text_only_error("document")
        chain = self._documents.chain(call, sampling, is_deferred=defer is not None)
        await self._wait_for_predecessor(chain.generation.all_ids[0], call.session)
        check_accepting()
        chain.start(self._documents.page_groups(call), *self._adapters.choose(call.adapter, 1))
        chain.generation.reservation = self._budget.hold(SAMPLE_BYTES)
        return await _wait_until_accepted(chain.generation)


async def _wait_until_accepted(generation: Generation) -> Generation:
    """Waits until the engine has accepted every sample. Withdraws the call if one is refused, or the caller leaves."""
    try:
        await generation.acceptance()
    except BaseException:
        generation.close()
        raise
    return generation


def _sampling_size(call: Call) -> InputSize:
    """Estimates the work of validating the call's sampling parameters, to decide whether it needs a worker thread."""
    if (size := InputSize(items=len(call.prompts))).is_large:  # measuring each prompt would itself be slow
        return size
    values = (value for prompt in call.prompts for value in prompt.sampling.values())
    return InputSize(items=size.items, costly_values=sum(len(value) for value in values if isinstance(value, Sized)))
