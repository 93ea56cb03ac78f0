"""The Prometheus metrics, under SGLang's names. Gauges come from each engine's latest snapshot at scrape time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Final

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector

from headrace.core.cache_group import CacheKind
from headrace.core.list_kind import ListKind, Load
from headrace.core.snapshot import Snapshot
from headrace.service.outputs.speculation_reports import accept_length, accept_rate
from headrace.service.telemetry.stats import Histogram, Labels, RequestStats

CONTENT_TYPE: Final = "text/plain; version=0.0.4; charset=utf-8"

# Keyed by SGLang's names, which `/v1/loads` and the gauges share.
DISAGGREGATION_QUEUES: Final = {
    "prefill_bootstrap_queue_reqs": ((ListKind.PD_BOOTSTRAP,), "Requests whose decode worker is not ready."),
    "prefill_inflight_queue_reqs": ((ListKind.PD_SENDING,), "Computed prompts whose KV has yet to leave."),
    "decode_prealloc_queue_reqs": ((ListKind.PD_PREALLOC,), "Requests with no KV set aside yet."),
    "decode_transfer_queue_reqs": ((ListKind.PD_RECEIVING,), "Requests whose KV is arriving."),
    "decode_retracted_queue_reqs": ((ListKind.PD_RETRACTED, ListKind.PD_HELD), "Requests that have lost their KV."),
}


def render_metrics(
    labels: dict[str, str], snapshots: Sequence[Snapshot], stats: RequestStats, priorities: Sequence[str]
) -> bytes:
    """Returns the body of `/metrics`.

    `snapshots` is indexed by data-parallel rank. `priorities` has the values of the `priority` label that are in use,
    and is empty without priority scheduling.
    """
    rank_labels = labels | {"tp_rank": "0", "pp_rank": "0", "moe_ep_rank": "0"}
    by_priority = ("priority",) if priorities else ()
    by_replica = ("dp_rank",) if len(snapshots) > 1 else ()
    families: list[Metric] = []
    for rank, snapshot in enumerate(snapshots):
        replica_labels = rank_labels | dict.fromkeys(by_replica, str(rank))
        overall = _FamilyBuilder(replica_labels | dict.fromkeys(by_priority, ""))
        families += _queue_gauges(_FamilyBuilder(replica_labels, *by_priority), snapshot, priorities)
        families += [*_scheduler_gauges(overall, snapshot), *_scheduler_totals(overall, snapshot)]
    front_end = _FamilyBuilder(labels, *by_priority)
    return render_families(
        [
            *_merged(families),
            *_scheduler_histograms(_FamilyBuilder(rank_labels, *by_priority, *by_replica), stats),
            *_request_counters(front_end, stats),
            *_request_histograms(front_end, stats),
            *_http_counters(_FamilyBuilder({}), stats),
        ]
    )


def _merged(families: list[Metric]) -> Iterable[Metric]:
    """Merges the replicas' metric families by name, because Prometheus's format declares each family only once."""
    by_name: dict[str, Metric] = {}
    for family in families:
        if (first := by_name.setdefault(family.name, family)) is not family:
            first.samples += family.samples
    return by_name.values()


def render_families(families: Iterable[Metric]) -> bytes:
    return generate_latest(_StaticCollector(families))


class _StaticCollector(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


class _FamilyBuilder:
    """Builds metric families that share the constant `labels`.

    `by` names the labels whose values vary within a family. Each key of `values` is a tuple of those label values:
    first for the constructor's `by`, and then for the method's.
    """

    def __init__(self, labels: dict[str, str], *by: str) -> None:
        self._labels = labels
        self._names = (*labels, *by)

    def gauge(self, name: str, doc: str, values: float | Mapping[Labels, float], *by: str) -> Metric:
        return self._fill(GaugeMetricFamily(f"sglang:{name}", doc, labels=[*self._names, *by]), values)

    def counter(self, name: str, doc: str, values: float | Mapping[Labels, float], *by: str) -> Metric:
        return self._fill(CounterMetricFamily(f"sglang:{name}", doc, labels=[*self._names, *by]), values)

    def histogram(self, name: str, doc: str, histogram: Histogram, *by: str) -> Metric:
        family = HistogramMetricFamily(f"sglang:{name}", doc, labels=[*self._names, *by])
        bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
        for key, counts in histogram.counts.items():
            buckets = list(zip(bounds, accumulate(counts), strict=True))
            family.add_metric([*self._labels.values(), *key], buckets, histogram.sums[key])
        return family

    def _fill(self, family: GaugeMetricFamily | CounterMetricFamily, values: float | Mapping[Labels, float]) -> Metric:
        for key, value in values.items() if isinstance(values, Mapping) else [((), values)]:
            family.add_metric([*self._labels.values(), *key], value)
        return family


def _queue_gauges(builder: _FamilyBuilder, snapshot: Snapshot, priorities: Sequence[str]) -> Iterator[Metric]:
    def count(*wanted: ListKind | Load) -> dict[Labels, float]:
        lists = [stats for kind, stats in snapshot.lists.items() if kind in wanted or kind.load in wanted]
        counts: dict[Labels, float] = {("",) if priorities else (): sum(stats.requests for stats in lists)}
        for label in priorities:
            counts[label,] = sum(stats.by_priority.get(label, 0) for stats in lists)
        return counts

    yield builder.gauge("num_running_reqs", "Requests that hold a batch slot.", count(Load.RUNNING))
    yield builder.gauge("num_queue_reqs", "Requests that wait for a batch slot or for KV.", count(Load.CAPACITY))
    yield builder.gauge("num_grammar_queue_reqs", "Requests whose grammar is compiling.", count(ListKind.GRAMMAR))
    yield builder.gauge(
        "num_restoring_queue_reqs", "Requests whose stored KV is on its way.", count(ListKind.RESTORING)
    )
    for name, (kinds, doc) in DISAGGREGATION_QUEUES.items():
        yield builder.gauge(f"num_{name}", doc, count(*kinds))


def _scheduler_gauges(builder: _FamilyBuilder, snapshot: Snapshot) -> Iterator[Metric]:
    pool, gauge = snapshot.pool, builder.gauge
    pressure: dict[Labels, float] = {(load.value,): snapshot.pressure(load) for load in (Load.CAPACITY, Load.DEFERRED)}
    yield gauge("scheduler_queue_pressure", "Waiting requests per batch slot.", pressure, "reason")
    yield gauge("num_retracted_reqs", "Retracted requests that wait to resume.", snapshot.retracted_requests)
    yield gauge("num_paused_reqs", "Requests that a pause keeps from running.", snapshot.paused_requests)
    yield gauge("utilization", "Share of the batch slots in use.", snapshot.pressure(Load.RUNNING))
    yield gauge("token_usage", "Share of the fullest KV or state pool that requests hold.", snapshot.kv_usage)
    if sliding_window_usages := [each.usage for each in snapshot.pools_of(CacheKind.SLIDING_WINDOW)]:
        yield gauge("full_token_usage", "Share of the full attention KV pool in use.", pool.usage)
        yield gauge("swa_token_usage", "Share of the sliding window KV pool in use.", max(sliding_window_usages))
    if device_buffer_usages := [each.usage for each in snapshot.pools_of(CacheKind.HOST_OFFLOADED)]:
        yield gauge("hisparse_host_token_usage", "Share of HiSparse's host pool in use.", pool.usage)
        yield gauge("hisparse_device_token_usage", "Share of HiSparse's device pool in use.", max(device_buffer_usages))
    for states in snapshot.pools_of(CacheKind.RECURRENT):
        yield gauge("mamba_usage", "Share of the recurrent state slots that requests hold.", states.usage)
        yield gauge("mamba_used_tokens", "Recurrent state slots that requests hold.", states.used)
        yield gauge("mamba_available_tokens", "Recurrent state slots that are free.", states.free)
        yield gauge("mamba_evictable_tokens", "Recurrent state slots that hold only a checkpoint.", states.evictable)
    yield gauge("num_used_tokens", "KV tokens that requests hold.", pool.used)
    yield gauge("kv_available_tokens", "KV tokens that are free.", pool.free)
    yield gauge("kv_evictable_tokens", "KV tokens that only the prefix cache holds.", pool.evictable)
    yield gauge("max_total_num_tokens", "KV tokens in the pool.", pool.capacity)
    yield gauge("cache_hit_rate", "Cached share of the latest prompts admitted.", snapshot.recent_cache_hit_rate)
    yield gauge("gen_throughput", "Tokens generated per second, recently.", snapshot.tokens_per_second)
    yield gauge("spec_accept_length", "Mean tokens per request and verify step.", accept_length(snapshot.totals))
    yield gauge("spec_accept_rate", "Share of the draft tokens that were accepted.", accept_rate(snapshot.totals))


def _scheduler_totals(builder: _FamilyBuilder, snapshot: Snapshot) -> Iterator[Metric]:
    totals, counter = snapshot.totals, builder.counter
    by_mode: dict[Labels, float] = {
        ("prefill_compute",): totals.prefill_tokens,
        ("prefill_cache",): totals.cached_prompt_tokens,
        ("decode",): totals.generated_tokens,
    }
    yield counter("realtime_tokens", "Tokens, counted step by step.", by_mode, "mode")
    yield counter("num_retracted_requests", "Retractions.", totals.retractions)
    yield counter("num_retracted_input_tokens", "Prompt tokens retracted.", totals.retracted_input_tokens)
    yield counter("num_retracted_output_tokens", "Output tokens retracted.", totals.retracted_output_tokens)
    yield counter("num_bootstrap_failed_reqs", "Requests that never paired.", totals.bootstrap_failures)
    yield counter("num_transfer_failed_reqs", "Paired requests whose transfer broke off.", totals.transfer_failures)
    yield counter("num_prefill_retries", "Optimistic prefills that were retracted.", totals.prefill_retries)
    yield counter("hisparse_misses", "Keys fetched from the host pool, over all layers.", totals.hisparse_misses)


def _scheduler_histograms(builder: _FamilyBuilder, stats: RequestStats) -> Iterator[Metric]:
    yield builder.histogram("queue_time_seconds", "Wait before first admission.", stats.queue_seconds)
    yield builder.histogram("kv_transfer_latency_ms", "Time to send a request's KV.", stats.transfer_milliseconds)
    yield builder.histogram("kv_transfer_speed_gb_s", "Speed at which a request's KV left.", stats.transfer_speeds)


def _request_counters(builder: _FamilyBuilder, stats: RequestStats) -> Iterator[Metric]:
    counter = builder.counter
    yield counter("num_requests", "Requests that have ended.", stats.requests, "is_streaming")
    yield counter("prompt_tokens", "Prompt tokens of ended requests.", stats.prompt_tokens, "is_streaming")
    yield counter("generation_tokens", "Output tokens of ended requests.", stats.generation_tokens, "is_streaming")
    yield counter("cached_tokens", "Prompt tokens found cached.", stats.cached_tokens, "cache_source")
    yield counter(
        "recomputed_tokens", "Prompt tokens that matched the cache but were computed.", stats.recomputed_tokens
    )
    yield counter("num_aborted_requests", "Requests that ended in an abort or a failure.", stats.aborted_requests)
    yield counter("num_so_requests", "Ended requests that had a grammar.", stats.grammar_requests)
    yield counter("spec_verify_calls", "Verify steps of ended requests.", stats.verify_steps)


def _request_histograms(builder: _FamilyBuilder, stats: RequestStats) -> Iterator[Metric]:
    histogram, by = builder.histogram, "is_streaming"
    yield histogram("time_to_first_token_seconds", "From arrival to first token.", stats.first_token_seconds, by)
    yield histogram("e2e_request_latency_seconds", "From arrival to the end.", stats.request_seconds, by)
    yield histogram("request_time_per_output_token_seconds", "Mean time per output token.", stats.seconds_per_token, by)
    yield histogram("inter_token_latency_seconds", "Gap before each token but the first.", stats.inter_token_seconds)
    yield histogram("prompt_tokens_histogram", "Prompt lengths.", stats.prompt_lengths)
    yield histogram("generation_tokens_histogram", "Output lengths.", stats.generation_lengths)


def _http_counters(builder: _FamilyBuilder, stats: RequestStats) -> Iterator[Metric]:
    yield builder.counter("http_requests", "HTTP requests.", stats.http_requests, "endpoint", "method")
    yield builder.counter(
        "http_responses", "HTTP responses.", stats.http_responses, "endpoint", "method", "status_code"
    )
