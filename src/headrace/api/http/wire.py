"""JSON and server-sent events, in and out."""

import json
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from headrace.core.errors import InvalidRequestError, RequestError
from headrace.service.generation import Generation
from headrace.service.limits import MAX_BODY_BYTES
from headrace.service.parsing import MalformedRequestError, parse
from headrace.service.service import Service

T = TypeVar("T")


class Incoming(msgspec.Struct, frozen=True):
    """A request that has passed the gate and arrived whole."""

    service: Service
    request: Request
    body: bytes

    def json(self, shape: type[T]) -> T:
        try:
            # Unlike msgspec's, this parser reads NaN, so the error for one can name its field.
            raw = json.loads(self.body)
        except (ValueError, RecursionError) as error:
            raise MalformedRequestError(f"The request body is not valid JSON: {error}.") from None
        return parse(raw, shape)

    def query(self, name: str, read: Callable[[str], T], default: T) -> T:
        value = self.request.query_params.get(name)
        try:
            return default if value is None else read(value)
        except ValueError:
            raise InvalidRequestError(f"The query parameter `{name}` is not a valid number.", name) from None


async def read_body(request: Request) -> bytes:
    too_large = f"The request body is over the limit of {MAX_BODY_BYTES} bytes."
    declared = int(request.headers.get("content-length", 0))
    if declared > MAX_BODY_BYTES:
        raise RequestError(too_large, 413)
    chunks, size = [], 0
    async for chunk in request.stream():
        size += len(chunk)
        if size > MAX_BODY_BYTES:
            raise RequestError(too_large, 413)
        chunks.append(chunk)
    if size < declared and "upgrade" in request.headers:
        # Java's client offers HTTP/2 this way by default, and the HTTP parser then drops the body.
        raise MalformedRequestError(
            "A request with an `Upgrade` header cannot carry a body. Set the client to HTTP/1.1."
        )
    return b"".join(chunks)


class Json(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


class EventStream:
    """Sends what `read` returns until it returns None. However the stream ends, `generation` ends with it."""

    def __init__(self, generation: Generation, read: Callable[[], Awaitable[Sequence[object] | None]]) -> None:
        self._generation = generation
        self._read = read

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
        ]
        with self._generation:
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            # `send` waits while the client is not reading, and output then gathers into fewer frames.
            while (frames := await self._read()) is not None:
                body = b"".join([b"data: %b\n\n" % msgspec.json.encode(frame) for frame in frames])
                await send({"type": "http.response.body", "body": body, "more_body": True})
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
