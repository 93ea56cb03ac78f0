"""OpenAI's error body."""

from typing import Literal, TypedDict

from headrace.core.errors import RequestError


class OpenAIErrorDetail(TypedDict):
    message: str
    type: Literal["invalid_request_error", "server_error"]
    param: str | None
    code: str | None


class OpenAIError(TypedDict):
    error: OpenAIErrorDetail


def error_body(error: RequestError) -> OpenAIError:
    return {
        "error": {
            "message": error.message,
            "type": "invalid_request_error" if error.status < 500 else "server_error",
            "param": error.field,
            "code": _code(error),
        }
    }


def _code(error: RequestError) -> str | None:
    if error.status == 401:
        return "invalid_api_key"
    if error.status == 404 and error.field == "model":
        return "model_not_found"
    return "context_length_exceeded" if "maximum context length" in error.message else None
