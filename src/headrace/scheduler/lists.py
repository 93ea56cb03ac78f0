"""The request lists, and what a request owns in each."""

from bisect import bisect_left, insort
from collections.abc import Iterator

from headrace.core.list_kind import ListKind, Load
from headrace.core.messages import Aborted
from headrace.core.request import Request
from headrace.scheduler.config import Policy
from headrace.scheduler.memory import Memory
from headrace.scheduler.outbox import Outbox
from headrace.scheduler.policies import QueueKey, queue_key
from headrace.scheduler.request_list import RequestList


class OutsideWaitList(RequestList):
    """Requests that wait for work outside the scheduler. They own that work, and no KV."""

    def __init__(self, kind: ListKind, outbox: Outbox) -> None:
        super().__init__(kind, outbox.clock)
        self._outbox = outbox

    def _end(self, req: Request, reason: Aborted) -> None:
        if req.cancel_wait:
            req.cancel_wait()
        self._outbox.finish(req, reason)


class WaitingList(RequestList):
    """Requests that wait for a row and for KV. They own nothing. Also knows whose turn it is."""

    def __init__(self, kind: ListKind, outbox: Outbox, policy: Policy) -> None:
        super().__init__(kind, outbox.clock)
        self._outbox = outbox
        self._policy = policy
        self._turns: list[QueueKey] = []  # sorted
        self.never_admitted = 0

    def join(self, req: Request) -> None:
        super().join(req)
        insort(self._turns, queue_key(req, self._policy))
        self.never_admitted += req.admitted_at is None

    def leave(self, req: Request) -> None:
        super().leave(req)
        del self._turns[self.ahead_of(req)]
        self.never_admitted -= req.admitted_at is None

    @property
    def retracted(self) -> int:
        return len(self) - self.never_admitted

    @property
    def first_key(self) -> QueueKey:
        return self._turns[0]

    def ahead_of(self, req: Request) -> int:
        return bisect_left(self._turns, queue_key(req, self._policy))

    def first_to_last(self) -> Iterator[Request]:
        return (self._members[key.serial] for key in self._turns)

    def last_to_first(self) -> Iterator[Request]:
        return (self._members[key.serial] for key in reversed(self._turns))

    def _end(self, req: Request, reason: Aborted) -> None:
        self._outbox.finish(req, reason)


class HoldingList(RequestList):
    """Requests that own a row and KV, and any copy to or from it."""

    def __init__(self, kind: ListKind, outbox: Outbox, memory: Memory) -> None:
        super().__init__(kind, outbox.clock)
        self._outbox = outbox
        self._memory = memory

    def _end(self, req: Request, reason: Aborted) -> None:
        self._memory.release(req)
        self._outbox.finish(req, reason)


class Lists:
    """Every list, by name for the code that moves requests and by kind for the code that reads them."""

    def __init__(self, outbox: Outbox, memory: Memory, policy: Policy) -> None:
        self.grammar = OutsideWaitList(ListKind.GRAMMAR, outbox)
        self.waiting = WaitingList(ListKind.WAITING, outbox, policy)
        self.chunked = HoldingList(ListKind.CHUNKED, outbox, memory)
        self.prefill_launched = HoldingList(ListKind.PREFILL_LAUNCHED, outbox, memory)
        self.decoding = HoldingList(ListKind.DECODING, outbox, memory)
        self.restoring = HoldingList(ListKind.RESTORING, outbox, memory)
        self.withheld = OutsideWaitList(ListKind.WITHHELD, outbox)
        self.bootstrap = OutsideWaitList(ListKind.PD_BOOTSTRAP, outbox)
        self.sending = HoldingList(ListKind.PD_SENDING, outbox, memory)
        self.prealloc = OutsideWaitList(ListKind.PD_PREALLOC, outbox)
        self.receiving = HoldingList(ListKind.PD_RECEIVING, outbox, memory)
        self.retracted = WaitingList(ListKind.PD_RETRACTED, outbox, policy)
        self.held = WaitingList(ListKind.PD_HELD, outbox, policy)
        self.by_kind: dict[ListKind, RequestList] = {each.kind: each for each in vars(self).values()}

    def of(self, req: Request) -> RequestList:
        assert req.owner is not None
        return self.by_kind[req.owner]

    def find(self, serial: int) -> Request | None:
        return next((req for each in self.by_kind.values() if (req := each.get(serial))), None)

    def require(self, serial: int) -> Request:
        req = self.find(serial)
        assert req is not None
        return req

    def next_queue(self) -> WaitingList:
        """The list whose head is the next to get KV."""
        if self.retracted and (not self.waiting or self.retracted.first_key < self.waiting.first_key):
            return self.retracted
        return self.waiting

    @property
    def resuming(self) -> int:
        """How many have had KV, and wait to have it again."""
        return self.waiting.retracted + len(self.retracted) + len(self.held)

    def running(self) -> list[Request]:
        return [req for kind, each in self.by_kind.items() if kind.load is Load.RUNNING for req in each]

    def retractable(self) -> list[Request]:
        """Those whose KV no peer has a part in."""
        return [*self.running(), *self.restoring]

    def holders(self) -> list[Request]:
        return [req for kind, each in self.by_kind.items() if kind.holds_kv for req in each]

    def deferred(self) -> list[RequestList]:
        """The lists that are part of the queue, though their requests do not wait for KV yet."""
        return [each for kind, each in self.by_kind.items() if kind.load is Load.DEFERRED and not kind.holds_kv]
