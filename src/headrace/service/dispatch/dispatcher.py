"""Carries messages between the engines and the calls that wait on them."""

import asyncio
import itertools
import random
import time
from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Final

from msgspec.structs import replace

from headrace.config.server_args import ServerArgs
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
from headrace.service.dispatch.placement import Placer
from headrace.service.dispatch.replicas import Launch, Replica, Replicas
from headrace.service.inputs.input_processor import ProcessedPrompt
from headrace.service.outputs.deferrals import Deferrals
from headrace.service.outputs.generation import Generation
from headrace.service.outputs.sample import Sample
from headrace.service.protocol.adapter import LoadedAdapter
from headrace.service.protocol.limits import MAX_CALL_LOGPROBS
from headrace.service.protocol.priorities import Priorities
from headrace.service.resources.memory_budget import MemoryBudget, default_limit, full_message
from headrace.service.telemetry.journal import Journal
from headrace.service.telemetry.stats import RequestStats

# The engine is locked while it takes a message, so a large call goes in several.
_REQUESTS_PER_MESSAGE: Final = 256
_ABORTED_PER_MESSAGE: Final = 64  # ending a request costs several times more than queueing it
_TOKENS_PER_MESSAGE: Final = 1 << 18
_PIXEL_BYTES_PER_MESSAGE: Final = 32 << 20
_SCORED_TOKENS_PER_REPORT: Final = 64
_OUTPUTS_PER_SLICE: Final = 1024  # more than a step or a slice of an abort gives
_PAUSE_SECONDS: Final = 0.002
_NO_PATH: Final[list[TimelineEntry]] = []

TOO_MANY_SCORES: Final = Aborted(f"The output's logprobs have passed the limit of {MAX_CALL_LOGPROBS}.", 400)


class Dispatcher:
    """A choice is either unsent, and ends here if it is aborted, or sent, and ends when the engine says so."""

    def __init__(self, args: ServerArgs, loop: asyncio.AbstractEventLoop, launch: Launch) -> None:
        self.loop = loop
        self.priorities = Priorities(args)
        self.stats = RequestStats(self.priorities.labels)
        self.journal = Journal(args)
        self.on_kv_events: Callable[[list[KvEvent]], None] | None = None
        self.ids = IdRegistry()
        self.budget = MemoryBudget(args.max_request_memory or default_limit(host_memory(args)))
        # Live calls that are too large to abort in one go, each with the aborts that have named it.
        self._large: dict[Generation, set[AbortReq]] = {}
        self._pausing = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self._backlog: deque[Iterator[bool]] = deque()  # updates from the engines that are not yet fully applied
        self._serials = itertools.count()
        self._seeds = random.Random(args.random_seed)
        self._unsent: set[Generation] = set()  # those with any choice still to send
        self._sent: dict[int, tuple[Generation, Sample]] = {}
        self._decodes = args.disaggregation_mode == "decode"
        try:
            self.replicas = Replicas(
                args, launch, lambda replica, update: loop.call_soon_threadsafe(self._receive, replica, update)
            )
        except BaseException:
            self.journal.close()
            raise
        self.controls = ControlCalls(self.replicas, loop)
        self.placer = Placer(args, self.replicas)
        self._deferrals = Deferrals(self.replicas.tell_all)

    @property
    def is_idle(self) -> bool:
        return not self._unsent and not self._sent

    def is_live(self, rid: str) -> bool:
        return rid in self.ids

    def find(self, serial: int) -> tuple[Generation, Sample] | None:
        return self._sent.get(serial)

    def unsent(self) -> list[tuple[Generation, Sample]]:
        """Oldest first."""
        generations = sorted(self._unsent, key=lambda generation: generation.arrived_at)
        return [
            (each, choice) for each in generations for choice in each.choices if not (choice.request or choice.ending)
        ]

    def open(self, generation: Generation, adapters: list[LoadedAdapter | None]) -> None:
        """From here on, aborts reach it, and an unload waits for it. Each prompt has its own adapter."""
        self.ids.claim(generation.names)
        for choice in generation.choices if any(adapters) else ():
            choice.hold(adapters[choice.prompt_index])
        self._unsent.add(generation)
        if len(generation.choices) > _REQUESTS_PER_MESSAGE:
            self._large[generation] = set()
        generation.priority = self.priorities.resolve(None)

    def discard(self, generation: Generation) -> None:
        """Forget a call that has ended, or that turned out to be invalid."""
        self._unsent.discard(generation)
        self._large.pop(generation, None)
        self.ids.release(generation.names)
        if generation.on_discard:
            generation.on_discard()
        for choice in () if generation.finished else generation.choices:  # one that has ended has let go already
            choice.hold(None)

    async def send(self, generation: Generation, prompts: list[ProcessedPrompt], priority: int | None) -> None:
        """Stops early if a choice is refused, and the caller must then withdraw the rest."""
        generation.priority = self.priorities.resolve(priority)  # only now, so that no invalid call takes a label
        for rid in self.ids.take_early_aborts(generation.names):
            self._abort_unsent(generation, AbortReq(rid), generation.choices)
        seeds = array("q", (self._seeds.getrandbits(63) for _ in prompts))
        step = _requests_per_message(prompts, len(generation.choices))
        for start in range(0, len(generation.choices), step):
            if start:
                await self._pause_between_slices()
            if generation.failure or generation.finished:
                return
            requests: defaultdict[Replica, list[GenerateReq]] = defaultdict(list)
            part = generation.choices[start : start + step]
            for abort in list(self._large.get(generation, ())):
                self._abort_unsent(generation, abort, part)
            for choice in part:
                if choice.ending is None:
                    replica, index = self.placer.replica_for(choice, generation.choices), choice.prompt_index
                    replica.unanswered += 1
                    requests[replica].append(self._enter(generation, choice, prompts[index], seeds[index]))
            for replica, share in requests.items():
                replica.engine.send(SubmitReq(share))
        self._unsent.discard(generation)

    def abort(self, abort: AbortReq) -> None:
        if not abort.abort_all and not abort.prefix:
            self.ids.note_abort(abort.rid)
        # Only an abort of everything acts at once on a large call, because a flush or an update may follow it.
        for generation in () if abort.abort_all or abort.prefix else self._large:
            if _names_many(abort.rid, generation):
                self._abort_call(generation, abort)
                return
        for generation in list(self._unsent):
            self._abort_unsent(generation, abort, generation.choices)
        self.replicas.tell_all(abort)

    def withdraw(self, generation: Generation) -> None:
        """Its reader has left. The engine's endings still come, and are counted."""
        self._abort_call(generation, AbortReq(generation.names[0], reason=ABANDONED))

    def _abort_call(self, generation: Generation, abort: AbortReq) -> None:
        if generation in self._large:
            if abort in self._large[generation]:
                return
            self._large[generation].add(abort)
            task = self.loop.create_task(self._abort_in_slices(generation, abort))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            return
        if generation in self._unsent:
            self._abort_unsent(generation, abort, generation.choices)
        self.replicas.tell_all(abort)

    async def _abort_in_slices(self, generation: Generation, abort: AbortReq) -> None:
        """Ending thousands of requests at once would hold the engine's lock, and this loop, for seconds."""
        step = _ABORTED_PER_MESSAGE
        for start in range(0, len(generation.choices), step):
            if generation not in self._large:  # It has ended or was invalid, and its id may be another call's by now.
                return
            part = generation.choices[start : start + step]
            if any(choice.request and abort.matches(choice.rid, choice.parents) for choice in part):
                self.replicas.tell_all(replace(abort, most=step))
            self._abort_unsent(generation, abort, part)
            await self._pause_between_slices()
        if generation in self._large:
            self.replicas.tell_all(abort)

    async def _pause_between_slices(self) -> None:
        """A token takes several turns of the event loop to reach its socket, so one turn is too short a pause."""
        async with self._pausing:  # large calls pause one after another, or each would fill the other's pause
            await asyncio.sleep(0)  # the engine's answer to the slice is applied here
            await asyncio.sleep(_PAUSE_SECONDS)

    def _enter(self, generation: Generation, choice: Sample, prompt: ProcessedPrompt, spare_seed: int) -> GenerateReq:
        sampling = choice.sampling
        seed = spare_seed if sampling.seed is None else sampling.seed
        choice.plan, adapter = prompt.answer, choice.adapter
        bootstrap, logprobs = choice.bootstrap, prompt.logprobs
        if bootstrap and logprobs and self._decodes:  # the gateway adds the prefill worker's
            logprobs = replace(logprobs, prompt_start=None)
        choice.request = GenerateReq(
            serial=next(self._serials),
            rid=choice.rid,
            parents=choice.parents,
            prompt=prompt.ids,
            sampler=replace(sampling.sampler, seed=seed, choice=choice.sample_index),
            stop=prompt.stop,
            logprobs=logprobs,
            stream_interval=_report_interval(generation, choice, prompt),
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
            link=choice.link,
        )
        self._sent[choice.request.serial] = (generation, choice)
        self.journal.received(generation, choice)
        return choice.request

    def _abort_unsent(self, generation: Generation, abort: AbortReq, choices: list[Sample]) -> None:
        now, version = time.monotonic(), self.replicas.weight_version
        ending = FinishInfo(abort.reason, [WeightSpan(version, 0, 0)], Timings(0.0, 0.0, 0.0))
        output = RequestOutput(
            serial=-1, tokens=[], weight_version=version, cached_tokens=0, num_retractions=0, ending=ending
        )
        for choice in choices:
            if choice.request is None and choice.ending is None and abort.matches(choice.rid, choice.parents):
                self.placer.end_twin(choice.dp_rank, choice.bootstrap, abort.reason)
                self._add(generation, choice, output, now)

    def _receive(self, replica: Replica, update: EngineUpdate) -> None:
        self._backlog.append(self._apply(replica, update))
        if len(self._backlog) == 1:
            self._work_off_backlog()

    def _work_off_backlog(self) -> None:
        """Updates apply in order. A huge one, as after an abort of everything, lets the loop run between slices."""
        try:
            while self._backlog and not next(self._backlog[0], False):
                self._backlog.popleft()
        finally:  # An update that raised has ended too, so the next round passes it.
            if self._backlog:
                self.loop.call_soon(self._work_off_backlog)

    def _apply(self, replica: Replica, update: EngineUpdate) -> Iterator[bool]:
        """Yields True between slices."""
        now = time.monotonic()
        for serial in update.accepted:
            generation, choice = self._sent[serial]
            # A gateway stops waiting for a prefill worker only if its twin fails with a status, before any stream.
            if not (self._decodes and choice.bootstrap):
                generation.accept(choice)
        for count, output in enumerate(update.outputs, 1):
            if count % _OUTPUTS_PER_SLICE == 0:
                yield True
            generation, choice = self._sent[output.serial] if output.ending is None else self._sent.pop(output.serial)
            replica.unanswered -= output.ending is not None
            self._add(generation, choice, output, now)
        if update.kv_events and self.on_kv_events:
            self.on_kv_events(update.kv_events)
        for reply in update.replies:
            self.controls.answer(replica, reply)

    def _add(self, generation: Generation, choice: Sample, output: RequestOutput, now: float) -> None:
        if output.tokens:
            self.stats.count_tokens(generation, choice, len(output.tokens), now)
        scores = generation.scores
        generation.add(choice, output, now)
        if scores <= MAX_CALL_LOGPROBS < generation.scores:
            self._abort_call(generation, AbortReq(generation.names[0], reason=TOO_MANY_SCORES))
        elif self._overdraws(generation):
            generation.release()  # it is leaving, and nobody else should pay for it meanwhile
            full = Aborted(full_message(self.budget.limit), 503)
            self._abort_call(generation, AbortReq(generation.names[0], reason=full))
        if output.withheld is not None and (defer := generation.defer):
            self._deferrals.start(output.serial, lambda: defer(generation, choice.preview(generation.tokenizer)))
        if output.ending is not None:
            choice.hold(None)
            self._deferrals.end(output.serial)
            self.stats.count_ending(generation, choice, output.ending)
            self.journal.ended(generation, choice, output.ending)
            choice.ending = replace(output.ending, path=_NO_PATH)  # only the journal reads it, and it is large
            if generation.finished:
                self.discard(generation)

    def _overdraws(self, generation: Generation) -> bool:
        """Whether the budget is spent, and this call's growing output is a real part of the cause."""
        budget = self.budget
        is_cause = budget.used > budget.limit and generation.output_bytes > budget.limit // 64
        return is_cause and generation.reservation is not None and not generation.finished


def _names_many(rid: str, large: Generation) -> bool:
    """Whether `rid` stands for more of the call's samples than one message holds."""
    n = large.choices[0].sampling.n
    if n <= _REQUESTS_PER_MESSAGE:
        return rid == large.names[0]
    return any(rid in first.parents for first in large.choices[::n])


def _requests_per_message(prompts: list[ProcessedPrompt], samples: int) -> int:
    longest = max((len(prompt.ids) for prompt in prompts), default=1)
    with_images = (prompt.mm_items for prompt in prompts if prompt.mm_items)
    heaviest = max((sum(len(each.pixels) for each in mm_items) for mm_items in with_images), default=0)
    most_prompts = max(1, min(_TOKENS_PER_MESSAGE // longest, _PIXEL_BYTES_PER_MESSAGE // (heaviest or 1)))
    # A prompt's samples share its tokens and its pixels.
    return min(_REQUESTS_PER_MESSAGE, most_prompts * samples // max(len(prompts), 1))


def _report_interval(generation: Generation, choice: Sample, prompt: ProcessedPrompt) -> int | None:
    """Logprobs come in as they are made even without a stream, so that their limit can be held."""
    if generation.stream:
        return choice.sampling.stream_interval
    return _SCORED_TOKENS_PER_REPORT if prompt.logprobs else None
