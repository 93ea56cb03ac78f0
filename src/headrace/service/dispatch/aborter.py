"""Delivers aborts to pending calls and to the engines. A sample that was sent ends only with its final output."""

from collections.abc import Iterator
from typing import Final

from msgspec.structs import replace

from headrace.core.messages import ABANDONED, Aborted, AbortReq
from headrace.service.dispatch.pacing import SlicePacer
from headrace.service.dispatch.registry import REQUESTS_PER_MESSAGE, CallRegistry
from headrace.service.dispatch.replicas import Replicas
from headrace.service.outputs.generation import Generation

_ABORTED_PER_MESSAGE: Final = 64  # Aborting a request costs several times more than queueing it.


class Aborter:
    """Delivers an abort to wherever its samples are.

    A pending call only records the abort. For samples that were sent, the abort goes to every engine, which answers
    with their final outputs. A large call is aborted in slices, so that other streams keep running.
    """

    def __init__(self, calls: CallRegistry, replicas: Replicas, pacer: SlicePacer) -> None:
        self._calls = calls
        self._replicas = replicas
        self._pacer = pacer

    def abort(self, abort: AbortReq) -> None:
        # Large calls are aborted in slices, except by `abort_all`, which a flush or a weight update may follow at once.
        if not abort.abort_all and not abort.prefix:
            self._calls.ids.note_abort(abort.rid)
            for generation in self._calls.large:
                if _matches_many(abort.rid, generation):
                    self._abort_within(generation, abort)
                    return
        for pending in list(self._calls.pending.values()):
            pending.abort(abort, self._replicas.weight_version)
        self._replicas.broadcast(abort)

    def abort_call(self, generation: Generation, reason: Aborted) -> None:
        self._abort_within(generation, AbortReq(generation.all_ids[0], reason=reason))

    def withdraw(self, generation: Generation) -> None:
        """Aborts a call whose reader has left. The engine's final outputs still arrive, and are counted."""
        self.abort_call(generation, ABANDONED)

    def _abort_within(self, generation: Generation, abort: AbortReq) -> None:
        """Applies an abort that can match only the samples of `generation`."""
        if pending := self._calls.pending.get(generation.all_ids[0]):
            pending.abort(abort, self._replicas.weight_version)
        earlier = self._calls.large.get(generation)
        if earlier is None:
            self._replicas.broadcast(abort)
        elif abort not in earlier:
            earlier.add(abort)
            self._pacer.run(self._abort_slices(generation, abort))

    def _abort_slices(self, generation: Generation, abort: AbortReq) -> Iterator[bool]:
        """Aborts a large call's samples one slice at a time, and yields between the slices.

        Aborting thousands of requests at once would hold the engine's lock, and the event loop, for seconds.
        """
        step = _ABORTED_PER_MESSAGE
        for start in range(0, len(generation.samples), step):
            part = generation.samples[start : start + step]
            if any(sample.request and abort.matches(sample.rid, sample.parents) for sample in part):
                self._replicas.broadcast(replace(abort, limit=step))
            yield True
            if generation not in self._calls.large:  # The call has finished, and another may have its id by now.
                return
        self._replicas.broadcast(abort)


def _matches_many(rid: str, large: Generation) -> bool:
    """Whether `rid` matches more of the call's samples than fit in one message."""
    n = large.samples[0].sampling.n
    if n <= REQUESTS_PER_MESSAGE:
        return rid == large.all_ids[0]
    return any(rid in first.parents for first in large.samples[::n])
