"""Builds the parts of a replica's `/v1/loads` entry that come from its snapshot."""

import time
from collections.abc import Mapping
from typing import Any, Final

from prometheus_client.core import GaugeMetricFamily

from headrace.core.list_kind import ListKind, Load
from headrace.core.snapshot import Snapshot
from headrace.service.reports.metrics import DISAGGREGATION_QUEUES, render_families

# SGLang counts the requests in these lists as waiting too, although they wait for another worker or for KV to be
# copied, and not for room in the batch.
_ALSO_WAITING: Final = (ListKind.RESTORING, ListKind.PD_BOOTSTRAP, ListKind.PD_PREALLOC, ListKind.PD_RECEIVING)
_AWAITING_KV: Final = (ListKind.PD_PREALLOC, ListKind.PD_RECEIVING)


def core_load(snapshot: Snapshot) -> dict[str, Any]:
    pool, totals, lists = snapshot.pool, snapshot.totals, snapshot.lists
    unallocated = (stats for kind, stats in lists.items() if kind.load is not Load.NONE and not kind.holds_kv)
    total_tokens = pool.used + sum(stats.tokens for stats in unallocated)
    return {
        "timestamp": time.time(),
        "num_running_reqs": snapshot.requests(Load.RUNNING),
        "num_waiting_reqs": snapshot.requests(Load.CAPACITY) + sum(lists[kind].requests for kind in _ALSO_WAITING),
        "num_waiting_uncached_tokens": snapshot.tokens(Load.CAPACITY) + lists[ListKind.PD_BOOTSTRAP].tokens,
        "num_used_tokens": pool.used,
        "num_total_tokens": total_tokens,
        "num_active_tokens": max(0, total_tokens - sum(lists[kind].tokens for kind in _AWAITING_KV)),
        "max_total_num_tokens": pool.capacity,
        "max_running_requests": snapshot.max_running_requests,
        "token_usage": snapshot.kv_usage,
        "utilization": snapshot.pressure(Load.RUNNING),
        "gen_throughput": snapshot.tokens_per_second,
        "cache_hit_rate": totals.cached_prompt_tokens / max(totals.admitted_prompt_tokens, 1),
        "recent_cache_hit_rate": snapshot.recent_cache_hit_rate,
        "total_received_reqs": totals.received_requests,
        "total_received_tokens": totals.received_tokens,
        "total_prefill_uncached_tokens": totals.prefill_tokens,
        "total_prefill_steps": totals.prefill_steps,
        "total_prefill_busy_us": round(totals.prefill_seconds * 1e6),
    }


def queues(snapshot: Snapshot, role: str) -> dict[str, int]:
    lengths = {kind.value: stats.requests for kind, stats in snapshot.lists.items()}
    return lengths | {
        "paused": snapshot.paused_requests,
        "retracted": snapshot.retracted_requests,
        "prealloc_ready": lengths[ListKind.WAITING.value] if role == "decode" else 0,
    }


def disaggregation(snapshot: Snapshot, role: str) -> dict[str, Any]:
    """Returns the prefill/decode queue lengths, and the mean speed and latency of KV transfers since launch."""
    totals, lists = snapshot.totals, snapshot.lists
    lengths = {name: sum(lists[kind].requests for kind in kinds) for name, (kinds, _) in DISAGGREGATION_QUEUES.items()}
    return {
        "mode": role,
        **lengths,
        "kv_transfer_speed_gb_s": totals.transfer_bytes / (totals.transfer_seconds or 1) / 2**30,
        "kv_transfer_latency_ms": 1000 * totals.transfer_seconds / max(totals.transfers, 1),
    }


def loads_as_metrics(loads: Mapping[str, Any]) -> bytes:
    families: dict[str, GaugeMetricFamily] = {}
    for load in loads["loads"]:
        for key, value in load.items():
            parts = {f"{key}_{part}": value[part] for part in value} if isinstance(value, dict) else {key: value}
            for name, number in parts.items():
                if name != "dp_rank" and not isinstance(number, str):
                    family = GaugeMetricFamily(f"sglang_{name}", f"{name} of /v1/loads.", labels=["dp_rank"])
                    families.setdefault(name, family).add_metric([str(load["dp_rank"])], number)
    return render_families(families.values())
