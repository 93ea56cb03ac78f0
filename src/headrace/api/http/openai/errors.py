"""OpenAI's error body."""

from headrace.core.errors import RequestError


def error_body(error: RequestError) -> dict[str, object]:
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
