"""The current request's W3C trace context. Each protocol sets it once, so that no route has to pass it along."""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Final

_NAMES: Final = ("traceparent", "tracestate")

_headers: Final[ContextVar[Mapping[str, str | bytes] | None]] = ContextVar("headers", default=None)


def note_headers(headers: Mapping[str, str | bytes]) -> None:
    """Sets the headers for the current task, and for the tasks that it starts."""
    _headers.set(headers)


def trace_headers() -> dict[str, str]:
    headers = _headers.get() or {}
    return {name: value for name in _NAMES if isinstance(value := headers.get(name), str)}
