"""SGLang's routes for RL trainers: updating weights, labelling their version and releasing memory."""

import asyncio
import re
from contextlib import nullcontext
from typing import Any, Final, NotRequired, TypedDict, Unpack, cast

from msgspec import Struct
from starlette.responses import Response

from headrace.api.access import Access
from headrace.api.http.body.upload import TensorUpload
from headrace.api.http.http_request import HttpRequest
from headrace.api.http.operation import (
    GET_OR_POST,
    JSON,
    POST,
    Contract,
    Routes,
)
from headrace.api.http.reply.json_responses import JsonResponse
from headrace.api.http.routes.sglang import errors
from headrace.core.errors import InvalidRequestError, RequestError
from headrace.core.messages import ControlReply
from headrace.service.admin.named_tensors import join_rank_pickles
from headrace.service.admin.weights import TensorPayload
from headrace.service.protocol import weight_requests as requests
from headrace.service.protocol.parsing import convert

_PICKLE_START: Final = re.compile(rb'"serialized_named_tensors"\s*:\s*\[\s*"')
_MAX_BYTES_BEFORE_PICKLE: Final = 1 << 16


class _ExtraFields(TypedDict):
    num_paused_requests: NotRequired[int]
    new_version: NotRequired[str]


class WeightUpdateReply(_ExtraFields):
    success: bool
    message: str


def _update_error_body(error: RequestError) -> WeightUpdateReply | errors.BriefError | errors.FullError:
    """Adds `success` and `message` to SGLang's error body, because trainers read them whatever went wrong."""
    body = errors.error_body(error)
    return (
        body
        if error.status in (401, 403)
        else cast(WeightUpdateReply, {"success": False, "message": error.message, **body})
    )


def _update_contract(summary: str, body: type[Struct], **options: Any) -> Contract:
    return Contract(summary, body, {JSON: WeightUpdateReply}, errors={400: {JSON: WeightUpdateReply}}, **options)


routes: Final = Routes(_update_error_body, Access.ADMIN)


@routes.add(
    POST,
    "/update_weights_from_disk",
    contract=_update_contract("Load new weights from a checkpoint", requests.DiskUpdate),
)
async def update_from_disk(raw_request: HttpRequest) -> Response:
    reply = await raw_request.service.weights.from_disk(await raw_request.json(requests.DiskUpdate))
    return _update_response(reply, num_paused_requests=0)


@routes.add(
    POST,
    "/update_weights_from_tensor",
    handler_reads_body=True,
    contract=_update_contract(
        "Load new weights from a safetensors file, with the options in the query, or from a pickle in JSON",
        requests.PickledUpdate,
        accepts_file=True,
        query=requests.UpdateOptions.__annotations__,
    ),
)
async def update_from_tensor(raw_request: HttpRequest) -> Response:
    service = raw_request.service
    with service.weights.track_payload() as payload:
        async with service.weights.upload_slots:
            upload = await TensorUpload.open(raw_request.starlette, service.info.model.weight_bytes)
            apply_update = _from_pickle if upload.is_json else _from_file
            return _update_response(await apply_update(raw_request, payload, upload))


async def _from_file(raw_request: HttpRequest, payload: TensorPayload, upload: TensorUpload) -> ControlReply:
    options = _query_options(raw_request)
    async with upload.saved() as path:
        return await raw_request.service.weights.from_file(payload, path, options)


def _query_options(raw_request: HttpRequest) -> requests.UpdateOptions:
    """Reads the update's options from the URL's query.

    Unknown parameters are rejected. If a misspelt `weight_version` were ignored, the new weights would be served under
    the old version label.
    """
    query, known = dict(raw_request.starlette.query_params), requests.UpdateOptions.__struct_fields__
    for name in query:
        if name not in known:
            raise InvalidRequestError(f"The query parameter {name[:80]!r} is none of {', '.join(known)}.")
    return convert(query, requests.UpdateOptions, InvalidRequestError, strict=False)


async def _from_pickle(raw_request: HttpRequest, payload: TensorPayload, upload: TensorUpload) -> ControlReply:
    if not raw_request.service.args.server.admin_api_key:
        raise RequestError("Pickled tensors need a server with --admin-api-key. Send a safetensors file instead.", 403)
    lock = raw_request.service.weights.large_pickle_lock if await upload.is_large() else nullcontext()
    async with lock:
        return await _apply_pickle(raw_request, payload, upload)


async def _apply_pickle(raw_request: HttpRequest, payload: TensorPayload, upload: TensorUpload) -> ControlReply:
    rest, extracted = await asyncio.to_thread(_extract_pickle, await upload.read())
    raw_request.set_body(rest)
    update = await raw_request.json(requests.PickledUpdate)
    # `_extract_pickle` left an empty string in place of the pickle that it took out.
    pickles = [each or extracted for each in update.serialized_named_tensors]
    pickle = await asyncio.to_thread(
        join_rank_pickles, "serialized_named_tensors", pickles, raw_request.service.args.tp_size
    )
    return await raw_request.service.weights.from_pickle(payload, pickle, update)


def _extract_pickle(body: bytes) -> tuple[bytearray, memoryview]:
    """Cuts the first string of `serialized_named_tensors` out of the JSON body.

    Returns the body with that string emptied, and the string's content. The string holds the pickled tensors, and the
    JSON parser would hold the GIL and stall every stream while it read so long a value. If the string is not found near
    the start of the body, or contains an escape, the body is returned whole along with empty content.
    """
    match = _PICKLE_START.search(body, endpos=_MAX_BYTES_BEFORE_PICKLE)
    start = match.end() if match else len(body)
    end = body.find(b'"', start)
    if end < 0 or body.find(b"\\", start, end) >= 0:
        return bytearray(body), memoryview(b"")
    return bytearray(body[:start] + body[end:]), memoryview(body)[start:end]


@routes.add(
    POST,
    "/update_weights_from_distributed",
    handler_reads_body=True,
    contract=_update_contract("Receive new weights from a process group", requests.GroupUpdate),
)
async def update_from_distributed(raw_request: HttpRequest) -> Response:
    weights = raw_request.service.weights
    with weights.track_payload() as payload:
        await raw_request.receive()
        update = await raw_request.json(requests.GroupUpdate)
        return _update_response(await weights.from_group(payload, update))


@routes.add(
    POST,
    "/init_weights_update_group",
    contract=_update_contract("Join a trainer's process group", requests.GroupOptions),
)
async def init_group(raw_request: HttpRequest) -> Response:
    return _update_response(await raw_request.service.weights.join_group(await raw_request.json(requests.GroupOptions)))


@routes.add(
    POST,
    "/destroy_weights_update_group",
    contract=_update_contract("Leave a trainer's process group", requests.GroupName, body_optional=True),
)
async def destroy_group(raw_request: HttpRequest) -> Response:
    return _update_response(
        await raw_request.service.weights.leave_group(await raw_request.optional_json(requests.GroupName))
    )


@routes.add(
    POST,
    "/begin_weight_update",
    contract=_update_contract("Begin an update transaction", requests.BeginOptions, body_optional=True),
)
async def begin_update(raw_request: HttpRequest) -> Response:
    await raw_request.optional_json(requests.BeginOptions)
    return _update_response(await raw_request.service.weights.begin())


@routes.add(
    POST,
    "/end_weight_update",
    contract=_update_contract("Apply the updates of the open transaction", requests.UpdateOptions, body_optional=True),
)
async def end_update(raw_request: HttpRequest) -> Response:
    return _update_response(
        await raw_request.service.weights.end(await raw_request.optional_json(requests.UpdateOptions))
    )


@routes.add(
    POST,
    "/update_weight_version",
    contract=_update_contract("Change the version label of the current weights", requests.VersionUpdate),
)
async def update_version(raw_request: HttpRequest) -> Response:
    request = await raw_request.json(requests.VersionUpdate)
    return _update_response(await raw_request.service.weights.update_version(request), new_version=request.new_version)


@routes.add(
    GET_OR_POST,
    "/get_weights_by_name",
    error_body=errors.error_body,
    contract=Contract("Read the first rows of a tensor", requests.WeightQuery, {JSON: list[Any]}),
)
async def get_by_name(raw_request: HttpRequest) -> Response:
    values = await raw_request.service.weights.read(await raw_request.json(requests.WeightQuery))
    return Response(values, media_type=JsonResponse.media_type)


@routes.add(
    GET_OR_POST,
    "/release_memory_occupation",
    error_body=errors.error_body,
    contract=Contract(
        "Release the memory of the weights or the KV cache", requests.MemoryOptions, {JSON: None}, body_optional=True
    ),
)
async def release_memory(raw_request: HttpRequest) -> Response:
    await raw_request.service.weights.release_memory(await raw_request.optional_json(requests.MemoryOptions))
    return JsonResponse(None)


@routes.add(
    GET_OR_POST,
    "/resume_memory_occupation",
    error_body=errors.error_body,
    contract=Contract("Take released memory back", requests.MemoryOptions, {JSON: None}, body_optional=True),
)
async def resume_memory(raw_request: HttpRequest) -> Response:
    await raw_request.service.weights.resume_memory(await raw_request.optional_json(requests.MemoryOptions))
    return JsonResponse(None)


def _update_response(reply: ControlReply, **more: Unpack[_ExtraFields]) -> Response:
    return JsonResponse(
        WeightUpdateReply(success=reply.success, message=reply.message, **more), 200 if reply.success else 400
    )
