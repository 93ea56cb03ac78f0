"""SGLang's routes for a trainer: weights, their version and their memory."""

import asyncio
import re
from contextlib import nullcontext
from typing import Final, NotRequired, TypedDict, Unpack, cast

from starlette.responses import Response

from headrace.api.http import native
from headrace.api.http.http_request import HttpRequest
from headrace.api.http.json_responses import Json
from headrace.api.http.upload import Upload
from headrace.core.errors import InvalidRequestError, RequestError
from headrace.core.messages import ControlReply
from headrace.service.admin.named_tensors import sole_pickle
from headrace.service.admin.weights import TensorPayload
from headrace.service.protocol import weight_requests as requests
from headrace.service.protocol.parsing import convert

_PAYLOAD_OPENING: Final = re.compile(rb'"serialized_named_tensors"\s*:\s*\[\s*"')
_MOST_BEFORE_PAYLOAD: Final = 1 << 16


class _Details(TypedDict):
    num_paused_requests: NotRequired[int]
    new_version: NotRequired[str]


class Verdict(_Details):
    success: bool
    message: str


def error_body(error: RequestError) -> Verdict | native.BriefError | native.FullError:
    """Trainers read `success` and `message`, whatever went wrong."""
    body = native.error_body(error)
    return body if error.status in (401, 403) else cast(Verdict, {"success": False, "message": error.message, **body})


async def update_from_disk(incoming: HttpRequest) -> Response:
    reply = await incoming.service.weights.from_disk(await incoming.json(requests.DiskUpdate))
    return _verdict(reply, num_paused_requests=0)


async def update_from_tensor(incoming: HttpRequest) -> Response:
    service = incoming.service
    with service.weights.parcel() as parcel:
        async with service.weights.upload_slots:
            upload = await Upload.open(incoming.request, service.info.model.weight_bytes)
            return _verdict(await (_from_pickle if upload.is_json else _from_file)(incoming, parcel, upload))


async def _from_file(incoming: HttpRequest, parcel: TensorPayload, upload: Upload) -> ControlReply:
    options = _query_options(incoming)
    async with upload.saved() as path:
        return await incoming.service.weights.from_file(parcel, path, options)


def _query_options(incoming: HttpRequest) -> requests.UpdateOptions:
    """A misspelt `weight_version` would put new weights under the old label."""
    query, known = dict(incoming.request.query_params), requests.UpdateOptions.__struct_fields__
    for name in query:
        if name not in known:
            raise InvalidRequestError(f"The query parameter {name[:80]!r} is none of {', '.join(known)}.")
    return convert(query, requests.UpdateOptions, InvalidRequestError, strict=False)


async def _from_pickle(incoming: HttpRequest, parcel: TensorPayload, upload: Upload) -> ControlReply:
    if not incoming.service.args.admin_api_key:
        raise RequestError("Pickled tensors need a server with --admin-api-key. Send a safetensors file instead.", 403)
    async with incoming.service.weights.large_pickle if await upload.is_large() else nullcontext():
        return await _apply_pickle(incoming, parcel, upload)


async def _apply_pickle(incoming: HttpRequest, parcel: TensorPayload, upload: Upload) -> ControlReply:
    rest, lifted = await asyncio.to_thread(_lift_payload, await upload.read())
    incoming.set_body(rest)
    update = await incoming.json(requests.PickledUpdate)
    payloads = [payload or lifted for payload in update.serialized_named_tensors]
    pickle = await asyncio.to_thread(sole_pickle, "serialized_named_tensors", payloads, incoming.service.args.tp_size)
    return await incoming.service.weights.from_pickle(parcel, pickle, update)


def _lift_payload(body: bytes) -> tuple[bytearray, memoryview]:
    """Leave an empty string in its place. A parser would hold up every stream for as long as it took to read it."""
    opening = _PAYLOAD_OPENING.search(body, endpos=_MOST_BEFORE_PAYLOAD)
    start = opening.end() if opening else len(body)
    end = body.find(b'"', start)
    if end < 0 or body.find(b"\\", start, end) >= 0:
        return bytearray(body), memoryview(b"")
    return bytearray(body[:start] + body[end:]), memoryview(body)[start:end]


async def update_from_distributed(incoming: HttpRequest) -> Response:
    weights = incoming.service.weights
    with weights.parcel() as parcel:
        await incoming.receive()
        update = await incoming.json(requests.GroupUpdate)
        return _verdict(await weights.from_group(parcel, update))


async def init_group(incoming: HttpRequest) -> Response:
    return _verdict(await incoming.service.weights.join_group(await incoming.json(requests.GroupOptions)))


async def destroy_group(incoming: HttpRequest) -> Response:
    return _verdict(await incoming.service.weights.leave_group(await incoming.options(requests.GroupName)))


async def begin_update(incoming: HttpRequest) -> Response:
    await incoming.options(requests.BeginOptions)
    return _verdict(await incoming.service.weights.begin())


async def end_update(incoming: HttpRequest) -> Response:
    return _verdict(await incoming.service.weights.end(await incoming.options(requests.UpdateOptions)))


async def update_version(incoming: HttpRequest) -> Response:
    request = await incoming.json(requests.Relabelling)
    return _verdict(await incoming.service.weights.relabel(request), new_version=request.new_version)


async def get_by_name(incoming: HttpRequest) -> Response:
    values = await incoming.service.weights.read(await incoming.json(requests.WeightQuery))
    return Response(values, media_type=Json.media_type)


async def release_memory(incoming: HttpRequest) -> Response:
    await incoming.service.weights.release_memory(await incoming.options(requests.MemoryOptions))
    return Json(None)


async def resume_memory(incoming: HttpRequest) -> Response:
    await incoming.service.weights.resume_memory(await incoming.options(requests.MemoryOptions))
    return Json(None)


def _verdict(reply: ControlReply, **more: Unpack[_Details]) -> Response:
    return Json(Verdict(success=reply.success, message=reply.message, **more), 200 if reply.success else 400)
