"""Puts new requests in the waiting queue, and enforces `--max-queued-requests`."""

from collections.abc import Sequence
from itertools import chain, islice
from typing import Final

from headrace.core.constraint import Constraint
from headrace.core.errors import RequestError
from headrace.core.messages import Aborted, Bootstrap
from headrace.core.request import Request
from headrace.scheduler.admission import Admission
from headrace.scheduler.config import SchedulerConfig
from headrace.scheduler.fairness import next_turn
from headrace.scheduler.lists import Lists
from headrace.scheduler.outbox import Outbox
from headrace.scheduler.plugin_set import PluginSet
from headrace.scheduler.policies import preemption_key
from headrace.scheduler.request_list import RequestList, move

QUEUE_FULL: Final = Aborted("The request queue is full.", 503)
DISPLACED: Final = Aborted("The request is aborted by a higher priority request.", 503)


class Intake:
    """Decides whether new requests may queue, and puts each one in its first list.

    When the queue is full, a new request displaces a queued one of lower priority, or else is refused. A request is
    reported as accepted when it joins the queue, which for a request with a grammar is after the grammar has compiled.
    The service waits for that report before it treats the API call as submitted.
    """

    def __init__(
        self, config: SchedulerConfig, lists: Lists, outbox: Outbox, admission: Admission, plugins: PluginSet
    ) -> None:
        self._max_queued = config.max_queued_requests
        self._max_running_requests = config.limits.max_running_requests
        self._lists = lists
        self._outbox = outbox
        self._admission = admission
        self._plugins = plugins

    def add(self, reqs: Sequence[Request], halted: bool) -> bool:
        """Queues all the requests of one `SubmitReq` and returns True, or refuses them all and returns False.

        A request with a grammar waits in the grammar list until `grammar_ready`.
        """
        excess = self._excess(halted, len(reqs))
        if excess and all(map(self.is_continuation, reqs)):
            excess = 0
        # A grammar may fail to compile, so its request displaces no other until it has compiled.
        without_grammar = sum(req.params.grammar is None for req in reqs)
        # `needed` is the number of queued requests that must be of lower priority, and so can be displaced. Without
        # grammars, one for each new request is enough, even if the queue was already over its limit.
        needed = min(excess, len(reqs)) if without_grammar == len(reqs) else excess
        victims = self._displaceable(needed, min(req.params.priority for req in reqs))
        if len(victims) < needed:
            for req in reqs:
                self._outbox.finish(req, QUEUE_FULL)
                self.refused(req.params.bootstrap, QUEUE_FULL)
            return False
        self._displace(victims[:without_grammar])
        self._assign_turns(reqs)
        for req in reqs:
            if req.params.grammar:
                self._lists.grammar.join(req)
            else:
                self._queue_for(req).join(req)
                self._outbox.accept(req)
            for observer in self._plugins.request_observers:
                if req.owner:  # an earlier observer may have aborted the request
                    observer.on_arrival(req)
        return True

    def is_continuation(self, req: Request) -> bool:
        return any(gate.is_continuation(req) for gate in self._plugins.queue_gates)

    def refused(self, bootstrap: Bootstrap | None, reason: Aborted) -> None:
        """Tells the queue gates that a request was answered without joining a list, here or by the service."""
        for gate in self._plugins.queue_gates:
            gate.on_refused(bootstrap, reason)

    def grammar_ready(self, serial: int, constraint: Constraint, halted: bool) -> None:
        """Moves a request whose grammar has compiled to the queue. Does nothing if the request has ended."""
        if not (req := self._lists.grammar.get(serial)):
            return
        try:
            req.allowed = constraint.mask()
        except RequestError as error:
            self.grammar_failed(serial, Aborted(error.message, error.status, parts=error.parts))
            return
        req.constraint, req.cancel_wait = constraint, None
        self._displace(self._displaceable(min(self._excess(halted, 0), 1), req.params.priority))
        move([req], self._lists.grammar, self._queue_for(req))
        self._outbox.accept(req)

    def grammar_failed(self, serial: int, reason: Aborted) -> None:
        if req := self._lists.grammar.get(serial):
            self._lists.grammar.abort_one(req, reason)

    def _assign_turns(self, reqs: Sequence[Request]) -> None:
        """Gives each request its fairness turn.

        Turns are explained in `fairness.py`. An API call with many requests arrives in several `SubmitReq` messages, so
        the request that precedes `reqs[0]` in its API call may be in a list already.
        """
        previous = self._lists.latest_named(reqs[0].call) if reqs[0].params.parents else None
        for req in reqs:
            previous_turn = previous.fairness_turn if previous and previous.call == req.call else None
            req.fairness_turn = next_turn(req, previous_turn, self._admission.current_round)
            previous = req

    def _queue_for(self, req: Request) -> RequestList:
        queue: RequestList = self._lists.waiting
        for gate in self._plugins.queue_gates:
            queue = gate.arrival_queue(req, queue)
        return queue

    def _excess(self, halted: bool, newcomers: int) -> int:
        """Returns by how many requests the queue would exceed its limit."""
        if self._max_queued is None:
            return 0
        lists = self._lists
        queued = lists.waiting.never_admitted + sum(map(len, lists.deferred())) + newcomers
        # Many requests may arrive between two steps. Those for which a batch slot is free are about to be admitted, so
        # they do not count as queued, unless admission is stalled.
        stalled = halted or self._admission.short_of_pages
        open_batch_slots = 0 if stalled else max(self._max_running_requests - len(lists.holders()) - lists.resuming, 0)
        return max(queued - open_batch_slots - self._max_queued, 0)

    def _displaceable(self, count: int, priority: int) -> list[Request]:
        """Returns up to `count` queued requests below `priority`, lowest first. Retracted requests are exempt."""
        if not count:
            return []
        waiters = (req for req in self._lists.waiting.last_to_first() if req.admitted_at is None)
        deferred = (req for req in chain(*self._lists.deferred()) if req.admitted_at is None)
        worst = sorted([*islice(waiters, count), *deferred], key=preemption_key)[:count]
        return [req for req in worst if req.params.priority < priority]

    def _displace(self, victims: list[Request]) -> None:
        for req in victims:
            self._lists.of(req).abort_one(req, DISPLACED)
