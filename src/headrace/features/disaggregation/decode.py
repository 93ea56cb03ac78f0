"""The side that takes each prompt's KV and first token from a prefill worker, and writes the rest of the answer.

A client names the prefill worker, and that may hold other weights, so its KV serves the one request and no other.
KV that is lost, to a retraction or on the way, is computed again here.
"""

import logging
import secrets
from itertools import count
from typing import Final

from msgspec import Struct, structs

from headrace.core.list_kind import ListKind
from headrace.core.messages import Aborted, Bootstrap, FinishReason
from headrace.core.request import Request
from headrace.features.disaggregation.base_connector import Side, cause_of, ended_by
from headrace.features.disaggregation.directory import MAX_LINKS, Directory
from headrace.features.disaggregation.handover import misfit
from headrace.features.disaggregation.kv_transfer import last_page
from headrace.features.disaggregation.notices import Notices
from headrace.features.disaggregation.peer_messages import (
    Ask,
    Cancel,
    Handover,
    Misplaced,
    Offer,
    PeerMessage,
    Pull,
    Refuse,
)
from headrace.features.disaggregation.transport_events import Landing, LinkEvent, LinkLost, Received, Transport
from headrace.features.disaggregation.weights import ServedWeights, are_same
from headrace.scheduler.kv_versions import KvVersions
from headrace.scheduler.memory import allocation_of
from headrace.scheduler.output_tokens import extend
from headrace.scheduler.plugin import find_plugin
from headrace.scheduler.request_list import RequestList, move
from headrace.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)

TOO_MANY_LINKS: Final = Aborted(f"Requests are waiting for {MAX_LINKS} other prefill workers, which is the limit.", 503)
_WARNING_SECONDS: Final = 60.0
NO_SPANS: Final = Aborted("--enable-prefill-weight-versions is set on the decode worker and not on its peer.", 500)


class IncomingTransfer(Struct, eq=False):
    number: int
    serial: int
    bootstrap: Bootstrap
    digest: bytes
    link: int = -1
    asks: int = 0
    offered: bool = False
    landing: Landing | None = None  # from its one pull on
    pages: int = 0  # that are to land


class Decode(Side):
    def __init__(
        self, scheduler: Scheduler, transport: Transport, weights: ServedWeights, vocab_size: int, after_prefill: bool
    ) -> None:
        super().__init__(scheduler, transport, weights)
        self._prealloc = scheduler.lists[ListKind.PD_PREALLOC]
        self._receiving = scheduler.lists[ListKind.PD_RECEIVING]
        self._retracted = scheduler.lists[ListKind.PD_RETRACTED]
        self._held = scheduler.lists[ListKind.PD_HELD]
        self._vocab_size = vocab_size
        self._after_prefill = after_prefill
        self._directory = Directory(transport)
        self._numbers = count()
        self._notices = Notices(transport, self._directory, self._numbers)
        self._next_warning_at = 0.0
        self._transfers: dict[
            int, IncomingTransfer
        ] = {}  # by number; kept after the handover, which a `Cancel` may follow
        self._numbers_by_serial: dict[int, int] = {}  # of those
        self._awaited: dict[int, IncomingTransfer] = {}  # by serial, until the handover
        self._secret = secrets.token_hex()  # makes namespaces that no client can name

    def advance(self) -> None:
        super().advance()
        if self._held and not self._scheduler.halted:
            move(list(self._held), self._held, self._retracted)

    def queue_for(self, req: Request, queue: RequestList) -> RequestList:
        transfer = self._awaited.get(req.serial)
        is_ready = transfer.offered if transfer else not req.spec.bootstrap
        return queue if is_ready else self._prealloc

    def expecting(self, number: int, bootstraps: list[Bootstrap]) -> None:
        if bootstraps:
            self._notices.send(number, bootstraps)
        else:
            self._notices.withdraw(number)

    def arrived(self, req: Request) -> None:
        if not (bootstrap := req.spec.bootstrap):
            return
        if options := req.spec.logprobs:  # the prefill worker's reply scores the prompt
            req.spec = structs.replace(req.spec, logprobs=structs.replace(options, prompt_start=None))
        transfer = IncomingTransfer(next(self._numbers), req.serial, bootstrap, self._digest_of(req))
        self._transfers[transfer.number] = self._awaited[req.serial] = transfer
        req.namespace = (self._secret, str(transfer.number))
        self._numbers_by_serial[req.serial] = transfer.number
        self._ask(transfer)

    def refused(self, bootstrap: Bootstrap | None, reason: Aborted) -> None:
        if bootstrap and (link := self._directory.link_for(bootstrap)) is not None:
            self._transport.send(link, Refuse(bootstrap.room, cause_of(reason)))

    def takes_admitted(self, req: Request) -> bool:
        if not (transfer := self._awaited.get(req.serial)):
            return False
        move([req], self._lists.chunked, self._receiving)
        allocation = allocation_of(req)
        allocation.namespace = None
        has_room = self._scheduler.memory.skip(req, last_page(req))
        assert has_room, "admission leaves room for a window, and this request has no prefix hit to share one"
        groups = self._cargo.pages(req, len(allocation.pages)), self._cargo.window_pages(req)
        transfer.landing = self._transport.receive_pages(transfer.link, transfer.number, *groups)
        transfer.pages = sum(map(len, groups))
        allocation.copies.append(transfer.landing)
        self._transport.send(transfer.link, Pull(transfer.number))
        return True

    def retracting(self, req: Request, queue: RequestList) -> RequestList:
        if req.serial in self._awaited:
            return self._prealloc  # its first token will still come
        allocation_of(req).namespace = self._scheduler.memory.namespace(req)  # so that it finds what is left of its KV
        return self._resuming()

    def ended(self, req: Request, reason: FinishReason) -> None:
        if req.serial in self._numbers_by_serial:
            del self._transfers[self._numbers_by_serial.pop(req.serial)]
        if transfer := self._awaited.pop(req.serial, None):
            assert isinstance(reason, Aborted)
            self._count_failure(reason, pulled=transfer.landing is not None)
            self._transport.send(transfer.link, Cancel(transfer.number, cause_of(reason)))
            self._directory.release(transfer.link)

    def retract_all(self) -> None:
        for req in list(self._receiving):
            self._scheduler.admission.retract(req)
        move(list(self._retracted), self._retracted, self._held)

    def _resuming(self) -> RequestList:
        return self._held if self._scheduler.halted else self._retracted

    def _ask(self, transfer: IncomingTransfer) -> None:
        bootstrap, replicas = transfer.bootstrap, self._directory.replicas(transfer.bootstrap)
        if (link := self._directory.link_for(bootstrap)) is None:
            self._abort(transfer.serial, TOO_MANY_LINKS)
            return
        self._directory.release(transfer.link)
        self._directory.hold(link)
        transfer.link = link
        transfer.asks += 1
        ask = Ask(transfer.number, bootstrap.room, transfer.digest, self._after_prefill, replicas)
        self._transport.send(transfer.link, ask)

    def _handle(self, event: LinkEvent) -> None:
        match event:
            case Received(link, Misplaced() | Offer() | Handover() | Cancel() as message):
                self._directory.heard(link)
                if (transfer := self._transfers.get(message.transfer)) and transfer.link == link:
                    self._told(transfer, self._lists.require(transfer.serial), message)
                elif isinstance(message, Misplaced):
                    self._notices.redirect(link, message)
            case LinkLost(link, cause, status):
                self._link_lost(link, Aborted(cause, status))

    def _link_lost(self, link: int, reason: Aborted) -> None:
        """A twin that has made no offer may never have been asked for, and so does not end with the link."""
        caught = [transfer for transfer in self._awaited.values() if transfer.link == link]
        self._directory.lost(
            link, [Refuse(each.bootstrap.room, cause_of(reason)) for each in caught if not each.offered]
        )
        for transfer in caught:
            self._abort(transfer.serial, reason)

    def _told(self, transfer: IncomingTransfer, req: Request, message: PeerMessage) -> None:
        match message:
            case Cancel(_, cause):
                self._abort(req.serial, ended_by("prefill", cause))
            case Misplaced(_, replicas) if transfer.asks == 1 and not transfer.offered:
                self._directory.learn(transfer.bootstrap, replicas)
                self._ask(transfer)
            case Offer() if not transfer.offered:
                transfer.offered = True
                if req in self._prealloc:
                    move([req], self._prealloc, self._lists.waiting)
            case Handover() if transfer.landing is not None and req.serial in self._awaited:
                if part := misfit(message, req, self._vocab_size):
                    self._abort(req.serial, Aborted(f"The prefill worker's {part} cannot be this request's.", 500))
                elif self._scheduler.config.prefill_spans and message.prefill_spans is None:
                    self._abort(req.serial, NO_SPANS)
                else:
                    del self._awaited[req.serial]
                    self._directory.release(transfer.link)
                    transfer.landing.revoke()
                    if self._is_mislabelled(message):
                        self._start_over(req, transfer.bootstrap)
                    else:
                        self._take_over(req, transfer.landing.landed == transfer.pages, message)
            case _:
                self._abort(req.serial, Aborted("The prefill worker sent a message out of turn.", 500))

    def _is_mislabelled(self, handover: Handover) -> bool:
        """Whether other weights made it under this worker's own label, so that no version span would show that."""
        has_our_label = handover.version == self._scheduler.outbox.weight_version
        return has_our_label and not are_same(self._weights.id, handover.weights)

    def _start_over(self, req: Request, bootstrap: Bootstrap) -> None:
        """Compute the whole request here. To fail it would drop requests while an update goes round a fleet."""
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
            move([req], self._prealloc, self._resuming())

    def _take_over(self, req: Request, has_all_pages: bool, handover: Handover) -> None:
        if req.allocation and has_all_pages:
            req.computed = req.scheduled = req.prompt_length
            self._scheduler.memory.slide([req])
        if (versions := find_plugin(self._scheduler.plugins, KvVersions)) and (spans := handover.prefill_spans):
            req.prefill_spans = spans
            if req.computed:
                versions.adopt(allocation_of(req).pages, spans)
        req.cached_tokens, req.first_token_at = handover.cached_tokens, self._scheduler.clock()
        req.logprobs += handover.logprobs
        if reason := extend(req, handover.tokens, handover.version):
            self._scheduler.finish(req, reason)
            return
        if req.computed:
            move([req], self._receiving, self._lists.decoding)
        else:
            self._recompute(req)
        self._scheduler.outbox.report(req)
