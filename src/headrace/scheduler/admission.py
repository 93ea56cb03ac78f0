"""Who gets a row and KV, and who gives them up."""

from headrace.core.list_kind import Load
from headrace.core.request import Request
from headrace.core.step import PAGE_TOKENS
from headrace.scheduler.config import SchedulerConfig
from headrace.scheduler.lists import Lists
from headrace.scheduler.memory import Memory
from headrace.scheduler.meter import Meter
from headrace.scheduler.outbox import Clock
from headrace.scheduler.policies import LongestPrefixFirst, preemption_key, retraction_key
from headrace.scheduler.request_list import move


class Admission:
    """Optimistic: a request needs room for its known tokens only, and retraction covers the rest."""

    def __init__(self, config: SchedulerConfig, lists: Lists, memory: Memory, meter: Meter, clock: Clock) -> None:
        self._preemption_threshold = config.preemption_threshold
        self._lists = lists
        self._memory = memory
        self._meter = meter
        self._clock = clock
        self._lpm = LongestPrefixFirst(lambda req: len(memory.match(req))) if config.policy == "lpm" else None
        self._refused_at: tuple[int, int] | None = None
        self._refused_serial = -1

    @property
    def short_of_pages(self) -> bool:
        """Whether a request still waits that had a row, and was turned away for want of KV."""
        return self._lists.waiting.get(self._refused_serial) is not None

    def admit_next(self) -> Request | None:
        """Move the request whose turn it is to the chunked list. Nobody passes one that does not fit."""
        waiting, memory = self._lists.waiting, self._memory
        if not waiting or not memory.free_rows or self._refused_at == (waiting.changes, memory.releases):
            return None
        head = next(waiting.first_to_last())
        req = self._lpm.choose(waiting.first_to_last()) if self._lpm else head
        hit = memory.match(req)
        # A spare page for each running request, so that the next step does not undo this admission.
        if not memory.fits(req, hit, self._lists.count(Load.RUNNING)):
            self._refused_at, self._refused_serial = (waiting.changes, memory.releases), req.serial
            return None
        move([req], waiting, self._lists.chunked)
        memory.admit(req, hit)
        if self._lpm:
            self._lpm.admitted(was_head=req is head)
        if req.admitted_at is None:
            req.admitted_at = self._clock()
            req.cached_tokens = req.computed
            self._meter.first_admitted(req)
        return req

    def preemption_victims(self) -> list[Request]:
        """The fewest of the worst running requests whose leaving lets the first waiter in. Empty if no set would."""
        if self._preemption_threshold is None or not self._lists.waiting:
            return []
        head = next(self._lists.waiting.first_to_last())
        running = self._lists.running()
        bar = head.spec.priority - self._preemption_threshold
        beaten = sorted((req for req in running if req.spec.priority < bar), key=preemption_key)
        if not beaten:
            return []
        hit = self._memory.match(head)
        for count in range(len(beaten) + 1):
            if self._memory.fits(head, hit, len(running) - count, without=beaten[:count]):
                return beaten[:count]
        return []

    def grow(self, decoders: list[Request]) -> bool:
        """Give a page to each decoder that has filled its last. False, giving none, if there are too few."""
        full = [lease for req in decoders if (lease := req.lease) and req.scheduled == len(lease.pages) * PAGE_TOKENS]
        if not self._memory.make_available(len(full)):
            return False
        for lease in full:
            self._memory.cache.grow(lease)
        return True

    def retraction_victim(self) -> Request:
        return min(self._lists.running(), key=retraction_key)

    def retract(self, req: Request) -> None:
        """It keeps its output. Its KV stays cached until needed, so resuming may cost little."""
        self._memory.release(req)
        req.num_retractions += 1
        self._meter.retracted(req)
        move([req], self._lists.of(req), self._lists.waiting)
