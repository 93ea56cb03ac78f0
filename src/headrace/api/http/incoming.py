"""Reads a request's body and query."""

import codecs
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Final, TypeVar

import msgspec
from starlette.requests import Request

from headrace.core.errors import InvalidRequestError, RequestError
from headrace.service.call import Placement
from headrace.service.limits import MAX_BODY_BYTES, MAX_BODY_COMMAS, MAX_BODY_NESTS
from headrace.service.parsing import MalformedRequestError, parse, parse_decoded, slices
from headrace.service.service import Service

T = TypeVar("T")

_SMALL_BODY_BYTES: Final = 1 << 18


class Incoming(msgspec.Struct, frozen=True):
    """A request that has passed the gate."""

    service: Service
    request: Request
    body: bytes = b""

    async def whole(self) -> "Incoming":
        """The request with its body, which only a handler that `reads_body` still lacks."""
        chunks = [chunk async for chunk in body_chunks(self.request, MAX_BODY_BYTES)]
        return Incoming(self.service, self.request, b"".join(chunks))

    def json(self, shape: type[T]) -> Awaitable[T]:
        return self.work(lambda: self._ranked(_parse_body(self.body, shape)))

    def _ranked(self, parsed: T) -> T:
        if isinstance(parsed, Placement) and (rank := self.request.headers.get("x-data-parallel-rank")):
            try:
                parsed.routed_dp_rank = int(rank)
            except ValueError:
                raise InvalidRequestError("The header X-Data-Parallel-Rank is not a valid number.") from None
        return parsed

    async def options(self, shape: type[T]) -> T:
        """As `json`, for a body that may be left out."""
        return await self.json(shape) if self.body else shape()

    def work(self, task: Callable[[], T]) -> Awaitable[T]:
        """For a task that takes time in proportion to the body."""
        return self.service.workers.run(task, len(self.body) // 16)

    def query(self, name: str, read: Callable[[str], T], default: T) -> T:
        value = self.request.query_params.get(name)
        try:
            return default if value is None else read(value)
        except ValueError:
            raise InvalidRequestError(f"The query parameter `{name}` is not a valid number.", name) from None


async def body_chunks(request: Request, limit: int) -> AsyncIterator[bytes]:
    too_large = f"The request body is over the limit of {limit} bytes."
    if int(request.headers.get("content-length", 0)) > limit:
        raise RequestError(too_large, 413)
    size = 0
    async for chunk in request.stream():
        size += len(chunk)
        if size > limit:
            raise RequestError(too_large, 413)
        yield chunk


def _parse_body(body: bytes, shape: type[T]) -> T:
    if len(body) <= _SMALL_BODY_BYTES:
        # Unlike msgspec's, this slower parser reads NaN and half characters, so an error can name their field.
        return parse(_decode(json.loads, body), shape)
    _check_count(body, b",", MAX_BODY_COMMAS, "commas")
    _check_count(body, b"[{:", MAX_BODY_NESTS, "opening brackets and colons")
    return parse_decoded(_decode(msgspec.json.decode, body.removeprefix(codecs.BOM_UTF8)), shape)


def _decode(decode: Callable[[bytes], object], body: bytes) -> object:
    try:
        return decode(body)
    except (ValueError, RecursionError) as error:
        raise MalformedRequestError(f"The request body is not valid JSON: {error}.") from None


def _check_count(body: bytes, marks: bytes, limit: int, name: str) -> None:
    """Parsing stops every other thread, for a time that follows the number of values. Punctuation bounds that."""
    if sum(piece.count(mark) for piece in slices(body) for mark in marks) > limit:
        raise RequestError(f"The request body is over the limit of {limit} {name}. Split it into several.", 413)
