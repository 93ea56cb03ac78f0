"""The side that computes prompts, and hands each one's KV and first token to a decode worker.

It also ends the halves that have no twin, for both workers. A pair has no deadline, however slow it is: the link's
heartbeat shows that both workers live, and whatever ends one half ends the other.
"""

from typing import Final

from headrace.core.list_kind import ListKind
from headrace.core.messages import Aborted, Bootstrap, FinishReason, ReachedLength
from headrace.core.request import Request
from headrace.features.disaggregation.base_connector import Side, cause_of, ended_by
from headrace.features.disaggregation.claims import Claims
from headrace.features.disaggregation.outgoing import OutgoingTransfer
from headrace.features.disaggregation.peer_messages import Ask, Cancel, Misplaced, Notice, Pull, Refuse, Withdraw
from headrace.features.disaggregation.rooms import (
    LONE_SECONDS,
    MAX_NOTICED_ROOMS,
    EarlyAsks,
    LoneRooms,
    Peer,
    PreparedRooms,
    Tombstones,
)
from headrace.features.disaggregation.transport_events import LinkEvent, LinkLost, PagesSent, Received, Transport
from headrace.features.disaggregation.weights import ServedWeights
from headrace.scheduler.output_tokens import extend
from headrace.scheduler.plugin import FirstToken
from headrace.scheduler.request_list import RequestList, move
from headrace.scheduler.scheduler import Scheduler

ROOM_TAKEN: Final = Aborted("Another request is using this bootstrap_room.", 400)
NOT_TWINS: Final = Aborted("The two workers have different prompts or adapter weights for this bootstrap_room.", 400)
TOO_MANY_ASKS: Final = Aborted("Too many requests have reached a decode worker and not this one.", 503)
NO_DECODE_HALF: Final = Aborted(f"No decode worker has had this bootstrap_room for {LONE_SECONDS:g} s.", 500)
NO_PREFILL_HALF: Final = Aborted(f"No request has come with this bootstrap_room for {LONE_SECONDS:g} s.", 500)
CAME_LATE: Final = Aborted(f"It had waited {LONE_SECONDS:g} s for this half.", 500)


class Prefill(Side):
    def __init__(
        self, scheduler: Scheduler, transport: Transport, weights: ServedWeights, attempts: int = 0, replicas: int = 1
    ) -> None:
        super().__init__(scheduler, transport, weights)
        self._bootstrap = scheduler.lists[ListKind.PD_BOOTSTRAP]
        self._sending = scheduler.lists[ListKind.PD_SENDING]
        self._replicas = replicas
        self._transfers: dict[int, OutgoingTransfer] = {}  # by serial
        self._by_room: dict[int, OutgoingTransfer] = {}
        self._by_peer: dict[Peer, OutgoingTransfer] = {}
        self._early_asks = EarlyAsks()
        self._prepared_here: PreparedRooms[int] = PreparedRooms()
        self._prepared_there: PreparedRooms[Peer] = PreparedRooms()
        self._lone = LoneRooms(scheduler.clock)
        self._ended_here = Tombstones(scheduler.clock)
        self._ended_there = Tombstones(scheduler.clock)
        self.claims = Claims(scheduler, self._transfers, attempts)

    def advance(self) -> None:
        super().advance()
        for room in self._lone.take_overdue():
            self._end_if_alone(room)
        if self._lone:  # the transport wakes this in the middle of a step too, which on a CPU can be long
            self._transport.wake_after(self._lone.seconds_left)

    def planning(self) -> None:
        self.claims.arrange()

    def queue_for(self, req: Request, queue: RequestList) -> RequestList:
        return self._bootstrap if req.spec.bootstrap else queue

    def expecting(self, number: int, bootstraps: list[Bootstrap]) -> None:
        if bootstraps:
            self._prepared_here.add(number, [bootstrap.room for bootstrap in bootstraps])
        else:
            self._prepared_here.remove(number)

    def arrived(self, req: Request) -> None:
        if not (bootstrap := req.spec.bootstrap):
            return
        room = bootstrap.room
        if room in self._by_room:
            self._abort(req.serial, ROOM_TAKEN)
            return
        self._ended_here.take(room)
        if reason := self._ended_there.take(room):
            self._count_failure(reason, pulled=False)
            self._abort(req.serial, reason)
            return
        transfer = OutgoingTransfer(req.serial, room, self._digest_of(req), self._cargo, self._weights)
        self._transfers[req.serial] = self._by_room[room] = transfer
        self.claims.update(req)
        req.max_length = min(req.max_length, req.prompt_length + 1)
        if self._early_asks.has(room):
            self._pair(transfer, *self._early_asks.take(room))
        else:
            self._wait_for_twin(room)

    def refused(self, bootstrap: Bootstrap | None, reason: Aborted) -> None:
        if not bootstrap or bootstrap.room in self._by_room:
            return
        if self._early_asks.has(bootstrap.room):
            self._lone.stop(bootstrap.room)
            self._cancel(self._early_asks.take(bootstrap.room)[0], reason)
        elif not self._ended_there.take(bootstrap.room):
            self._ended_here.leave(bootstrap.room, reason)

    def chunk_computed(self, req: Request) -> None:
        if transfer := self._transfers.get(req.serial):
            transfer.ready = req.computed
            transfer.proceed(req, self._transport)

    def takes_computed(self, req: Request, draw: FirstToken) -> bool:
        if not (transfer := self._transfers.get(req.serial)):
            return False
        move([req], self._lists.prefill_launched, self._sending)
        transfer.draw, transfer.prefill_spans, req.prefill_spans = draw, req.prefill_spans, None
        self.chunk_computed(req)
        return True

    def retracting(self, req: Request, queue: RequestList) -> RequestList:
        if transfer := self._transfers.get(req.serial):
            transfer.start_again()
        return queue

    def ended(self, req: Request, reason: FinishReason) -> None:
        if not (transfer := self._transfers.get(req.serial)):
            return
        assert isinstance(reason, Aborted)
        self._forget(transfer)
        self._count_failure(reason, transfer.pulled)
        if transfer.peer:
            self._cancel(transfer.peer, reason)
        else:
            self._ended_here.leave(transfer.room, reason)

    def retract_all(self) -> None:
        for req in list(self._sending):
            if (transfer := self._transfers[req.serial]).handed_over:
                self._finish(transfer)  # if that cuts its pages short, its decode worker computes them
            else:
                self._scheduler.admission.retract(req)

    def _handle(self, event: LinkEvent) -> None:
        match event:
            case Received(link, Notice() as notice):
                self._noticed(Peer(link, notice.number), notice)
            case Received(link, Withdraw(number)):
                # Another replica of that worker may have the request, and its `Ask` may be on the way.
                for room in self._prepared_there.remove(Peer(link, number)):
                    if room in self._lone:
                        self._wait_for_twin(room)
            case Received(link, Ask() as ask):
                self._asked(Peer(link, ask.transfer), ask)
            case Received(link, Pull(number)):
                if (transfer := self._by_peer.get(Peer(link, number))) and transfer.offered and not transfer.pulled:
                    self._pulled(transfer)
            case Received(link, Cancel(number, cause)):
                self._peer_left(Peer(link, number), ended_by("decode", cause))
            case Received(_, Refuse(room, cause)):
                self._peer_refused(room, ended_by("decode", cause))
            case PagesSent(link, number):
                if transfer := self._by_peer.get(Peer(link, number)):
                    self._pages_sent(transfer, event)
            case LinkLost(link, cause, status):
                self._link_lost(link, Aborted(cause, status))

    def _link_lost(self, link: int, reason: Aborted) -> None:
        for peer in [*self._early_asks.on(link), *(peer for peer in self._by_peer if peer.link == link)]:
            self._peer_left(peer, reason)
        for notice in self._prepared_there.names():
            for room in self._prepared_there.remove(notice) if notice.link == link else ():
                if (transfer := self._by_room.get(room)) and not transfer.peer:
                    self._abort(transfer.serial, reason)

    def _noticed(self, name: Peer, notice: Notice) -> None:
        if notice.replicas not in (None, self._replicas):
            self._transport.send(name.link, Misplaced(notice.number, self._replicas))
        elif self._prepared_there.size + len(notice.rooms) <= MAX_NOTICED_ROOMS:
            self._prepared_there.add(name, notice.rooms)

    def _wait_for_twin(self, room: int) -> None:
        self._lone.start(room)
        if len(self._lone) == 1:
            self._transport.wake_after(LONE_SECONDS)

    def _end_if_alone(self, room: int) -> None:
        transfer = self._by_room.get(room)
        if room in (self._prepared_there if transfer else self._prepared_here):
            self._lone.start(room)
        elif transfer:
            self._abort(transfer.serial, NO_DECODE_HALF)
        else:
            self._cancel(self._early_asks.take(room)[0], NO_PREFILL_HALF)
            self._ended_there.leave(room, ended_by("decode", cause_of(CAME_LATE)))

    def _asked(self, peer: Peer, ask: Ask) -> None:
        if peer in self._by_peer or peer in self._early_asks:
            return
        transfer = self._by_room.get(ask.room)
        if ask.replicas not in (None, self._replicas):
            self._transport.send(peer.link, Misplaced(peer.transfer, self._replicas))
        elif self._early_asks.has(ask.room) or (transfer and transfer.peer):
            self._cancel(peer, ROOM_TAKEN)
        elif transfer:
            self._pair(transfer, peer, ask)
        elif reason := self._ended_here.take(ask.room):
            self._cancel(peer, reason)
        elif self._early_asks.is_full:
            self._cancel(peer, TOO_MANY_ASKS)
        else:
            self._ended_there.take(ask.room)
            self._early_asks.add(peer, ask)
            self._wait_for_twin(ask.room)

    def _pair(self, transfer: OutgoingTransfer, peer: Peer, ask: Ask) -> None:
        transfer.peer, transfer.after_prefill = peer, ask.after_prefill
        self._by_peer[peer] = transfer
        self._lone.stop(transfer.room)
        if ask.digest == transfer.digest:
            req = self._lists.require(transfer.serial)
            self.claims.update(req)
            transfer.proceed(req, self._transport)
        else:
            self._abort(transfer.serial, NOT_TWINS)

    def _pulled(self, transfer: OutgoingTransfer) -> None:
        req, transfer.pulled = self._lists.require(transfer.serial), True
        if req in self._bootstrap:
            move([req], self._bootstrap, self._lists.waiting)
        else:
            self.claims.update(req)
        transfer.proceed(req, self._transport)

    def _peer_left(self, peer: Peer, reason: Aborted) -> None:
        if transfer := self._by_peer.get(peer):
            self._abort(transfer.serial, reason)
        elif peer in self._early_asks:
            room = self._early_asks.withdraw(peer)
            self._lone.stop(room)
            self._ended_there.leave(room, reason)

    def _peer_refused(self, room: int, reason: Aborted) -> None:
        transfer = self._by_room.get(room)
        if self._early_asks.has(room) or (transfer and transfer.peer):
            return  # it was not the twin of the request that has this room
        if transfer:
            self._abort(transfer.serial, reason)
        if not self._ended_here.take(room):
            self._ended_there.leave(room, reason)

    def _pages_sent(self, transfer: OutgoingTransfer, pages: PagesSent) -> None:
        transfer.transferred.nbytes += pages.count * self._transport.page_bytes[pages.group]
        transfer.transferred.seconds += pages.seconds
        # The last page leaves once only, so an earlier lease's event is never taken for the end.
        if transfer.handed_over and pages.first + pages.count == transfer.sent:
            self._finish(transfer)

    def _finish(self, transfer: OutgoingTransfer) -> None:
        req, draw = self._lists.require(transfer.serial), transfer.draw
        assert draw is not None
        self._forget(transfer)
        req.transferred, req.prefill_spans = transfer.transferred, transfer.prefill_spans
        self._scheduler.meter.transferred(transfer.transferred, len(draw.tokens))
        extend(req, draw.tokens, draw.version)  # whether that ends the answer is for the decode worker to find
        req.logprobs += draw.logprobs
        self._scheduler.finish(req, ReachedLength(0))

    def _forget(self, transfer: OutgoingTransfer) -> None:
        del self._transfers[transfer.serial], self._by_room[transfer.room]
        self._lone.stop(transfer.room)
        if transfer.peer:
            del self._by_peer[transfer.peer]

    def _cancel(self, peer: Peer, reason: Aborted) -> None:
        self._transport.send(peer.link, Cancel(peer.transfer, cause_of(reason)))
