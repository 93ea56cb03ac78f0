"""What every call does around its handler: check the caller, read the request, turn errors into statuses."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any, Final, NoReturn

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass
from grpc import StatusCode
from msgspec import Struct

from headrace.api.access import Access, Keys
from headrace.core.errors import InvalidRequestError, RequestError
from headrace.service.service import Service
from headrace.service.trace_headers import note_headers

logger = logging.getLogger(__name__)

_CODES: Final = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    403: StatusCode.PERMISSION_DENIED,
    404: StatusCode.NOT_FOUND,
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
_DETAILS_BYTES: Final = 2000  # escaped, they still fit the 8 KiB of trailers that clients accept


class StatusError(Exception):
    """Ends a call with a status that no HTTP status stands for."""

    def __init__(self, code: StatusCode, details: str, trailers: tuple[tuple[str, str], ...] = ()) -> None:
        super().__init__(details)
        self.code = code
        self.trailers = trailers


class Rpc(Struct, frozen=True):
    """A call that has been let in."""

    service: Service
    context: "grpc.aio.ServicerContext[bytes, bytes]"
    request_bytes: int

    async def write(self, message: Message) -> None:
        """Waits while the client is not reading."""
        await self.context.write(message.SerializeToString())


# A handler returns its reply, or writes a stream of them. A client that leaves cancels it.
Handler = Callable[[Rpc, Any], Awaitable[Message | None]]


class Method(Struct, frozen=True):
    handler: Handler
    access: Access = Access.CLIENT


class Endpoint:
    def __init__(self, descriptor: MethodDescriptor, method: Method, service: Service, keys: Keys) -> None:
        self._descriptor = descriptor
        self._request_class = GetMessageClass(descriptor.input_type)
        self._method = method
        self._service = service
        self._keys = keys

    def as_handler(self) -> "grpc.RpcMethodHandler[bytes, bytes]":
        if self._descriptor.server_streaming:
            return grpc.unary_stream_rpc_method_handler(self._respond)
        return grpc.unary_unary_rpc_method_handler(self._respond)

    async def _respond(self, body: bytes, context: "grpc.aio.ServicerContext[bytes, bytes]") -> bytes | None:
        note_headers(dict(iter(context.invocation_metadata() or ())))
        try:
            self._keys.check(self._method.access, _authorization(context))
            reply = await self._method.handler(Rpc(self._service, context, len(body)), self._parse(body))
        except RequestError as error:
            await _end(context, _as_status(error))
        except StatusError as error:
            await _end(context, error)
        except grpc.aio.InternalError:  # a write to a client that has just left
            return None
        except Exception:
            logger.exception("%s failed", self._descriptor.name)
            await _end(context, StatusError(StatusCode.INTERNAL, "The server failed to handle this call; see its log."))
        return None if reply is None else reply.SerializeToString()

    def _parse(self, body: bytes) -> Message:
        try:
            return self._request_class.FromString(body)
        except DecodeError:
            raise InvalidRequestError(f"The request is not a valid {self._descriptor.input_type.name}.") from None


def _authorization(context: "grpc.aio.ServicerContext[bytes, bytes]") -> bytes:
    value = next((value for key, value in context.invocation_metadata() or () if key == "authorization"), b"")
    return value if isinstance(value, bytes) else value.encode()


def _as_status(error: RequestError) -> StatusError:
    message = error.message
    if error.field in _FIELD_NAMES:
        message = message.replace(f"`{error.field}`", f"`{_FIELD_NAMES[error.field]}`")
    return StatusError(_CODES.get(error.status, StatusCode.INTERNAL), message)


async def _end(context: "grpc.aio.ServicerContext[bytes, bytes]", status: StatusError) -> NoReturn:
    details = str(status).encode()[:_DETAILS_BYTES].decode(errors="ignore")
    await context.abort(status.code, details, status.trailers)
