"""Sends a request once, and judges whether what came back is about the request or about the server."""

from enum import Enum, auto
from typing import Final, NamedTuple

import msgspec

from headrace.clients.batch.request import Request
from headrace.clients.batch.result import Response, Result, result_id
from headrace.clients.connection import Connection, ServerError, error_fields

_REQUEST_IS_WRONG: Final = (400, 413, 422)
_SERVER_IS_BUSY: Final = (408, 409, 425, 429, 502, 503, 504, 529)
_RUN_IS_WRONG: Final = (401, 403, 407)


class Blame(Enum):
    SERVER = auto()  # it is away or overloaded, and any line would have fared the same
    UNCLEAR = auto()  # perhaps only this line makes it fail
    RUN = auto()  # the URL or the key is wrong, or the engine has died


class Setback(NamedTuple):
    blame: Blame
    cause: str


class Answered(NamedTuple):
    result: Result
    tokens_in: int = 0
    tokens_out: int = 0
    complaint: str | None = None
    weight_version: object = None


class _Choice(msgspec.Struct):
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None


class _Reply(msgspec.Struct):
    """What matters here of any of the routes' replies."""

    id: str | None = None
    choices: list[_Choice] | None = None
    status: str | None = None
    usage: _Usage | None = None
    error: object = None
    metadata: object = None
    weight_version: object = None  # where `metadata` is the caller's own

    @property
    def unfinished(self) -> bool:
        reasons = {self.status, *(choice.finish_reason for choice in self.choices or ())}
        return bool(self.error or reasons & {"abort", "error", "cancelled", "failed"})


async def attempt(connection: Connection, request: Request) -> Answered | Setback:
    try:
        async with connection.open(request.route, request.body) as response:
            status, content = response.status_code, await response.aread()
            if status == 200:
                outcome = _success(connection, request, content)
            else:
                outcome = _refusal(connection, request, status, content)
    except ServerError as error:
        outcome = Setback(Blame.SERVER, str(error))
    if isinstance(outcome, Setback) and (failure := connection.failure()):
        return Setback(Blame.RUN, failure)
    return outcome


def _success(connection: Connection, request: Request, content: bytes) -> Answered | Setback:
    reply = msgspec.json.decode(content.decode(), type=_Reply)
    if reply.unfinished:
        return Setback(Blame.UNCLEAR, f"{connection.name} ended the answer before it was finished.")
    usage, metadata = reply.usage or _Usage(), reply.metadata if isinstance(reply.metadata, dict) else {}
    return Answered(
        _result(request, 200, reply.id, msgspec.json.format(content, indent=-1)),
        tokens_in=usage.prompt_tokens or usage.input_tokens or 0,
        tokens_out=usage.completion_tokens or usage.output_tokens or 0,
        weight_version=reply.weight_version or metadata.get("weight_version"),
    )


def _refusal(connection: Connection, request: Request, status: int, content: bytes) -> Answered | Setback:
    error = error_fields(content)
    # A proxy whose server is away says 404 too, but names no field of the request.
    if status in _REQUEST_IS_WRONG or (status == 404 and error.get("param")):
        result = _result(request, status, None, msgspec.json.encode({"error": error}))
        return Answered(result, complaint=f"Line {request.number}: {connection.quote(error['message'])}")
    cause = connection.refusal(status, content)
    if status in _RUN_IS_WRONG or status < 400:
        return Setback(Blame.RUN, cause)
    return Setback(Blame.SERVER if status in _SERVER_IS_BUSY else Blame.UNCLEAR, cause)


def _result(request: Request, status: int, request_id: str | None, body: bytes) -> Result:
    name = result_id(request.number, request.digest)
    return Result(name, request.custom_id, Response(status, request_id or name, msgspec.Raw(body)), None)
