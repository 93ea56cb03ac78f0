"""Scheduling policies: the order of the waiting queue, and of retraction and preemption."""

from collections.abc import Iterator
from itertools import islice, takewhile
from typing import Final, NamedTuple

from headrace.core.request import Request
from headrace.kv_cache.manager import KvCacheManager
from headrace.scheduler.config import Policy

# The `lpm` policy searches this many requests at the front of the queue. It also lets at most this many requests
# overtake the head of the queue, so that the head cannot starve.
LPM_LOOKAHEAD: Final = 64


class QueueKey(NamedTuple):
    """The waiting queue's sort key, lowest first. No field changes while a request waits."""

    rank: int  # the negated priority
    is_new: bool  # false after a retraction; such requests go first, because their clients are in mid-answer
    preference: int  # the negated `max_new_tokens` under the `lof` policy, and otherwise 0
    round: int  # the round of the request's turn in the round robin of `fairness.py`
    is_repeat: bool  # whether its API call has had a turn before; first turns go ahead within a round
    serial: int
    # The id of the API call is never compared, because serials differ. It is here so that the queue can be searched
    # without touching the requests.
    call: str


def queue_key(req: Request, policy: Policy) -> QueueKey:
    preference = -req.params.stop.max_new_tokens if policy == "lof" else 0
    turn = req.fairness_turn
    is_new = req.admitted_at is None
    return QueueKey(-req.params.priority, is_new, preference, turn.round, turn.is_repeat, req.serial, req.call)


def retraction_key(req: Request) -> tuple[int, int, int]:
    """Returns the sort key for retraction, in which the lowest goes first.

    The request with the highest key is never retracted while others run, so at least one request always advances.
    """
    return req.params.priority, req.output_length, -req.serial


def preemption_key(req: Request) -> tuple[int, int]:
    """Returns the sort key for preemption: the lowest priority goes first, and within it the newest request."""
    return req.params.priority, -req.serial


class LongestPrefixFirst:
    """The `lpm` policy: among requests of the head's priority, prefers the longest prefix cache hit."""

    def __init__(self, kv_cache: KvCacheManager) -> None:
        self._kv_cache = kv_cache
        self._overtakes = 0  # the number of requests that have overtaken the head of the queue
        # Each request's prefix hit in pages, by serial. It is looked up once for each step, however many requests the
        # step admits.
        self._cached_pages: dict[int, int] = {}
        self._matched_after_step = -1

    def choose(self, queue: Iterator[Request]) -> Request:
        head = next(queue)
        if head.admitted_at is not None or self._overtakes >= LPM_LOOKAHEAD:
            return head
        if self._matched_after_step != self._kv_cache.steps_launched:
            self._cached_pages, self._matched_after_step = {}, self._kv_cache.steps_launched
        same_priority = takewhile(
            lambda req: req.params.priority == head.params.priority, islice(queue, LPM_LOOKAHEAD - 1)
        )
        return max([head, *same_priority], key=self._hit_pages)

    def admitted(self, was_head: bool) -> None:
        self._overtakes = 0 if was_head else self._overtakes + 1

    def _hit_pages(self, req: Request) -> int:
        if req.serial not in self._cached_pages:
            self._cached_pages[req.serial] = self._kv_cache.match_prefix(req).num_pages
        return self._cached_pages[req.serial]
