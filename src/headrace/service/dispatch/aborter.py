"""Delivers aborts to the calls that are still being prepared, and to the engines.

An abort does not itself finish a sample that was sent to an engine. The sample finishes when the engine answers the
abort with the sample's final output.
"""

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
    """Delivers an abort to wherever the samples that it matches are.

    A pending call, which has not been sent yet, only records the abort. For samples that were sent, the abort goes to
    every engine. A large call, which has more than `REQUESTS_PER_MESSAGE` samples, is aborted a slice of samples at a
    time, so that other streams keep running.
    """

    def __init__(self, calls: CallRegistry, replicas: Replicas, pacer: SlicePacer) -> None:
        self._calls = calls
        self._replicas = replicas
        self._pacer = pacer

    def abort(self, abort: AbortReq) -> None:
        # Only an abort of one exact id is split into slices. `abort_all` must take effect at once, because a cache
        # flush or a weight update may follow right after it.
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
        """Aborts a call whose output will not be read. The engine's final outputs still arrive, and are counted."""
        self.abort_call(generation, ABANDONED)

    def _abort_within(self, generation: Generation, abort: AbortReq) -> None:
        """Applies an abort that can match only the samples of `generation`."""
        if pending := self._calls.pending.get(generation.all_ids[0]):
            pending.abort(abort, self._replicas.weight_version)
        earlier_aborts = self._calls.large.get(generation)
        if earlier_aborts is None:
            self._replicas.broadcast(abort)
        elif abort not in earlier_aborts:
            earlier_aborts.add(abort)
            self._pacer.run(self._abort_slices(generation, abort))

    def _abort_slices(self, generation: Generation, abort: AbortReq) -> Iterator[bool]:
        """Aborts a large call's samples one slice at a time, and yields between the slices.

        Aborting thousands of requests at once would hold the engine's lock, and the event loop, for seconds.
        """
        slice_size = _ABORTED_PER_MESSAGE
        for start in range(0, len(generation.samples), slice_size):
            part = generation.samples[start : start + slice_size]
            if any(sample.request and abort.matches(sample.rid, sample.parents) for sample in part):
                self._replicas.broadcast(replace(abort, limit=slice_size))
            yield True
            # If the call has finished, stop here, because a new call may be using the same id by now.
            if generation not in self._calls.large:
                return
        self._replicas.broadcast(abort)


def _matches_many(rid: str, large: Generation) -> bool:
    """Returns whether `rid` names a part of the `large` call that has too many samples to abort in one message.

    That part is either the whole call or, if `n` is large enough, one of its prompts.
    """
    n = large.samples[0].sampling.n
    if n <= REQUESTS_PER_MESSAGE:
        return rid == large.all_ids[0]
    return any(rid in first.parents for first in large.samples[::n])
