"""Carries messages between one engine and the calls that wait on it."""

import asyncio
import itertools
import random
import time
from collections.abc import Callable

from msgspec.structs import replace

from headrace.core.config import ServerArgs
from headrace.core.messages import (
    AbortReq,
    ControlReply,
    Ending,
    GenerateReq,
    Message,
    Output,
    SubmitReq,
    Timings,
    Update,
    WeightSpan,
)
from headrace.core.snapshot import Snapshot
from headrace.engine.handle import Deliver, EngineHandle
from headrace.service.generation import Choice, Generation
from headrace.service.ids import IdRegistry
from headrace.service.prompts import ReadyPrompt
from headrace.service.stats import RequestStats

Launch = Callable[[ServerArgs, Deliver], EngineHandle]


class Dispatcher:
    """A choice is either unsent, and ends here if it is aborted, or sent, and ends when the engine says so."""

    snapshot: Snapshot  # set by the engine's first update, during its launch

    def __init__(self, args: ServerArgs, loop: asyncio.AbstractEventLoop, launch: Launch) -> None:
        self.stats = RequestStats()
        self._loop = loop
        self._ids = IdRegistry()
        self._serials = itertools.count()
        self._seeds = random.Random(args.random_seed)
        self._unsent: set[Generation] = set()
        self._sent: dict[int, tuple[Generation, Choice]] = {}
        self._controls: dict[int, asyncio.Future[ControlReply]] = {}
        self.engine = launch(args, self._deliver)

    def open(self, generation: Generation) -> None:
        """From here on, aborts reach it."""
        self._ids.claim(generation.names)
        self._unsent.add(generation)

    def discard(self, generation: Generation) -> None:
        """Forget a call that turned out to be invalid."""
        self._unsent.remove(generation)
        self._ids.release(generation.names)

    def send(self, generation: Generation, prompts: list[ReadyPrompt]) -> None:
        for rid in self._ids.take_early_aborts(generation.names):
            self._abort_unsent(generation, AbortReq(rid))
        self._unsent.discard(generation)
        seeds = [self._seeds.getrandbits(63) for _ in prompts]
        requests = []
        for choice in generation.choices:
            if choice.ending is None:
                index = choice.prompt_index
                choice.request = self._request(choice, prompts[index], seeds[index], generation.stream)
                self._sent[choice.request.serial] = (generation, choice)
                requests.append(choice.request)
        if requests:
            self.engine.send(SubmitReq(requests))

    def abort(self, abort: AbortReq) -> None:
        if not abort.abort_all and not abort.prefix:
            self._ids.note_abort(abort.rid)
        for generation in list(self._unsent):
            self._abort_unsent(generation, abort)
        self.engine.send(abort)

    def withdraw(self, generation: Generation) -> None:
        """Its reader has left. The engine's endings still come, and are counted."""
        abort = AbortReq(generation.names[0])
        if generation in self._unsent:
            self._abort_unsent(generation, abort)
        else:
            self.engine.send(abort)

    async def control(self, make_message: Callable[[int], Message]) -> ControlReply:
        """Send the message made from a fresh call number, and wait for its reply."""
        call = next(self._serials)
        self._controls[call] = self._loop.create_future()
        self.engine.send(make_message(call))
        return await asyncio.shield(self._controls[call])

    def _request(self, choice: Choice, prompt: ReadyPrompt, spare_seed: int, stream: bool) -> GenerateReq:
        sampling = choice.sampling
        seed = spare_seed if sampling.seed is None else sampling.seed
        return GenerateReq(
            serial=next(self._serials),
            rid=choice.rid,
            parents=choice.parents,
            prompt=prompt.ids,
            sampler=replace(sampling.sampler, seed=seed, choice=choice.sample_index),
            stop=prompt.stop,
            logprobs=prompt.logprobs,
            stream_interval=sampling.stream_interval if stream else None,
            cache_namespace=prompt.cache_namespace,
        )

    def _abort_unsent(self, generation: Generation, abort: AbortReq) -> None:
        now, version = time.monotonic(), self.snapshot.weight_version
        ending = Ending(abort.reason, [WeightSpan(version, 0, 0)], Timings(0.0, 0.0, 0.0))
        output = Output(serial=-1, tokens=[], weight_version=version, cached_tokens=0, num_retractions=0, ending=ending)
        for choice in generation.choices:
            if choice.ending is None and abort.matches(choice.rid, choice.parents):
                self._add(generation, choice, output, now)

    def _deliver(self, update: Update) -> None:
        """Runs on the engine's thread. Most steps of a request that is not streamed wake nobody."""
        self.snapshot = update.snapshot
        if update.outputs or update.accepted or update.replies:
            self._loop.call_soon_threadsafe(self._apply, update)

    def _apply(self, update: Update) -> None:
        now = time.monotonic()
        for serial in update.accepted:
            generation, choice = self._sent[serial]
            generation.accept(choice)
        for output in update.outputs:
            generation, choice = self._sent[output.serial] if output.ending is None else self._sent.pop(output.serial)
            self._add(generation, choice, output, now)
        for reply in update.replies:
            self._controls.pop(reply.call).set_result(reply)

    def _add(self, generation: Generation, choice: Choice, output: Output, now: float) -> None:
        if output.tokens:
            self.stats.count_tokens(generation, choice, len(output.tokens), now)
        generation.add(choice, output, now)
        if output.ending is not None:
            self.stats.count_ending(generation, choice, output.ending)
            if generation.finished:
                self._unsent.discard(generation)
                self._ids.release(generation.names)
