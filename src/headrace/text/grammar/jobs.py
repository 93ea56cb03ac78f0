"""The compilations that requests wait for, and the order in which they run."""

import threading
from collections import Counter, OrderedDict
from concurrent.futures import Future

from headrace.core.constraint import Constraint, Grammar

Waiter = Future[Constraint]


class Job:
    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        self.waiters: dict[Waiter, Grammar] = {}  # each with the grammar as it asked for it
        self.calls: set[str] = set()  # those in whose queues it stands
        self.turn_of: str | None = None  # the call that started it
        self.closed = threading.Event()


class Jobs:
    """Calls take turns, so that one with many grammars delays another by one compilation at most. It takes no lock."""

    def __init__(self) -> None:
        self._open: dict[Grammar, Job] = {}
        self._queues: OrderedDict[str, OrderedDict[Job, None]] = OrderedDict()
        self._running: Counter[str] = Counter()

    def __contains__(self, grammar: Grammar) -> bool:
        return grammar in self._open

    def join(self, grammar: Grammar, call: str) -> Job:
        """A grammar that several calls need is compiled in the first of their turns."""
        if grammar not in self._open:
            self._open[grammar] = Job(grammar)
        job = self._open[grammar]
        if job.turn_of is None:
            job.calls.add(call)
            self._queues.setdefault(call, OrderedDict())[job] = None
        return job

    def start_next(self) -> Job | None:
        if not self._queues:
            return None
        idle = (call for call in self._queues if not self._running[call])
        call = next(idle, next(iter(self._queues)))
        self._queues.move_to_end(call)
        job = next(iter(self._queues[call]))
        self._dequeue(job)
        job.turn_of = call
        self._running[call] += 1
        return job

    def close(self, job: Job) -> dict[Waiter, Grammar]:
        """Returns the waiters that are still to be answered. Whoever asks for the grammar later gets a new job."""
        if not job.closed.is_set():
            job.closed.set()
            del self._open[job.grammar]
            self._dequeue(job)
            if job.turn_of is not None:
                self._running -= Counter([job.turn_of])
        waiters, job.waiters = job.waiters, {}
        return waiters

    def _dequeue(self, job: Job) -> None:
        while job.calls:
            call = job.calls.pop()
            del self._queues[call][job]
            if not self._queues[call]:
                del self._queues[call]
