"""SGLang's routes that steer the server: aborts, pauses, the cache, sessions, profiles and probes."""

from typing import Literal

from msgspec import Struct
from starlette.responses import PlainTextResponse, Response

from headrace.api.http.http_request import HttpRequest
from headrace.api.http.json_responses import Json
from headrace.core.messages import AbortReq
from headrace.service.admin.profiles import ProfileOptions
from headrace.service.dispatch.sessions import SessionOptions
from headrace.service.protocol.call import PauseOptions


class AbortRequest(Struct):
    rid: str = ""
    abort_all: bool = False
    prefix: bool = False


class CloseSessionRequest(Struct):
    session_id: str


class Acknowledgement(Struct):
    message: str
    status: Literal["ok"] = "ok"


async def abort_request(incoming: HttpRequest) -> Response:
    request = await incoming.json(AbortRequest)
    incoming.service.abort(AbortReq(request.rid, request.abort_all, request.prefix))
    return Response()


async def flush_cache(incoming: HttpRequest) -> Response:
    reply = await incoming.service.flush_cache(incoming.query("timeout", float, 0.0))
    return PlainTextResponse("Cache flushed.\n") if reply.success else PlainTextResponse(f"{reply.message}\n", 400)


async def pause_generation(incoming: HttpRequest) -> Response:
    options = await incoming.options(PauseOptions)
    return Json(Acknowledgement(await incoming.service.pause(options.mode)))


async def continue_generation(incoming: HttpRequest) -> Response:
    return Json(Acknowledgement(await incoming.service.resume()))


async def open_session(incoming: HttpRequest) -> Response:
    options = await incoming.options(SessionOptions)
    return Json(incoming.service.open_session(options))


async def close_session(incoming: HttpRequest) -> Response:
    incoming.service.close_session((await incoming.json(CloseSessionRequest)).session_id)
    return Response()


async def start_profile(incoming: HttpRequest) -> Response:
    options = await incoming.options(ProfileOptions)
    return PlainTextResponse(f"Start profiling. The trace will be at {await incoming.service.start_profile(options)}\n")


async def stop_profile(incoming: HttpRequest) -> Response:
    return PlainTextResponse(f"Stop profiling. The trace is at {await incoming.service.stop_profile()}\n")


async def health(incoming: HttpRequest) -> Response:
    return _probe(incoming.service.failure)


async def ready(incoming: HttpRequest) -> Response:
    return _probe(incoming.service.unready)


def _probe(problem: str | None) -> Response:
    return Response() if problem is None else PlainTextResponse(f"{problem}\n", 503)
