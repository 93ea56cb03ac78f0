"""Anthropic's error body."""

from typing import Final, Literal, TypedDict

from headrace.core.errors import RequestError

_TYPES: Final = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}


class AnthropicErrorDetail(TypedDict):
    type: str
    message: str


class AnthropicError(TypedDict):
    type: Literal["error"]
    error: AnthropicErrorDetail


def error_body(error: RequestError) -> AnthropicError:
    kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    # Agents recognize a context overflow by Anthropic's wording, and then shorten their history.
    prefix = "prompt is too long: " if "maximum context length" in error.message else ""
    return {"type": "error", "error": {"type": kind, "message": prefix + error.message}}
