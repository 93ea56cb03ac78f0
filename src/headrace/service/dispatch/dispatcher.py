"""Sends requests and aborts to the engines, and routes their outputs to the calls that wait for them."""

import asyncio
import itertools
import random
import time
from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Final

from msgspec.structs import replace

from headrace.config.model_args import ModelArgs
from headrace.core.kv_events import KvEvent
from headrace.core.messages import (
    ABANDONED,
    Aborted,
    AbortReq,
    EngineUpdate,
    FinishInfo,
    GenerateReq,
    RequestOutput,
    SubmitReq,
    Timings,
    WeightSpan,
)
from headrace.core.timeline import TimelineEntry
from headrace.engine.replicas import host_memory
from headrace.service.dispatch.control_calls import ControlCalls
from headrace.service.dispatch.ids import IdRegistry
from headrace.service.dispatch.placement import PlacementManager
from headrace.service.dispatch.replicas import Launch, Replica, Replicas
from headrace.service.inputs.input_processor import ProcessedPrompt
from headrace.service.outputs.deferred_replies import DeferredReplies
from headrace.service.outputs.generation import Generation
from headrace.service.outputs.sample import Sample
from headrace.service.protocol.adapter import LoadedAdapter
from headrace.service.protocol.limits import MAX_CALL_LOGPROBS
from headrace.service.protocol.priorities import Priorities
from headrace.service.resources.memory_budget import MemoryBudget, default_limit, full_message
from headrace.service.telemetry.recorder import RequestRecorder
from headrace.service.telemetry.stats import RequestStats

# The engine holds its lock while it handles a message, so a large call is split over several messages.
_REQUESTS_PER_MESSAGE: Final = 256
_ABORTED_PER_MESSAGE: Final = 64  # aborting a request costs several times more than queueing it
_TOKENS_PER_MESSAGE: Final = 1 << 18
_PIXEL_BYTES_PER_MESSAGE: Final = 32 << 20
_LOGPROB_REPORT_INTERVAL: Final = 64
_OUTPUTS_PER_SLICE: Final = 1024  # more than one step or one slice of an abort produces
_PAUSE_SECONDS: Final = 0.002
_NO_TIMELINE: Final[list[TimelineEntry]] = []

TOO_MANY_LOGPROBS: Final = Aborted(f"The output's logprobs have passed the limit of {MAX_CALL_LOGPROBS}.", 400)


class Dispatcher:
    """Tracks every live sample.

    A sample is either unsent or sent. An abort ends an unsent sample here. A sent one ends only with the engine's final
    output.
    """

    def __init__(self, args: ModelArgs, loop: asyncio.AbstractEventLoop, launch: Launch) -> None:
        self.loop = loop
        self.priorities = Priorities(args)
        self.stats = RequestStats(self.priorities.labels)
        self.recorder = RequestRecorder(args)
        self.on_kv_events: Callable[[list[KvEvent]], None] | None = None
        self.ids = IdRegistry()
        self.budget = MemoryBudget(args.server.max_request_memory or default_limit(host_memory(args)))
        # Live calls that are too large to abort in one message, each with the aborts that have matched it.
        self._large_calls: dict[Generation, set[AbortReq]] = {}
        self._pausing = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self._backlog: deque[Iterator[bool]] = deque()  # updates from the engines that are not yet fully applied
        self._serials = itertools.count()
        self._seeds = random.Random(args.random_seed)
        self._unsent: set[Generation] = set()  # calls with a sample that has not been sent
        self._sent: dict[int, tuple[Generation, Sample]] = {}
        self._is_decode_worker = args.disaggregation_mode == "decode"
        try:
            self.replicas = Replicas(
                args, launch, lambda replica, update: loop.call_soon_threadsafe(self._receive, replica, update)
            )
        except BaseException:
            self.recorder.close()
            raise
        self.controls = ControlCalls(self.replicas, loop)
        self.placement = PlacementManager(args, self.replicas)
        self._deferred_replies = DeferredReplies(self.replicas.broadcast)

    @property
    def is_idle(self) -> bool:
        return not self._unsent and not self._sent

    def is_live(self, rid: str) -> bool:
        return rid in self.ids

    def find(self, serial: int) -> tuple[Generation, Sample] | None:
        return self._sent.get(serial)

    def unsent(self) -> list[tuple[Generation, Sample]]:
        """Returns the samples that have not reached an engine, oldest first."""
        generations = sorted(self._unsent, key=lambda generation: generation.arrived_at)
        return [
            (each, sample)
            for each in generations
            for sample in each.samples
            if not (sample.request or sample.finish_info)
        ]

    def open(self, generation: Generation, adapters: list[LoadedAdapter | None]) -> None:
        """Registers a call, so that aborts reach it and adapter unloads wait for it. `adapters` is by prompt."""
        self.ids.claim(generation.names)
        for sample in generation.samples if any(adapters) else ():
            sample.set_adapter(adapters[sample.prompt_index])
        self._unsent.add(generation)
        if len(generation.samples) > _REQUESTS_PER_MESSAGE:
            self._large_calls[generation] = set()
        generation.priority = self.priorities.resolve(None)

    def discard(self, generation: Generation) -> None:
        """Forgets a call that has finished, or that turned out to be invalid."""
        self._unsent.discard(generation)
        self._large_calls.pop(generation, None)
        self.ids.release(generation.names)
        if generation.on_discard:
            generation.on_discard()
        # Finished samples have released their adapters already.
        for sample in () if generation.finished else generation.samples:
            sample.set_adapter(None)

    async def send(self, generation: Generation, prompts: list[ProcessedPrompt], priority: int | None) -> None:
        """Sends the samples in slices. Stops early if one is refused, and the caller must then withdraw the rest."""
        # Resolved only now, so that an invalid call uses up no metric label.
        generation.priority = self.priorities.resolve(priority)
        for rid in self.ids.take_early_aborts(generation.names):
            self._abort_unsent(generation, AbortReq(rid), generation.samples)
        seeds = array("q", (self._seeds.getrandbits(63) for _ in prompts))
        step = _requests_per_message(prompts, len(generation.samples))
        for start in range(0, len(generation.samples), step):
            if start:
                await self._pause_between_slices()
            if generation.failure or generation.finished:
                return
            requests: defaultdict[Replica, list[GenerateReq]] = defaultdict(list)
            part = generation.samples[start : start + step]
            for abort in list(self._large_calls.get(generation, ())):
                self._abort_unsent(generation, abort, part)
            for sample in part:
                if sample.finish_info is None:
                    replica, index = self.placement.replica_for(sample, generation.samples), sample.prompt_index
                    replica.num_unfinished += 1
                    requests[replica].append(self._make_request(generation, sample, prompts[index], seeds[index]))
            for replica, batch in requests.items():
                replica.engine.send(SubmitReq(batch))
        self._unsent.discard(generation)

    def abort(self, abort: AbortReq) -> None:
        if not abort.abort_all and not abort.prefix:
            self.ids.note_abort(abort.rid)
        # Large calls are aborted in slices, except by `abort_all`, which a flush or a weight update may follow at once.
        for generation in () if abort.abort_all or abort.prefix else self._large_calls:
            if _matches_many(abort.rid, generation):
                self._abort_call(generation, abort)
                return
        for generation in list(self._unsent):
            self._abort_unsent(generation, abort, generation.samples)
        self.replicas.broadcast(abort)

    def withdraw(self, generation: Generation) -> None:
        """Aborts a call whose reader has left. The engine's final outputs still arrive, and are counted."""
        self._abort_call(generation, AbortReq(generation.names[0], reason=ABANDONED))

    def _abort_call(self, generation: Generation, abort: AbortReq) -> None:
        if generation in self._large_calls:
            if abort in self._large_calls[generation]:
                return
            self._large_calls[generation].add(abort)
            task = self.loop.create_task(self._abort_in_slices(generation, abort))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            return
        if generation in self._unsent:
            self._abort_unsent(generation, abort, generation.samples)
        self.replicas.broadcast(abort)

    async def _abort_in_slices(self, generation: Generation, abort: AbortReq) -> None:
        """Aborting thousands of requests at once would hold the engine's lock, and the event loop, for seconds."""
        step = _ABORTED_PER_MESSAGE
        for start in range(0, len(generation.samples), step):
            if (
                generation not in self._large_calls
            ):  # it finished or was invalid, and another call may have its id by now
                return
            part = generation.samples[start : start + step]
            if any(sample.request and abort.matches(sample.rid, sample.parents) for sample in part):
                self.replicas.broadcast(replace(abort, limit=step))
            self._abort_unsent(generation, abort, part)
            await self._pause_between_slices()
        if generation in self._large_calls:
            self.replicas.broadcast(abort)

    async def _pause_between_slices(self) -> None:
        """Lets other streams run. A token takes several iterations of the event loop to reach its socket."""
        async with self._pausing:  # one large call pauses at a time, or each would work during the other's pause
            await asyncio.sleep(0)  # the engine's reply to the slice is applied here
            await asyncio.sleep(_PAUSE_SECONDS)

    def _make_request(
        self, generation: Generation, sample: Sample, prompt: ProcessedPrompt, default_seed: int
    ) -> GenerateReq:
        sampling = sample.sampling
        seed = default_seed if sampling.seed is None else sampling.seed
        sample.plan, adapter = prompt.answer, sample.adapter
        bootstrap, logprobs = sample.bootstrap, prompt.logprobs
        if bootstrap and logprobs and self._is_decode_worker:  # the gateway adds the prefill worker's prompt logprobs
            logprobs = replace(logprobs, prompt_start=None)
        sample.request = GenerateReq(
            serial=next(self._serials),
            rid=sample.rid,
            parents=sample.parents,
            prompt=prompt.ids,
            sampler=replace(sampling.sampler, seed=seed, sample_index=sample.sample_index),
            stop=prompt.stop,
            logprobs=logprobs,
            stream_interval=_report_interval(generation, sample, prompt),
            cache_namespace=adapter.namespace(prompt.cache_namespace) if adapter else prompt.cache_namespace,
            grammar=prompt.answer.grammar,
            priority=generation.priority.rank,
            priority_label=generation.priority.label,
            pin=generation.pin,
            withhold=generation.defer is not None,
            token_types=prompt.token_types,
            adapter=adapter.slot if adapter else 0,
            bootstrap=bootstrap,
            mm_items=prompt.mm_items,
            link=sample.link,
        )
        self._sent[sample.request.serial] = (generation, sample)
        self.recorder.received(generation, sample)
        return sample.request

    def _abort_unsent(self, generation: Generation, abort: AbortReq, samples: list[Sample]) -> None:
        now, version = time.monotonic(), self.replicas.weight_version
        finish_info = FinishInfo(abort.reason, [WeightSpan(version, 0, 0)], Timings(0.0, 0.0, 0.0))
        output = RequestOutput(
            serial=-1, tokens=[], weight_version=version, cached_tokens=0, num_retractions=0, finish_info=finish_info
        )
        for sample in samples:
            if sample.request is None and sample.finish_info is None and abort.matches(sample.rid, sample.parents):
                self.placement.abort_peer(sample.dp_rank, sample.bootstrap, abort.reason)
                self._add(generation, sample, output, now)

    def _receive(self, replica: Replica, update: EngineUpdate) -> None:
        self._backlog.append(self._apply(replica, update))
        if len(self._backlog) == 1:
            self._drain_backlog()

    def _drain_backlog(self) -> None:
        """Applies updates in order. A huge one, as after `abort_all`, yields to the event loop between slices."""
        try:
            while self._backlog and not next(self._backlog[0], False):
                self._backlog.popleft()
        finally:  # an update that raised is exhausted, so the next round skips it
            if self._backlog:
                self.loop.call_soon(self._drain_backlog)

    def _apply(self, replica: Replica, update: EngineUpdate) -> Iterator[bool]:
        """Applies one update, and yields True between its slices."""
        now = time.monotonic()
        for serial in update.accepted:
            generation, sample = self._sent[serial]
            # A gateway stops waiting for the prefill worker only if the decode request fails before its stream starts.
            if not (self._is_decode_worker and sample.bootstrap):
                generation.accept(sample)
        for count, output in enumerate(update.outputs, 1):
            if count % _OUTPUTS_PER_SLICE == 0:
                yield True
            generation, sample = (
                self._sent[output.serial] if output.finish_info is None else self._sent.pop(output.serial)
            )
            replica.num_unfinished -= output.finish_info is not None
            self._add(generation, sample, output, now)
        if update.kv_events and self.on_kv_events:
            self.on_kv_events(update.kv_events)
        for reply in update.replies:
            self.controls.answer(replica, reply)

    def _add(self, generation: Generation, sample: Sample, output: RequestOutput, now: float) -> None:
        if output.tokens:
            self.stats.count_tokens(generation, sample, len(output.tokens), now)
        num_logprobs = generation.num_logprobs
        generation.add(sample, output, now)
        if num_logprobs <= MAX_CALL_LOGPROBS < generation.num_logprobs:
            self._abort_call(generation, AbortReq(generation.names[0], reason=TOO_MANY_LOGPROBS))
        elif self._exceeds_budget(generation):
            generation.release()  # it is being aborted, so no other call should be refused for its memory
            full = Aborted(full_message(self.budget.limit), 503)
            self._abort_call(generation, AbortReq(generation.names[0], reason=full))
        if output.withheld is not None and (defer := generation.defer):
            self._deferred_replies.start(output.serial, lambda: defer(generation, sample.preview(generation.tokenizer)))
        if output.finish_info is not None:
            sample.set_adapter(None)
            self._deferred_replies.end(output.serial)
            self.stats.count_finished(generation, sample, output.finish_info)
            self.recorder.ended(generation, sample, output.finish_info)
            # Only the recorder reads the timeline, which is large.
            sample.finish_info = replace(output.finish_info, timeline=_NO_TIMELINE)
            if generation.finished:
                self.discard(generation)

    def _exceeds_budget(self, generation: Generation) -> bool:
        """Whether the memory budget is exceeded, and this call's output is a significant part of the cause."""
        budget = self.budget
        is_cause = budget.used > budget.limit and generation.output_bytes > budget.limit // 64
        return is_cause and generation.reservation is not None and not generation.finished


def _matches_many(rid: str, large: Generation) -> bool:
    """Whether `rid` matches more of the call's samples than fit in one message."""
    n = large.samples[0].sampling.n
    if n <= _REQUESTS_PER_MESSAGE:
        return rid == large.names[0]
    return any(rid in first.parents for first in large.samples[::n])


def _requests_per_message(prompts: list[ProcessedPrompt], num_samples: int) -> int:
    longest = max((len(prompt.ids) for prompt in prompts), default=1)
    with_images = (prompt.mm_items for prompt in prompts if prompt.mm_items)
    max_pixel_bytes = max((sum(len(each.pixels) for each in mm_items) for mm_items in with_images), default=0)
    max_prompts = max(1, min(_TOKENS_PER_MESSAGE // longest, _PIXEL_BYTES_PER_MESSAGE // (max_pixel_bytes or 1)))
    # A prompt's samples share its tokens and its pixels.
    return min(_REQUESTS_PER_MESSAGE, max_prompts * num_samples // max(len(prompts), 1))


def _report_interval(generation: Generation, sample: Sample, prompt: ProcessedPrompt) -> int | None:
    """Returns the tokens between the engine's outputs, or None for only the first token and the last.

    Logprobs are reported periodically even without streaming, so that their limit can be enforced.
    """
    if generation.stream:
        return sample.sampling.stream_interval
    return _LOGPROB_REPORT_INTERVAL if prompt.logprobs else None
