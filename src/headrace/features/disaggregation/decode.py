"""The decode worker's KV connector: receives each prompt's KV and first token from a prefill worker.

The client chooses the prefill worker, which may hold other weights. Received KV therefore stays out of the prefix
cache, and serves only the request that it was sent for. KV that is lost to a retraction or an interrupted transfer is
recomputed on this worker. The messages between the workers are defined in `peer_messages.py`.
"""

import logging
import secrets
from itertools import count
from typing import Final

from msgspec import Struct, structs

from headrace.core.list_kind import ListKind
from headrace.core.messages import Aborted, Bootstrap, FinishReason
from headrace.core.request import Request
from headrace.features.disaggregation.base_connector import PdConnector, cause_of, ended_by
from headrace.features.disaggregation.connection_pool import MAX_CONNECTIONS, ConnectionPool
from headrace.features.disaggregation.kv_transfer import last_page
from headrace.features.disaggregation.notices import Notices
from headrace.features.disaggregation.peer_messages import (
    Ask,
    Cancel,
    Offer,
    PeerMessage,
    Pull,
    Refuse,
    TransferDone,
    WrongReplicaCount,
)
from headrace.features.disaggregation.transport_events import (
    ConnectionLost,
    KvReceiver,
    Received,
    Transport,
    TransportEvent,
)
from headrace.features.disaggregation.validation import invalid_field
from headrace.features.disaggregation.weights import ServedWeights, are_same
from headrace.kv_cache.group_manager import allocation_of
from headrace.scheduler.kv_versions import KvVersions
from headrace.scheduler.output_tokens import append_output
from headrace.scheduler.request_list import RequestList, move
from headrace.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)

TOO_MANY_CONNECTIONS: Final = Aborted(
    f"Requests are waiting for {MAX_CONNECTIONS} other prefill workers, which is the limit.", 503
)
_WARNING_SECONDS: Final = 60.0  # the minimum time between two warnings about mismatched weights
MISSING_PREFILL_VERSIONS: Final = Aborted(
    "--enable-prefill-weight-versions is set on the decode worker and not on its peer.", 500
)


class IncomingTransfer(Struct, eq=False):
    """One request's KV transfer, as the decode worker sees it."""

    number: int  # the transfer's id in messages between the workers
    serial: int  # the request's serial in this worker's scheduler
    bootstrap: Bootstrap
    request_hash: bytes
    connection: int = -1  # the connection's number, or -1 until the first `Ask` is sent
    num_asks: int = 0
    offered: bool = False  # whether the prefill worker's `Offer` has arrived
    receiver: KvReceiver | None = None  # the destination of the pages, from the moment that the `Pull` is sent
    expected_pages: int = 0


class DecodeConnector(PdConnector):
    """Takes each request on a decode worker from its arrival to its first decode step.

    1. When the request arrives, the connector sends an `Ask`, and the request waits in `PD_PREALLOC`.
    2. The prefill worker replies with an `Offer`, and the request moves to the waiting queue.
    3. Once the scheduler admits the request, the connector allocates pages for the whole prompt and sends a `Pull`. The
       request waits in `PD_RECEIVING` while the transport fills those pages.
    4. `TransferDone` brings the first token, and the request starts decoding.

    A request that loses its KV after step 4 waits in `PD_RETRACTED` to recompute it, or in `PD_HELD` during a pause.
    With `allocate_after_prefill`, the `Offer` comes only when the whole prompt has been computed.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        transport: Transport,
        weights: ServedWeights,
        vocab_size: int,
        allocate_after_prefill: bool,
    ) -> None:
        super().__init__(scheduler, transport, weights)
        self._prealloc = scheduler.lists[ListKind.PD_PREALLOC]
        self._receiving = scheduler.lists[ListKind.PD_RECEIVING]
        self._retracted = scheduler.lists[ListKind.PD_RETRACTED]
        self._held = scheduler.lists[ListKind.PD_HELD]
        self._vocab_size = vocab_size
        self._allocates_after_prefill = allocate_after_prefill
        self._connections = ConnectionPool(transport)
        self._numbers = count()
        self._notices = Notices(transport, self._connections, self._numbers)
        self._next_warning_at = 0.0
        # The transfers, by number. An entry stays after its `TransferDone`, because a `Cancel` may still follow.
        self._transfers: dict[int, IncomingTransfer] = {}
        self._numbers_by_serial: dict[int, int] = {}
        self._awaited: dict[int, IncomingTransfer] = {}  # the transfers that still await `TransferDone`, by serial
        self._secret = secrets.token_hex()  # a prefix for namespaces that no client can guess

    def advance(self) -> None:
        super().advance()
        if self._held and not self._scheduler.halted:
            move(list(self._held), self._held, self._retracted)

    def arrival_queue(self, req: Request, queue: RequestList) -> RequestList:
        transfer = self._awaited.get(req.serial)
        is_ready = transfer.offered if transfer else not req.params.bootstrap
        return queue if is_ready else self._prealloc

    def on_expected(self, number: int, bootstraps: list[Bootstrap]) -> None:
        """Announces requests that the service is preparing. An empty `bootstraps` withdraws the announcement."""
        if bootstraps:
            self._notices.send(number, bootstraps)
        else:
            self._notices.withdraw(number)

    def on_arrival(self, req: Request) -> None:
        if not (bootstrap := req.params.bootstrap):
            return
        # The prefill worker returns the prompt's logprobs, so this worker does not compute them.
        if options := req.params.logprobs:
            req.params = structs.replace(req.params, logprobs=structs.replace(options, prompt_start=None))
        transfer = IncomingTransfer(next(self._numbers), req.serial, bootstrap, self._request_hash(req))
        self._transfers[transfer.number] = self._awaited[req.serial] = transfer
        # A prefix-cache namespace of its own keeps the request from sharing cached KV with any other request.
        req.namespace = (self._secret, str(transfer.number))
        self._numbers_by_serial[req.serial] = transfer.number
        self._ask(transfer)

    def on_refused(self, bootstrap: Bootstrap | None, reason: Aborted) -> None:
        if bootstrap and (connection := self._connections.connection_for(bootstrap)) is not None:
            self._transport.send(connection, Refuse(bootstrap.room, cause_of(reason)))

    def take_admitted(self, req: Request) -> bool:
        """Allocates pages for the KV of a newly admitted request, and sends the `Pull` that starts the transfer.

        Returns False if the request awaits no transfer, in which case the scheduler prefills it as usual.
        """
        if not (transfer := self._awaited.get(req.serial)):
            return False
        move([req], self._lists.chunked, self._receiving)
        allocation = allocation_of(req)
        # An allocation without a namespace is never cached, so received KV stays out of the prefix cache.
        allocation.namespace = None
        allocated = self._scheduler.kv_cache.allocate_for_external_kv(req, last_page(req))
        # This cannot fail, because admission reserved a whole sliding window of pages.
        assert allocated, "admission reserves a sliding window, and this request has no prefix hit to share one"
        pages_by_cache_group = self._kv_transfer.pages(req)
        transfer.receiver = self._transport.receive_pages(transfer.connection, transfer.number, *pages_by_cache_group)
        transfer.expected_pages = sum(map(len, pages_by_cache_group))
        allocation.copies.append(transfer.receiver)
        self._transport.send(transfer.connection, Pull(transfer.number))
        return True

    def retraction_queue(self, req: Request, queue: RequestList) -> RequestList:
        if req.serial in self._awaited:
            # The prefill worker will still send the first token, so the request goes on waiting for it.
            return self._prealloc
        # Restore the namespace, so that pages that are still cached are reused when the request resumes. A received
        # recurrent state has no checkpoints, so its pages could only be paired with a state that this worker computes
        # later, perhaps with other weights.
        if not self._scheduler.kv_cache.recurrent:
            allocation_of(req).namespace = self._scheduler.kv_cache.namespace(req)
        return self._resume_list()

    def on_finish(self, req: Request, reason: FinishReason) -> None:
        if req.serial in self._numbers_by_serial:
            del self._transfers[self._numbers_by_serial.pop(req.serial)]
        if transfer := self._awaited.pop(req.serial, None):
            assert isinstance(reason, Aborted)
            self._count_failure(reason, pulled=transfer.receiver is not None)
            self._transport.send(transfer.connection, Cancel(transfer.number, cause_of(reason)))
            self._connections.release(transfer.connection)

    def retract_all(self) -> None:
        for req in list(self._receiving):
            self._scheduler.admission.retract(req)
        move(list(self._retracted), self._retracted, self._held)

    def _resume_list(self) -> RequestList:
        return self._held if self._scheduler.halted else self._retracted

    def _ask(self, transfer: IncomingTransfer) -> None:
        bootstrap, replicas = transfer.bootstrap, self._connections.replicas(transfer.bootstrap)
        if (connection := self._connections.connection_for(bootstrap)) is None:
            self._abort(transfer.serial, TOO_MANY_CONNECTIONS)
            return
        self._connections.release(transfer.connection)
        self._connections.hold(connection)
        transfer.connection = connection
        transfer.num_asks += 1
        ask = Ask(transfer.number, bootstrap.room, transfer.request_hash, self._allocates_after_prefill, replicas)
        self._transport.send(transfer.connection, ask)

    def _handle(self, event: TransportEvent) -> None:
        match event:
            case Received(connection, WrongReplicaCount() | Offer() | TransferDone() | Cancel() as message):
                self._connections.on_message(connection)
                if (transfer := self._transfers.get(message.transfer)) and transfer.connection == connection:
                    self._on_message(transfer, self._lists.require(transfer.serial), message)
                elif isinstance(message, WrongReplicaCount):
                    self._notices.redirect(connection, message)
            case ConnectionLost(connection, cause, status):
                self._connection_lost(connection, Aborted(cause, status))

    def _connection_lost(self, connection: int, reason: Aborted) -> None:
        """Aborts the requests that await KV on a lost connection, and queues a `Refuse` for each that had no `Offer`.

        The prefill worker ends the peer requests that it has paired with this connection. Without an `Offer`, however,
        the `Ask` may never have arrived, and the peer request would go on waiting. The `Refuse` ends it, and is sent
        once a new connection works.
        """
        affected = [transfer for transfer in self._awaited.values() if transfer.connection == connection]
        self._connections.lost(
            connection, [Refuse(each.bootstrap.room, cause_of(reason)) for each in affected if not each.offered]
        )
        for transfer in affected:
            self._abort(transfer.serial, reason)

    def _on_message(self, transfer: IncomingTransfer, req: Request, message: PeerMessage) -> None:
        match message:
            case Cancel(_, cause):
                self._abort(req.serial, ended_by("prefill", cause))
            case WrongReplicaCount(_, replicas) if transfer.num_asks == 1 and not transfer.offered:
                self._connections.learn(transfer.bootstrap, replicas)
                self._ask(transfer)
            case Offer() if not transfer.offered:
                transfer.offered = True
                if req in self._prealloc:
                    move([req], self._prealloc, self._lists.waiting)
            case TransferDone() if transfer.receiver is not None and req.serial in self._awaited:
                if field := invalid_field(message, req, self._vocab_size):
                    self._abort(req.serial, Aborted(f"The prefill worker's {field} cannot be this request's.", 500))
                elif self._scheduler.config.prefill_spans and message.prefill_spans is None:
                    self._abort(req.serial, MISSING_PREFILL_VERSIONS)
                else:
                    del self._awaited[req.serial]
                    self._connections.release(transfer.connection)
                    transfer.receiver.revoke()
                    if self._has_other_weights_under_our_version(message):
                        self._discard_received_kv(req, transfer.bootstrap)
                    else:
                        self._start_decoding(req, transfer.receiver.received_pages == transfer.expected_pages, message)
            case _:
                self._abort(req.serial, Aborted("The prefill worker sent a message out of turn.", 500))

    def _has_other_weights_under_our_version(self, done: TransferDone) -> bool:
        """Whether the prefill worker reports our weight version, but has different weights."""
        has_our_label = done.version == self._scheduler.outbox.weight_version
        return has_our_label and not are_same(self._weights.id, done.weights)

    def _discard_received_kv(self, req: Request, bootstrap: Bootstrap) -> None:
        """Ignores the received KV and first token, and recomputes the request on this worker.

        Aborting the request instead would lose requests during a rolling weight update.
        """
        if (now := self._scheduler.clock()) >= self._next_warning_at:
            self._next_warning_at = now + _WARNING_SECONDS
            logger.warning(
                "The prefill worker at %r port %d has other weights under the same weight version, "
                "so its prompts are computed again here",
                bootstrap.host,
                bootstrap.port,
            )
        self._recompute(req)

    def _recompute(self, req: Request) -> None:
        if req.allocation:
            self._scheduler.admission.retract(req)
        else:
            move([req], self._prealloc, self._resume_list())

    def _start_decoding(self, req: Request, has_all_pages: bool, done: TransferDone) -> None:
        """Commits the first token, and starts decoding. If pages are missing, the prompt is recomputed first."""
        if req.allocation and has_all_pages:
            req.computed = req.scheduled = req.prompt_length
            self._scheduler.kv_cache.remove_skipped_pages([req])
        if (versions := self._scheduler.plugins.find(KvVersions)) and (spans := done.prefill_spans):
            req.prefill_spans = spans
            if req.computed:
                versions.adopt(allocation_of(req).pages, spans)
        req.cached_tokens, req.first_token_at = done.cached_tokens, self._scheduler.clock()
        req.logprobs += done.logprobs
        if reason := append_output(req, done.tokens, done.version):
            self._scheduler.finish(req, reason)
            return
        if req.computed:
            move([req], self._receiving, self._lists.decoding)
        else:
            self._recompute(req)
        if not req.pending_finish:
            self._scheduler.outbox.report(req)
