"""The way into the queue, and the limits on staying there."""

from itertools import islice
from typing import Final

from headrace.core.constraint import Constraint
from headrace.core.errors import RequestError
from headrace.core.list_kind import Load
from headrace.core.messages import Aborted
from headrace.core.request import Request
from headrace.scheduler.admission import Admission
from headrace.scheduler.config import SchedulerConfig
from headrace.scheduler.lists import Lists
from headrace.scheduler.outbox import Outbox
from headrace.scheduler.policies import preemption_key
from headrace.scheduler.request_list import move

QUEUE_FULL: Final = Aborted("The request queue is full.", 503)
DISPLACED: Final = Aborted("The request is aborted by a higher priority request.", 503)


class Intake:
    def __init__(self, config: SchedulerConfig, lists: Lists, outbox: Outbox, admission: Admission) -> None:
        self._max_queued = config.max_queued_requests
        self._rows = config.limits.max_running_requests
        self._lists = lists
        self._outbox = outbox
        self._admission = admission

    def add(self, req: Request, paused: bool) -> bool:
        """Queue `req`, or answer it. One with a grammar waits for `grammar_ready`."""
        if self._is_full(paused) and not self._displace_for(req):
            self._outbox.finish(req, QUEUE_FULL)
            return False
        if req.spec.grammar:
            self._lists.grammar.join(req)
        else:
            self._lists.waiting.join(req)
            self._outbox.accept(req)
        return True

    def grammar_ready(self, serial: int, constraint: Constraint) -> None:
        """A result for a request that has left revives nothing."""
        if not (req := self._lists.grammar.get(serial)):
            return
        try:
            req.allowed = constraint.mask()
        except RequestError as error:
            self.grammar_failed(serial, Aborted(error.message, error.status))
            return
        req.constraint, req.cancel_wait = constraint, None
        move([req], self._lists.grammar, self._lists.waiting)
        self._outbox.accept(req)

    def grammar_failed(self, serial: int, reason: Aborted) -> None:
        if req := self._lists.grammar.get(serial):
            self._lists.grammar.abort_one(req, reason)

    def _is_full(self, paused: bool) -> bool:
        if self._max_queued is None:
            return False
        lists = self._lists
        queued = lists.waiting.never_admitted + lists.count(Load.DEFERRED)
        # Those that the coming steps will admit are not queueing, however they fell between two steps.
        resuming = len(lists.waiting) - lists.waiting.never_admitted
        stalled = paused or self._admission.short_of_pages
        open_rows = 0 if stalled else max(self._rows - lists.count(Load.RUNNING) - resuming, 0)
        return queued - open_rows >= self._max_queued

    def _displace_for(self, req: Request) -> bool:
        """A retracted request was admitted once, and never faces the limit again."""
        waiters = (each for each in self._lists.waiting.last_to_first() if each.admitted_at is None)
        worst = min([*islice(waiters, 1), *self._lists.grammar], key=preemption_key, default=None)
        if worst is None or worst.spec.priority >= req.spec.priority:
            return False
        self._lists.of(worst).abort_one(worst, DISPLACED)
        return True
