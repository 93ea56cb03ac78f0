"""What the server says of itself. Every protocol reads these, and none of them waits for a step."""

import time
from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any, Final

from prometheus_client.core import GaugeMetricFamily

from headrace import __version__
from headrace.core.config import ServerArgs
from headrace.core.errors import InvalidRequestError
from headrace.core.flags import public_args
from headrace.core.info import EmbeddingInfo
from headrace.core.list_kind import Load
from headrace.core.step import PAGE_TOKENS
from headrace.service.adapters import Adapters
from headrace.service.chat import ChatModel
from headrace.service.dispatcher import Dispatcher
from headrace.service.metrics import render_families, render_metrics
from headrace.service.sampling import chat_sampling_defaults
from headrace.service.speculation_reports import accept_length, accept_rate
from headrace.service.weights import Weights

_GIB: Final = 1 << 30
_LOAD_SECTIONS: Final = ("core", "memory", "spec", "lora", "disagg", "queues", "all")


def served_name(args: ServerArgs) -> str:
    return args.served_model_name or args.model_path


class Reports:
    def __init__(
        self,
        args: ServerArgs,
        dispatcher: Dispatcher,
        weights: Weights,
        adapters: Adapters,
        chat: ChatModel,
        started_at: float,
    ) -> None:
        self.model_name = served_name(args)
        self.started_at = started_at
        self._args = args
        self._dispatcher = dispatcher
        self._weights = weights
        self._adapters = adapters
        self._parsers = {"reasoning_parser": chat.reasoning_parser, "tool_call_parser": chat.tool_call_parser}
        self._info = dispatcher.engine.info

    def model_info(self) -> dict[str, Any]:
        model, limits = self._info.model, self._info.limits
        return {
            "model_path": self._weights.model_path,
            "served_model_name": self.model_name,
            "tokenizer_path": self._args.tokenizer_path or self._args.model_path,
            "is_generation": model.embedding is None,
            "preferred_sampling_params": self._args.preferred_sampling_params or None,
            "weight_version": self._dispatcher.snapshot.weight_version,
            "load_format": self._weights.load_format,
            **self._parsers,
            "disaggregation_mode": "null",
            "has_image_understanding": False,
            "has_audio_understanding": False,
            "model_type": model.model_type,
            "architectures": list(model.architectures),
            "vocab_size": model.vocab_size,
            "max_context_length": limits.context_length,
            "max_req_input_len": self._longest_input(),
            "bos_token_id": model.bos_token_id,
            "eos_token_ids": list(model.eos_token_ids),
            "pad_token_id": model.pad_token_id,
            "default_sampling_params": chat_sampling_defaults(self._args, model),
            **_embedding_facts(model.embedding),
        }

    def server_args(self) -> dict[str, Any]:
        """The launch arguments, with what Headrace chose in place of "auto", and with secrets hidden."""
        limits = self._info.limits
        return public_args(self._args) | {
            "model_path": self._weights.model_path,
            "weight_version": self._dispatcher.snapshot.weight_version,
            "served_model_name": self.model_name,
            "tokenizer_path": self._args.tokenizer_path or self._args.model_path,
            "dtype": self._info.model.dtype,
            "device": self._info.device,
            "is_embedding": self._info.model.embedding is not None,
            "context_length": limits.context_length,
            "max_total_tokens": limits.max_total_tokens,
            "max_running_requests": limits.max_running_requests,
            "chunked_prefill_size": limits.chunked_prefill_size,
            **self._parsers,
            # Routers read these, although no flag sets them.
            "page_size": PAGE_TOKENS,
            "tp_size": 1,
            "pp_size": 1,
            "dp_size": 1,
            "enable_metrics": True,
            "disaggregation_mode": "null",
        }

    def server_info(self) -> dict[str, Any]:
        args, limits, memory = self.server_args(), self._info.limits, self._memory()
        state = {
            "last_gen_throughput": self._dispatcher.snapshot.tokens_per_second,
            "effective_max_running_requests_per_dp": limits.max_running_requests,
            "memory_usage": {
                "weight": memory["weight_gb"],
                "kvcache": memory["kv_cache_gb"],
                "token_capacity": memory["token_capacity"],
            },
        }
        if self._args.speculative_algorithm:
            state["avg_spec_accept_length"] = accept_length(self._dispatcher.snapshot.totals)
        return args | self.scheduler_info() | {"version": __version__, "internal_states": [args | state]}

    def scheduler_info(self) -> dict[str, Any]:
        limits = self._info.limits
        return {
            "status": "ready",
            "accelerator": self._info.accelerator,
            "max_total_num_tokens": limits.max_total_tokens,
            "max_req_len": limits.max_request_tokens,
            "max_req_input_len": self._longest_input(),
        }

    def activity(self) -> dict[str, Any]:
        snapshot = self._dispatcher.snapshot
        return {
            "active_requests": sum(stats.requests for stats in snapshot.lists.values()),
            "is_paused": snapshot.paused,
            "last_receive_timestamp": self._dispatcher.updated_at,
        }

    def loads(self, include: Collection[str] = ("all",), dp_rank: int = 0) -> dict[str, Any]:
        if not set(include) <= set(_LOAD_SECTIONS):
            raise InvalidRequestError(f"`include` takes any of {', '.join(_LOAD_SECTIONS)}.", "include")
        if dp_rank != 0:
            raise InvalidRequestError("`dp_rank` must be 0, the only rank.", "dp_rank")
        return {
            "timestamp": datetime.now(UTC).isoformat(),
            "version": __version__,
            "accelerator": self._info.accelerator,
            "num_accelerators": 1,
            "process_start_time": self.started_at,
            "loads": [self.load(include)],
        }

    def load(self, include: Collection[str] = ()) -> dict[str, Any]:
        snapshot = self._dispatcher.snapshot
        pool, totals = snapshot.pool, snapshot.totals
        total_tokens = pool.used + snapshot.tokens(Load.CAPACITY) + snapshot.tokens(Load.DEFERRED)
        load: dict[str, Any] = {
            "dp_rank": 0,
            "timestamp": time.time(),
            "num_running_reqs": snapshot.requests(Load.RUNNING),
            "num_waiting_reqs": snapshot.requests(Load.CAPACITY),
            "num_waiting_uncached_tokens": snapshot.tokens(Load.CAPACITY),
            "num_used_tokens": pool.used,
            "num_total_tokens": total_tokens,
            "num_active_tokens": total_tokens,
            "max_total_num_tokens": pool.capacity,
            "max_running_requests": snapshot.max_running_requests,
            "token_usage": pool.used / pool.capacity,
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
        sections = _LOAD_SECTIONS if "all" in include else include
        if "memory" in sections:
            load["memory"] = self._memory()
        if "spec" in sections and self._args.speculative_algorithm:
            load["speculative"] = {"accept_length": accept_length(totals), "accept_rate": accept_rate(totals)}
        used, slots = len(self._adapters.held), self._adapters.slots
        if "lora" in sections and (used or self._args.enable_lora):
            load["lora"] = {"slots_used": used, "slots_total": slots, "utilization": used / slots}
        if "queues" in sections:
            load["queues"] = {kind.value: stats.requests for kind, stats in snapshot.lists.items()}
            load["queues"] |= {"paused": snapshot.paused_requests, "retracted": snapshot.retracted_requests}
        return load

    def metrics(self) -> bytes:
        dispatcher = self._dispatcher
        return render_metrics(self.model_name, dispatcher.snapshot, dispatcher.stats, dispatcher.priorities.labels)

    def _longest_input(self) -> int:
        """A model that generates needs room for a token."""
        return self._info.limits.max_request_tokens - (self._info.model.embedding is None)

    def _memory(self) -> dict[str, float]:
        return {
            "weight_gb": round(self._info.model.weight_bytes / _GIB, 6),
            "kv_cache_gb": round(self._info.kv_bytes / _GIB, 6),
            "token_capacity": self._info.limits.max_total_tokens,
        }


def _embedding_facts(model: EmbeddingInfo | None) -> dict[str, Any]:
    if model is None:
        return {}
    if model.labels:
        return {"num_labels": len(model.labels), "id2label": {str(at): name for at, name in enumerate(model.labels)}}
    return {"embedding_dim": model.width, "pooling": model.pooling, "normalize": model.normalize}


def loads_as_metrics(loads: dict[str, Any]) -> bytes:
    families: dict[str, GaugeMetricFamily] = {}
    for load in loads["loads"]:
        for key, value in load.items():
            parts = {f"{key}_{part}": value[part] for part in value} if isinstance(value, dict) else {key: value}
            for name, number in parts.items():
                family = GaugeMetricFamily(f"sglang_{name}", f"{name} of /v1/loads.", labels=["dp_rank"])
                families.setdefault(name, family).add_metric([str(load["dp_rank"])], number)
    return render_families(family for name, family in families.items() if name != "dp_rank")
