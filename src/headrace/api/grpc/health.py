"""The gateway's `HealthCheck` method, and gRPC's standard health service.

Both only read the service's state, so they answer at once even while a model step is running.
"""

import asyncio
from typing import Final

from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from headrace.api.grpc.rpc import Rpc
from headrace.core.errors import RequestError

_SERVICE_NAMES: Final = ("", pb.DESCRIPTOR.services_by_name["SglangScheduler"].full_name)
# Nothing notifies `watch` when a model step gets stuck, so it polls the status at this interval.
_WATCH_SECONDS: Final = 0.2


async def health_check(rpc: Rpc, _: pb.HealthCheckRequest) -> pb.HealthCheckResponse:
    refusal = rpc.service.refusal
    return pb.HealthCheckResponse(healthy=refusal is None, message=refusal or "Serving.")


async def check(rpc: Rpc, request: HealthCheckRequest) -> HealthCheckResponse:
    if request.service not in _SERVICE_NAMES:
        raise RequestError("There is no such service.", 404)
    return HealthCheckResponse(status=_status(rpc, request))


async def watch(rpc: Rpc, request: HealthCheckRequest) -> None:
    sent = None
    while True:
        stopped, status = rpc.service.stopped, _status(rpc, request)
        if status != sent:
            sent = status
            await rpc.write(HealthCheckResponse(status=status))
        if stopped:
            return
        await asyncio.sleep(_WATCH_SECONDS)


def _status(rpc: Rpc, request: HealthCheckRequest) -> int:
    if request.service not in _SERVICE_NAMES:
        return HealthCheckResponse.SERVICE_UNKNOWN
    return HealthCheckResponse.NOT_SERVING if rpc.service.refusal else HealthCheckResponse.SERVING
