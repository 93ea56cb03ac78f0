"""Rate-limits the warnings that clients can trigger, so that they cannot flood the log."""

import logging
import time
from collections import Counter
from typing import Final

_QUIET_SECONDS: Final = 10


class ThrottledLog:
    """Logs each message template at most once in ten seconds, and then says how many repeats were skipped."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._quiet_until: dict[str, float] = {}
        self._skipped: Counter[str] = Counter()

    def warning(self, template: str, *values: object) -> None:
        now = time.monotonic()
        if now < self._quiet_until.get(template, now):
            self._skipped[template] += 1
            return
        self._quiet_until[template] = now + _QUIET_SECONDS
        skipped = self._skipped.pop(template, 0)
        self._logger.warning(template + (f" ({skipped} more since the last such line)" if skipped else ""), *values)
