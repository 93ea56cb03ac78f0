"""SGLang's read-only routes: model and server info, load, live requests and metrics."""

import sys
from typing import Any, Final, Literal

from starlette.responses import Response

from headrace.api.access import Access
from headrace.api.http.http_request import HttpRequest
from headrace.api.http.operation import (
    GET,
    JSON,
    JSON_OBJECT,
    JSON_OBJECTS,
    TEXT,
    Contract,
    Routes,
    described,
)
from headrace.api.http.reply.json_responses import JsonResponse
from headrace.api.http.routes.sglang.errors import error_body
from headrace.config.flags import public_command
from headrace.service.reports import metrics
from headrace.service.reports.loads import loads_as_metrics
from headrace.service.reports.overview_builder import DEFAULT_LIMIT
from headrace.service.telemetry.overview import Overview

routes: Final = Routes(error_body)


@routes.add(
    GET,
    "/model_info",
    "/get_model_info",
    "/get_weight_version",
    contract=Contract("Describe the checkpoint and give the weight version", reply=JSON_OBJECT),
)
async def model_info(raw_request: HttpRequest) -> Response:
    return JsonResponse(raw_request.service.reports.model_info())


@routes.add(
    GET,
    "/server_info",
    "/get_server_info",
    contract=Contract("Give the launch arguments and limits, with keys hidden", reply=JSON_OBJECT),
)
async def server_info(raw_request: HttpRequest) -> Response:
    return JsonResponse(raw_request.service.reports.server_info() | {"launch_command": public_command(sys.argv)})


@routes.add(
    GET,
    "/v1/loads",
    contract=Contract(
        "Report each replica's load",
        reply={**JSON_OBJECT, **TEXT},
        query={
            "include": described(str, "The sections to report, separated by commas. By default, all."),
            "dp_rank": described(int, "Report only this replica."),
            "format": Literal["json", "prometheus"],
        },
    ),
)
async def loads(raw_request: HttpRequest) -> Response:
    include = [section.strip() for section in (raw_request.query("include", str, "") or "all").split(",")]
    report = raw_request.service.reports.loads(include, raw_request.query("dp_rank", int, None))
    if raw_request.query("format", str, "json") == "prometheus":
        return Response(loads_as_metrics(report), media_type=metrics.CONTENT_TYPE)
    return JsonResponse(report)


@routes.add(
    GET,
    "/requests",
    access=Access.OPERATOR,  # Anyone who knows a request's id can abort it.
    contract=Contract(
        "List the live requests, and the timelines of recent ones",
        reply={JSON: Overview},
        query={
            "rid": described(str, "Show only this request, or the samples of this batch."),
            "limit": described(int, "The maximum number of requests to show from each list."),
        },
    ),
)
async def list_requests(raw_request: HttpRequest) -> Response:
    rid, limit = raw_request.query("rid", str, None), raw_request.query("limit", int, DEFAULT_LIMIT)
    return JsonResponse(
        await raw_request.service.overview_builder.build(rid, limit), headers={"cache-control": "no-store"}
    )


@routes.add(GET, "/get_load", contract=Contract("Report each replica's load in brief", reply=JSON_OBJECTS))
async def get_load(raw_request: HttpRequest) -> Response:
    return JsonResponse(list(map(_brief_load, raw_request.service.reports.loads(["core"])["loads"])))


def _brief_load(load: dict[str, Any]) -> dict[str, Any]:
    return {
        "dp_rank": load["dp_rank"],
        "num_reqs": load["num_running_reqs"] + load["num_waiting_reqs"],
        "num_waiting_reqs": load["num_waiting_reqs"],
        "num_tokens": load["num_total_tokens"],
        "num_pending_tokens": load["num_total_tokens"] - load["num_used_tokens"],
        "ts_tic": load["timestamp"],
    }


@routes.add(
    GET,
    "/metrics",
    "/metrics/",
    access=Access.PUBLIC,
    contract=Contract("Give the metrics in Prometheus's format", reply=TEXT),
)
async def get_metrics(raw_request: HttpRequest) -> Response:
    return Response(raw_request.service.reports.metrics(), media_type=metrics.CONTENT_TYPE)
