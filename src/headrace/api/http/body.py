"""Receives a request's body, within a size limit, a deadline and the budget of memory."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Final

from starlette.requests import Request

from headrace.api.body_budget import BodyReservation
from headrace.api.http.encodings import encoding_of, inflated
from headrace.api.throttled_log import ThrottledLog
from headrace.core.errors import RequestError

BODY_PATIENCE_SECONDS: Final = 30
MIN_BYTES_PER_SECOND: Final = 4096

# An upload counts as stalled once it is this far behind this pace. It loses its memory only if others need that.
_STALL_SECONDS: Final = 1.0
_STALL_BYTES_PER_SECOND: Final = 64 << 10

_log: Final = ThrottledLog(logging.getLogger(__name__))


async def read_body(request: Request, limit: int, share: BodyReservation) -> bytearray:
    # A body of stated length reserves all of it first, or a burst could fill the budget with halves.
    await share.grow_to(_stated_length(request, limit))
    body = bytearray()
    async for chunk in body_chunks(request, limit, BODY_PATIENCE_SECONDS, share):
        await share.grow_to(len(body) + len(chunk))
        body += chunk
    return body


async def body_chunks(
    request: Request, limit: int, patience: float, share: BodyReservation | None = None
) -> AsyncIterator[bytes]:
    """The inflated body. `limit` holds both before and after inflating."""
    _stated_length(request, limit)
    encoding = encoding_of(request.headers.getlist("content-encoding"))
    chunks = _arrivals(request, limit, patience, share)
    size = 0
    async for chunk in inflated(chunks, encoding) if encoding else chunks:
        size += len(chunk)
        if size > limit:
            raise RequestError(f"The request body is over the limit of {limit} bytes once it is inflated.", 413)
        yield chunk


async def _arrivals(
    request: Request, limit: int, patience: float, share: BodyReservation | None
) -> AsyncIterator[bytes]:
    """Waiting uses up `patience`, and each byte earns some back. So a trickle times out just as silence does."""
    size, seconds_left, seconds_to_stall = 0, patience, _STALL_SECONDS
    async with aclosing(request.stream()) as stream:
        while True:
            began = time.monotonic()
            chunk = await _next_chunk(stream, seconds_left, began + seconds_to_stall, share)
            if not chunk:
                return
            waited = time.monotonic() - began
            seconds_left = min(patience, seconds_left - waited + len(chunk) / MIN_BYTES_PER_SECOND)
            seconds_to_stall = min(_STALL_SECONDS, seconds_to_stall - waited + len(chunk) / _STALL_BYTES_PER_SECOND)
            size += len(chunk)
            _check_size(size, limit)
            yield chunk


async def _next_chunk(
    stream: AsyncIterator[bytes], seconds: float, stalls_at: float, share: BodyReservation | None
) -> bytes:
    try:
        async with asyncio.timeout(seconds) as timeout:
            if share:
                share.mark_arriving(stalls_at, lambda: None if timeout.expired() else timeout.reschedule(0))
            return await anext(stream, b"")
    except TimeoutError:
        if timeout.when() == 0:
            raise RequestError("The request body stalled while other requests needed its memory.", 503) from None
        _log.warning("Timed out a request whose body had stopped arriving")
        raise RequestError(f"The request body stalled, or came at under {MIN_BYTES_PER_SECOND} bytes/s.", 408) from None
    finally:
        if share:
            share.mark_arrived()


def _stated_length(request: Request, limit: int) -> int:
    length = int(request.headers.get("content-length", 0))
    _check_size(length, limit)
    return length


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise RequestError(f"The request body is over the limit of {limit} bytes.", 413)
