"""The W3C trace context of the call in hand. A protocol notes it once, so that no route has to pass it on."""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Final

_NAMES: Final = ("traceparent", "tracestate")

_headers: Final[ContextVar[Mapping[str, str | bytes] | None]] = ContextVar("headers", default=None)


def note_headers(headers: Mapping[str, str | bytes]) -> None:
    """For this task, and for those that it starts."""
    _headers.set(headers)


def trace_headers() -> dict[str, str]:
    headers = _headers.get() or {}
    return {name: value for name in _NAMES if isinstance(value := headers.get(name), str)}
