"""Keeps the promise of one answer each, even if the engine dies."""

import threading

from msgspec import structs

from headrace.core.messages import (
    Aborted,
    ControlCall,
    ControlReply,
    Ending,
    Message,
    Output,
    SubmitReq,
    Timings,
    Update,
    WeightSpan,
)
from headrace.core.snapshot import ListStats, Snapshot
from headrace.engine.handle import Deliver


class Ledger:
    """Stands between an engine and its service, and knows only which answers are still owed."""

    def __init__(self, deliver: Deliver) -> None:
        self.failure: Aborted | None = None
        self._deliver = deliver
        self._lock = threading.Lock()
        self._tokens_sent: dict[int, int] = {}  # for each unanswered request
        self._calls: set[int] = set()
        self._snapshot: Snapshot | None = None

    def enter(self, message: Message) -> bool:
        """Note what `message` is owed. False if the engine is gone, and it has been answered here."""
        with self._lock:
            if isinstance(message, SubmitReq):
                self._tokens_sent.update((req.serial, 0) for req in message.requests)
            elif isinstance(message, ControlCall):
                self._calls.add(message.call)
            if self.failure:
                self._answer_all(self.failure)
            return self.failure is None

    def deliver(self, update: Update) -> None:
        with self._lock:
            if self.failure:
                return
            self._snapshot = update.snapshot
            for output in update.outputs:
                if output.ending:
                    del self._tokens_sent[output.serial]
                else:
                    self._tokens_sent[output.serial] += len(output.tokens)
            for reply in update.replies:
                self._calls.remove(reply.call)
            self._deliver(update)

    def fail(self, reason: Aborted) -> None:
        """Answer all that is owed, now and from now on. The first reason stands."""
        with self._lock:
            self.failure = self.failure or reason
            self._answer_all(self.failure)

    def _answer_all(self, reason: Aborted) -> None:
        if self._snapshot is None:
            return
        lists = dict.fromkeys(self._snapshot.lists, ListStats())
        snapshot = structs.replace(self._snapshot, lists=lists, tokens_per_second=0.0, step_started_at=None)
        version = snapshot.weight_version
        outputs = [
            Output(serial, [], version, 0, 0, ending=Ending(reason, [WeightSpan(version, 0, sent)], Timings(0, 0, 0)))
            for serial, sent in self._tokens_sent.items()
        ]
        replies = [ControlReply(call, False, reason.message) for call in self._calls]
        self._tokens_sent.clear()
        self._calls.clear()
        self._deliver(Update(snapshot, [], outputs, replies))
