"""Sends a batch request once, and classifies the outcome as the line's final result or as a failed attempt."""

from enum import Enum, auto
from typing import Final, NamedTuple

import msgspec

from headrace.clients.batch.request import BatchRequest
from headrace.clients.batch.result import BatchResult, Response, result_id
from headrace.clients.connection import ModelConnection, ServerError, error_fields

_BAD_REQUEST_STATUSES: Final = (400, 413, 422)
_BUSY_STATUSES: Final = (408, 409, 425, 429, 502, 503, 504, 529)
_AUTH_STATUSES: Final = (401, 403, 407)


class FailureScope(Enum):
    """What a failed attempt is attributed to, which decides whether it is retried."""

    SERVER = auto()  # The server is down or overloaded, so any line would have failed. The line is retried.
    UNCLEAR = auto()  # The line itself may be the cause, so it gets a limited number of tries.
    RUN = auto()  # The URL or the key is wrong, or the engine has died. The whole run stops.


class FailedAttempt(NamedTuple):
    """An attempt that produced no result for its line."""

    scope: FailureScope
    cause: str


class CompletedLine(NamedTuple):
    """A line's final result, which may be an error, with the statistics for the progress report."""

    result: BatchResult
    tokens_in: int = 0
    tokens_out: int = 0
    error_message: str | None = None
    weight_version: object = None


class _BatchChoice(msgspec.Struct):
    finish_reason: str | None = None
    error: object = None  # A choice that violates its schema is final, and must not cost the line its other choices.


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None


class _BatchReply(msgspec.Struct):
    """The fields that a batch reads from the reply of any route."""

    id: str | None = None
    choices: list[_BatchChoice] | None = None
    status: str | None = None
    usage: _Usage | None = None
    error: object = None
    metadata: object = None
    # `/v1/responses` reports the version here, because its `metadata` field holds the caller's own data.
    weight_version: object = None

    @property
    def unfinished(self) -> bool:
        reasons = {self.status, *(choice.finish_reason for choice in self.choices or () if not choice.error)}
        return bool(self.error or reasons & {"abort", "error", "cancelled", "failed"})


async def attempt(connection: ModelConnection, request: BatchRequest) -> CompletedLine | FailedAttempt:
    try:
        async with connection.open(request.route, request.body) as response:
            status, content = response.status_code, await response.aread()
            if status == 200:
                outcome = _success(connection, request, content)
            else:
                outcome = _http_error(connection, request, status, content)
    except ServerError as error:
        outcome = FailedAttempt(FailureScope.SERVER, str(error))
    if isinstance(outcome, FailedAttempt) and (failure := connection.failure()):
        return FailedAttempt(FailureScope.RUN, failure)
    return outcome


def _success(connection: ModelConnection, request: BatchRequest, content: bytes) -> CompletedLine | FailedAttempt:
    reply = msgspec.json.decode(content.decode(), type=_BatchReply)
    if reply.unfinished:
        return FailedAttempt(FailureScope.UNCLEAR, f"{connection.name} ended the answer before it was finished.")
    usage, metadata = reply.usage or _Usage(), reply.metadata if isinstance(reply.metadata, dict) else {}
    return CompletedLine(
        _result(request, 200, reply.id, msgspec.json.format(content, indent=-1)),
        tokens_in=usage.prompt_tokens or usage.input_tokens or 0,
        tokens_out=usage.completion_tokens or usage.output_tokens or 0,
        weight_version=reply.weight_version or metadata.get("weight_version"),
    )


def _http_error(
    connection: ModelConnection, request: BatchRequest, status: int, content: bytes
) -> CompletedLine | FailedAttempt:
    error = error_fields(content)
    # A 404 can mean that the request named an unknown model, but a proxy also answers 404 when the server behind it is
    # down. The request is blamed only if the error names one of its fields.
    if status in _BAD_REQUEST_STATUSES or (status == 404 and error.get("param")):
        result = _result(request, status, None, msgspec.json.encode({"error": error}))
        return CompletedLine(result, error_message=f"Line {request.number}: {connection.quote(error['message'])}")
    cause = connection.refusal(status, content)
    if status in _AUTH_STATUSES or status < 400:
        return FailedAttempt(FailureScope.RUN, cause)
    return FailedAttempt(FailureScope.SERVER if status in _BUSY_STATUSES else FailureScope.UNCLEAR, cause)


def _result(request: BatchRequest, status: int, request_id: str | None, body: bytes) -> BatchResult:
    name = result_id(request.number, request.digest)
    return BatchResult(name, request.custom_id, Response(status, request_id or name, msgspec.Raw(body)), None)
