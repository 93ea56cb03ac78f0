"""Configures logging, as text or as JSON lines."""

import io
import json
import logging
import os
import sys
import threading
from datetime import UTC, datetime
from typing import Any, Final

_TEXT: Final = "%(asctime)s %(levelname)s %(message)s"

logger = logging.getLogger(__name__)


class TextFormatter(logging.Formatter):
    """Appends a record's `fields` to its message as Python literals, so a client's text cannot forge a log line."""

    def __init__(self, template: str = _TEXT) -> None:
        super().__init__(template, "%H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        fields = (f"{name}={value!r}" for name, value in _fields(record).items() if value is not None)
        return " ".join([super().formatMessage(record), *fields])


class JsonFormatter(logging.Formatter):
    """Formats each record as one line of ASCII JSON."""

    def __init__(self, **constants: object) -> None:
        super().__init__()
        self._constants = constants

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "timestamp": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="microseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": super().format(record),
        }
        return json.dumps(line | self._constants | _fields(record))


def formatter(log_format: str) -> logging.Formatter:
    return JsonFormatter() if log_format == "json" else TextFormatter()


def start_logging(log_format: object, rank: int | None = None) -> None:
    """Installs the log handler. If `rank` is given, every line includes it.

    `log_format` is the option as the user gave it, because logging must work while the flags are being validated.
    """
    handler = logging.StreamHandler()
    if str(log_format).lower() == "json":
        handler.setFormatter(JsonFormatter() if rank is None else JsonFormatter(rank=rank))
        log_stray_output()
    else:
        handler.setFormatter(TextFormatter(_TEXT if rank is None else f"rank {rank}: %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING if rank is None else logging.ERROR)


def set_log_level(name: str) -> None:
    level = logging.getLevelNamesMapping()[name.upper()]
    logging.getLogger("headrace").setLevel(level)
    logging.getLogger().setLevel(max(level, logging.WARNING))


def log_stray_output() -> None:
    """Routes warnings, uncaught exceptions and stderr through logging, so that they do not break a JSON log."""
    logging.captureWarnings(True)
    # Otherwise a handler's failure would be printed to stderr, which is logged, and so could fail again.
    logging.raiseExceptions = False
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    sys.excepthook = lambda *error: logger.critical("The process failed", exc_info=error)
    threading.excepthook = lambda failure: logger.error("A thread failed", exc_info=failure.exc_value)
    sys.stderr = _LoggedLines()


class _LoggedLines(io.TextIOBase):
    """A replacement for `sys.stderr` that logs each complete line that is written to it."""

    def __init__(self) -> None:
        self._partial_line = ""
        self._logger = logging.getLogger("stderr")
        self._logger.setLevel(logging.ERROR)  # `--log-level` must not hide why a launch failed

    def write(self, text: str) -> int:
        lines, _, self._partial_line = (self._partial_line + text).rpartition("\n")
        if lines:
            self._logger.error("%s", lines)
        return len(text)

    def fileno(self) -> int:
        return 2


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    return getattr(record, "fields", {})
