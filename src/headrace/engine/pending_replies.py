"""Guarantees one final reply for every request and control call, even if the engine dies."""

import threading

from msgspec import structs

from headrace.core.messages import (
    Aborted,
    ControlCall,
    ControlReply,
    EngineUpdate,
    FinishInfo,
    Message,
    RequestOutput,
    SubmitReq,
    Timings,
    WeightSpan,
)
from headrace.core.snapshot import ListStats, Snapshot
from headrace.engine.handle import Deliver


class PendingReplies:
    """Sits between an engine and the service, and tracks which replies are still owed.

    Every message passes through `enter`, and every update through `deliver`. If the engine stops, `fail` sends the
    missing replies in its place, and any later update from the engine is dropped.
    """

    def __init__(self, deliver: Deliver) -> None:
        self.failure: Aborted | None = None
        self._deliver = deliver
        self._lock = threading.Lock()
        # The weight versions of each open request's output so far, by serial, or None before its first token.
        self._open_requests: dict[int, list[WeightSpan] | None] = {}
        self._open_calls: set[int] = set()
        self._snapshot: Snapshot | None = None

    def enter(self, message: Message) -> bool:
        """Records the replies that `message` is owed. If the engine has stopped, sends them and returns False."""
        with self._lock:
            if isinstance(message, SubmitReq):
                self._open_requests.update((req.serial, None) for req in message.requests)
            elif isinstance(message, ControlCall):
                self._open_calls.add(message.call)
            if self.failure:
                self._answer_all(self.failure)
            return self.failure is None

    def deliver(self, update: EngineUpdate) -> None:
        with self._lock:
            if self.failure:
                return
            self._snapshot = update.snapshot
            for output in update.outputs:
                if output.finish_info:
                    del self._open_requests[output.serial]
                elif output.tokens:
                    spans = self._open_requests[output.serial] = self._open_requests[output.serial] or []
                    _extend_spans(spans, output)
            for reply in update.replies:
                self._open_calls.remove(reply.call)
            self._deliver(update)

    def fail(self, reason: Aborted) -> None:
        """Fails every pending reply, and all future ones. If this is called again, the first `reason` stays."""
        with self._lock:
            self.failure = self.failure or reason
            self._answer_all(self.failure)

    def _answer_all(self, reason: Aborted) -> None:
        if self._snapshot is None:
            return
        lists = dict.fromkeys(self._snapshot.lists, ListStats())
        snapshot = structs.replace(self._snapshot, lists=lists, tokens_per_second=0.0, step_started_at=None)
        empty = [WeightSpan(snapshot.weight_version, 0, 0)]
        outputs = [_last_output(serial, spans or empty, reason) for serial, spans in self._open_requests.items()]
        replies = [ControlReply(call, False, reason.message) for call in self._open_calls]
        self._open_requests.clear()
        self._open_calls.clear()
        self._deliver(EngineUpdate(snapshot, [], outputs, replies))


def _extend_spans(spans: list[WeightSpan], output: RequestOutput) -> None:
    """Adds an output's tokens to the last span, or starts a new span if their weight version differs."""
    start = end = spans[-1].end if spans else 0
    if spans and spans[-1].version == output.weight_version:
        start = spans.pop().start
    spans.append(WeightSpan(output.weight_version, start, end + len(output.tokens)))


def _last_output(serial: int, spans: list[WeightSpan], reason: Aborted) -> RequestOutput:
    return RequestOutput(serial, [], spans[-1].version, 0, 0, finish_info=FinishInfo(reason, spans, Timings(0, 0, 0)))
