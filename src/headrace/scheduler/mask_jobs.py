"""Computes grammar masks on other threads, so that a slow grammar holds up only its own API call.

A grammar mask is the bitmask of the tokens that a request's grammar allows next.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Final

from msgspec import Struct

from headrace.core.constraint import Constraint
from headrace.core.list_kind import ListKind
from headrace.core.messages import Aborted, FinishReason
from headrace.core.request import Request
from headrace.core.step import StepPlan, StepRunner
from headrace.scheduler.output_tokens import text_failure
from headrace.scheduler.plugin import ChunkLimit, Lifecycle, RequestObserver, StepObserver
from headrace.scheduler.scheduler import Scheduler

WAIT_SECONDS: Final = 0.025  # the longest that a step waits for masks
SLOW_SECONDS: Final = 0.01  # CPU time above which a mask is slow; a typical one takes under a hundredth of this
_QUICK_THREADS: Final = 2  # With two, a mask that turns out to be slow still leaves a thread for the others.


class _Job(Struct):
    serial: int
    call: str
    constraint: Constraint | None  # the request's grammar matcher, or None once the request has ended
    # Whether the request's latest mask was slow to compute. That is its previous mask until this job has run.
    is_slow: bool
    outcome: bytes | Aborted | None = None  # the mask, or the reason that computing it failed


class MaskJobs(Lifecycle, RequestObserver, StepObserver, ChunkLimit):
    """Computes the next grammar mask of each constrained request on worker threads.

    After a request gains a token, `_ask` records a job for it. The next `before_plan` hands the jobs to the threads,
    and waits up to `WAIT_SECONDS` for them. A request whose mask is still missing sits out that step, which delays its
    tokens but does not change them.

    The threads' queues hold API calls, not jobs. A thread pops an API call, computes one of that call's masks, and
    queues the call again if it has more jobs. API calls therefore take turns, and none ever occupies more than one
    thread. If a mask took more than `SLOW_SECONDS`, its API call is queued for a separate thread instead, and steps do
    not wait for that thread's masks. A mask that must first check a finished JSON value has a thread of its own too,
    because it waits for another process.
    """

    def __init__(self, scheduler: Scheduler, wake: Callable[[], None]) -> None:
        self._scheduler = scheduler
        self._wake = wake
        self._jobs: dict[int, _Job] = {}  # the jobs whose results have not been applied yet, by serial
        self._new_jobs: list[_Job] = []  # the jobs that were created since the last plan
        self._changed = threading.Condition()  # the lock for the next three attributes
        # The jobs that no thread has started, by the id of their API call. Each of these API calls is either in one of
        # the queues below, or a thread is computing one of its masks.
        self._calls: dict[str, deque[_Job]] = {}
        self._awaited_calls: set[str] = set()  # the calls whose masks `before_plan` is waiting for
        self._done: list[_Job] = []
        self._quick_calls: SimpleQueue[str | None] = SimpleQueue()
        self._slow_calls: SimpleQueue[str | None] = SimpleQueue()
        self._checking_calls: SimpleQueue[str | None] = SimpleQueue()
        # The queue that each thread reads.
        self._queues = [self._quick_calls] * _QUICK_THREADS + [self._slow_calls, self._checking_calls]

    def start(self, runner: StepRunner, wake: Callable[[], None]) -> StepRunner:
        for queue in self._queues:
            threading.Thread(target=self._work, args=(queue,), name="headrace-masks", daemon=True).start()
        return runner

    def close(self) -> None:
        for queue in self._queues:
            queue.put(None)

    def on_arrival(self, req: Request) -> None:
        if req.params.grammar:
            req.ask_for_mask = self._ask

    def before_plan(self) -> None:
        if not (self._new_jobs or self._done):
            return
        with self._changed:
            for job in self._new_jobs:
                if job.constraint:
                    self._enqueue(job)
            self._new_jobs.clear()
            self._changed.wait_for(lambda: not self._awaited_calls, WAIT_SECONDS)
            self._awaited_calls.clear()
            done, self._done = self._done, []
        for job in done:
            if self._jobs.pop(job.serial, None):
                self._apply(job)

    def limit_chunk(self, req: Request, max_tokens: int, plan: StepPlan) -> int:
        """Delays the last prefill chunk of a request that was retracted while waiting for its mask.

        Only one prompt is chunked at a time, so the prompts behind it wait for that mask too.
        """
        return 0 if req.awaits_mask and req.scheduled + max_tokens >= len(req.tokens) else max_tokens

    def on_finish(self, req: Request, reason: FinishReason) -> None:
        if job := self._jobs.pop(req.serial, None):
            job.constraint = None

    def _ask(self, req: Request) -> None:
        """Requests a mask. A step that adds several tokens asks after each, but only one mask is computed."""
        if not req.awaits_mask:
            req.awaits_mask = True
            job = self._jobs[req.serial] = _Job(req.serial, req.call, req.constraint, req.has_slow_masks)
            self._new_jobs.append(job)

    def _enqueue(self, job: _Job) -> None:
        if job.call not in self._calls:
            self._calls[job.call] = deque()
            if job.is_slow:
                self._slow_calls.put(job.call)
            else:
                self._quick_calls.put(job.call)
                self._awaited_calls.add(job.call)
        self._calls[job.call].append(job)

    def _apply(self, job: _Job) -> None:
        lists = self._scheduler.lists
        req = lists.decoding.get(job.serial) or lists.require(job.serial)
        req.awaits_mask, req.has_slow_masks = False, job.is_slow
        if not isinstance(job.outcome, Aborted):
            req.allowed = job.outcome
        reason = job.outcome if isinstance(job.outcome, Aborted) else req.pending_finish
        if reason and req.owner is not ListKind.WITHHELD:  # A withheld answer is complete, so it needs no further mask.
            self._scheduler.finish(req, reason)

    def _work(self, queue: SimpleQueue[str | None]) -> None:
        while (call := queue.get()) is not None:
            self._take_turn(call, may_check=queue is self._checking_calls)

    def _take_turn(self, call: str, may_check: bool) -> None:
        with self._changed:
            job = self._calls[call].popleft()
        started = time.thread_time()
        is_done = _compute(job, may_check)
        job.is_slow = time.thread_time() - started > SLOW_SECONDS
        with self._changed:
            if not is_done:
                self._calls[call].appendleft(job)
                self._checking_calls.put(call)
            else:
                self._done.append(job)
                if self._calls[call]:
                    queue = self._slow_calls if job.is_slow else self._quick_calls
                    queue.put(call)
                else:
                    del self._calls[call]
            if job.is_slow or not is_done or call not in self._calls:
                self._awaited_calls.discard(call)
            if self._awaited_calls:
                return  # The step thread is waiting, and collects this mask with the rest.
            self._changed.notify()
        self._wake()


def _compute(job: _Job, may_check: bool) -> bool:
    """Sets the job's outcome. Returns False instead if that takes a check, which this thread may not wait for."""
    try:
        if constraint := job.constraint:
            if not may_check and constraint.needs_check():
                return False
            job.outcome = constraint.mask()
    except BaseException as error:  # A panic in Rust is not an `Exception`.
        job.outcome = text_failure(error)
    return True
