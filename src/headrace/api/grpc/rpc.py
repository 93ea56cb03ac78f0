"""Wraps every gRPC handler: checks access, receives the request and converts errors to statuses."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Final, NoReturn

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass
from grpc import StatusCode
from msgspec import Struct

from headrace.api.access import Access, ApiKeys
from headrace.api.body_budget import PARSED_BYTES_PER_BYTE, BodyBudget, BodyReservation
from headrace.api.grpc.large_message import SMALL_MESSAGE_BYTES, parse_in_pieces
from headrace.api.throttled_log import ThrottledLog
from headrace.core.errors import InvalidRequestError, RequestError
from headrace.service.protocol.limits import MAX_BODY_BYTES
from headrace.service.protocol.trace_headers import note_headers
from headrace.service.resources.workers import InputSize
from headrace.service.service import Service

logger = logging.getLogger(__name__)

# A request message must arrive within this time.
MESSAGE_SECONDS: Final = 60
# A message that has not arrived by this time is charged to the `BodyBudget`.
SLOW_MESSAGE_SECONDS: Final = 5
# An RPC is ended if its client reads nothing for this long.
UNREAD_SECONDS: Final = 60
# gRPC holds the GIL while it copies a message, and so does protobuf while it copies a long string out of it. Between
# the two copies of a huge message, the other streams get time to send a token.
_HUGE_MESSAGE_BYTES: Final = 8 << 20
_CATCH_UP_SECONDS: Final = 0.02

_throttled: Final = ThrottledLog(logger)
# The gRPC status for each HTTP status that the service's errors carry.
_CODES: Final = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    403: StatusCode.PERMISSION_DENIED,
    404: StatusCode.NOT_FOUND,
    408: StatusCode.DEADLINE_EXCEEDED,
    409: StatusCode.ABORTED,
    410: StatusCode.OUT_OF_RANGE,
    429: StatusCode.RESOURCE_EXHAUSTED,
    503: StatusCode.UNAVAILABLE,
}
# The service's errors use the field names of the HTTP API. These fields have another name in the protobuf messages.
_FIELD_NAMES: Final = {
    "rid": "request_id",
    "ebnf": "ebnf_grammar",
    "timeout": "timeout_s",
    "routed_dp_rank": "data_parallel_rank",
}
# Error messages are cut to this length. gRPC sends them percent-encoded in the trailers, which can triple their size,
# and clients accept only 8 KiB of trailers.
_DETAILS_BYTES: Final = 2000


class StatusError(Exception):
    """Ends an RPC with a gRPC status. A handler raises this directly for a status that has no HTTP equivalent."""

    def __init__(self, code: StatusCode, details: str, trailers: tuple[tuple[str, str], ...] = ()) -> None:
        super().__init__(details)
        self.code = code
        self.trailers = trailers


class Rpc(Struct, frozen=True):
    """What a handler receives: one RPC that has passed access control."""

    service: Service
    context: "grpc.aio.ServicerContext[bytes, bytes]"
    request_bytes: int

    async def write(self, message: Message) -> None:
        """Sends one message. Blocks while the client is not reading, and raises a 408 after `UNREAD_SECONDS`."""
        try:
            async with asyncio.timeout(UNREAD_SECONDS):
                await self.context.write(message.SerializeToString())
        except TimeoutError:
            _throttled.warning("Ended a gRPC call whose client had read nothing for %d s", UNREAD_SECONDS)
            raise RequestError(f"The client read nothing for {UNREAD_SECONDS} s.", 408) from None


# A handler returns its reply or writes a stream of replies. It is cancelled if the client disconnects.
Handler = Callable[[Rpc, Any], Awaitable[Message | None]]


class Method(Struct, frozen=True):
    handler: Handler
    access: Access = Access.CLIENT
    # Whether the request may queue for the model. Such a request is charged to the service's memory budget, however
    # small it is.
    waits_for_model: bool = False


class RpcEndpoint:
    """Serves one gRPC method.

    For each RPC it checks the API key, receives and parses the request within the memory budgets, and runs the handler.
    It turns any error into a gRPC status.
    """

    def __init__(
        self, descriptor: MethodDescriptor, method: Method, service: Service, keys: ApiKeys, budget: BodyBudget
    ) -> None:
        self._descriptor = descriptor
        self._request_class = GetMessageClass(descriptor.input_type)
        self._method = method
        self._service = service
        self._keys = keys
        self._budget = budget

    def as_handler(self) -> "grpc.RpcMethodHandler[bytes, bytes]":
        """Returns the gRPC handler, which declares the method as client-streaming although clients send one message.

        The two forms look the same on the wire. A unary handler would start only after the whole message had arrived,
        which is too late to check the API key first or to time out a slow upload.
        """
        if self._descriptor.server_streaming:
            return grpc.stream_stream_rpc_method_handler(self._respond)
        return grpc.stream_unary_rpc_method_handler(self._respond)

    async def _respond(self, _: object, context: "grpc.aio.ServicerContext[bytes, bytes]") -> bytes | None:
        note_headers(dict(iter(context.invocation_metadata() or ())))
        # gRPC raises `InternalError` if the client disconnects while the error status is still waiting behind a message
        # that the client has not read. There is nobody left to tell.
        with suppress(grpc.aio.InternalError):
            outcome = await self._outcome(context)
            if isinstance(outcome, StatusError):
                await _abort_with(context, outcome)
            return None if outcome is None else outcome.SerializeToString()
        return None

    async def _outcome(self, context: "grpc.aio.ServicerContext[bytes, bytes]") -> Message | StatusError | None:
        try:
            self._keys.check(self._method.access, _authorization(context))
            return await self._receive_and_handle(context)
        except RequestError as error:
            return _as_status(error)
        except StatusError as error:
            return error
        except grpc.aio.InternalError:  # The handler wrote to a client that had just disconnected.
            return None
        except Exception:
            logger.exception("%s failed", self._descriptor.name)
            return StatusError(StatusCode.INTERNAL, "The server failed to handle this call; see its log.")

    async def _receive_and_handle(self, context: "grpc.aio.ServicerContext[bytes, bytes]") -> Message | None:
        body = await _receive(context, self._budget)
        with self._service.budget.hold(0) as reservation:
            is_large = len(body) > SMALL_MESSAGE_BYTES
            if self._method.waits_for_model or is_large:
                reservation.reserve(PARSED_BYTES_PER_BYTE * len(body))
            if len(body) > _HUGE_MESSAGE_BYTES:
                await asyncio.sleep(_CATCH_UP_SECONDS)
            # A size of 0 makes a small message parse right here on the event loop, where it takes one short C call.
            size = InputSize(cheap_values=len(body) if is_large else 0)
            request = await self._service.workers.run(lambda: self._parse(body), size, ahead_of_tokenizing=True)
            return await self._method.handler(Rpc(self._service, context, len(body)), request)

    def _parse(self, body: bytes) -> Message:
        try:
            if len(body) <= SMALL_MESSAGE_BYTES:
                return self._request_class.FromString(body)
            parse_in_pieces(body, request := self._request_class())
            return request
        except DecodeError:
            raise InvalidRequestError(f"The request is not a valid {self._descriptor.input_type.name}.") from None


async def _receive(context: "grpc.aio.ServicerContext[bytes, bytes]", budget: BodyBudget) -> bytes:
    """Returns the bytes of the request message.

    gRPC does not reveal a message's size until all of it has arrived. A message that takes more than
    `SLOW_MESSAGE_SECONDS` is therefore charged to `budget` as if it had the largest size allowed.
    """
    reading = asyncio.ensure_future(context.read())
    try:
        # Wait in several one-second steps. If the event loop itself stalls, that uses up only one step, and the client
        # is not mistaken for a slow one.
        for _ in range(SLOW_MESSAGE_SECONDS):
            if not reading.done():
                await asyncio.wait([reading], timeout=1)
        if not reading.done():
            with budget.reservation() as reservation:
                await _wait_for_slow_message(reading, reservation)
    finally:
        reading.cancel()
    if not isinstance(body := reading.result(), bytes):
        raise InvalidRequestError("The call has no request message.")
    return body


async def _wait_for_slow_message(reading: asyncio.Future[bytes], reservation: BodyReservation) -> None:
    await reservation.grow_to(MAX_BODY_BYTES)
    reservation.mark_arriving(time.monotonic(), reading.cancel)
    await asyncio.wait([reading], timeout=MESSAGE_SECONDS - SLOW_MESSAGE_SECONDS)
    if reading.cancelled():
        raise RequestError("The request message stalled while other requests needed its memory.", 503)
    if not reading.done():
        _throttled.warning("Timed out a gRPC call whose message had not arrived within %d s", MESSAGE_SECONDS)
        raise RequestError(f"The request message did not arrive within {MESSAGE_SECONDS} s.", 408)


def _authorization(context: "grpc.aio.ServicerContext[bytes, bytes]") -> bytes:
    value = next((value for key, value in context.invocation_metadata() or () if key == "authorization"), b"")
    return value if isinstance(value, bytes) else value.encode()


def _as_status(error: RequestError) -> StatusError:
    if isinstance(error, InvalidRequestError):
        error = error.with_field_names(_FIELD_NAMES)
    return StatusError(_CODES.get(error.status, StatusCode.INTERNAL), error.message)


async def _abort_with(context: "grpc.aio.ServicerContext[bytes, bytes]", status: StatusError) -> NoReturn:
    details = str(status).encode()[:_DETAILS_BYTES].decode(errors="ignore")
    await context.abort(status.code, details, status.trailers)
