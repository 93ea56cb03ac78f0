"""`RequestList`, the only container of requests, and `move`, which transfers them between lists."""

from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice

from headrace.core.list_kind import ListKind
from headrace.core.messages import Aborted, AbortReq
from headrace.core.request import Request
from headrace.core.snapshot import ListStats
from headrace.scheduler.outbox import Clock


class ListError(AssertionError):
    """A request was about to be in two lists, or to leave one that it is not in. Always a bug."""


class RequestList(ABC):
    """The requests that are in one state, in the order that they joined.

    A request can be in only one list, which it records as `owner`. An abort therefore reaches every request by asking
    each list. Each subclass implements `_end`, which releases what a request owns while it is in that list.

    The list also indexes its requests by *name*, which is a request's own id or the id of one of its parents.
    """

    def __init__(self, kind: ListKind, clock: Clock) -> None:
        self.kind = kind
        self.changes = 0  # the number of joins and leaves so far
        self.on_change: Callable[[Request], None] | None = None  # called for each request that joins or leaves
        self._clock = clock
        self._members: OrderedDict[int, Request] = OrderedDict()
        # Maps a name to one serial, or to a dict that serves as an ordered set of serials. Most names belong to a
        # single request, and a bare int takes far less memory than a dict.
        self._serials_by_name: dict[str, int | dict[int, None]] = {}
        self._tokens = 0
        self._priority_labels: Counter[str] = Counter()
        self._stats: ListStats | None = None
        # `get(serial)` returns a member or None. It is bound once here, because commit calls it for every token.
        self.get = self._members.get

    def __iter__(self) -> Iterator[Request]:
        return iter(self._members.values())

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, req: Request) -> bool:
        return self._members.get(req.serial) is req

    def first_to_last(self) -> Iterator[Request]:
        """Iterates in scheduling order."""
        return iter(self)

    def named(self, rid: str) -> Iterator[Request]:
        """Iterates over the requests with this id or this parent."""
        return (self._members[serial] for serial in self._serials_named(rid))

    def count_named(self, rid: str) -> int:
        return len(self._serials_named(rid))

    def last_named(self, rid: str) -> Request | None:
        serials = self._serials_named(rid)
        return self._members[next(reversed(serials))] if serials else None

    def join(self, req: Request) -> None:
        if req.owner is not None or req.serial in self._members:
            raise ListError(f"{req.params.rid!r} cannot join {self.kind.value}: it is in {req.owner or self.kind}")
        req.owner = self.kind
        req.timeline.enter(self.kind, self._clock())
        self._members[req.serial] = req
        for name in {req.params.rid, *req.params.parents}:
            serials = self._serials_by_name.setdefault(name, req.serial)
            if isinstance(serials, dict):
                serials[req.serial] = None
            elif serials != req.serial:
                self._serials_by_name[name] = dict.fromkeys((serials, req.serial))
        req.tokens_at_join = len(req.tokens)
        self._count(req, req.tokens_at_join, 1)

    def leave(self, req: Request) -> None:
        self.expect([req])
        req.owner = None
        del self._members[req.serial]
        for name in {req.params.rid, *req.params.parents}:
            serials = self._serials_by_name[name]
            if isinstance(serials, int) or len(serials) == 1:
                del self._serials_by_name[name]
            else:
                del serials[req.serial]
        self._count(req, -req.tokens_at_join, -1)

    def expect(self, reqs: Collection[Request]) -> None:
        """Raises `ListError` unless all of `reqs` are in this list."""
        for req in reqs:
            if req not in self:
                raise ListError(f"{req.params.rid!r} is not in {self.kind.value}")

    def take(self, abort_req: AbortReq) -> list[Request]:
        """Removes and returns the requests that `abort_req` matches."""
        if abort_req.abort_all:
            return self.clear()
        # `matches` decides which requests are aborted. The index by name only narrows the search, because scanning the
        # whole list for each abort would take quadratic time when many clients disconnect at once.
        candidates = self if abort_req.prefix else self.named(abort_req.rid)
        matching = (req for req in candidates if abort_req.matches(req.params.rid, req.params.parents))
        return self._remove(list(islice(matching, abort_req.limit)))

    def clear(self) -> list[Request]:
        return self._remove(list(self))

    def abort(self, abort_req: AbortReq) -> None:
        for req in self.take(abort_req):
            self._end(req, abort_req.reason)

    def abort_one(self, req: Request, reason: Aborted) -> None:
        self.leave(req)
        self._end(req, reason)

    def stats(self) -> ListStats:
        if self._stats is None:
            # The unary plus copies the counter, without the labels whose count is zero.
            self._stats = ListStats(len(self), self._tokens, +self._priority_labels)
        return self._stats

    @abstractmethod
    def _end(self, req: Request, reason: Aborted) -> None:
        """Frees what an aborted request owned in this list, which it has just left, and sends its final output."""

    def _serials_named(self, rid: str) -> dict[int, None] | tuple[int, ...]:
        serials = self._serials_by_name.get(rid, ())
        return (serials,) if isinstance(serials, int) else serials

    def _remove(self, reqs: list[Request]) -> list[Request]:
        for req in reqs:
            self.leave(req)
        return reqs

    def _count(self, req: Request, tokens: int, requests: int) -> None:
        self.changes += 1
        self._tokens += tokens
        self._stats = None
        if req.params.priority_label:
            self._priority_labels[req.params.priority_label] += requests
        if self.on_change:
            self.on_change(req)


def move(reqs: Sequence[Request], src: RequestList, dst: RequestList) -> None:
    """Moves requests from `src` to `dst`, the only way between lists. If this raises, nothing has changed."""
    src.expect(reqs)
    if len({req.serial for req in reqs}) != len(reqs):
        raise ListError(f"a request is named twice in a move from {src.kind.value} to {dst.kind.value}")
    for req in reqs:
        src.leave(req)
        dst.join(req)
