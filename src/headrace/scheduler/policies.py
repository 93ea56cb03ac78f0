"""Who goes first, and who makes room."""

from collections.abc import Iterator
from itertools import islice, takewhile
from typing import Final, NamedTuple

from headrace.core.request import Request
from headrace.scheduler.config import Policy
from headrace.scheduler.memory import KvCacheManager

# `lpm` looks this far down the queue, and lets this many requests pass the one at its head.
LPM_WINDOW: Final = 64


class QueueKey(NamedTuple):
    """The lowest goes first. Nothing in it changes while a request waits."""

    rank: int
    is_new: bool  # a retracted request has a client in the middle of an answer
    preference: int
    round: int
    is_repeat: bool
    serial: int
    call: str  # never compared, because serials differ; it lets the queue be searched without touching requests


def queue_key(req: Request, policy: Policy) -> QueueKey:
    preference = -req.spec.stop.max_new_tokens if policy == "lof" else 0
    turn = req.turn
    is_new = req.admitted_at is None
    return QueueKey(-req.spec.priority, is_new, preference, turn.round, turn.is_repeat, req.serial, req.call)


def retraction_key(req: Request) -> tuple[int, int, int]:
    """The lowest is retracted first. The highest never is while others run, so someone always advances."""
    return req.spec.priority, req.output_length, -req.serial


def preemption_key(req: Request) -> tuple[int, int]:
    return req.spec.priority, -req.serial


class LongestPrefixFirst:
    """Among the equals at the head of the queue, prefers the one with the most cached."""

    def __init__(self, memory: KvCacheManager) -> None:
        self._memory = memory
        self._passes = 0
        self._cached_pages: dict[int, int] = {}  # by serial; matched once for each step, however many it admits
        self._matched_after_step = -1

    def choose(self, queue: Iterator[Request]) -> Request:
        head = next(queue)
        if head.admitted_at is not None or self._passes >= LPM_WINDOW:
            return head
        if self._matched_after_step != self._memory.steps_launched:
            self._cached_pages, self._matched_after_step = {}, self._memory.steps_launched
        equals = takewhile(lambda req: req.spec.priority == head.spec.priority, islice(queue, LPM_WINDOW - 1))
        return max([head, *equals], key=self._score)

    def admitted(self, was_head: bool) -> None:
        self._passes = 0 if was_head else self._passes + 1

    def _score(self, req: Request) -> int:
        if req.serial not in self._cached_pages:
            self._cached_pages[req.serial] = len(self._memory.match(req))
        return self._cached_pages[req.serial]
