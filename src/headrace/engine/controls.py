"""Control calls that may have to wait for the scheduler to reach some state."""

from collections import deque
from collections.abc import Sequence
from typing import Protocol

import msgspec

from headrace.core.messages import (
    ABORTED_BY_PAUSE,
    AbortReq,
    ContinueReq,
    ControlCall,
    ControlReply,
    FlushReq,
    ListRequestsReq,
    PauseReq,
    WatchCacheReq,
)
from headrace.scheduler.outbox import Clock
from headrace.scheduler.request_listing import list_requests
from headrace.scheduler.scheduler import Scheduler


class ControlPlugin(Protocol):
    """A feature with control calls of its own. Both methods run under the scheduler's lock."""

    def handle(self, call: ControlCall) -> None:
        """Receives every control call that `Controls` does not answer itself, and must ignore other plugins' calls."""

    def take_replies(self) -> list[ControlReply]: ...


class Controls:
    """Handles pauses, flushes and queries, and passes other control calls to plugins.

    A pause must wait for the in-flight steps, and a flush for the scheduler to be idle. `add` therefore only records
    them, and the engine calls `advance` after every change to carry out those that are ready.
    """

    def __init__(self, scheduler: Scheduler, plugins: Sequence[ControlPlugin], clock: Clock) -> None:
        self._plugins = plugins
        self._scheduler = scheduler
        self._clock = clock
        self._pause_calls: deque[PauseReq | ContinueReq] = deque()
        self._flushes: list[tuple[float, FlushReq]] = []
        self._replies: list[ControlReply] = []

    @property
    def next_deadline(self) -> float | None:
        return min((deadline for deadline, _ in self._flushes), default=None)

    def add(self, call: ControlCall) -> None:
        match call:
            case FlushReq():
                self._flushes.append((self._clock() + call.timeout, call))
            case WatchCacheReq():
                self._scheduler.kv_cache.tree.watch(call.watch)
                self._replies.append(ControlReply(call.call, True, "Cache events switched."))
            case ListRequestsReq():
                listing = msgspec.msgpack.encode(list_requests(self._scheduler, call))
                self._replies.append(ControlReply(call.call, True, "Requests listed.", listing))
            case PauseReq() | ContinueReq():
                self._pause_calls.append(call)
                if isinstance(call, PauseReq) and call.mode == "abort":
                    self._scheduler.abort(AbortReq(abort_all=True, reason=ABORTED_BY_PAUSE))
            case _:
                for plugin in self._plugins:
                    plugin.handle(call)

    def advance(self) -> list[ControlReply]:
        """Carries out the calls that are ready, and returns the replies that are due."""
        while self._pause_calls and self._try_pause_call(self._pause_calls[0]):
            self._pause_calls.popleft()
        if self._flushes:
            self._flushes = [
                (deadline, call) for deadline, call in self._flushes if not self._try_flush(call, deadline)
            ]
        replies, self._replies = self._replies, []
        for plugin in self._plugins:
            replies += plugin.take_replies()
        return replies

    def _try_pause_call(self, call: PauseReq | ContinueReq) -> bool:
        """Pauses or continues the scheduler. Returns False if a pause still has to wait for an in-flight step."""
        self._scheduler.paused = isinstance(call, PauseReq)
        if isinstance(call, ContinueReq):
            self._replies.append(ControlReply(call.call, True, "Generation continued."))
            return True
        if self._scheduler.in_flight_steps:
            return False
        if call.mode == "retract":
            self._scheduler.retract_all()
        self._replies.append(ControlReply(call.call, True, "Generation paused."))
        return True

    def _try_flush(self, call: FlushReq, deadline: float) -> bool:
        """Flushes the prefix cache if the scheduler is idle. Returns whether the call has been answered."""
        if self._scheduler.is_idle():
            self._scheduler.flush()
            self._replies.append(ControlReply(call.call, True, "Cache flushed."))
        elif self._clock() >= deadline:
            self._replies.append(ControlReply(call.call, False, "Cache not flushed: requests are running or waiting."))
        else:
            return False
        return True
