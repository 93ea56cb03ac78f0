"""Runs a chain of requests one after another, as for the page groups of a document.

A page group is a run of a document's pages that the model reads in one request. Each request of a chain is called a
link. A link that arrives early is *parked*: it waits outside the waiting queue until the previous link has ended.
"""

from contextlib import suppress
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from headrace.core.list_kind import ListKind
from headrace.core.messages import BUDGET_SPENT, Aborted, AbortReq, ChainLink, FinishReason
from headrace.core.multimodal import EncodingError, overlapping
from headrace.core.request import Request
from headrace.core.step import PAGE_TOKENS, StepPlan
from headrace.scheduler.chunk_rules import HasEncoded
from headrace.scheduler.plugin import Lifecycle, QueueGate, RequestObserver, StepObserver
from headrace.scheduler.request_list import RequestList, move
from headrace.scheduler.scheduler import Scheduler
from headrace.scheduler.timeouts import waiting_timeout

FLUSHED: Final = Aborted("The cache was flushed while a window of the document was parked.", 503)


class _Chain(Struct):
    """A chain's state. It outlives the chain's requests, because the next one may not have arrived yet."""

    left: int  # the number of output tokens left in the chain's budget
    turn: int = 0  # the index of the link that may run
    failure: Aborted | None = None
    serials: dict[int, int] = {}  # the serial of each live link, by the link's index
    # The index of the link whose images were encoded while it was parked, and the KV cache manager's `epoch` at that
    # time. The epoch changes when the caches are invalidated, and the images must then be encoded again.
    encoded: tuple[int, int] | None = None


class Parking(QueueGate, RequestObserver, StepObserver, Lifecycle):
    """Holds each link in `PARKED` until its turn, and then moves it to the waiting queue.

    All links of a chain share one budget of output tokens. If a link is aborted or the budget runs out, the remaining
    links end too. `on_finish` only notes that a chain has changed, and `advance` then acts on it.
    """

    def __init__(self, scheduler: Scheduler, has_encoded: HasEncoded) -> None:
        self._scheduler = scheduler
        self._lists = scheduler.lists
        self._parked = scheduler.lists[ListKind.PARKED]
        self._has_encoded = has_encoded
        self._chains: dict[str, _Chain] = {}
        self._changed: dict[str, _Chain] = {}  # the chains in which a link has ended since the last `advance`

    @property
    def num_chains(self) -> int:
        return len(self._chains)

    def is_continuation(self, req: Request) -> bool:
        return req.params.link is not None and req.params.link.index > 0

    def arrival_queue(self, req: Request, queue: RequestList) -> RequestList:
        if (link := req.params.link) is None:
            return queue
        chain = self._chain_of(link)
        if chain.failure or link.index > chain.turn:
            return self._parked
        self._begin_turn(req, chain)
        return queue

    def on_arrival(self, req: Request) -> None:
        if link := req.params.link:
            chain = self._chain_of(link)
            chain.serials[link.index] = req.serial
            if chain.failure:
                self._scheduler.finish(req, chain.failure)

    def on_finish(self, req: Request, reason: FinishReason) -> None:
        if (link := req.params.link) is None:
            return
        chain = self._changed[link.chain] = self._chain_of(link)
        chain.serials.pop(link.index, None)
        chain.left -= req.output_length
        if isinstance(reason, Aborted):
            chain.failure = chain.failure or reason
        elif chain.left:
            chain.turn += 1
        else:
            chain.failure = chain.failure or BUDGET_SPENT

    def advance(self) -> None:
        while self._changed:
            _, chain = self._changed.popitem()
            if chain.failure:
                for serial in list(chain.serials.values()):
                    self._scheduler.finish(self._lists.require(serial), chain.failure)
            elif req := self._parked.get(chain.serials.get(chain.turn, -1)):
                self._begin_turn(req, chain)
                move([req], self._parked, self._lists.waiting)

    def on_abort(self, abort_req: AbortReq) -> None:
        """Forgets a chain whose id is aborted. The sender also aborts a finished chain, to release this state."""
        self._chains.pop(abort_req.rid, None)

    def on_flush(self) -> None:
        for req in list(self._parked):
            self._parked.abort_one(req, FLUSHED)
        self.advance()

    def before_plan(self) -> None:
        """Ends the rest of a chain in which a link has just been aborted because its grammar mask failed.

        This cannot be left until after the next step, because there may be nothing left to run a step for.
        """
        self.advance()

    def after_plan(self, plan: StepPlan, serials: list[int]) -> None:
        """Uses a decode-only step to encode the images of a parked link whose predecessor is decoding."""
        if (
            not self._parked
            or plan.is_empty
            or plan.encoder_inputs
            or self._lists.chunked
            or self._lists.prefill_launched
        ):
            return
        kv_cache = self._scheduler.kv_cache
        for req in self._parked:
            link = req.params.link
            assert link is not None
            chain, link_and_epoch = self._chains[link.chain], (link.index, kv_cache.epoch)
            is_next = link.index == chain.turn + 1 and self._lists.decoding.get(chain.serials.get(chain.turn, -1))
            # A link's images are encoded early only once. If the images of several parked links did not fit in the
            # encoder cache together, they would otherwise evict each other for ever.
            if is_next and chain.encoded != link_and_epoch:
                mm_items = overlapping(
                    req.params.mm_items, kv_cache.match_prefix(req).num_pages * PAGE_TOKENS, req.prompt_length
                )
                # After an error, the encoding is tried again when the link's turn comes.
                with suppress(EncodingError):
                    if not self._has_encoded(mm_items, kv_cache.epoch):
                        plan.encoder_inputs = mm_items
                        return
                chain.encoded = link_and_epoch

    def _chain_of(self, link: ChainLink) -> _Chain:
        return self._chains.setdefault(link.chain, _Chain(link.budget))

    def _begin_turn(self, req: Request, chain: _Chain) -> None:
        """Limits the request to what is left of the budget, and starts its waiting timeout."""
        stop = req.params.stop
        max_new_tokens = min(stop.max_new_tokens, chain.left)
        stop = replace(stop, max_new_tokens=max_new_tokens, min_new_tokens=min(stop.min_new_tokens, max_new_tokens))
        req.params, req.max_length = replace(req.params, stop=stop), req.prompt_length + max_new_tokens
        if self.is_continuation(req):
            req.arrived_at = self._scheduler.clock()
            if seconds := self._scheduler.config.waiting_timeout:
                self._scheduler.deadlines.start(req, waiting_timeout(seconds))
