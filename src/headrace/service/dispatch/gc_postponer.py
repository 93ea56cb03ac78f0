"""Keeps Python's memory management from stalling every stream when one call has thousands of samples.

Such a call has a million objects. A full garbage collection walks them all with every thread stopped, and creating them
would set off one collection after another. Freeing them all at once takes about as long.
"""

import asyncio
import gc
from functools import partial
from typing import Final

from headrace.service.outputs.sample import Sample
from headrace.service.resources.memory_budget import Reservation

_MANY_SAMPLES: Final = 2048
_POSTPONED_THRESHOLD: Final = 1000  # A full collection still runs after about seven million more objects.
_LINGER_SECONDS: Final = 1.0  # By then, the call's handler has dropped its references to the samples.
_FREED_AT_ONCE: Final = 256


class GcPostponer:
    """Postpones full garbage collections while any large call is live, and frees its samples in slices afterwards.

    Use it only on the service's event loop.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._live = 0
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
        if self._live:
            gc.set_threshold(*self._usual_threshold)

    def _begin(self) -> None:
        """Postpones full collections. Young objects are collected as usual."""
        self._live += 1
        if self._live == 1:
            self._usual_threshold = gc.get_threshold()
            gc.set_threshold(*self._usual_threshold[:2], _POSTPONED_THRESHOLD)

    def _end(self, samples: list[Sample]) -> None:
        """Keeps the last reference to each sample, so that they are freed here, `_FREED_AT_ONCE` at a time."""
        self._loop.call_later(_LINGER_SECONDS, self._free, list(samples))

    def _free(self, samples: list[Sample]) -> None:
        del samples[-_FREED_AT_ONCE:]
        if samples:
            self._loop.call_soon(self._free, samples)
            return
        self._live -= 1
        if not self._live:
            gc.set_threshold(*self._usual_threshold)
