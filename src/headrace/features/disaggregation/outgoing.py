"""One request's KV transfer, as the prefill worker sees it."""

from msgspec import Struct, field

from headrace.core.messages import TransferStats, WeightSpan
from headrace.core.request import Request
from headrace.core.step import PAGE_TOKENS, pages_for
from headrace.features.disaggregation.kv_transfer import KvTransfer
from headrace.features.disaggregation.peer_messages import Offer, TransferDone
from headrace.features.disaggregation.rooms import TransferKey
from headrace.features.disaggregation.transport_events import Transport
from headrace.features.disaggregation.weights import ServedWeights
from headrace.kv_cache.group_manager import allocation_of
from headrace.scheduler.plugin import FirstToken


class OutgoingTransfer(Struct, eq=False):
    """The state of one transfer. The connector updates the fields, and then calls `proceed` to send what is due."""

    serial: int
    room: int
    request_hash: bytes
    kv_transfer: KvTransfer
    weights: ServedWeights
    key: TransferKey | None = None  # the decode worker's key for this transfer, or None until its `Ask` arrives
    after_prefill: bool = False  # whether the `Offer` waits until the whole prompt is computed
    offered: bool = False  # whether the `Offer` has been sent
    pulled: bool = False  # whether the decode worker has allocated pages and sent its `Pull`
    done_sent: bool = False
    retries: int = 0  # the number of times that the request has been requeued to make room for another
    transferred: TransferStats = field(default_factory=TransferStats)
    # The remaining fields describe the current attempt at the prefill. `ready` counts the tokens whose KV may be sent.
    # Tokens from the prefix cache are counted only after one of the request's steps has ended, because until then
    # another request's step may still be writing their pages.
    ready: int = 0
    sent: int = 0  # the number of pages that have been queued for sending
    # The first token and the prompt's weight versions are stored here, and copied to the `Request` only when the
    # transfer ends. A request that is requeued before then has no output that would have to be removed.
    first_token: FirstToken | None = None
    prefill_spans: list[WeightSpan] | None = None

    def reset(self) -> None:
        """Resets the progress. The weights may change before the next allocation, so every page is sent again."""
        self.ready, self.sent, self.first_token = 0, 0, None

    def proceed(self, req: Request, transport: Transport) -> None:
        """Sends whichever of the `Offer`, the computed pages and the `TransferDone` are due."""
        if self.key is None:
            return
        connection, transfer = self.key
        if not self.offered and (self.first_token or not self.after_prefill):
            self.offered = True
            transport.send(connection, Offer(transfer))
        if not (self.pulled and self.ready):
            return
        allocation = allocation_of(req)
        # A page that is only partly filled is sent once the prompt is complete.
        end = pages_for(self.ready) if self.first_token else self.ready // PAGE_TOKENS
        # The first cache group's pages are sent as they are computed. The other cache groups' pages are sent once the
        # whole prompt is computed.
        primary, *others = self.kv_transfer.pages(req)
        if pages := primary[self.sent : end]:
            tokens = min(self.ready, end * PAGE_TOKENS) - self.sent * PAGE_TOKENS
            allocation.copies.append(transport.send_pages(connection, transfer, self.sent, pages, tokens))
            self.sent = end
        if first_token := self.first_token:
            for group, pages in enumerate(others, 1):
                tokens = self.ready - (end - len(pages)) * PAGE_TOKENS
                allocation.copies.append(transport.send_pages(connection, transfer, self.sent, pages, tokens, group))
                self.sent += len(pages)
            self.done_sent = True
            origin = first_token.version, req.cached_tokens, self.prefill_spans, self.weights.id
            transport.send(connection, TransferDone(transfer, first_token.tokens, first_token.logprobs, *origin))
