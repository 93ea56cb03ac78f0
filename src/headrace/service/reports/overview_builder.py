"""Builds the reply of `GET /requests` from the engines and the service. It never waits for a step."""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, zip_longest
from typing import Final

import msgspec

from headrace import __version__
from headrace.core.cache_group import CacheKind
from headrace.core.errors import InvalidRequestError
from headrace.core.list_kind import ListKind, Load
from headrace.core.messages import AbortReq, ListRequestsReq
from headrace.core.request_listing import ListContents, RequestListing
from headrace.core.snapshot import PoolStats, Snapshot
from headrace.service.dispatch.control_calls import ControlCalls
from headrace.service.dispatch.pending import PendingCall
from headrace.service.dispatch.registry import CallRegistry
from headrace.service.dispatch.replicas import Replicas
from headrace.service.telemetry.overview import (
    Counters,
    KvUsage,
    LatencyHistogram,
    ListSummary,
    LiveRequest,
    Overview,
    Pressure,
)
from headrace.service.telemetry.recorder import MAX_RECENT, RequestRecorder
from headrace.service.telemetry.stats import Histogram, RequestStats
from headrace.service.telemetry.summaries import live_summary, unsent_summary

DEFAULT_LIMIT: Final = 50
LISTING_TIMEOUT_SECONDS: Final = 2.0

_PREPARING: Final = ("preparing", "its prompt to be tokenized, or its images to be read")
_NO_ANSWER: Final = "The engine does not answer, so its lists show only their counts."

_decode: Final = msgspec.msgpack.Decoder(RequestListing).decode


class OverviewBuilder:
    """Combines the engines' request lists with what only the service knows.

    An engine lists its requests by serial number. The service adds their ids and timings, the calls that are still
    being prepared, and the requests that finished recently.
    """

    def __init__(
        self,
        model: str,
        replicas: Replicas,
        controls: ControlCalls,
        calls: CallRegistry,
        stats: RequestStats,
        recorder: RequestRecorder,
        refusal: Callable[[], str | None],
    ) -> None:
        self._model = model
        self._replicas = replicas
        self._controls = controls
        self._calls = calls
        self._stats = stats
        self._recorder = recorder
        self._refusal = refusal
        self._started_at = time.monotonic()

    async def build(self, rid: str | None = None, limit: int = DEFAULT_LIMIT) -> Overview:
        if not 0 <= limit <= MAX_RECENT:
            raise InvalidRequestError(f"`limit` must be from 0 to {MAX_RECENT}.", "limit")
        listings, problem = await self._ask_engines(rid, limit)
        replicas, stats = self._replicas, self._stats
        snapshots = [replica.snapshot for replica in replicas]
        batch_slots = sum(snapshot.max_running_requests for snapshot in snapshots)
        lists = [self._list(kind, [listing[kind] for listing in listings], limit) for kind in ListKind]
        pressure = {load: sum(each.count for each in lists if each.load is load) / batch_slots for load in Load}
        sliding_window_pools = [pool for snapshot in snapshots for pool in snapshot.pools_of(CacheKind.SLIDING_WINDOW)]
        # Under HiSparse, the pool of a `HOST_OFFLOADED` cache group is its buffer on the device. The main pool is then
        # in host memory.
        device_buffer_pools = [pool for snapshot in snapshots for pool in snapshot.pools_of(CacheKind.HOST_OFFLOADED)]
        state_pools = [pool for snapshot in snapshots for pool in snapshot.pools_of(CacheKind.RECURRENT)]
        return Overview(
            model=self._model,
            version=__version__,
            weight_version=replicas.weight_version,
            paused=replicas.paused,
            asleep=replicas.asleep,
            problem=self._refusal() or problem,
            time=time.time(),
            uptime=time.monotonic() - self._started_at,
            replicas=len(replicas),
            max_running_requests=batch_slots,
            tokens_per_second=sum(snapshot.tokens_per_second for snapshot in snapshots),
            queue_pressure=Pressure(capacity=pressure[Load.CAPACITY], deferred=pressure[Load.DEFERRED]),
            kv=_kv([snapshot.pool for snapshot in snapshots]),
            window_kv=_kv(sliding_window_pools) if sliding_window_pools else None,
            device_kv=_kv(device_buffer_pools) if device_buffer_pools else None,
            states=_kv(state_pools) if state_pools else None,
            counters=self._counters(snapshots),
            first_token=_latency(stats.first_token_seconds),
            inter_token=_latency(stats.inter_token_seconds),
            queue_time=_latency(stats.queue_seconds),
            preparing=self._preparing(rid, limit),
            lists=lists,
            recent=self._recorder.recent(rid, limit),
        )

    async def _ask_engines(self, rid: str | None, limit: int) -> tuple[list[RequestListing], str | None]:
        """Returns each replica's request listing, and a message if any replica did not answer.

        A replica that is stuck or dead gets a listing with only the counts from its last snapshot.
        """
        replies = self._controls.ask_separately(lambda call_id: ListRequestsReq(call_id, limit, rid))
        await asyncio.wait(replies, timeout=LISTING_TIMEOUT_SECONDS)
        listings, problem = [], None
        for replica, reply in zip(self._replicas, replies, strict=True):
            if reply.done() and reply.result().success:
                # The reply's `document` is its payload, which here is a `RequestListing` in MessagePack.
                listings.append(_decode(reply.result().document))
            else:
                listings.append(
                    {kind: ListContents(stats.requests, []) for kind, stats in replica.snapshot.lists.items()}
                )
                problem = self._replicas.prefix_rank(replica, _NO_ANSWER)
        return listings, problem

    def _list(self, kind: ListKind, contents: list[ListContents], limit: int) -> ListSummary:
        """Summarizes one request list over all replicas, taking their requests in turn.

        A request that has finished since its engine listed it is left out, and appears only in `Overview.recent`.
        """
        count = sum(part.count for part in contents)
        requests: list[LiveRequest] = []
        for listed in filter(None, chain.from_iterable(zip_longest(*(part.members for part in contents)))):
            if (found := self._calls.sent.get(listed.serial)) is None:
                count -= 1
            elif len(requests) < limit:
                requests.append(live_summary(found.generation, found.sample, kind, listed))
        return ListSummary(name=kind.value, load=kind.load, waits_for=kind.waits_for, count=count, requests=requests)

    def _preparing(self, rid: str | None, limit: int) -> ListSummary:
        """Summarizes the samples that have not been sent to an engine yet."""
        name, waits_for = _PREPARING
        # Nothing is aborted here. The `AbortReq` serves only as a filter, so that `?rid=` selects the same requests
        # that an abort of that id would.
        id_filter, count = AbortReq(rid or "", abort_all=rid is None), 0
        requests: list[LiveRequest] = []
        for pending in self._calls.pending.values():
            count += len(pending.waiting(range(pending.ids.num_samples)))
            if room := limit - len(requests):
                indexes = pending.waiting(pending.ids.matching(id_filter))[:room]
                requests += [_pending_summary(pending, index) for index in indexes]
        return ListSummary(name=name, load=Load.NONE, waits_for=waits_for, count=count, requests=requests)

    def _counters(self, snapshots: list[Snapshot]) -> Counters:
        stats, totals = self._stats, [snapshot.totals for snapshot in snapshots]
        return Counters(
            received_requests=sum(each.received_requests for each in totals),
            finished_requests=stats.requests.total(),
            aborted_requests=stats.aborted_requests.total(),
            prefill_tokens=sum(each.prefill_tokens for each in totals),
            cached_tokens=sum(each.cached_prompt_tokens for each in totals),
            generated_tokens=sum(each.generated_tokens for each in totals),
            retractions=sum(each.retractions for each in totals),
        )


def _pending_summary(pending: PendingCall, index: int) -> LiveRequest:
    (rank, _), sampling = pending.assignments[index], pending.samplings[index // pending.ids.n]
    return unsent_summary(pending.ids.rid(index), rank, sampling.stop.max_new_tokens, pending.arrived_at, *_PREPARING)


def _kv(pools: Sequence[PoolStats]) -> KvUsage:
    capacity, used, cached, free = _column_sums((pool.capacity, pool.used, pool.evictable, pool.free) for pool in pools)
    return KvUsage(capacity=capacity, used=used, cached=cached, free=free)


def _latency(histogram: Histogram) -> LatencyHistogram:
    bounds = list(histogram.bounds)
    buckets = _column_sums(histogram.counts.values()) or [0] * (len(bounds) + 1)
    return LatencyHistogram(count=sum(buckets), seconds=sum(histogram.sums.values()), bounds=bounds, buckets=buckets)


def _column_sums(rows: Iterable[Sequence[int]]) -> list[int]:
    return list(map(sum, zip(*rows, strict=True)))
