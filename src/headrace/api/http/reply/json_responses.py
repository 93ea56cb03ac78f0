"""JSON responses. A large one is sent in pieces, and yields to the event loop between them."""

import asyncio
from collections.abc import Iterable, Iterator
from typing import Any, Final

from msgspec import Raw
from msgspec.json import encode
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.utils.integers import ceil_div

# A piece holds about this many JSON values at most.
_PIECE_VALUES: Final = 1 << 14
_PIECE_BYTES: Final = 1 << 16
_BYTES_PER_VALUE: Final = 16  # This many bytes of text or of encoded JSON count as one value.
_SAMPLED_ITEMS: Final = 16
# Unlike a number, a value of these types can be of any size.
_UNBOUNDED_TYPES: Final = (dict, list, str, Raw)


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return encode(content)


class LargeJsonResponse:
    def __init__(self, content: object) -> None:
        self.content = content

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]})
        await send_pieces(send, json_pieces(self.content))
        await send({"type": "http.response.body", "body": b""})


def json_response(content: object) -> ASGIApp:
    return JsonResponse(content) if _is_small(content) else LargeJsonResponse(content)


def reply_bytes(response: ASGIApp) -> int:
    """Estimates the memory that a response holds until its client has read it.

    An event stream counts as 0 here, because the service itself counts a stream's unread output.
    """
    if isinstance(response, LargeJsonResponse):
        return _estimate_bytes(response.content)
    return len(response.body) if isinstance(response, Response) else 0


def json_pieces(value: object) -> Iterator[bytes]:
    """Yields the JSON of `value` in pieces of bounded size."""
    if not isinstance(value, dict | list | str) or _is_small(value):
        yield encode(value)
    elif isinstance(value, str):
        yield b'"'
        yield from (encode(value[at : at + _PIECE_BYTES])[1:-1] for at in range(0, len(value), _PIECE_BYTES))
        yield b'"'
    elif isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if index else b"{", encode(key))
            yield from json_pieces(item)
        yield b"}"
    elif isinstance(value[-1], _UNBOUNDED_TYPES):
        for index, item in enumerate(value):
            yield b"," if index else b"["
            yield from json_pieces(item)
        yield b"]"
    else:
        for start in range(0, len(value), _PIECE_VALUES):
            yield b"," if start else b"["
            yield encode(value[start : start + _PIECE_VALUES])[1:-1]
        yield b"]"


async def send_pieces(send: Send, pieces: Iterable[bytes]) -> None:
    body = bytearray()
    for piece in pieces:
        body += piece
        if len(body) >= _PIECE_BYTES:
            await send({"type": "http.response.body", "body": bytes(body), "more_body": True})
            await asyncio.sleep(0)
            body.clear()
    if body:
        await send({"type": "http.response.body", "body": bytes(body), "more_body": True})


def _is_small(value: object) -> bool:
    """Whether `value` fits in one piece.

    Counting stops at the limit, so the cost is bounded. A list is assumed to hold items of one type.
    """
    room, pending = _PIECE_VALUES, [value]
    while pending and room >= 0:
        item = pending.pop()
        if isinstance(item, dict):
            room -= len(item)
            pending += item.values()
        elif isinstance(item, list):
            room -= len(item)
            if room >= 0 and item and isinstance(item[-1], _UNBOUNDED_TYPES):
                pending += item
        elif isinstance(item, (Raw, str)):
            room -= len(item) // _BYTES_PER_VALUE
    return room >= 0


def _estimate_bytes(value: object) -> int:
    """Estimates the memory of `value`. A list's is extrapolated from a few evenly spaced items."""
    if isinstance(value, dict):
        return sum(map(_estimate_bytes, value.values()))
    if isinstance(value, list) and value:
        sampled_items = value[:: ceil_div(len(value), _SAMPLED_ITEMS)]
        return sum(map(_estimate_bytes, sampled_items)) * len(value) // len(sampled_items)
    return 40 + (len(value) if isinstance(value, Raw | str) else 0)
