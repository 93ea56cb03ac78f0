"""The gRPC methods that report the model, the server and its load.

They send the same values as the HTTP routes, except for those that the protobuf messages have no field for.
"""

import time
from collections.abc import Mapping
from typing import Any, Final, TypeVar

import msgspec
from google.protobuf.message import Message
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from headrace import __version__
from headrace.api.grpc.rpc import Rpc

M = TypeVar("M", bound=Message)

# This stands for a special token that the model lacks. An unset field would read as 0, which is a real token id.
NO_TOKEN: Final = -1
_INT32_MAX: Final = 2**31 - 1


def fill_message(message: M, report: Mapping[str, Any]) -> M:
    """Copies into `message` each entry of `report` that it has a field for, and returns it."""
    for name in message.DESCRIPTOR.fields_by_name.keys() & report.keys():
        match value := report[name]:
            case dict():
                getattr(message, name).SetInParent()
                fill_message(getattr(message, name), value)
            case list():
                getattr(message, name).extend(value)
            case bool() | float() | str():
                setattr(message, name, value)
            case int():
                setattr(message, name, min(value, _INT32_MAX))
    return message


async def get_model_info(rpc: Rpc, _: pb.GetModelInfoRequest) -> pb.GetModelInfoResponse:
    info = rpc.service.reports.model_info()
    renamed_fields = {
        "preferred_sampling_params": _json(info["preferred_sampling_params"]),
        "default_sampling_params_json": _json(info["default_sampling_params"]),
        "id2label_json": _json(info.get("id2label")),
        "supports_vision": info["has_image_understanding"],
    }
    return fill_message(pb.GetModelInfoResponse(bos_token_id=NO_TOKEN, pad_token_id=NO_TOKEN), info | renamed_fields)


def _json(fields: dict[str, Any] | None) -> str:
    return msgspec.json.encode(fields).decode() if fields else ""


async def get_server_info(rpc: Rpc, _: pb.GetServerInfoRequest) -> pb.GetServerInfoResponse:
    reports = rpc.service.reports
    scheduler_info = reports.scheduler_info()
    response = pb.GetServerInfoResponse(
        uptime_seconds=time.time() - reports.started_at, sglang_version=__version__, server_type="grpc"
    )
    response.server_args.update(reports.server_args() | _grammar_labels(rpc.service.chat.reasoning_parser))
    response.scheduler_info.update(scheduler_info)
    response.start_time.FromMicroseconds(round(reports.started_at * 1e6))
    return fill_message(response, scheduler_info | reports.activity())


def _grammar_labels(reasoning_parser: str | None) -> dict[str, str]:
    """Returns the labels that tell the gateway whether a forced tool call's grammar must allow reasoning first."""
    if reasoning_parser is None:
        return {"constrained_decoding_start": "first_token"}
    return {"constrained_decoding_start": "after_reasoning", "engine_reasoning_parser": reasoning_parser}


async def get_loads(rpc: Rpc, request: pb.GetLoadsRequest) -> pb.GetLoadsResponse:
    rank = request.dp_rank if request.HasField("dp_rank") else None
    report = rpc.service.reports.loads(request.include or ["all"], rank)
    loads = [fill_message(pb.SchedulerLoad(), load) for load in report["loads"]]
    for load, entry in zip(loads, report["loads"], strict=True):
        load.num_total_reqs = load.num_running_reqs + load.num_waiting_reqs
        if section := entry.get("disaggregation"):
            load.disaggregation.prefill_prealloc_queue_reqs = section["prefill_bootstrap_queue_reqs"]
    aggregate = pb.AggregateMetrics(
        total_running_reqs=sum(load.num_running_reqs for load in loads),
        total_waiting_reqs=sum(load.num_waiting_reqs for load in loads),
        total_reqs=sum(load.num_total_reqs for load in loads),
        avg_token_usage=sum(load.token_usage for load in loads) / len(loads),
        avg_throughput=sum(load.gen_throughput for load in loads) / len(loads),
        avg_utilization=sum(load.utilization for load in loads) / len(loads),
    )
    return pb.GetLoadsResponse(
        timestamp=report["timestamp"],
        version=report["version"],
        dp_rank_count=len(loads),
        loads=loads,
        aggregate=aggregate,
    )
