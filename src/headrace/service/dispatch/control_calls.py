"""Broadcasts control calls to every replica, and merges their replies into one.

A control call is a message to an engine that gets exactly one reply, such as a pause or a cache flush. A replica is one
of the engines of `--dp-size`.
"""

import asyncio
import itertools
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from headrace.core.messages import (
    CommitReq,
    ContinueReq,
    ControlCall,
    ControlReply,
    PauseReq,
    StartProfileReq,
    StopProfileReq,
)
from headrace.core.weight_messages import ReadWeightReq, ReleaseMemoryReq, ResumeMemoryReq
from headrace.service.dispatch.replicas import Replica, Replicas

logger = logging.getLogger(__name__)

ReplyFuture = asyncio.Future[ControlReply]


class ControlCalls:
    """Sends control calls, and matches the engines' replies to them by call id.

    Every replica gets the control calls in the same order, and each takes effect whether or not its reply is awaited.

    With several replicas, a change that must apply to all of them or to none takes two phases. Each replica first
    prepares the change, and sends a reply that is marked `staged`. The replicas are then all told to commit the change,
    or to drop it if any replica failed.
    """

    def __init__(self, replicas: Replicas, loop: asyncio.AbstractEventLoop) -> None:
        self._replicas = replicas
        self._loop = loop
        self._call_ids = itertools.count()
        self._pending: dict[tuple[Replica, int], ReplyFuture] = {}
        self._pause_asked = False

    def ask(self, make_call: Callable[[int], ControlCall]) -> ReplyFuture:
        """Sends `make_call(call_id)` to every replica, with a new call id. Returns the merged reply."""
        return self.ask_each(lambda call_id, _: make_call(call_id))

    def ask_each(self, make_call: Callable[[int, int], ControlCall]) -> ReplyFuture:
        """Like `ask`, but `make_call` also receives the replica's rank."""
        call_id = next(self._call_ids)
        calls = [make_call(call_id, replica.rank) for replica in self._replicas]
        log_line = self._log_line(calls[0])
        replies = list(map(self._send, self._replicas, calls))
        reply = replies[0] if len(replies) == 1 else self._loop.create_task(self._merge_replies(calls[0], replies))
        if log_line:
            reply.add_done_callback(partial(_log_success, log_line))
        return asyncio.shield(reply)

    def ask_separately(self, make_call: Callable[[int], ControlCall]) -> list[ReplyFuture]:
        """Sends a read-only control call to every replica, and returns a separate future for each reply.

        A replica that is stuck therefore does not delay the replies of the others.
        """
        call = make_call(next(self._call_ids))
        return [self._send(replica, call) for replica in self._replicas]

    def answer(self, replica: Replica, reply: ControlReply) -> None:
        if waiter := self._pending.pop((replica, reply.call), None):
            waiter.set_result(reply)

    def abandon(self, message: str) -> None:
        """Fails every unanswered control call with `message`.

        Shutdown cannot wait for their replies, because some may be waiting for an RL trainer that never connects.
        """
        for replica, call_id in list(self._pending):
            self.answer(replica, ControlReply(call_id, False, message))

    def _log_line(self, call: ControlCall) -> str | None:
        """Returns the line to log if `call` succeeds. Only calls that stop or restart generation have one."""
        match call:
            case PauseReq():
                self._pause_asked = True
                return f"Generation is paused, in mode {call.mode}"
            case ContinueReq() if self._pause_asked:  # A drain sends a `ContinueReq` even without a pause.
                self._pause_asked = False
                return "Generation continues"
            case ReleaseMemoryReq():
                return f"Released the memory of {', '.join(sorted(call.tags))}"
            case ResumeMemoryReq():
                return f"Resumed the memory of {', '.join(sorted(call.tags))}"
        return None

    def _send(self, replica: Replica, call: ControlCall) -> ReplyFuture:
        reply = self._pending[replica, call.call] = self._loop.create_future()
        replica.engine.send(call)
        return reply

    async def _merge_replies(self, call: ControlCall, pending: list[ReplyFuture]) -> ControlReply:
        # When the first replica finishes its profile, stop the profiles of the others. An idle replica runs no steps,
        # so it would never reach `num_steps` by itself.
        if isinstance(call, StartProfileReq):
            await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            self.ask(StopProfileReq)
        replies = await self._commit(await asyncio.gather(*pending))
        if failure := self._first_failure(replies):
            return failure
        payloads = [reply.document for reply in replies]
        if isinstance(call, StartProfileReq):
            return replace(replies[0], document=await asyncio.to_thread(_merge_traces, payloads))
        if isinstance(call, ReadWeightReq):
            return replace(replies[0], document=b"[%b]" % b",".join(payloads))
        return replies[0]

    async def _commit(self, replies: list[ControlReply]) -> list[ControlReply]:
        """Tells the replicas that staged a change to commit it, or to drop it if any replica failed."""
        failure = self._first_failure(replies)
        commit = CommitReq(replies[0].call, failure.message if failure else None)
        staged = [replica for replica in self._replicas if replies[replica.rank].staged]
        outcomes = await asyncio.gather(*(self._send(replica, commit) for replica in staged))
        if not failure:
            for replica, outcome in zip(staged, outcomes, strict=True):
                replies[replica.rank] = outcome
        return replies

    def _first_failure(self, replies: list[ControlReply]) -> ControlReply | None:
        """Returns the first failed reply. Its message names the replica unless all replies are the same."""
        for replica, reply in zip(self._replicas, replies, strict=True):
            if not reply.success:
                all_agree = all(other == reply for other in replies)
                return (
                    reply if all_agree else replace(reply, message=self._replicas.prefix_rank(replica, reply.message))
                )
        return None


def _log_success(log_line: str, reply: ReplyFuture) -> None:
    if not reply.cancelled() and reply.result().success:
        logger.info(log_line)


def _merge_traces(documents: list[bytes]) -> bytes:
    """Merges the replicas' Chrome traces into one, in which each replica appears as a process.

    The replicas share a clock, so the timestamps need no adjustment.
    """
    traces: list[Any] = list(map(msgspec.json.decode, documents))
    events = [event | {"pid": rank} for rank, trace in enumerate(traces) for event in trace["traceEvents"]]
    return msgspec.json.encode({"traceEvents": events})
