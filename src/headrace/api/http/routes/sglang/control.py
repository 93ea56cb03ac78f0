"""SGLang's control routes: abort, pause, cache flush, sessions, profiling and health probes."""

from typing import Final, Literal

from msgspec import Struct
from starlette.responses import PlainTextResponse, Response

from headrace.api.access import Access
from headrace.api.http.http_request import HttpRequest
from headrace.api.http.operation import (
    GET,
    GET_OR_POST,
    JSON,
    POST,
    TEXT,
    Contract,
    Routes,
    described,
)
from headrace.api.http.reply.json_responses import JsonResponse
from headrace.api.http.routes.sglang.errors import error_body
from headrace.core.messages import AbortReq
from headrace.service.admin.profiles import ProfileOptions
from headrace.service.dispatch.sessions import SessionOptions
from headrace.service.protocol.call import PauseOptions

routes: Final = Routes(error_body)


class AbortRequest(Struct):
    rid: str = ""
    abort_all: bool = False
    prefix: bool = False


class CloseSessionRequest(Struct):
    session_id: str


class Acknowledgement(Struct):
    message: str
    status: Literal["ok"] = "ok"


@routes.add(
    POST,
    "/abort_request",
    access=Access.OPERATOR,
    contract=Contract("Abort requests by id, by prefix or all at once", AbortRequest),
)
async def abort_request(raw_request: HttpRequest) -> Response:
    request = await raw_request.json(AbortRequest)
    raw_request.service.abort(AbortReq(request.rid, request.abort_all, request.prefix))
    return Response()


@routes.add(
    GET_OR_POST,
    "/flush_cache",
    access=Access.OPERATOR,
    contract=Contract(
        "Empty the prefix cache",
        reply=TEXT,
        query={"timeout": described(float, "Seconds to wait for the server to be idle.")},
        errors={400: TEXT},
    ),
)
async def flush_cache(raw_request: HttpRequest) -> Response:
    reply = await raw_request.service.flush_cache(raw_request.query("timeout", float, 0.0))
    return PlainTextResponse("Cache flushed.\n") if reply.success else PlainTextResponse(f"{reply.message}\n", 400)


@routes.add(
    POST,
    "/pause_generation",
    access=Access.ADMIN,
    contract=Contract("Stop running steps", PauseOptions, {JSON: Acknowledgement}, body_optional=True),
)
async def pause_generation(raw_request: HttpRequest) -> Response:
    options = await raw_request.optional_json(PauseOptions)
    return JsonResponse(Acknowledgement(await raw_request.service.pause(options.mode)))


@routes.add(
    POST, "/continue_generation", access=Access.ADMIN, contract=Contract("End a pause", reply={JSON: Acknowledgement})
)
async def continue_generation(raw_request: HttpRequest) -> Response:
    return JsonResponse(Acknowledgement(await raw_request.service.resume()))


@routes.add(
    GET_OR_POST,
    "/open_session",
    contract=Contract("Open a session, and give its id", SessionOptions, {JSON: str | None}, body_optional=True),
)
async def open_session(raw_request: HttpRequest) -> Response:
    options = await raw_request.optional_json(SessionOptions)
    return JsonResponse(raw_request.service.open_session(options))


@routes.add(GET_OR_POST, "/close_session", contract=Contract("Close a session", CloseSessionRequest))
async def close_session(raw_request: HttpRequest) -> Response:
    raw_request.service.close_session((await raw_request.json(CloseSessionRequest)).session_id)
    return Response()


@routes.add(
    GET_OR_POST,
    "/start_profile",
    access=Access.ADMIN,
    contract=Contract("Start timing the engine's steps", ProfileOptions, TEXT, body_optional=True),
)
async def start_profile(raw_request: HttpRequest) -> Response:
    options = await raw_request.optional_json(ProfileOptions)
    return PlainTextResponse(
        f"Start profiling. The trace will be at {await raw_request.service.start_profile(options)}\n"
    )


@routes.add(
    GET_OR_POST,
    "/stop_profile",
    access=Access.ADMIN,
    contract=Contract("Write the trace of the engine's steps", reply=TEXT),
)
async def stop_profile(raw_request: HttpRequest) -> Response:
    return PlainTextResponse(f"Stop profiling. The trace is at {await raw_request.service.stop_profile()}\n")


@routes.add(
    GET,
    "/health",
    "/health_generate",
    access=Access.PUBLIC,
    contract=Contract("Say whether the engine is alive", errors={503: TEXT}),
)
async def health(raw_request: HttpRequest) -> Response:
    return _probe(raw_request.service.failure)


@routes.add(
    GET,
    "/ready",
    access=Access.PUBLIC,
    contract=Contract("Say whether the server should be sent requests", errors={503: TEXT}),
)
async def ready(raw_request: HttpRequest) -> Response:
    return _probe(raw_request.service.not_ready_reason)


def _probe(problem: str | None) -> Response:
    return Response() if problem is None else PlainTextResponse(f"{problem}\n", 503)
