"""Reads a request's body and query."""

import json
from collections.abc import Awaitable, Callable
from typing import Final, TypeVar

from starlette.requests import Request

from headrace.api.body_budget import BodyReservation
from headrace.api.http.body import read_body
from headrace.api.http.large_json import check_count, decode_in_pieces
from headrace.api.http.large_lists import parse_in_slices
from headrace.core.errors import InvalidRequestError
from headrace.service.protocol.call import Placement
from headrace.service.protocol.limits import MAX_BODY_BYTES, MAX_BODY_COMMAS, MAX_BODY_NESTS
from headrace.service.protocol.parsing import MalformedRequestError, parse, slices
from headrace.service.service import Service

T = TypeVar("T")

_SMALL_BODY_BYTES: Final = 1 << 18


class HttpRequest:
    """A request that has passed the gate."""

    def __init__(self, service: Service, request: Request, share: BodyReservation) -> None:
        self.service = service
        self.request = request
        self._share = share
        self._body = bytearray()
        self.size = 0

    async def receive(self) -> None:
        """Read the body, which only a handler that `reads_body` still lacks."""
        self.set_body(await read_body(self.request, MAX_BODY_BYTES, self._share))

    def set_body(self, body: bytearray) -> None:
        self._body, self.size = body, len(body)

    async def json(self, shape: type[T]) -> T:
        """Call it once. The bytes are then let go, so that a request that waits does not hold its prompt twice."""
        parsed = await self.service.workers.run(
            lambda: self._ranked(_parse_body(self._body, shape)), self.size // 16, parses=True
        )
        self._body = bytearray()
        self._share.release()
        return parsed

    def _ranked(self, parsed: T) -> T:
        if isinstance(parsed, Placement) and (rank := self.request.headers.get("x-data-parallel-rank")):
            try:
                parsed.routed_dp_rank = int(rank)
            except ValueError:
                raise InvalidRequestError("The header X-Data-Parallel-Rank is not a valid number.") from None
        return parsed

    async def options(self, shape: type[T]) -> T:
        """As `json`, for a body that may be left out."""
        return await self.json(shape) if self.size else shape()

    def work(self, task: Callable[[], T]) -> Awaitable[T]:
        """For a task that takes time in proportion to the body."""
        return self.service.workers.run(task, self.size // 16)

    def query(self, name: str, read: Callable[[str], T], default: T) -> T:
        value = self.request.query_params.get(name)
        try:
            return default if value is None else read(value)
        except ValueError:
            raise InvalidRequestError(f"The query parameter `{name}` is not a valid number.", name) from None


def _parse_body(body: bytearray, shape: type[T]) -> T:
    if len(body) <= _SMALL_BODY_BYTES:
        # Unlike msgspec's, this slower parser reads NaN and half characters, so an error can name their field.
        return parse(_decode(json.loads, body), shape)
    check_count(_marks(body, b","), MAX_BODY_COMMAS, "commas")
    check_count(_marks(body, b"[{:"), MAX_BODY_NESTS, "opening brackets and colons")
    return parse_in_slices(_decode(decode_in_pieces, body), shape)


def _decode(decode: Callable[[bytearray], object], body: bytearray) -> object:
    try:
        return decode(body)
    except (ValueError, RecursionError) as error:
        raise MalformedRequestError(f"The request body is not valid JSON: {error}.") from None


def _marks(body: bytearray, marks: bytes) -> int:
    """Punctuation bounds the number of values, and so the memory, before any is made."""
    return sum(piece.count(mark) for piece in slices(body) for mark in marks)
