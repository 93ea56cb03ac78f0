"""Keeps Python's memory management from stalling every stream when one API call has thousands of samples.

Such a call consists of about a million Python objects. A full garbage collection visits them all while every thread is
stopped, and creating that many objects would set off one full collection after another. Freeing them all at once stalls
the process for about as long as a collection does.
"""

import asyncio
import gc
from functools import partial
from typing import Final

from headrace.service.outputs.sample import Sample
from headrace.service.resources.memory_budget import Reservation

_MANY_SAMPLES: Final = 2048
# The threshold of the oldest generation while collections are postponed. A full collection still runs after about seven
# million more objects.
_POSTPONED_THRESHOLD: Final = 1000
# The wait before a finished call's samples are freed. By then, the call's handler has dropped its references to them.
_LINGER_SECONDS: Final = 1.0
_FREED_AT_ONCE: Final = 256


class GcPostponer:
    """Postpones full garbage collections while any large call is live, and frees its samples in slices afterwards.

    Use it only on the service's event loop.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._num_large_calls = 0
        self._usual_threshold = gc.get_threshold()

    def register_call(self, num_samples: int, reservation: Reservation) -> list[Sample]:
        """Registers a call, and returns the empty list that its samples go in.

        If the call is large, this raises the process's collection threshold until `reservation` has been released and
        the samples have been freed.
        """
        samples: list[Sample] = []
        if num_samples > _MANY_SAMPLES:
            self._begin()
            reservation.on_release = partial(self._end, samples)
        return samples

    def close(self) -> None:
        if self._num_large_calls:
            gc.set_threshold(*self._usual_threshold)

    def _begin(self) -> None:
        """Postpones full collections. Young objects are collected as usual."""
        self._num_large_calls += 1
        if self._num_large_calls == 1:
            self._usual_threshold = gc.get_threshold()
            gc.set_threshold(*self._usual_threshold[:2], _POSTPONED_THRESHOLD)

    def _end(self, samples: list[Sample]) -> None:
        """Schedules the freeing of a finished call's samples.

        The copy of the list outlives every other reference to the samples. A sample is therefore freed only when
        `_free` removes it from the copy, which happens `_FREED_AT_ONCE` samples at a time.
        """
        self._loop.call_later(_LINGER_SECONDS, self._free, list(samples))

    def _free(self, samples: list[Sample]) -> None:
        del samples[-_FREED_AT_ONCE:]
        if samples:
            self._loop.call_soon(self._free, samples)
            return
        self._num_large_calls -= 1
        if not self._num_large_calls:
            gc.set_threshold(*self._usual_threshold)
