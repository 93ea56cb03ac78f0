"""SGLang's error bodies."""

from typing import Literal, TypedDict

from headrace.core.errors import InvalidRequestError, RequestError
from headrace.service.protocol.parsing import MalformedRequestError, UnknownFieldError


class ErrorMessage(TypedDict):
    message: str


class BriefError(TypedDict):
    error: str | ErrorMessage


class FullError(TypedDict):
    object: Literal["error"]
    message: str
    type: str
    param: str | None
    code: int


def error_body(error: RequestError) -> BriefError | FullError:
    """Formats an error in whichever of its three formats SGLang would use, because its clients depend on that."""
    if isinstance(error, UnknownFieldError) or error.status in (401, 403):
        return {"error": error.message}
    if isinstance(error, InvalidRequestError) and not isinstance(error, MalformedRequestError):
        return {"error": {"message": error.message}}
    kind = "Bad Request" if error.status == 400 else str(error.status)
    return {"object": "error", "message": error.message, "type": kind, "param": error.field, "code": error.status}
