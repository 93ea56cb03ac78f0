"""Who may use a prefill worker's memory.

KV that a decode worker has made room for always leaves. Any other may wait for ever, perhaps for room that is taken
by a request in this worker's queue. So the queue holds only the strongest claims, and weaker ones give way to them.
"""

from collections.abc import Mapping
from enum import IntEnum, auto
from functools import partial

from headrace.core.list_kind import ListKind
from headrace.core.request import Request
from headrace.disaggregation.outgoing import Outgoing
from headrace.scheduler.policies import preemption_key, queue_key
from headrace.scheduler.request_list import ListError, move
from headrace.scheduler.scheduler import Scheduler


class Claim(IntEnum):
    OPTIMISTIC = auto()  # it would start ahead of its peer
    WANTED = auto()  # its peer will make room once it is computed, or it has no need of one
    PULLED = auto()  # its peer has made room


class Claims:
    def __init__(self, scheduler: Scheduler, transfers: Mapping[int, Outgoing], attempts: int) -> None:
        self._scheduler = scheduler
        self._lists = scheduler.lists
        self._bootstrap = scheduler.lists[ListKind.PD_BOOTSTRAP]
        self._transfers = transfers
        self._attempts = attempts

    def arrange(self) -> None:
        lists = self._lists
        if not (self._bootstrap or lists.waiting):
            return
        running = max(map(self._claim, lists.retractable()), default=Claim.OPTIMISTIC)
        candidates = [req for req in self._bootstrap if self._may_start(req, running)]
        strongest = max(map(self._claim, [*candidates, *lists.waiting]), default=Claim.OPTIMISTIC)
        weaker = [req for req in lists.waiting if req.serial in self._transfers and self._claim(req) < strongest]
        move(weaker, lists.waiting, self._bootstrap)
        candidates = [req for req in candidates if self._claim(req) is strongest]
        if strongest is Claim.OPTIMISTIC:  # the others still wait for their peers, not for a row
            candidates.sort(key=partial(queue_key, policy=self._scheduler.config.policy))
            del candidates[max(len(self._scheduler.memory.free_rows) - len(lists.waiting), 0) :]
        move(candidates, self._bootstrap, lists.waiting)
        self._clear_the_way(strongest)

    def requeue(self, req: Request) -> None:
        """It gives up its row and its draw. Its KV stays cached until needed, so the next attempt may cost little."""
        if req.owner not in (ListKind.RESTORING, ListKind.CHUNKED, ListKind.PREFILL_LAUNCHED, ListKind.PD_SENDING):
            raise ListError(f"{req.spec.rid!r} cannot be requeued from {req.owner}")
        transfer = self._transfers[req.serial]
        transfer.retries += 1
        transfer.start_again()
        self._scheduler.meter.totals.prefill_retries += 1
        self._scheduler.memory.release(req)
        move([req], self._lists.of(req), self._bootstrap)

    def _claim(self, req: Request) -> Claim:
        transfer = self._transfers.get(req.serial)
        if transfer and transfer.pulled:
            return Claim.PULLED
        return Claim.WANTED if transfer is None or transfer.after_prefill else Claim.OPTIMISTIC

    def _may_start(self, req: Request, running: Claim) -> bool:
        claim, retries = self._claim(req), self._transfers[req.serial].retries
        if retries and claim < running:
            return False  # with a higher priority, it would preempt the request that it gave way to
        return claim > Claim.OPTIMISTIC or retries < self._attempts

    def _clear_the_way(self, strongest: Claim) -> None:
        lists, memory = self._lists, self._scheduler.memory
        weaker = [req for req in lists.holders() if req.serial in self._transfers and self._claim(req) < strongest]
        for req in sorted(weaker, key=lambda req: (self._claim(req), req not in lists.chunked, preemption_key(req))):
            takes_the_budget = req in lists.chunked and self._claim(req) is Claim.OPTIMISTIC
            # Memory that is freed when a step ends may be enough.
            if not takes_the_budget and (memory.awaiting_steps() or self._scheduler.admission.head_fits()):
                return
            self.requeue(req)
