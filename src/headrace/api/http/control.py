"""SGLang's routes that steer the server: aborts, pauses, the cache, sessions, profiles and probes."""

from typing import Literal

from msgspec import Struct
from starlette.responses import PlainTextResponse, Response

from headrace.api.http.incoming import Incoming
from headrace.api.http.outgoing import Json
from headrace.core.messages import AbortReq
from headrace.service.call import PauseOptions
from headrace.service.profiles import ProfileOptions
from headrace.service.sessions import SessionOptions


class AbortRequest(Struct):
    rid: str = ""
    abort_all: bool = False
    prefix: bool = False


class CloseSessionRequest(Struct):
    session_id: str


class Acknowledgement(Struct):
    message: str
    status: Literal["ok"] = "ok"


async def abort_request(incoming: Incoming) -> Response:
    request = await incoming.json(AbortRequest)
    incoming.service.abort(AbortReq(request.rid, request.abort_all, request.prefix))
    return Response()


async def flush_cache(incoming: Incoming) -> Response:
    reply = await incoming.service.flush_cache(incoming.query("timeout", float, 0.0))
    return PlainTextResponse("Cache flushed.\n") if reply.success else PlainTextResponse(f"{reply.message}\n", 400)


async def pause_generation(incoming: Incoming) -> Response:
    options = await incoming.options(PauseOptions)
    return Json(Acknowledgement(await incoming.service.pause(options.mode)))


async def continue_generation(incoming: Incoming) -> Response:
    return Json(Acknowledgement(await incoming.service.resume()))


async def open_session(incoming: Incoming) -> Response:
    options = await incoming.options(SessionOptions)
    return Json(incoming.service.open_session(options))


async def close_session(incoming: Incoming) -> Response:
    incoming.service.close_session((await incoming.json(CloseSessionRequest)).session_id)
    return Response()


async def start_profile(incoming: Incoming) -> Response:
    options = await incoming.options(ProfileOptions)
    return PlainTextResponse(f"Start profiling. The trace will be at {await incoming.service.start_profile(options)}\n")


async def stop_profile(incoming: Incoming) -> Response:
    return PlainTextResponse(f"Stop profiling. The trace is at {await incoming.service.stop_profile()}\n")


async def health(incoming: Incoming) -> Response:
    return _probe(incoming.service.failure)


async def ready(incoming: Incoming) -> Response:
    return _probe(incoming.service.unready)


def _probe(problem: str | None) -> Response:
    return Response() if problem is None else PlainTextResponse(f"{problem}\n", 503)
