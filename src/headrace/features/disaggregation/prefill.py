"""The prefill worker's KV connector: sends each prompt's KV and first token to a decode worker.

A gateway sends each request to both workers with the same bootstrap room, and each copy is the other's peer request. If
only one copy arrives, the prefill worker times it out, whichever worker holds it. Once the two are paired there is no
deadline: the connection's heartbeat shows that both workers are alive, and whatever ends a request also ends its peer.
The messages between the workers are defined in `peer_messages.py`.
"""

from typing import Final

from headrace.core.list_kind import ListKind
from headrace.core.messages import Aborted, Bootstrap, FinishReason, ReachedLength
from headrace.core.request import Request
from headrace.features.disaggregation.base_connector import PdConnector, cause_of, ended_by
from headrace.features.disaggregation.claims import Claims
from headrace.features.disaggregation.outgoing import OutgoingTransfer
from headrace.features.disaggregation.peer_messages import (
    Ask,
    Cancel,
    Notice,
    Pull,
    Refuse,
    Withdraw,
    WrongReplicaCount,
)
from headrace.features.disaggregation.rooms import (
    MAX_NOTICED_ROOMS,
    PAIRING_TIMEOUT_SECONDS,
    AnnouncedRooms,
    EarlyAsks,
    PairingDeadlines,
    Tombstones,
    TransferKey,
)
from headrace.features.disaggregation.transport_events import (
    ConnectionLost,
    PagesSent,
    Received,
    Transport,
    TransportEvent,
)
from headrace.features.disaggregation.weights import ServedWeights
from headrace.scheduler.output_tokens import append_output
from headrace.scheduler.plugin import FirstToken, StepObserver
from headrace.scheduler.request_list import RequestList, move
from headrace.scheduler.scheduler import Scheduler

ROOM_TAKEN: Final = Aborted("Another request is using this bootstrap_room.", 400)
PEER_MISMATCH: Final = Aborted(
    "The two workers have different prompts or adapter weights for this bootstrap_room.", 400
)
TOO_MANY_ASKS: Final = Aborted("Too many requests have reached a decode worker and not this one.", 503)
NO_DECODE_REQUEST: Final = Aborted(
    f"No decode worker has had this bootstrap_room for {PAIRING_TIMEOUT_SECONDS:g} s.", 500
)
NO_PREFILL_REQUEST: Final = Aborted(
    f"No request has come with this bootstrap_room for {PAIRING_TIMEOUT_SECONDS:g} s.", 500
)
ARRIVED_LATE: Final = Aborted(f"It had waited {PAIRING_TIMEOUT_SECONDS:g} s for its peer request.", 500)


class PrefillConnector(PdConnector, StepObserver):
    """Pairs each request on a prefill worker with a decode worker's `Ask`, and sends the request's KV.

    1. The request and the `Ask` arrive in either order, and are paired by their bootstrap room. The request waits in
       `PD_BOOTSTRAP`, and an `Ask` that comes first waits in `EarlyAsks`.
    2. The connector sends an `Offer`, and the decode worker replies with a `Pull` once it has allocated pages.
    3. `Claims` lets the request into the waiting queue. After the `Pull`, pages are sent as they are computed.
    4. The prefilled request waits in `PD_SENDING`, and finishes when its last page has been sent.

    If one side ends before the two are paired, a tombstone gives the other side the same cause when it arrives. In the
    attribute names, "here" is this worker and "there" is a decode worker.
    """

    def __init__(
        self, scheduler: Scheduler, transport: Transport, weights: ServedWeights, attempts: int = 0, replicas: int = 1
    ) -> None:
        super().__init__(scheduler, transport, weights)
        self._bootstrap = scheduler.lists[ListKind.PD_BOOTSTRAP]
        self._sending = scheduler.lists[ListKind.PD_SENDING]
        self._replicas = replicas
        self._transfers: dict[int, OutgoingTransfer] = {}  # the transfers, by their request's serial
        self._by_room: dict[int, OutgoingTransfer] = {}
        self._by_key: dict[TransferKey, OutgoingTransfer] = {}
        self._early_asks = EarlyAsks()
        # The rooms whose requests a worker has received, but is still preparing for its scheduler.
        self._announced_here: AnnouncedRooms[int] = AnnouncedRooms()
        self._announced_there: AnnouncedRooms[TransferKey] = AnnouncedRooms()
        self._unpaired = PairingDeadlines(scheduler.clock)
        # The tombstones: for each room whose request ended before it was paired, the reason why it ended.
        self._ended_here = Tombstones(scheduler.clock)
        self._ended_there = Tombstones(scheduler.clock)
        self.claims = Claims(scheduler, self._transfers, attempts)

    def advance(self) -> None:
        super().advance()
        for room in self._unpaired.take_overdue():
            self._on_pairing_timeout(room)
        # The transport's timer wakes the connector at the next pairing deadline. It fires even while a step is running,
        # which matters because a step on a CPU can be long.
        if self._unpaired:
            self._transport.wake_after(self._unpaired.seconds_left)

    def before_plan(self) -> None:
        self.claims.arrange()

    def arrival_queue(self, req: Request, queue: RequestList) -> RequestList:
        return self._bootstrap if req.params.bootstrap else queue

    def on_expected(self, number: int, bootstraps: list[Bootstrap]) -> None:
        if bootstraps:
            self._announced_here.add(number, [bootstrap.room for bootstrap in bootstraps])
        else:
            self._announced_here.remove(number)

    def on_arrival(self, req: Request) -> None:
        if not (bootstrap := req.params.bootstrap):
            return
        room = bootstrap.room
        if room in self._by_room:
            self._abort(req.serial, ROOM_TAKEN)
            return
        self._ended_here.take(room)  # The room is being reused, so its old tombstone no longer applies.
        if reason := self._ended_there.take(room):
            self._count_failure(reason, pulled=False)
            self._abort(req.serial, reason)
            return
        transfer = OutgoingTransfer(req.serial, room, self._request_hash(req), self._kv_transfer, self._weights)
        self._transfers[req.serial] = self._by_room[room] = transfer
        self.claims.update(req)
        # This worker samples only the first output token.
        req.max_length = min(req.max_length, req.prompt_length + 1)
        if self._early_asks.has_room(room):
            self._pair(transfer, *self._early_asks.take(room))
        else:
            self._wait_for_peer(room)

    def on_refused(self, bootstrap: Bootstrap | None, reason: Aborted) -> None:
        """Passes a request's rejection on to its peer request, either now or when the peer's `Ask` arrives."""
        if not bootstrap or bootstrap.room in self._by_room:
            return
        if self._early_asks.has_room(bootstrap.room):
            self._unpaired.stop(bootstrap.room)
            self._cancel(self._early_asks.take(bootstrap.room)[0], reason)
        elif not self._ended_there.take(bootstrap.room):
            self._ended_here.add(bootstrap.room, reason)

    def on_chunk_computed(self, req: Request) -> None:
        if transfer := self._transfers.get(req.serial):
            transfer.ready = req.computed
            transfer.proceed(req, self._transport)

    def take_prefilled(self, req: Request, first_token: FirstToken) -> bool:
        """Holds a prefilled request in `PD_SENDING` until its KV is sent. Returns False if it has no transfer."""
        if not (transfer := self._transfers.get(req.serial)):
            return False
        move([req], self._lists.prefill_launched, self._sending)
        transfer.first_token, transfer.prefill_spans, req.prefill_spans = first_token, req.prefill_spans, None
        self.on_chunk_computed(req)
        return True

    def on_retract(self, req: Request) -> None:
        if transfer := self._transfers.get(req.serial):
            transfer.reset()

    def on_finish(self, req: Request, reason: FinishReason) -> None:
        if not (transfer := self._transfers.get(req.serial)):
            return
        assert isinstance(reason, Aborted)
        self._forget(transfer)
        self._count_failure(reason, transfer.pulled)
        if transfer.key:
            self._cancel(transfer.key, reason)
        else:
            self._ended_here.add(transfer.room, reason)

    def retract_all(self) -> None:
        for req in list(self._sending):
            if (transfer := self._transfers[req.serial]).done_sent:
                # If this cuts the transfer short, the decode worker recomputes the prompt.
                self._finish(transfer)
            else:
                self._scheduler.admission.retract(req)

    def _handle(self, event: TransportEvent) -> None:
        match event:
            case Received(connection, Notice() as notice):
                self._on_notice(TransferKey(connection, notice.number), notice)
            case Received(connection, Withdraw(number)):
                # Restart each room's timeout. The request may have gone to another replica of the decode server, whose
                # `Ask` may still be on the way.
                for room in self._announced_there.remove(TransferKey(connection, number)):
                    if room in self._unpaired and room in self._by_room:
                        self._wait_for_peer(room)
            case Received(connection, Ask() as ask):
                self._on_ask(TransferKey(connection, ask.transfer), ask)
            case Received(connection, Pull(number)):
                if (
                    (transfer := self._by_key.get(TransferKey(connection, number)))
                    and transfer.offered
                    and not transfer.pulled
                ):
                    self._on_pull(transfer)
            case Received(connection, Cancel(number, cause)):
                self._peer_left(TransferKey(connection, number), ended_by("decode", cause))
            case Received(_, Refuse(room, cause)):
                self._peer_refused(room, ended_by("decode", cause))
            case PagesSent(connection, number):
                if transfer := self._by_key.get(TransferKey(connection, number)):
                    self._pages_sent(transfer, event)
            case ConnectionLost(connection, cause, status):
                self._connection_lost(connection, Aborted(cause, status))

    def _connection_lost(self, connection: int, reason: Aborted) -> None:
        for key in [
            *self._early_asks.keys_for_connection(connection),
            *(key for key in self._by_key if key.connection == connection),
        ]:
            self._peer_left(key, reason)
        for notice in self._announced_there.group_keys():
            if notice.connection != connection:
                continue
            for room in self._announced_there.remove(notice):
                if (transfer := self._by_room.get(room)) and not transfer.key:
                    self._abort(transfer.serial, reason)

    def _on_notice(self, key: TransferKey, notice: Notice) -> None:
        if notice.replicas not in (None, self._replicas):
            self._transport.send(key.connection, WrongReplicaCount(notice.number, self._replicas))
        elif self._announced_there.size + len(notice.rooms) <= MAX_NOTICED_ROOMS:
            self._announced_there.add(key, notice.rooms)

    def _wait_for_peer(self, room: int) -> None:
        self._unpaired.start(room)
        if len(self._unpaired) == 1:
            self._transport.wake_after(PAIRING_TIMEOUT_SECONDS)

    def _on_pairing_timeout(self, room: int) -> None:
        """Handles a room's pairing timeout: restarts it if the peer request is being prepared, or else aborts."""
        transfer = self._by_room.get(room)
        if room in (self._announced_there if transfer else self._announced_here):
            self._unpaired.start(room)
        elif transfer:
            self._abort(transfer.serial, NO_DECODE_REQUEST)
        else:
            self._cancel(self._early_asks.take(room)[0], NO_PREFILL_REQUEST)
            self._ended_there.add(room, ended_by("decode", cause_of(ARRIVED_LATE)))

    def _on_ask(self, key: TransferKey, ask: Ask) -> None:
        if key in self._by_key or self._early_asks.has_transfer(key):
            return
        transfer = self._by_room.get(ask.room)
        # A tombstone shows that the peer request was on this replica, whatever count the decode worker assumed.
        if not transfer and (reason := self._ended_here.take(ask.room)):
            self._cancel(key, reason)
        elif ask.replicas not in (None, self._replicas):
            self._transport.send(key.connection, WrongReplicaCount(key.number, self._replicas))
        elif self._early_asks.has_room(ask.room) or (transfer and transfer.key):
            self._cancel(key, ROOM_TAKEN)
        elif transfer:
            self._pair(transfer, key, ask)
        elif self._early_asks.is_full:
            self._cancel(key, TOO_MANY_ASKS)
        else:
            self._ended_there.take(ask.room)
            self._early_asks.add(key, ask)
            self._wait_for_peer(ask.room)

    def _pair(self, transfer: OutgoingTransfer, key: TransferKey, ask: Ask) -> None:
        transfer.key, transfer.after_prefill = key, ask.after_prefill
        self._by_key[key] = transfer
        self._unpaired.stop(transfer.room)
        if ask.request_hash == transfer.request_hash:
            req = self._lists.require(transfer.serial)
            self.claims.update(req)
            transfer.proceed(req, self._transport)
        else:
            self._abort(transfer.serial, PEER_MISMATCH)

    def _on_pull(self, transfer: OutgoingTransfer) -> None:
        req = self._lists.require(transfer.serial)
        transfer.pulled = True
        if req in self._bootstrap:
            move([req], self._bootstrap, self._lists.waiting)
        else:
            self.claims.update(req)
        transfer.proceed(req, self._transport)

    def _peer_left(self, key: TransferKey, reason: Aborted) -> None:
        if transfer := self._by_key.get(key):
            self._abort(transfer.serial, reason)
        elif self._early_asks.has_transfer(key):
            room = self._early_asks.withdraw(key)
            self._unpaired.stop(room)
            self._ended_there.add(room, reason)

    def _peer_refused(self, room: int, reason: Aborted) -> None:
        transfer = self._by_room.get(room)
        if self._early_asks.has_room(room) or (transfer and transfer.key):
            # This room already has a decode request, so the refused request was a different one.
            return
        if transfer:
            self._abort(transfer.serial, reason)
        if not self._ended_here.take(room):
            self._ended_there.add(room, reason)

    def _pages_sent(self, transfer: OutgoingTransfer, pages: PagesSent) -> None:
        transfer.transferred.nbytes += pages.count * self._transport.page_bytes[pages.group]
        transfer.transferred.seconds += pages.seconds
        # A requeued request sends its pages again, so this event may be from an earlier attempt. Only the final attempt
        # sends the last page, so an event that ends with that page does mark the end of the transfer.
        if transfer.done_sent and pages.first + pages.count == transfer.sent:
            self._finish(transfer)

    def _finish(self, transfer: OutgoingTransfer) -> None:
        req, first_token = self._lists.require(transfer.serial), transfer.first_token
        assert first_token is not None
        self._forget(transfer)
        req.transferred, req.prefill_spans = transfer.transferred, transfer.prefill_spans
        self._scheduler.stats.transferred(transfer.transferred, len(first_token.tokens))
        append_output(req, first_token.tokens, first_token.version)  # the decode worker checks the stop conditions
        req.logprobs += first_token.logprobs
        self._scheduler.finish(req, ReachedLength(0))

    def _forget(self, transfer: OutgoingTransfer) -> None:
        del self._transfers[transfer.serial], self._by_room[transfer.room]
        self._unpaired.stop(transfer.room)
        if transfer.key:
            del self._by_key[transfer.key]

    def _cancel(self, key: TransferKey, reason: Aborted) -> None:
        self._transport.send(key.connection, Cancel(key.number, cause_of(reason)))
