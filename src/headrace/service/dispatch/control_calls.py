"""Control calls. Each goes to every replica, and gets one reply for them all."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from headrace.core.messages import CommitReq, ContinueReq, ControlCall, ControlReply, EndTraceReq, PauseReq, TraceReq
from headrace.core.weight_messages import ReadWeightReq, ReleaseMemoryReq, ResumeMemoryReq
from headrace.service.dispatch.replicas import Replica, Replicas

logger = logging.getLogger(__name__)

Reply = asyncio.Future[ControlReply]


class ControlCalls:
    """A call takes effect whether or not its reply is awaited. Every replica gets the calls in the same order."""

    def __init__(self, replicas: Replicas, loop: asyncio.AbstractEventLoop) -> None:
        self._replicas = replicas
        self._loop = loop
        self._numbers = itertools.count()
        self._waiting: dict[tuple[Replica, int], Reply] = {}
        self._pause_asked = False

    def ask(self, make_call: Callable[[int], ControlCall]) -> Reply:
        """Send the call made from a fresh number."""
        return self.ask_each(lambda number, _: make_call(number))

    def ask_each(self, make_call: Callable[[int, int], ControlCall]) -> Reply:
        """As `ask`, for a call that is made from the replica's rank too."""
        number = next(self._numbers)
        calls = [make_call(number, replica.rank) for replica in self._replicas]
        news = self._news(calls[0])
        replies = list(map(self._send, self._replicas, calls))
        reply = replies[0] if len(replies) == 1 else self._loop.create_task(self._all(calls[0], replies))
        if news:
            reply.add_done_callback(partial(_log_success, news))
        return asyncio.shield(reply)

    def ask_apart(self, make_call: Callable[[int], ControlCall]) -> list[Reply]:
        """For a call that changes nothing: each replica's own reply, so that a silent one hides no other's."""
        call = make_call(next(self._numbers))
        return [self._send(replica, call) for replica in self._replicas]

    def answer(self, replica: Replica, reply: ControlReply) -> None:
        if waiter := self._waiting.pop((replica, reply.call), None):
            waiter.set_result(reply)

    def abandon(self, message: str) -> None:
        """Answer the calls that still wait. Some wait for a trainer, which may never come."""
        for replica, number in list(self._waiting):
            self.answer(replica, ControlReply(number, False, message))

    def _news(self, call: ControlCall) -> str | None:
        """The log's line for a call that stops or restarts generation."""
        match call:
            case PauseReq():
                self._pause_asked = True
                return f"Generation is paused, in mode {call.mode}"
            case ContinueReq() if self._pause_asked:  # Every drain sends one, whether or not there is a pause.
                self._pause_asked = False
                return "Generation continues"
            case ReleaseMemoryReq():
                return f"Released the memory of {', '.join(sorted(call.tags))}"
            case ResumeMemoryReq():
                return f"Resumed the memory of {', '.join(sorted(call.tags))}"
        return None

    def _send(self, replica: Replica, call: ControlCall) -> Reply:
        reply = self._waiting[replica, call.call] = self._loop.create_future()
        replica.engine.send(call)
        return reply

    async def _all(self, call: ControlCall, pending: list[Reply]) -> ControlReply:
        if isinstance(call, TraceReq):  # an idle replica would never reach its count of steps
            await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            self.ask(EndTraceReq)
        replies = await self._commit(await asyncio.gather(*pending))
        if failure := self._failure(replies):
            return failure
        documents = [reply.document for reply in replies]
        if isinstance(call, TraceReq):
            return replace(replies[0], document=await asyncio.to_thread(_one_trace, documents))
        if isinstance(call, ReadWeightReq):
            return replace(replies[0], document=b"[%b]" % b",".join(documents))
        return replies[0]

    async def _commit(self, replies: list[ControlReply]) -> list[ControlReply]:
        """Those that have staged a change make it, unless any replica has failed."""
        failure = self._failure(replies)
        verdict = CommitReq(replies[0].call, failure.message if failure else None)
        staged = [replica for replica in self._replicas if replies[replica.rank].staged]
        outcomes = await asyncio.gather(*(self._send(replica, verdict) for replica in staged))
        if not failure:
            for replica, outcome in zip(staged, outcomes, strict=True):
                replies[replica.rank] = outcome
        return replies

    def _failure(self, replies: list[ControlReply]) -> ControlReply | None:
        """It names a replica only where they differ."""
        for replica, reply in zip(self._replicas, replies, strict=True):
            if not reply.success:
                shared = all(other == reply for other in replies)
                return reply if shared else replace(reply, message=self._replicas.blame(replica, reply.message))
        return None


def _log_success(news: str, reply: Reply) -> None:
    if not reply.cancelled() and reply.result().success:
        logger.info(news)


def _one_trace(documents: list[bytes]) -> bytes:
    """Each replica is a process of the trace. They share one clock."""
    traces: list[Any] = list(map(msgspec.json.decode, documents))
    events = [event | {"pid": rank} for rank, trace in enumerate(traces) for event in trace["traceEvents"]]
    return msgspec.json.encode({"traceEvents": events})
