"""Stops every rank as soon as one of them fails."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Final

from headrace.core.errors import LaunchError

logger = logging.getLogger(__name__)

Stop = Callable[[str], None]  # ends this rank's process, giving the cause; any thread may call it

# How long `fail_after_grace` waits for another thread to report the root cause of a failure.
_GRACE_SECONDS: Final = 1.0


class RankLost(BaseException):
    """The ranks are out of sync. This is not an `Exception`, so it stops the engine instead of failing one step."""


class FailureMonitor:
    """Ends this rank's process at the first failure, because nothing else frees a thread stuck in a collective."""

    def __init__(self, rank: int, stop: Stop) -> None:
        self.cause = ""
        self._rank = rank
        self._stop = stop
        self._lock = threading.Lock()
        self._failed = threading.Event()
        self._callbacks: list[Callable[[str], None]] = []

    def on_failure(self, callback: Callable[[str], None]) -> None:
        self._callbacks.append(callback)

    def fail(self, cause: str) -> RankLost:
        """Runs the callbacks and stops the process, on the first call only.

        Returns the error for the caller to raise.
        """
        with self._lock:
            if not self.cause:
                self.cause = cause
                self._failed.set()
                try:
                    for callback in reversed(self._callbacks):
                        callback(cause)
                finally:
                    self._stop(cause)
        return RankLost(self.cause)

    def fail_after_grace(self, symptom: str) -> RankLost:
        """Like `fail`, but first waits briefly for another thread to report the root cause of `symptom`."""
        self._failed.wait(_GRACE_SECONDS)
        return self.fail(symptom)

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Wraps work that all ranks do together. A failure stops them all, since the others would wait forever."""
        try:
            yield
        except RankLost:
            raise
        except LaunchError as error:
            raise self.fail(f"rank {self._rank}: {error}") from error
        except BaseException as error:
            logger.exception("Rank %d failed", self._rank)
            raise self.fail(f"rank {self._rank} failed: {error!r}") from error
