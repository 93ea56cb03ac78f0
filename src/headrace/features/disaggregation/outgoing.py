"""One request's transfer, as its prefill worker sees it."""

from msgspec import Struct, field

from headrace.core.messages import TransferStats, WeightSpan
from headrace.core.request import Request
from headrace.core.step import PAGE_TOKENS, pages_for
from headrace.features.disaggregation.kv_transfer import KvTransfer
from headrace.features.disaggregation.peer_messages import Handover, Offer
from headrace.features.disaggregation.rooms import Peer
from headrace.features.disaggregation.transport_events import Transport
from headrace.features.disaggregation.weights import ServedWeights
from headrace.scheduler.memory import allocation_of
from headrace.scheduler.plugin import FirstToken


class OutgoingTransfer(Struct, eq=False):
    serial: int
    room: int
    digest: bytes
    cargo: KvTransfer
    weights: ServedWeights
    peer: Peer | None = None
    after_prefill: bool = False  # as in its `Ask`
    offered: bool = False
    pulled: bool = False
    handed_over: bool = False
    retries: int = 0
    transferred: TransferStats = field(default_factory=TransferStats)
    # These four describe its present lease.
    ready: int = 0  # tokens whose KV may leave. A prefix hit is not, until a step ends: it may still be being written.
    sent: int = 0  # pages
    draw: FirstToken | None = None  # kept out of the request until the end, so that starting again has nothing to undo
    prefill_spans: list[WeightSpan] | None = None  # likewise

    def start_again(self) -> None:
        """The weights may change before the next lease, so its pages replace all that were sent."""
        self.ready, self.sent, self.draw = 0, 0, None

    def proceed(self, req: Request, transport: Transport) -> None:
        """Send whatever is due."""
        if self.peer is None:
            return
        link, transfer = self.peer
        if not self.offered and (self.draw or not self.after_prefill):
            self.offered = True
            transport.send(link, Offer(transfer))
        if not (self.pulled and self.ready):
            return
        allocation, end = allocation_of(req), pages_for(self.ready) if self.draw else self.ready // PAGE_TOKENS
        if pages := self.cargo.pages(req, end)[self.sent :]:
            tokens = min(self.ready, end * PAGE_TOKENS) - self.sent * PAGE_TOKENS
            allocation.copies.append(transport.send_pages(link, transfer, self.sent, pages, tokens))
            self.sent = end
        if draw := self.draw:
            if pages := self.cargo.window_pages(req):
                tokens = self.ready - (end - len(pages)) * PAGE_TOKENS
                allocation.copies.append(transport.send_pages(link, transfer, self.sent, pages, tokens, group=1))
                self.sent += len(pages)
            self.handed_over = True
            origin = draw.version, req.cached_tokens, self.prefill_spans, self.weights.id
            transport.send(link, Handover(transfer, draw.tokens, draw.logprobs, *origin))
