"""Writes JSON and server-sent events. A large reply goes out in pieces, and other streams get turns between them."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any, Final

from msgspec.json import encode
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.service.generation import Generation

_PIECE_VALUES: Final = 1 << 14
_PIECE_BYTES: Final = 1 << 16
_KEEP_ALIVE_SECONDS: Final = 10.0


class Json(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return encode(content)


def json_of_any_size(content: object) -> ASGIApp:
    async def in_pieces(scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]})
        await _send_pieces(send, json_pieces(content))
        await send({"type": "http.response.body", "body": b""})

    return Json(content) if _values(content) <= _PIECE_VALUES else in_pieces


class EventStream:
    """Sends what `read` returns until it returns None. However the stream ends, `generation` ends with it.

    `named` events carry their frame's `type`, and need no `[DONE]` after them.
    """

    def __init__(
        self, generation: Generation, read: Callable[[], Awaitable[Sequence[Any] | None]], named: bool = False
    ) -> None:
        self._named = named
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
            sent_at = time.monotonic()
            # `send` waits while the client is not reading, and output then gathers into fewer frames.
            while (frames := await self._read()) is not None:
                # While a long tool call is held back, a comment keeps proxies from hanging up.
                if frames or time.monotonic() - sent_at > _KEEP_ALIVE_SECONDS:
                    await _send_pieces(send, _events(frames, self._named) if frames else [b": working\n\n"])
                    sent_at = time.monotonic()
        await send({"type": "http.response.body", "body": b"" if self._named else b"data: [DONE]\n\n"})


def json_pieces(value: object) -> Iterator[bytes]:
    """Joined, they are the JSON of `value`."""
    if (values := _values(value)) <= _PIECE_VALUES:
        yield encode(value)
    elif isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if index else b"{", encode(key))
            yield from json_pieces(item)
        yield b"}"
    else:
        assert isinstance(value, list)
        step = _PIECE_VALUES * len(value) // values
        for start in range(0, len(value), step or 1):
            yield b"," if start else b"["
            yield from [encode(value[start : start + step])[1:-1]] if step else json_pieces(value[start])
        yield b"]"


def _values(value: object) -> int:
    """Roughly how many it holds, taking the last item of a list to be like the rest."""
    if isinstance(value, dict):
        return len(value) + sum(_values(item) for item in value.values() if isinstance(item, dict | list))
    return len(value) * _values(value[-1]) if isinstance(value, list) and value else 1


def _events(frames: Iterable[Any], named: bool) -> Iterator[bytes]:
    for frame in frames:
        yield b"event: %b\ndata: " % frame["type"].encode() if named else b"data: "
        yield from json_pieces(frame)
        yield b"\n\n"


async def _send_pieces(send: Send, pieces: Iterable[bytes]) -> None:
    body = b""
    for piece in pieces:
        body += piece
        if len(body) >= _PIECE_BYTES:
            await send({"type": "http.response.body", "body": body, "more_body": True})
            await asyncio.sleep(0)
            body = b""
    if body:
        await send({"type": "http.response.body", "body": body, "more_body": True})
