"""Applies the engines' updates: hands each output to its call, counts it, and enforces the limits on output."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Final

from msgspec.structs import replace

from headrace.core.kv_events import KvEvent
from headrace.core.messages import Aborted, EngineUpdate, RequestOutput
from headrace.core.timeline import TimelineEntry
from headrace.service.dispatch.aborter import Aborter
from headrace.service.dispatch.control_calls import ControlCalls
from headrace.service.dispatch.registry import CallRegistry
from headrace.service.dispatch.replicas import Replica
from headrace.service.outputs.deferred_replies import DeferredReplies
from headrace.service.outputs.generation import Generation
from headrace.service.outputs.sample import Sample
from headrace.service.protocol.limits import MAX_CALL_LOGPROBS
from headrace.service.resources.memory_budget import MemoryBudget, full_message
from headrace.service.telemetry.recorder import RequestRecorder
from headrace.service.telemetry.stats import RequestStats

_OUTPUTS_PER_SLICE: Final = 1024  # This is more outputs than one step, or one slice of an abort, produces.
_NO_TIMELINE: Final[list[TimelineEntry]] = []

TOO_MANY_LOGPROBS: Final = Aborted(f"The output's logprobs have passed the limit of {MAX_CALL_LOGPROBS}.", 400)


class OutputRouter:
    """Applies each `EngineUpdate` on the event loop, in the order of arrival.

    It finds each output's sample by its serial number, and adds the output to the sample's `Generation`, which wakes
    the reader. It counts and records finished samples, and aborts a call whose output has grown too large. The update's
    control replies and KV events are passed on to their owners.
    """

    def __init__(
        self,
        calls: CallRegistry,
        aborter: Aborter,
        controls: ControlCalls,
        deferred_replies: DeferredReplies,
        budget: MemoryBudget,
        stats: RequestStats,
        recorder: RequestRecorder,
        on_kv_events: Callable[[list[KvEvent]], None],
        is_decode_worker: bool,
    ) -> None:
        self._calls = calls
        self._aborter = aborter
        self._controls = controls
        self._deferred_replies = deferred_replies
        self._budget = budget
        self._stats = stats
        self._recorder = recorder
        self._on_kv_events = on_kv_events
        self._is_decode_worker = is_decode_worker
        self._backlog: deque[Iterator[bool]] = deque()  # updates that are not yet fully applied

    def receive(self, replica: Replica, update: EngineUpdate) -> None:
        self._backlog.append(self._apply(replica, update))
        if len(self._backlog) == 1:
            self._drain_backlog()

    def add(self, generation: Generation, sample: Sample, output: RequestOutput, now: float) -> None:
        """Adds one output to its sample, and applies the call's output limits. A final output also ends the sample."""
        if output.tokens:
            self._stats.count_tokens(generation, sample, len(output.tokens), now)
        num_logprobs = generation.num_logprobs
        generation.add(sample, output, now)
        # Only the output that crosses the limit aborts the call.
        if num_logprobs <= MAX_CALL_LOGPROBS < generation.num_logprobs:
            self._aborter.abort_call(generation, TOO_MANY_LOGPROBS)
        elif self._exceeds_budget(generation):
            # Return the call's memory to the budget now, so that no other call is refused while the abort is on its
            # way.
            generation.release()
            self._aborter.abort_call(generation, Aborted(full_message(self._budget.limit), 503))
        # The sample is done, but the engine holds back its final output until the call's `defer` hook has run.
        if output.withheld is not None and (defer := generation.defer):
            self._deferred_replies.start(output.serial, lambda: defer(generation, sample.preview(generation.tokenizer)))
        if output.finish_info is not None:
            sample.release_adapter()
            self._deferred_replies.end(output.serial)
            self._stats.count_finished(generation, sample, output.finish_info)
            self._recorder.ended(generation, sample, output.finish_info)
            # Drop the timeline, which is large. Only the recorder needs it, and has just read it.
            sample.finish_info = replace(output.finish_info, timeline=_NO_TIMELINE)
            if generation.finished:
                self._calls.finish(generation)

    def _drain_backlog(self) -> None:
        """Applies updates in order. A huge one, as after `abort_all`, yields to the event loop between slices."""
        try:
            while self._backlog and not next(self._backlog[0], False):
                self._backlog.popleft()
        # If applying an update raised, its iterator is now exhausted, so the next call moves on to the following
        # update.
        finally:
            if self._backlog:
                asyncio.get_running_loop().call_soon(self._drain_backlog)

    def _apply(self, replica: Replica, update: EngineUpdate) -> Iterator[bool]:
        """Applies one update, and yields True between its slices."""
        now, sent = time.monotonic(), self._calls.sent
        for serial in update.accepted:
            generation, sample = sent[serial].generation, sent[serial].sample
            # On a decode worker, a request that has a peer on a prefill worker counts as accepted only when its first
            # output arrives. The reply stream therefore does not start before then. This matters because the gateway
            # stops waiting for the prefill worker only if the decode request fails before its stream starts.
            if not (self._is_decode_worker and sample.request and sample.request.bootstrap):
                generation.accept(sample)
        for count, output in enumerate(update.outputs, 1):
            if count % _OUTPUTS_PER_SLICE == 0:
                yield True
            found = sent[output.serial] if output.finish_info is None else sent.pop(output.serial)
            replica.num_unfinished -= output.finish_info is not None
            self.add(found.generation, found.sample, output, now)
        if update.kv_events:
            self._on_kv_events(update.kv_events)
        for reply in update.replies:
            self._controls.answer(replica, reply)

    def _exceeds_budget(self, generation: Generation) -> bool:
        """Returns whether the memory budget is exceeded, and this live call's output is over 1/64 of the budget."""
        budget = self._budget
        is_cause = budget.used > budget.limit and generation.output_bytes > budget.limit // 64
        return is_cause and generation.reservation is not None and not generation.finished
