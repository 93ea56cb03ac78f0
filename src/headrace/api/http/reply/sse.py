"""Streams a reply as server-sent events.

A "frame" is the JSON value in one event's `data`. While a stream has no frames to send, it sends SSE comment lines, so
that proxies do not time it out.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Sequence
from typing import Any, Final

from msgspec import Struct
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.api.http.reply.json_responses import json_pieces, send_pieces
from headrace.core.errors import RequestError
from headrace.service.outputs.generation import Generation

# The manual promises that a stream is never silent for more than 10 s. Both of these times leave a margin below that.
COMMENT_SECONDS: Final = 5.0
STATUS_SECONDS: Final = 8.0  # how long the headers are held back, so that a rejection can still set the status
_COMMENT: Final = b": working\n\n"
_HEADERS: Final = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

Frames = Sequence[Any]


class EventSource(Struct, frozen=True):
    """An API call that the service has accepted. `read` returns its next frames, and None after the last."""

    generation: Generation
    read: Callable[[], Awaitable[Frames | None]]


async def event_stream(
    submission: Coroutine[Any, Any, EventSource],
    error_frames: Callable[[RequestError], Iterable[Any]],
    named: bool = False,
    ends_with_done: bool = True,
) -> ASGIApp:
    """Starts `submission`, which submits an API call to the service, and returns the response that streams its output.

    The HTTP status cannot change once the headers are sent, so this first waits up to `STATUS_SECONDS` for the service
    to accept the call. A rejection within that time is raised, and becomes an ordinary error response. After that time
    the stream starts with status 200, and a rejection is sent as the frames that `error_frames` returns.

    With `named`, each event has an `event:` line with its frame's `type`, and the stream does not end with `[DONE]`.
    Any other stream does, unless `ends_with_done` is false.
    """
    task = asyncio.create_task(submission)
    try:
        await asyncio.wait([task], timeout=STATUS_SECONDS)
    except asyncio.CancelledError:
        _abandon(task)
        raise
    if task.done():
        task.result()
    return _EventStream(task, error_frames, named, b"data: [DONE]\n\n" if ends_with_done and not named else b"")


def failed_stream(frames: Iterable[Any]) -> ASGIApp:
    """Returns a stream of named events that reports a rejection, for a client that does not act on an error status."""
    return Response(b"".join(_encode(frames, named=True)), media_type="text/event-stream")


class _EventStream:
    """The ASGI response that writes an API call's frames until they end, with keep-alive comments in between.

    This object is responsible for ending the call. However the response ends, it closes the `Generation`, which aborts
    any unfinished samples.
    """

    def __init__(
        self,
        submission: asyncio.Task[EventSource],
        error_frames: Callable[[RequestError], Iterable[Any]],
        named: bool,
        ending: bytes,
    ) -> None:
        self._submission = submission
        self._error_frames = error_frames
        self._named = named
        self._ending = ending
        self._sent_at = 0.0
        self._is_sending = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        comments = None
        try:
            await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            # If the call is not accepted yet, the client has already waited long, so the first comment is due at once.
            self._sent_at = time.monotonic() if self._submission.done() else 0.0
            comments = asyncio.create_task(self._send_comments(send))
            await self._send_frames(send)
        finally:
            if comments:
                comments.cancel()
            _abandon(self._submission)
        await send({"type": "http.response.body", "body": self._ending})

    async def _send_frames(self, send: Send) -> None:
        try:
            events = await self._submission
        except RequestError as error:
            await self._send(send, _encode(self._error_frames(error), self._named))
            return
        # `send` blocks while the client is not reading. Output then accumulates into fewer, larger frames.
        while (frames := await events.read()) is not None:
            if frames:
                await self._send(send, _encode(frames, self._named))

    async def _send_comments(self, send: Send) -> None:
        while True:
            wait = COMMENT_SECONDS if self._is_sending else self._sent_at + COMMENT_SECONDS - time.monotonic()
            if wait > 0:
                await asyncio.sleep(wait)
            else:
                self._sent_at = time.monotonic()
                await send({"type": "http.response.body", "body": _COMMENT, "more_body": True})

    async def _send(self, send: Send, pieces: Iterable[bytes]) -> None:
        self._is_sending = True  # A comment must not land in the middle of a frame.
        await send_pieces(send, pieces)
        self._is_sending, self._sent_at = False, time.monotonic()


def _encode(frames: Iterable[Any], named: bool) -> Iterator[bytes]:
    for frame in frames:
        yield b"event: %b\ndata: " % frame["type"].encode() if named else b"data: "
        yield from json_pieces(frame)
        yield b"\n\n"


def _abandon(submission: asyncio.Task[EventSource]) -> None:
    """Aborts the call, whether it is still being submitted or already generating."""
    was_running = submission.cancel()
    if not was_running and not submission.cancelled() and not submission.exception():
        submission.result().generation.close()
