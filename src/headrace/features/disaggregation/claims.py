"""Decides which requests may use a prefill worker's KV cache, so that two workers cannot deadlock.

A request is *pulled* once the decode worker has allocated KV pages for it and sent a `Pull`. The KV of a pulled request
is always sent and then freed. Any other request may hold its KV indefinitely: the decode worker's memory may be full of
requests that are still queued here, waiting for that very KV to be freed.

Each request therefore has a `Claim`, and a pulled request has the strongest. Only the queued requests with the
strongest claim enter the waiting queue, and running requests with weaker claims are requeued to make room for them.
"""

from collections.abc import Mapping
from itertools import islice

from headrace.core.list_kind import ListKind
from headrace.core.request import Request
from headrace.features.disaggregation.claim_index import Claim, ClaimIndex, Group
from headrace.features.disaggregation.outgoing import OutgoingTransfer
from headrace.scheduler.policies import preemption_key, queue_key
from headrace.scheduler.request_list import ListError, move
from headrace.scheduler.scheduler import Scheduler


class Claims:
    """Moves requests between the bootstrap queue and the waiting queue according to their `Claim`.

    The scheduler admits only from the waiting queue, so a request in the bootstrap queue takes no KV. A prefill is
    *optimistic* if it starts before the request is pulled. `attempts` is how many times a request may be prefilled
    optimistically before it has to wait for its peer request on the decode worker.
    """

    def __init__(self, scheduler: Scheduler, transfers: Mapping[int, OutgoingTransfer], attempts: int) -> None:
        self._scheduler = scheduler
        self._lists = scheduler.lists
        self._bootstrap = scheduler.lists[ListKind.PD_BOOTSTRAP]
        self._transfers = transfers
        self._attempts = attempts
        # The index omits requests that have no peer request, and optimistic ones in the bootstrap queue that have used
        # up their attempts.
        self._index = ClaimIndex()
        self._joined: dict[int, int] = {}  # each request's place in join order, by serial
        self._bootstrap.on_change = scheduler.lists.waiting.on_change = self._moved

    def arrange(self) -> None:
        """Moves requests between the bootstrap and waiting queues by claim, before a step is planned.

        The cost grows with the batch and the requests moved, not with the length of the queue.
        """
        index, bootstrap, waiting = self._index, self._bootstrap, self._lists.waiting
        if not (bootstrap or waiting):
            return
        strongest_running = max(map(self._claim, self._lists.retractable()), default=Claim.OPTIMISTIC)
        # A request that has been requeued stays in the bootstrap queue while a stronger claim is running. Otherwise, if
        # it has the higher priority, it would preempt the very request that it was requeued to make room for.
        ready = [
            group
            for group in index.groups(bootstrap.kind)
            if not (group.has_retried and group.claim < strongest_running)
        ]
        queued = index.groups(waiting.kind)
        # A waiting request that is not in the index has no peer request, so its claim is `WANTED`.
        peerless_claim = Claim.WANTED if len(waiting) > index.count(waiting.kind) else Claim.OPTIMISTIC
        strongest = max([peerless_claim, *(group.claim for group in ready + queued)])
        weaker = index.in_join_order(group for group in queued if group.claim < strongest)
        move(list(map(self._lists.require, weaker)), waiting, bootstrap)
        # Optimistic requests are started only up to the number of free batch slots, and the rest stay queued.
        if strongest is Claim.OPTIMISTIC:
            open_slots = max(len(self._scheduler.kv_cache.free_batch_slots) - len(waiting), 0)
            starting = list(islice(index.in_queue_order(ready), open_slots))
        else:
            starting = index.in_join_order(group for group in ready if group.claim is strongest)
        move(list(map(self._lists.require, starting)), bootstrap, waiting)
        self._requeue_weaker(strongest)

    def update(self, req: Request) -> None:
        """Re-indexes a request. Must be called whenever the request gains a transfer or its claim changes."""
        self._index.discard(req.serial)
        transfer = self._transfers.get(req.serial)
        if not transfer or req.owner not in (ListKind.PD_BOOTSTRAP, ListKind.WAITING):
            return
        group, joined = Group(req.owner, self._claim(req), transfer.retries > 0), self._joined[req.serial]
        if req.owner is ListKind.WAITING or group.claim > Claim.OPTIMISTIC:
            self._index.add(req.serial, group, joined)
        elif transfer.retries < self._attempts:
            self._index.add(req.serial, group, joined, queue_key(req, self._scheduler.config.policy))

    def requeue(self, req: Request) -> None:
        """Returns a running request to the bootstrap queue, frees its batch slot and discards its first token.

        The request's KV stays in the prefix cache until it is evicted, so the next attempt may cost little.
        """
        if req.owner not in (ListKind.RESTORING, ListKind.CHUNKED, ListKind.PREFILL_LAUNCHED, ListKind.PD_SENDING):
            raise ListError(f"{req.params.rid!r} cannot be requeued from {req.owner}")
        transfer = self._transfers[req.serial]
        transfer.retries += 1
        transfer.reset()
        self._scheduler.stats.totals.prefill_retries += 1
        self._scheduler.kv_cache.release(req)
        move([req], self._lists.of(req), self._bootstrap)

    def _moved(self, req: Request) -> None:
        """Called whenever a request joins or leaves the bootstrap queue or the waiting queue."""
        if req.owner:
            self._joined[req.serial] = self._lists.of(req).changes
        else:
            del self._joined[req.serial]
        self.update(req)

    def _claim(self, req: Request) -> Claim:
        transfer = self._transfers.get(req.serial)
        if transfer and transfer.pulled:
            return Claim.PULLED
        return Claim.WANTED if transfer is None or transfer.after_prefill else Claim.OPTIMISTIC

    def _requeue_weaker(self, strongest: Claim) -> None:
        """Requeues running requests with weaker claims until the head of the waiting queue fits."""
        lists, kv_cache = self._lists, self._scheduler.kv_cache
        weaker = [req for req in lists.holders() if req.serial in self._transfers and self._claim(req) < strongest]
        for req in sorted(weaker, key=lambda req: (self._claim(req), req not in lists.chunked, preemption_key(req))):
            # An optimistic chunked prefill would use up each step's token budget, so it is always requeued.
            takes_the_budget = req in lists.chunked and self._claim(req) is Claim.OPTIMISTIC
            # Stop if the head of the queue fits, or if in-flight steps are about to free pages that may be enough.
            if not takes_the_budget and (kv_cache.awaiting_steps() or self._scheduler.admission.head_fits()):
                return
            self.requeue(req)
