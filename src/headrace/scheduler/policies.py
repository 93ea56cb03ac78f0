"""Scheduling policies: the order of the waiting queue, and of retraction and preemption."""

from collections.abc import Iterator
from itertools import islice, takewhile
from typing import Final, NamedTuple

from headrace.core.request import Request
from headrace.kv_cache.manager import KvCacheManager
from headrace.scheduler.config import Policy

# `lpm` looks this far down the queue, and lets this many requests pass the one at its head.
LPM_LOOKAHEAD: Final = 64


class QueueKey(NamedTuple):
    """The waiting queue's sort key, lowest first. No field changes while a request waits."""

    rank: int  # the negated priority
    is_new: bool  # retracted requests go first, because their clients are in the middle of an answer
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
    """The lowest key is retracted first. The highest never is while others run, so one request always advances."""
    return req.spec.priority, req.output_length, -req.serial


def preemption_key(req: Request) -> tuple[int, int]:
    return req.spec.priority, -req.serial


class LongestPrefixFirst:
    """The `lpm` policy: among requests of the head's priority, prefers the longest prefix cache hit."""

    def __init__(self, kv_cache: KvCacheManager) -> None:
        self._kv_cache = kv_cache
        self._passes = 0
        self._cached_pages: dict[int, int] = {}  # by serial; matched once for each step, however many it admits
        self._matched_after_step = -1

    def choose(self, queue: Iterator[Request]) -> Request:
        head = next(queue)
        if head.admitted_at is not None or self._passes >= LPM_LOOKAHEAD:
            return head
        if self._matched_after_step != self._kv_cache.steps_launched:
            self._cached_pages, self._matched_after_step = {}, self._kv_cache.steps_launched
        equals = takewhile(lambda req: req.spec.priority == head.spec.priority, islice(queue, LPM_LOOKAHEAD - 1))
        return max([head, *equals], key=self._score)

    def admitted(self, was_head: bool) -> None:
        self._passes = 0 if was_head else self._passes + 1

    def _score(self, req: Request) -> int:
        if req.serial not in self._cached_pages:
            self._cached_pages[req.serial] = self._kv_cache.match_prefix(req).num_pages
        return self._cached_pages[req.serial]
