"""Starts grammar compilation, and hands the results to the requests that wait for them."""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Final

from headrace.core.constraint import Constraint, Grammar
from headrace.core.errors import RequestError
from headrace.core.messages import Aborted
from headrace.core.request import Request
from headrace.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)

# Thousands of samples may be waiting for one grammar, and no step runs while they are being moved to the waiting queue.
# `collect` therefore moves at most this many before each plan.
MAX_RESULTS_PER_STEP: Final = 256

# A function that starts compiling a grammar and returns at once. Its second argument is the id of the API call. The
# future fails with a `RequestError` if the grammar is bad, and may be cancelled.
CompileGrammar = Callable[[Grammar, str], Future[Constraint]]


class GrammarJobs:
    """Has each new request's grammar compiled on other threads, while the request waits in the grammar list.

    The engine calls `collect` before each plan, which queues or fails the requests whose compilation has ended.
    """

    def __init__(self, scheduler: Scheduler, compile_grammar: CompileGrammar, wake: Callable[[], None]) -> None:
        self._scheduler = scheduler
        self._compile = compile_grammar
        self._wake = wake
        # Serials with their finished jobs, which the compiling threads append.
        self._done: deque[tuple[int, Future[Constraint]]] = deque()

    def start(self, req: Request, grammar: Grammar) -> None:
        job = self._compile(grammar, req.call)
        req.cancel_wait = job.cancel
        # A cached grammar is ready at once. Its request is queued now, so that no later request overtakes it.
        if job.done():
            self._apply(req.serial, job)
        else:
            job.add_done_callback(partial(self._on_done, req.serial))

    def collect(self) -> None:
        for _ in range(min(len(self._done), MAX_RESULTS_PER_STEP)):
            self._apply(*self._done.popleft())
        if self._done:
            self._wake()

    def _apply(self, serial: int, job: Future[Constraint]) -> None:
        intake = self._scheduler.intake
        match job.exception():
            case None:
                intake.grammar_ready(serial, job.result(), self._scheduler.halted)
            case RequestError() as error:
                intake.grammar_failed(serial, Aborted(error.message, error.status, parts=error.parts))
            case error:
                logger.error("Compiling a grammar failed", exc_info=error)
                intake.grammar_failed(serial, Aborted(f"Compiling the grammar failed: {error}", 500))

    def _on_done(self, serial: int, job: Future[Constraint]) -> None:
        if not job.cancelled():
            self._done.append((serial, job))
            self._wake()
