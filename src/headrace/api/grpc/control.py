"""The gRPC methods that abort a request, flush the prefix cache, and start and stop profiling."""

from collections.abc import Awaitable
from pathlib import Path

from google.protobuf.json_format import MessageToDict
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from headrace.api.grpc.rpc import Rpc
from headrace.core.messages import AbortReq
from headrace.service.admin.profiles import ProfileOptions, ProfileStateError
from headrace.service.protocol.parsing import parse_decoded


async def abort(rpc: Rpc, request: pb.AbortRequest) -> pb.AbortResponse:
    rpc.service.abort(AbortReq(request.request_id))
    return pb.AbortResponse(success=True, message="Any request with this id has been aborted.")


async def flush_cache(rpc: Rpc, request: common.FlushCacheRequest) -> common.FlushCacheResponse:
    reply = await rpc.service.flush_cache(request.timeout_s)
    return common.FlushCacheResponse(success=reply.success, message=reply.message)


async def start_profile(rpc: Rpc, request: common.StartProfileRequest) -> common.ProfileResponse:
    options = parse_decoded(MessageToDict(request, preserving_proto_field_name=True), ProfileOptions)
    return await _profile_response(rpc.service.start_profile(options))


async def stop_profile(rpc: Rpc, _: common.StopProfileRequest) -> common.ProfileResponse:
    return await _profile_response(rpc.service.stop_profile())


async def _profile_response(path: Awaitable[Path]) -> common.ProfileResponse:
    try:
        return common.ProfileResponse(success=True, message=str(await path))
    except ProfileStateError as error:
        return common.ProfileResponse(success=False, message=error.message)
