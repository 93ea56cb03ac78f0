"""The scheduler's request lists, and what a request owns in each."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import cast

from headrace.core.list_kind import ListKind, Load
from headrace.core.messages import Aborted
from headrace.core.request import Request
from headrace.kv_cache.manager import KvCacheManager
from headrace.scheduler.config import Policy
from headrace.scheduler.outbox import Outbox
from headrace.scheduler.policies import QueueKey, queue_key
from headrace.scheduler.request_list import RequestList


class OutsideWaitList(RequestList):
    """Requests that hold no KV and wait for work outside the scheduler, such as compiling a grammar.

    Aborting such a request also cancels that work.
    """

    def __init__(self, kind: ListKind, outbox: Outbox) -> None:
        super().__init__(kind, outbox.clock)
        self._outbox = outbox

    def _end(self, req: Request, reason: Aborted) -> None:
        if req.cancel_wait:
            req.cancel_wait()
        self._outbox.finish(req, reason)


class WaitingList(RequestList):
    """A waiting queue, in scheduling order. Its requests wait for a batch slot and KV pages, and own nothing."""

    def __init__(self, kind: ListKind, outbox: Outbox, policy: Policy) -> None:
        super().__init__(kind, outbox.clock)
        self._outbox = outbox
        self._policy = policy
        self._keys: list[QueueKey] = []  # the members' queue keys, in sorted order
        self.never_admitted = 0  # the number of members that are new, and not retracted

    def join(self, req: Request) -> None:
        super().join(req)
        insort(self._keys, queue_key(req, self._policy))
        self.never_admitted += req.admitted_at is None

    def leave(self, req: Request) -> None:
        super().leave(req)
        del self._keys[self.ahead_of(req)]
        self.never_admitted -= req.admitted_at is None

    @property
    def retracted(self) -> int:
        return len(self) - self.never_admitted

    @property
    def first_key(self) -> QueueKey:
        return self._keys[0]

    def ahead_of(self, req: Request) -> int:
        """Returns the number of requests that are ahead of `req` in the queue."""
        return bisect_left(self._keys, queue_key(req, self._policy))

    def first_to_last(self) -> Iterator[Request]:
        return (self._members[key.serial] for key in self._keys)

    def first_of_call(self, is_wanted: Callable[[str], bool], lookahead: int) -> Request | None:
        """Returns the first waiting request for whose API call `is_wanted` returns True, or None.

        Only the first `lookahead` requests are searched, and only those with the same priority as the head of the
        queue. This runs for every admission, so `is_wanted` is asked once for each API call and not for each request.
        """
        # `num_top_priority` counts the leading requests that have the same priority as the head of the queue.
        num_top_priority = bisect_right(self._keys, self.first_key.rank, key=attrgetter("rank"))
        calls = list(map(attrgetter("call"), self._keys[: min(num_top_priority, lookahead)]))
        wanted_call = next(filter(is_wanted, dict.fromkeys(calls)), None)
        return None if wanted_call is None else self._members[self._keys[calls.index(wanted_call)].serial]

    def last_to_first(self) -> Iterator[Request]:
        return (self._members[key.serial] for key in reversed(self._keys))

    def _end(self, req: Request, reason: Aborted) -> None:
        self._outbox.finish(req, reason)


class KvHoldingList(RequestList):
    """Requests that own a batch slot and KV pages, and any copy to or from those pages."""

    def __init__(self, kind: ListKind, outbox: Outbox, kv_cache: KvCacheManager) -> None:
        super().__init__(kind, outbox.clock)
        self._outbox = outbox
        self._kv_cache = kv_cache

    def _end(self, req: Request, reason: Aborted) -> None:
        self._kv_cache.release(req)
        self._outbox.finish(req, reason)


class Lists:
    """Holds one request list for each `ListKind`, and answers questions that span them.

    The scheduler's own lists are attributes. A plugin gets its list by indexing with a `ListKind`.
    """

    def __init__(self, outbox: Outbox, kv_cache: KvCacheManager, policy: Policy) -> None:
        def make(kind: ListKind) -> RequestList:
            if kind.holds_kv:
                return KvHoldingList(kind, outbox, kv_cache)
            return WaitingList(kind, outbox, policy) if kind.load is Load.CAPACITY else OutsideWaitList(kind, outbox)

        self.by_kind = {kind: make(kind) for kind in ListKind}
        self.grammar = self[ListKind.GRAMMAR]
        self.waiting = cast(WaitingList, self[ListKind.WAITING])
        self.chunked = self[ListKind.CHUNKED]
        self.prefill_launched = self[ListKind.PREFILL_LAUNCHED]
        self.decoding = self[ListKind.DECODING]
        self.withheld = self[ListKind.WITHHELD]
        self.queues = [each for each in self.by_kind.values() if isinstance(each, WaitingList)]
        self.stepped = [each for kind, each in self.by_kind.items() if kind.load is Load.RUNNING]
        self.unretractable = [each for kind, each in self.by_kind.items() if kind.holds_kv and not kind.retractable]

    def __getitem__(self, kind: ListKind) -> RequestList:
        return self.by_kind[kind]

    def of(self, req: Request) -> RequestList:
        assert req.owner is not None
        return self.by_kind[req.owner]

    def find(self, serial: int) -> Request | None:
        return next((req for each in self.by_kind.values() if (req := each.get(serial))), None)

    def latest_named(self, rid: str) -> Request | None:
        """Returns the newest request whose id or parent is `rid`, or None.

        In each list, only the matching request that joined last is considered.
        """
        found = filter(None, (each.last_named(rid) for each in self.by_kind.values()))
        return max(found, key=lambda req: req.serial, default=None)

    def require(self, serial: int) -> Request:
        req = self.find(serial)
        assert req is not None
        return req

    def next_queue(self) -> WaitingList:
        """Returns the waiting queue whose head is the next to be admitted."""
        return min(filter(None, self.queues), key=lambda queue: queue.first_key, default=self.waiting)

    @property
    def resuming(self) -> int:
        """The number of retracted requests that wait to be admitted again."""
        return sum([queue.retracted for queue in self.queues])

    def running(self) -> list[Request]:
        """Returns the requests that steps are computing."""
        return [req for each in self.stepped for req in each]

    def retractable(self) -> list[Request]:
        return [req for kind, each in self.by_kind.items() if kind.retractable for req in each]

    def holders(self) -> list[Request]:
        """Returns the requests that hold a batch slot and KV pages, whether or not steps are computing them."""
        return [req for kind, each in self.by_kind.items() if kind.holds_kv for req in each]

    def deferred(self) -> list[RequestList]:
        """Returns the lists whose requests hold no KV, and wait for something other than a batch slot or KV pages.

        The grammar list is an example. These requests count towards `--max-queued-requests`.
        """
        return [each for kind, each in self.by_kind.items() if kind.load is Load.DEFERRED and not kind.holds_kv]
