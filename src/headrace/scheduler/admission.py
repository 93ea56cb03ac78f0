"""Who gets a row and KV, and who gives them up."""

from bisect import bisect_left
from collections.abc import Sequence

from headrace.core.request import Request
from headrace.scheduler.config import SchedulerConfig
from headrace.scheduler.fairness import Shares, spare_requests
from headrace.scheduler.lists import Lists
from headrace.scheduler.memory import KvCacheManager
from headrace.scheduler.outbox import Clock
from headrace.scheduler.plugin import Plugin
from headrace.scheduler.policies import LongestPrefixFirst, preemption_key, retraction_key
from headrace.scheduler.request_list import RequestList, move
from headrace.scheduler.stats import SchedulerStats


class Admission:
    """Optimistic: a request needs room for little more than its known tokens, and retraction covers the rest."""

    def __init__(
        self,
        config: SchedulerConfig,
        lists: Lists,
        memory: KvCacheManager,
        meter: SchedulerStats,
        plugins: Sequence[Plugin],
        clock: Clock,
    ) -> None:
        self._preemption_threshold = config.preemption_threshold
        self._lists = lists
        self._memory = memory
        self._meter = meter
        self._plugins = plugins
        self._clock = clock
        self.current_round = 0  # the latest round of turns that a request has been admitted from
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
        head = self._next_in_line()
        return self._memory.fits(head, self._memory.match(head), self._lists.holders())

    def is_delayed(self, req: Request, hit: list[int]) -> bool:
        return any(plugin.delays(req, len(hit)) for plugin in self._plugins)

    def admit_next(self) -> Request | None:
        """Move the request whose turn it is to the chunked list. Nobody else passes a head that does not fit."""
        waiting, memory = self._lists.next_queue(), self._memory
        if not waiting or not memory.free_batch_slots or self._refused_in == self._state():
            return None
        head = preferred = self._next_in_line()
        if self._lpm and head.serial == waiting.first_key.serial:
            preferred = self._lpm.choose(waiting.first_to_last())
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
        if not any(self._lists.queues) or self._nobody_preempted_in == self._state():
            return []
        head = self._next_in_line()
        if candidates := self._preemptible_by(head):
            hit, holders = self._memory.match(head), self._lists.holders()

            def fits_without(count: int) -> bool:
                leaving = {req.serial for req in candidates[:count]}
                staying = [req for req in holders if req.serial not in leaving]
                return self._memory.fits(head, hit, staying, without=candidates[:count])

            if fits_without(len(candidates)):
                return candidates[: bisect_left(range(len(candidates)), True, key=fits_without)]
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

    def _next_in_line(self) -> Request:
        """The head of the queue, unless its call dominates the batch and another call waits."""
        waiting = self._lists.next_queue()
        head = next(waiting.first_to_last())
        if head.spec.parents and waiting.count_named(head.call) < len(waiting):
            return Shares(self._lists.holders(), waiting).passing(head) or head
        return head

    def _preemptible_by(self, head: Request) -> list[Request]:
        """The running requests that must make room for `head`, those with the least claim first."""
        running = self._lists.retractable()
        beaten: list[Request] = []
        if self._preemption_threshold is not None:
            bar = head.spec.priority - self._preemption_threshold
            beaten = sorted((req for req in running if req.spec.priority < bar), key=preemption_key)
        calls, spare = Shares(self._lists.holders(), self._lists.next_queue()).owed_to(head)
        if not spare:
            return beaten
        equals = (req for req in running if req.spec.priority == head.spec.priority)
        return beaten + spare_requests(equals, calls, spare)

    def _admit(self, req: Request, hit: list[int]) -> Request:
        move([req], self._lists.of(req), self._lists.chunked)
        self._memory.admit(req, hit)
        if req.admitted_at is None:
            self.current_round = max(self.current_round, req.turn.round)
            req.own_tokens()
            req.admitted_at = self._clock()
            req.cached_tokens = req.computed
            self._meter.first_admitted(req)
        return req

    def _state(self) -> tuple[int, int]:
        return sum([requests.changes for requests in self._watched]), self._memory.releases
