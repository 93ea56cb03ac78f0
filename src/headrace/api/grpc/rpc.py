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

MESSAGE_SECONDS: Final = 60
SLOW_MESSAGE_SECONDS: Final = 5
UNREAD_SECONDS: Final = 60

_throttled: Final = ThrottledLog(logger)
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
_FIELD_NAMES: Final = {
    "rid": "request_id",
    "ebnf": "ebnf_grammar",
    "timeout": "timeout_s",
    "routed_dp_rank": "data_parallel_rank",
}
_DETAILS_BYTES: Final = 2000  # Even escaped, the details then fit the 8 KiB of trailers that clients accept.


class StatusError(Exception):
    """Ends a call with a gRPC status that has no HTTP equivalent."""

    def __init__(self, code: StatusCode, details: str, trailers: tuple[tuple[str, str], ...] = ()) -> None:
        super().__init__(details)
        self.code = code
        self.trailers = trailers


class Rpc(Struct, frozen=True):
    """A call that has passed access control."""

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
    waits_for_model: bool = False  # If so, the request is charged to the service's memory budget while it is queued.


class RpcEndpoint:
    """Serves one gRPC method.

    For each call it checks the key, receives and parses the request within the memory budgets, and runs the handler. It
    turns any error into a gRPC status.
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
        """Registers the call as client-streaming.

        A unary handler would start only after its whole message had arrived, too late to check the key or time it out.
        """
        if self._descriptor.server_streaming:
            return grpc.stream_stream_rpc_method_handler(self._respond)
        return grpc.stream_unary_rpc_method_handler(self._respond)

    async def _respond(self, _: object, context: "grpc.aio.ServicerContext[bytes, bytes]") -> bytes | None:
        note_headers(dict(iter(context.invocation_metadata() or ())))
        # The client may disconnect while its status is queued behind a message that it has not read.
        with suppress(grpc.aio.InternalError):
            outcome = await self._outcome(context)
            if isinstance(outcome, StatusError):
                await _abort_with(context, outcome)
            return None if outcome is None else outcome.SerializeToString()
        return None

    async def _outcome(self, context: "grpc.aio.ServicerContext[bytes, bytes]") -> Message | StatusError | None:
        try:
            self._keys.check(self._method.access, _authorization(context))
            return await self._call(context)
        except RequestError as error:
            return _as_status(error)
        except StatusError as error:
            return error
        except grpc.aio.InternalError:  # The handler wrote to a client that had just disconnected.
            return None
        except Exception:
            logger.exception("%s failed", self._descriptor.name)
            return StatusError(StatusCode.INTERNAL, "The server failed to handle this call; see its log.")

    async def _call(self, context: "grpc.aio.ServicerContext[bytes, bytes]") -> Message | None:
        body = await _receive(context, self._budget)
        with self._service.budget.hold(0) as reservation:
            is_large = len(body) > SMALL_MESSAGE_BYTES
            if self._method.waits_for_model or is_large:
                reservation.reserve(PARSED_BYTES_PER_BYTE * len(body))
            size = InputSize(cheap_values=len(body) if is_large else 0)  # A small message is parsed in one C call.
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
    """Returns the request's bytes.

    gRPC hides a message's size until it is complete, so a slow one is charged at the largest size allowed.
    """
    reading = asyncio.ensure_future(context.read())
    try:
        # Wait one second at a time, so that a single stall of the event loop cannot make a message look slow.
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
