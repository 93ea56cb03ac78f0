"""Gathers the overview from the engines and the service. It never waits for a step."""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice, zip_longest
from typing import Final

import msgspec

from headrace import __version__
from headrace.core.errors import InvalidRequestError
from headrace.core.list_kind import ListKind, Load
from headrace.core.messages import AbortReq, ListRequestsReq
from headrace.core.request_listing import ListContents, RequestListing
from headrace.core.snapshot import PoolStats, Snapshot
from headrace.service.dispatch.dispatcher import Dispatcher
from headrace.service.telemetry.journal import REMEMBERED
from headrace.service.telemetry.overview import Counters, KvView, Latency, ListView, LiveRequest, Overview, Pressure
from headrace.service.telemetry.stats import Histogram
from headrace.service.telemetry.views import live_view, unsent_view

DEFAULT_LIMIT: Final = 50
PATIENCE_SECONDS: Final = 2.0

_PREPARING: Final = ("preparing", "its prompt to be tokenized, or its images to be read")
_SILENT: Final = "The engine does not answer, so its lists show only their counts."

_decode: Final = msgspec.msgpack.Decoder(RequestListing).decode


class Observer:
    def __init__(self, model: str, dispatcher: Dispatcher, refusal: Callable[[], str | None]) -> None:
        self._model = model
        self._dispatcher = dispatcher
        self._replicas = dispatcher.replicas
        self._refusal = refusal
        self._started_at = time.monotonic()

    async def overview(self, rid: str | None = None, limit: int = DEFAULT_LIMIT) -> Overview:
        if not 0 <= limit <= REMEMBERED:
            raise InvalidRequestError(f"`limit` must be from 0 to {REMEMBERED}.", "limit")
        censuses, silence = await self._ask_engines(rid, limit)
        replicas, stats = self._replicas, self._dispatcher.stats
        snapshots = [replica.snapshot for replica in replicas]
        rows = sum(snapshot.max_running_requests for snapshot in snapshots)
        lists = [self._list(kind, [census[kind] for census in censuses], limit) for kind in ListKind]
        pressure = {load: sum(each.count for each in lists if each.load is load) / rows for load in Load}
        window_pools = [snapshot.window_pool for snapshot in snapshots if snapshot.window_pool]
        device_pools = [snapshot.device_pool for snapshot in snapshots if snapshot.device_pool]
        return Overview(
            model=self._model,
            version=__version__,
            weight_version=replicas.weight_version,
            paused=replicas.paused,
            asleep=replicas.asleep,
            problem=self._refusal() or silence,
            time=time.time(),
            uptime=time.monotonic() - self._started_at,
            replicas=len(replicas),
            max_running_requests=rows,
            tokens_per_second=sum(snapshot.tokens_per_second for snapshot in snapshots),
            queue_pressure=Pressure(capacity=pressure[Load.CAPACITY], deferred=pressure[Load.DEFERRED]),
            kv=_kv([snapshot.pool for snapshot in snapshots]),
            window_kv=_kv(window_pools) if window_pools else None,
            device_kv=_kv(device_pools) if device_pools else None,
            counters=self._counters(snapshots),
            first_token=_latency(stats.first_token_seconds),
            inter_token=_latency(stats.inter_token_seconds),
            queue_time=_latency(stats.queue_seconds),
            preparing=self._preparing(rid, limit),
            lists=lists,
            recent=self._dispatcher.journal.recent(rid, limit),
        )

    async def _ask_engines(self, rid: str | None, limit: int) -> tuple[list[RequestListing], str | None]:
        """Where an engine is frozen or dead, its last snapshot stands in."""
        replies = self._dispatcher.controls.ask_apart(lambda call: ListRequestsReq(call, limit, rid))
        await asyncio.wait(replies, timeout=PATIENCE_SECONDS)
        censuses, silence = [], None
        for replica, reply in zip(self._replicas, replies, strict=True):
            if reply.done() and reply.result().success:
                censuses.append(_decode(reply.result().document))
            else:
                censuses.append(
                    {kind: ListContents(stats.requests, []) for kind, stats in replica.snapshot.lists.items()}
                )
                silence = self._replicas.blame(replica, _SILENT)
        return censuses, silence

    def _list(self, kind: ListKind, rolls: list[ListContents], limit: int) -> ListView:
        """Replicas take turns. A request that has ended since the census is left to `recent`."""
        count = sum(roll.count for roll in rolls)
        requests: list[LiveRequest] = []
        for member in filter(None, chain.from_iterable(zip_longest(*(roll.members for roll in rolls)))):
            if (found := self._dispatcher.find(member.serial)) is None:
                count -= 1
            elif len(requests) < limit:
                requests.append(live_view(*found, kind, member))
        return ListView(name=kind.value, load=kind.load, waits_for=kind.waits_for, count=count, requests=requests)

    def _preparing(self, rid: str | None, limit: int) -> ListView:
        name, waits_for = _PREPARING
        unsent, wanted = self._dispatcher.unsent(), AbortReq(rid or "", abort_all=rid is None)
        asked = ((generation, choice) for generation, choice in unsent if wanted.matches(choice.rid, choice.parents))
        requests = [unsent_view(generation, choice, name, waits_for) for generation, choice in islice(asked, limit)]
        return ListView(name=name, load=Load.NONE, waits_for=waits_for, count=len(unsent), requests=requests)

    def _counters(self, snapshots: list[Snapshot]) -> Counters:
        stats, totals = self._dispatcher.stats, [snapshot.totals for snapshot in snapshots]
        return Counters(
            received_requests=sum(each.received_requests for each in totals),
            finished_requests=stats.requests.total(),
            aborted_requests=stats.aborted_requests.total(),
            prefill_tokens=sum(each.prefill_tokens for each in totals),
            cached_tokens=sum(each.cached_prompt_tokens for each in totals),
            generated_tokens=sum(each.generated_tokens for each in totals),
            retractions=sum(each.retractions for each in totals),
        )


def _kv(pools: Sequence[PoolStats]) -> KvView:
    capacity, used, cached, free = _added((pool.capacity, pool.used, pool.evictable, pool.free) for pool in pools)
    return KvView(capacity=capacity, used=used, cached=cached, free=free)


def _latency(histogram: Histogram) -> Latency:
    bounds = list(histogram.bounds)
    buckets = _added(histogram.counts.values()) or [0] * (len(bounds) + 1)
    return Latency(count=sum(buckets), seconds=sum(histogram.sums.values()), bounds=bounds, buckets=buckets)


def _added(rows: Iterable[Sequence[int]]) -> list[int]:
    return list(map(sum, zip(*rows, strict=True)))
