"""The queue of grammar compilations, which is fair between API calls."""

import threading
from collections import Counter, OrderedDict
from concurrent.futures import Future

from headrace.core.constraint import Constraint, Grammar

Waiter = Future[Constraint]


class CompileJob:
    """One grammar's compilation, and the requests that wait for it."""

    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        self.waiters: dict[Waiter, Grammar] = {}  # each waiter's grammar as requested, with its reasoning settings
        self.calls: set[str] = set()  # the API calls in whose queues the job waits
        self.started_by: str | None = None  # the API call in whose turn it started
        self.closed = threading.Event()


class CompileQueue:
    """Serves API calls round-robin, so a call with many grammars delays another by at most one compilation.

    Not thread-safe.
    """

    def __init__(self) -> None:
        self._open: dict[Grammar, CompileJob] = {}
        self._queues: OrderedDict[str, OrderedDict[CompileJob, None]] = OrderedDict()
        self._running: Counter[str] = Counter()

    def __contains__(self, grammar: Grammar) -> bool:
        return grammar in self._open

    def join(self, grammar: Grammar, call: str) -> CompileJob:
        """Returns the grammar's job, and queues it for `call`.

        A job that several calls need runs in the earliest turn.
        """
        if grammar not in self._open:
            self._open[grammar] = CompileJob(grammar)
        job = self._open[grammar]
        if job.started_by is None:
            job.calls.add(call)
            self._queues.setdefault(call, OrderedDict())[job] = None
        return job

    def start_next(self) -> CompileJob | None:
        if not self._queues:
            return None
        idle = (call for call in self._queues if not self._running[call])
        call = next(idle, next(iter(self._queues)))
        self._queues.move_to_end(call)
        job = next(iter(self._queues[call]))
        self._dequeue(job)
        job.started_by = call
        self._running[call] += 1
        return job

    def close(self, job: CompileJob) -> dict[Waiter, Grammar]:
        """Removes the job, and returns its unresolved waiters. A later request for the grammar gets a new job."""
        if not job.closed.is_set():
            job.closed.set()
            del self._open[job.grammar]
            self._dequeue(job)
            if job.started_by is not None:
                self._running -= Counter([job.started_by])
        waiters, job.waiters = job.waiters, {}
        return waiters

    def _dequeue(self, job: CompileJob) -> None:
        while job.calls:
            call = job.calls.pop()
            del self._queues[call][job]
            if not self._queues[call]:
                del self._queues[call]
