"""Model info, server info, loads and metrics, for every protocol. None of them waits for a step."""

from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any, Final

from headrace import __version__
from headrace.config.flags import public_args
from headrace.config.model_args import ModelArgs
from headrace.core.errors import InvalidRequestError
from headrace.core.info import EmbeddingInfo, EngineInfo
from headrace.core.step import PAGE_TOKENS
from headrace.service.admin.adapters import AdapterRegistry
from headrace.service.admin.weights import WeightUpdater
from headrace.service.chat.chat_model import ChatModel
from headrace.service.dispatch.replicas import Replica, Replicas
from headrace.service.outputs.speculation_reports import accept_length, accept_rate
from headrace.service.protocol.priorities import Priorities
from headrace.service.protocol.sampling import chat_sampling_defaults
from headrace.service.reports.loads import core_load, disaggregation, queues
from headrace.service.reports.metrics import render_metrics
from headrace.service.telemetry.stats import RequestStats

_GIB: Final = 1 << 30
_LOAD_SECTIONS: Final = ("core", "memory", "spec", "lora", "disagg", "queues", "all")


def served_name(args: ModelArgs) -> str:
    return args.served_model_name or args.model_path


class Reports:
    """Builds the read-only reports from the launch settings and each replica's latest snapshot.

    The reports use SGLang's field names.
    """

    def __init__(
        self,
        args: ModelArgs,
        replicas: Replicas,
        stats: RequestStats,
        priorities: Priorities,
        weights: WeightUpdater,
        adapters: AdapterRegistry,
        chat: ChatModel,
        started_at: float,
    ) -> None:
        self.model_name = served_name(args)
        self.started_at = started_at
        self._args = args
        self._stats = stats
        self._priorities = priorities
        self._weights = weights
        self._adapters = adapters
        self._parsers = {"reasoning_parser": chat.reasoning_parser, "tool_call_parser": chat.tool_call_parser}
        self._chat_format = chat.format_summary if chat.template_source else None
        self._replicas = replicas
        self._info = replicas.info

    def model_info(self) -> dict[str, Any]:
        model, limits = self._info.model, self._info.limits
        return {
            "model_path": self._weights.model_path,
            "served_model_name": self.model_name,
            "tokenizer_path": self._args.tokenizer_path or self._args.model_path,
            "is_generation": model.embedding is None,
            "preferred_sampling_params": self._args.preferred_sampling_params or None,
            "weight_version": self._replicas.weight_version,
            "load_format": self._weights.load_format,
            **self._parsers,
            "chat_format": self._chat_format,
            "disaggregation_mode": self._args.disaggregation_mode,
            "has_image_understanding": model.images is not None,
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
            **_embedding_info(model.embedding),
        }

    def server_args(self) -> dict[str, Any]:
        """Returns the launch arguments, with "auto" values resolved and secrets hidden."""
        limits = self._info.limits
        return public_args(self._args) | {
            "model_path": self._weights.model_path,
            "weight_version": self._replicas.weight_version,
            "served_model_name": self.model_name,
            "tokenizer_path": self._args.tokenizer_path or self._args.model_path,
            "dtype": self._info.model.dtype,
            "device": self._info.device,
            "is_embedding": self._info.model.embedding is not None,
            "context_length": limits.context_length,
            "max_total_tokens": limits.max_sequence_tokens,
            "max_running_requests": limits.max_running_requests,
            "chunked_prefill_size": limits.chunked_prefill_size,
            **self._parsers,
            # Routers read these, although no flag sets them.
            "page_size": PAGE_TOKENS,
            "pp_size": 1,
            "enable_metrics": True,
        }

    def server_info(self) -> dict[str, Any]:
        args = self.server_args()
        states = [args | self._state(replica) for replica in self._replicas]
        return args | self.scheduler_info() | {"version": __version__, "internal_states": states}

    def _state(self, replica: Replica) -> dict[str, Any]:
        memory = _memory(replica.engine.info)
        state = {
            "last_gen_throughput": replica.snapshot.tokens_per_second,
            "effective_max_running_requests_per_dp": replica.snapshot.max_running_requests,
            "memory_usage": {
                "weight": memory["weight_gb"],
                "kvcache": memory["kv_cache_gb"],
                "token_capacity": memory["token_capacity"],
            },
        }
        if self._args.speculative_algorithm:
            state["avg_spec_accept_length"] = accept_length(replica.snapshot.totals)
        return state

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
        lists = (stats for replica in self._replicas for stats in replica.snapshot.lists.values())
        return {
            "active_requests": sum(stats.requests for stats in lists),
            "is_paused": self._replicas.paused,
            "last_receive_timestamp": max(replica.updated_at for replica in self._replicas),
        }

    def loads(self, include: Collection[str] = ("all",), dp_rank: int | None = None) -> dict[str, Any]:
        ranks = range(len(self._replicas))
        if not set(include) <= set(_LOAD_SECTIONS):
            raise InvalidRequestError(f"`include` takes any of {', '.join(_LOAD_SECTIONS)}.", "include")
        if dp_rank is not None and dp_rank not in ranks:
            raise InvalidRequestError(f"`dp_rank` must be from 0 to {ranks[-1]}.", "dp_rank")
        return {
            "timestamp": datetime.now(UTC).isoformat(),
            "version": __version__,
            "accelerator": self._info.accelerator,
            "num_accelerators": self._args.tp_size * self._args.dp_size,
            "process_start_time": self.started_at,
            "loads": [self.load(rank, include) for rank in ranks if dp_rank in (None, rank)],
        }

    def load(self, dp_rank: int, include: Collection[str]) -> dict[str, Any]:
        replica, role = self._replicas[dp_rank], self._args.disaggregation_mode
        snapshot = replica.snapshot
        totals = snapshot.totals
        load = {"dp_rank": dp_rank, **core_load(snapshot)}
        sections = _LOAD_SECTIONS if "all" in include else include
        if "memory" in sections:
            load["memory"] = _memory(replica.engine.info)
        if "spec" in sections and self._args.speculative_algorithm:
            load["speculative"] = {"accept_length": accept_length(totals), "accept_rate": accept_rate(totals)}
        used, slots = len(self._adapters.in_slots), self._adapters.slots
        if "lora" in sections and (used or self._args.enable_lora):
            load["lora"] = {"slots_used": used, "slots_total": slots, "utilization": used / slots}
        if "disagg" in sections and role != "null":
            load["disaggregation"] = disaggregation(snapshot, role)
        if "queues" in sections:
            load["queues"] = queues(snapshot, role)
        return load

    def metrics(self) -> bytes:
        role = self._args.disaggregation_mode
        labels = {"model_name": self.model_name, "engine_type": "unified" if role == "null" else role}
        snapshots = [replica.snapshot for replica in self._replicas]
        return render_metrics(labels, snapshots, self._stats, self._priorities.labels)

    def _longest_input(self) -> int:
        """Returns the longest prompt allowed. A generation model needs room for one output token."""
        return self._info.limits.max_request_tokens - (self._info.model.embedding is None)


def _memory(info: EngineInfo) -> dict[str, float]:
    return {
        "weight_gb": round(info.model.weight_bytes / _GIB, 6),
        "kv_cache_gb": round(info.kv_bytes / _GIB, 6),
        "token_capacity": info.limits.max_total_tokens,
    }


def _embedding_info(model: EmbeddingInfo | None) -> dict[str, Any]:
    if model is None:
        return {}
    if model.labels:
        return {"num_labels": len(model.labels), "id2label": {str(at): name for at, name in enumerate(model.labels)}}
    return {"embedding_dim": model.width, "pooling": model.pooling, "normalize": model.normalize}
