"""The waiting and running timeouts of requests."""

import heapq
from collections.abc import Callable
from itertools import count
from typing import NamedTuple

from headrace.core.messages import Aborted
from headrace.core.request import Request
from headrace.scheduler.lists import Lists
from headrace.scheduler.outbox import Clock


class Timeout(NamedTuple):
    seconds: float
    still_applies: Callable[[Request], bool]
    reason: Aborted


def waiting_timeout(seconds: float) -> Timeout:
    reason = Aborted(f"The request waited for more than {seconds:g} s without starting.", 503)
    return Timeout(seconds, lambda req: req.admitted_at is None, reason)


def running_timeout(seconds: float) -> Timeout:
    reason = Aborted(f"The request ran for more than {seconds:g} s.", 503)
    return Timeout(seconds, lambda req: req.withheld is None, reason)


class Deadlines:
    """A heap of the times at which requests time out.

    An entry names its request by serial, so it keeps no request alive, and it follows the request from list to list.
    The entries of ended requests are left in place, and are pruned whenever the heap has doubled.
    """

    def __init__(self, lists: Lists, clock: Clock) -> None:
        self._lists = lists
        self._clock = clock
        self._heap: list[tuple[float, int, int, Timeout]] = []  # (deadline, tie-breaker, serial, timeout)
        self._order = count()
        self._prune_at = 64

    @property
    def next(self) -> float | None:
        return self._heap[0][0] if self._heap else None

    def start(self, req: Request, timeout: Timeout) -> None:
        heapq.heappush(self._heap, (self._clock() + timeout.seconds, next(self._order), req.serial, timeout))
        if len(self._heap) >= self._prune_at:
            self._heap = sorted(entry for entry in self._heap if self._lists.find(entry[2]))
            self._prune_at = 2 * len(self._heap) + 64

    def expire(self) -> None:
        while self._heap and self._heap[0][0] <= self._clock():
            _, _, serial, timeout = heapq.heappop(self._heap)
            if (req := self._lists.find(serial)) and timeout.still_applies(req):
                self._lists.of(req).abort_one(req, timeout.reason)
