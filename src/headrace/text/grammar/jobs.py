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
        self.started_by: str | None = None  # the API call whose queue it was taken from; None until it starts
        self.closed = threading.Event()  # Setting this cancels the compilation, if it is still running.


class CompileQueue:
    """Serves API calls round-robin, so a call with many grammars delays another by at most one compilation.

    An API call is one request from a client, which may hold many prompts, each with its own grammar. Each API call has
    its own queue of jobs. A grammar that several API calls need is a single job that waits in all of their queues, and
    starts when it is first taken from any of them. The class is not thread-safe.
    """

    def __init__(self) -> None:
        self._open: dict[Grammar, CompileJob] = {}
        self._queues: OrderedDict[str, OrderedDict[CompileJob, None]] = OrderedDict()
        self._running: Counter[str] = Counter()  # the number of running jobs of each API call

    def __contains__(self, grammar: Grammar) -> bool:
        return grammar in self._open

    def join(self, grammar: Grammar, call: str) -> CompileJob:
        """Returns the grammar's job, which is created if necessary. Queues it for `call` unless it has started."""
        if grammar not in self._open:
            self._open[grammar] = CompileJob(grammar)
        job = self._open[grammar]
        if job.started_by is None:
            job.calls.add(call)
            self._queues.setdefault(call, OrderedDict())[job] = None
        return job

    def start_next(self) -> CompileJob | None:
        """Takes the next job, from a call that has no compilation running if there is such a call."""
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
                self._running -= Counter([job.started_by])  # This form also removes a count that reaches zero.
        waiters, job.waiters = job.waiters, {}
        return waiters

    def _dequeue(self, job: CompileJob) -> None:
        while job.calls:
            call = job.calls.pop()
            del self._queues[call][job]
            if not self._queues[call]:
                del self._queues[call]
