"""Receives a request's body, within a size limit, a deadline and the memory budget."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Final

from starlette.requests import Request

from headrace.api.body_budget import BodyReservation
from headrace.api.http.body.encodings import decompressed, encoding_of
from headrace.api.throttled_log import ThrottledLog
from headrace.core.errors import RequestError

BODY_TIMEOUT_SECONDS: Final = 30
MIN_BYTES_PER_SECOND: Final = 4096

# An upload counts as stalled once it has fallen `_STALL_SECONDS` behind a rate of `_STALL_BYTES_PER_SECOND`. The
# `BodyBudget` evicts a stalled upload only if other requests need its memory.
_STALL_SECONDS: Final = 1.0
_STALL_BYTES_PER_SECOND: Final = 64 << 10

_log: Final = ThrottledLog(logging.getLogger(__name__))


async def read_body(request: Request, limit: int, reservation: BodyReservation) -> bytearray:
    # A body with a `Content-Length` reserves all of it at once. Otherwise a burst could fill the budget with partial
    # bodies, none of which could finish.
    await reservation.grow_to(_declared_length(request, limit))
    body = bytearray()
    async for chunk in body_chunks(request, limit, BODY_TIMEOUT_SECONDS, reservation):
        await reservation.grow_to(len(body) + len(chunk))
        body += chunk
    return body


async def body_chunks(
    request: Request, limit: int, timeout_seconds: float, reservation: BodyReservation | None = None
) -> AsyncIterator[bytes]:
    """Yields the decompressed body. `limit` applies both before and after decompression."""
    _declared_length(request, limit)
    encoding = encoding_of(request.headers.getlist("content-encoding"))
    chunks = _raw_chunks(request, limit, timeout_seconds, reservation)
    size = 0
    async for chunk in decompressed(chunks, encoding) if encoding else chunks:
        size += len(chunk)
        if size > limit:
            raise RequestError(f"The request body is over the limit of {limit} bytes once it is inflated.", 413)
        yield chunk


async def _raw_chunks(
    request: Request, limit: int, timeout_seconds: float, reservation: BodyReservation | None
) -> AsyncIterator[bytes]:
    """Yields the body's bytes as they arrive, without decompressing them.

    The client starts with an allowance of `timeout_seconds`. Time spent waiting is subtracted from the allowance, and
    every `MIN_BYTES_PER_SECOND` bytes add a second back, up to the starting value. A client that sends a slow trickle
    therefore times out, just as a silent one does. A second, smaller allowance decides in the same way when the upload
    counts as stalled.
    """
    size, seconds_left, seconds_to_stall = 0, timeout_seconds, _STALL_SECONDS
    async with aclosing(request.stream()) as stream:
        while True:
            began = time.monotonic()
            chunk = await _next_chunk(stream, seconds_left, began + seconds_to_stall, reservation)
            if not chunk:
                return
            waited = time.monotonic() - began
            seconds_left = min(timeout_seconds, seconds_left - waited + len(chunk) / MIN_BYTES_PER_SECOND)
            seconds_to_stall = min(_STALL_SECONDS, seconds_to_stall - waited + len(chunk) / _STALL_BYTES_PER_SECOND)
            size += len(chunk)
            _check_size(size, limit)
            yield chunk


async def _next_chunk(
    stream: AsyncIterator[bytes], seconds: float, stalls_at: float, reservation: BodyReservation | None
) -> bytes:
    try:
        async with asyncio.timeout(seconds) as timeout:
            if reservation:
                reservation.mark_arriving(stalls_at, lambda: None if timeout.expired() else timeout.reschedule(0))
            return await anext(stream, b"")
    except TimeoutError:
        # A deadline of 0 means that the budget evicted this upload, through the callback above.
        if timeout.when() == 0:
            raise RequestError("The request body stalled while other requests needed its memory.", 503) from None
        _log.warning("Timed out a request whose body had stopped arriving")
        raise RequestError(f"The request body stalled, or came at under {MIN_BYTES_PER_SECOND} bytes/s.", 408) from None
    finally:
        if reservation:
            reservation.mark_arrived()


def _declared_length(request: Request, limit: int) -> int:
    length = int(request.headers.get("content-length", 0))
    _check_size(length, limit)
    return length


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise RequestError(f"The request body is over the limit of {limit} bytes.", 413)
