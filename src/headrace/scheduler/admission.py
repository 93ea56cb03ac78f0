"""Who gets a row and KV, and who gives them up."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import chain

from headrace.core.request import Request
from headrace.scheduler.config import SchedulerConfig
from headrace.scheduler.lists import Lists
from headrace.scheduler.memory import Memory
from headrace.scheduler.meter import Meter
from headrace.scheduler.outbox import Clock
from headrace.scheduler.plugin import Plugin
from headrace.scheduler.policies import LongestPrefixFirst, preemption_key, retraction_key
from headrace.scheduler.request_list import RequestList, move


class Admission:
    """Optimistic: a request needs room for little more than its known tokens, and retraction covers the rest."""

    def __init__(
        self,
        config: SchedulerConfig,
        lists: Lists,
        memory: Memory,
        meter: Meter,
        plugins: Sequence[Plugin],
        clock: Clock,
    ) -> None:
        self._preemption_threshold = config.preemption_threshold
        self._lists = lists
        self._memory = memory
        self._meter = meter
        self._plugins = plugins
        self._clock = clock
        self._lpm = LongestPrefixFirst(memory) if config.policy == "lpm" else None
        # A refusal stands until the queue changes or memory is released, so a decode step does not repeat it.
        self._refused_in: tuple[int, int] | None = None
        self._nobody_preempted_in: tuple[int, int] | None = None
        self._refused_serial = -1
        # A request that leaves one of the others may become one that can be preempted.
        self._watched = [*lists.queues, *lists.unretractable]

    @property
    def short_of_pages(self) -> bool:
        """Whether a request still waits that had a row, and was turned away for want of KV."""
        return any(queue.get(self._refused_serial) for queue in self._lists.queues)

    def head_fits(self) -> bool:
        head = next(self._lists.next_queue().first_to_last())
        return self._memory.fits(head, self._memory.match(head), self._lists.holders())

    def is_delayed(self, req: Request, hit: list[int]) -> bool:
        return any(plugin.delays(req, len(hit)) for plugin in self._plugins)

    def admit_next(self) -> Request | None:
        """Move the request whose turn it is to the chunked list. Nobody else passes a head that does not fit."""
        waiting, memory = self._lists.next_queue(), self._memory
        if not waiting or not memory.free_rows or self._refused_in == self._state():
            return None
        head = next(waiting.first_to_last())
        preferred = self._lpm.choose(waiting.first_to_last()) if self._lpm else head
        for req in dict.fromkeys([preferred, head]):
            hit = memory.match(req)
            if self.is_delayed(req, hit):
                return None
            if memory.fits(req, hit, self._lists.holders()):
                if self._lpm:
                    self._lpm.admitted(was_head=req is head)
                return self._admit(req, hit)
        self._refused_in, self._refused_serial = self._state(), head.serial
        return None

    def preemption_victims(self) -> list[Request]:
        """The fewest of the worst running requests whose leaving lets the first waiter in. Empty if no set would."""
        if self._preemption_threshold is None or self._nobody_preempted_in == self._state():
            return []
        if not (head := next(self._lists.next_queue().first_to_last(), None)):
            return []
        running = sorted(self._lists.retractable(), key=preemption_key)
        beaten = sum(req.spec.priority < head.spec.priority - self._preemption_threshold for req in running)
        if beaten:
            hit = self._memory.match(head)

            def fits_without(count: int) -> bool:
                staying = [*running[count:], *chain(*self._lists.unretractable)]
                return self._memory.fits(head, hit, staying, without=running[:count])

            if fits_without(beaten):
                return running[: bisect_left(range(beaten), True, key=fits_without)]
        self._nobody_preempted_in = self._state()
        return []

    def retraction_victim(self) -> Request:
        return min(self._lists.retractable(), key=retraction_key)

    def retract(self, req: Request) -> None:
        """It keeps its output. Its KV stays cached until needed, so resuming may cost little."""
        queue: RequestList = self._lists.waiting
        for plugin in self._plugins:
            queue = plugin.retracting(req, queue)
        self._memory.release(req)
        req.num_retractions += 1
        self._meter.retracted(req)
        move([req], self._lists.of(req), queue)

    def _admit(self, req: Request, hit: list[int]) -> Request:
        move([req], self._lists.of(req), self._lists.chunked)
        self._memory.admit(req, hit)
        if req.admitted_at is None:
            req.admitted_at = self._clock()
            req.cached_tokens = req.computed
            self._meter.first_admitted(req)
        return req

    def _state(self) -> tuple[int, int]:
        return sum([requests.changes for requests in self._watched]), self._memory.releases
