"""What a handler receives: the request's body and query, and the service."""

import json
from collections.abc import Awaitable, Callable
from typing import Final, TypeVar

from starlette.requests import Request

from headrace.api.body_budget import BodyReservation
from headrace.api.http.body.large_json import check_count, decode_in_pieces
from headrace.api.http.body.large_lists import parse_in_slices
from headrace.api.http.body.receive import read_body
from headrace.core.errors import InvalidRequestError
from headrace.service.protocol.call import RoutingFields
from headrace.service.protocol.limits import MAX_BODY_BYTES, MAX_BODY_COMMAS, MAX_BODY_NESTS
from headrace.service.protocol.parsing import MalformedRequestError, parse, slices
from headrace.service.resources.workers import InputSize
from headrace.service.service import Service

T = TypeVar("T")

_SMALL_BODY_BYTES: Final = 1 << 18


class HttpRequest:
    """A request that has passed access control. A handler reads its body and query through this."""

    def __init__(self, service: Service, request: Request, reservation: BodyReservation) -> None:
        self.service = service
        self.starlette = request
        self._reservation = reservation
        self._body = bytearray()
        self.size = 0

    async def receive(self) -> None:
        """Receives the body. `Endpoint` calls this first, unless the operation has `handler_reads_body`."""
        self.set_body(await read_body(self.starlette, MAX_BODY_BYTES, self._reservation))

    def set_body(self, body: bytearray) -> None:
        self._body, self.size = body, len(body)

    async def json(self, schema: type[T]) -> T:
        """Parses the body as `schema`. This can be called only once, because it also frees the body's bytes.

        Keeping the bytes would make a queued request hold its prompt twice.
        """
        parsed = await self.service.workers.run(
            lambda: self._with_rank_header(_parse_body(self._body, schema)),
            InputSize(cheap_values=self.size),
            ahead_of_tokenizing=True,
        )
        self._body = bytearray()
        self._reservation.release()
        return parsed

    def _with_rank_header(self, parsed: T) -> T:
        """Lets the `X-Data-Parallel-Rank` header override the body's `routed_dp_rank`."""
        if isinstance(parsed, RoutingFields) and (rank := self.starlette.headers.get("x-data-parallel-rank")):
            try:
                parsed.routed_dp_rank = int(rank)
            except ValueError:
                raise InvalidRequestError("The header X-Data-Parallel-Rank is not a valid number.") from None
        return parsed

    async def optional_json(self, schema: type[T]) -> T:
        """Like `json`, but an empty body gives the defaults."""
        return await self.json(schema) if self.size else schema()

    def run_by_size(self, task: Callable[[], T]) -> Awaitable[T]:
        """Runs a task whose cost grows with the body, on a worker thread if the body is large."""
        return self.service.workers.run(task, InputSize(cheap_values=self.size))

    def query(self, name: str, read: Callable[[str], T], default: T) -> T:
        value = self.starlette.query_params.get(name)
        try:
            return default if value is None else read(value)
        except ValueError:
            raise InvalidRequestError(f"The query parameter `{name}` is not a valid number.", name) from None


def _parse_body(body: bytearray, schema: type[T]) -> T:
    if len(body) <= _SMALL_BODY_BYTES:
        # The standard library's parser is slower than msgspec's, but it accepts NaN and unpaired surrogates. Validation
        # then rejects such a value with an error that names its field.
        return parse(_decode(json.loads, body), schema)
    check_count(_count_bytes(body, b","), MAX_BODY_COMMAS, "commas")
    check_count(_count_bytes(body, b"[{:"), MAX_BODY_NESTS, "opening brackets and colons")
    return parse_in_slices(_decode(decode_in_pieces, body), schema)


def _decode(decode: Callable[[bytearray], object], body: bytearray) -> object:
    try:
        return decode(body)
    except (ValueError, RecursionError) as error:
        raise MalformedRequestError(f"The request body is not valid JSON: {error}.") from None


def _count_bytes(body: bytearray, characters: bytes) -> int:
    """Counts how often any of `characters` occurs in the body.

    Counting punctuation gives an upper bound on the number of JSON values, so a body that would take too much memory is
    rejected before it is decoded.
    """
    return sum(piece.count(character) for piece in slices(body) for character in characters)
