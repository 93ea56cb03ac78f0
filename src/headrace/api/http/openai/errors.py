"""OpenAI's error body, and its names for the fields that an error can name."""

import re
from collections.abc import Mapping

from headrace.core.errors import InvalidRequestError, RequestError


def error_body(error: RequestError) -> dict[str, object]:
    return {
        "error": {
            "message": error.message,
            "type": "invalid_request_error" if error.status < 500 else "server_error",
            "param": error.field,
            "code": _code(error),
        }
    }


def renamed(error: InvalidRequestError, names: Mapping[str, str]) -> InvalidRequestError:
    """The service names fields as `/generate` does. `names` maps those to the ones that the client sent."""
    message = re.sub(r"`(\w+)`", lambda field: f"`{names.get(field[1], field[1])}`", error.message)
    return InvalidRequestError(message, error.field and names.get(error.field, error.field))


def _code(error: RequestError) -> str | None:
    if error.status == 401:
        return "invalid_api_key"
    if error.status == 404 and error.field == "model":
        return "model_not_found"
    return "context_length_exceeded" if "maximum context length" in error.message else None
