"""Ranks live and end together."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Final

from headrace.core.errors import LaunchError

logger = logging.getLogger(__name__)

Stop = Callable[[str], None]  # ends this rank's process, giving the cause; any thread may call it

_GRACE: Final = 1.0  # seconds for the true cause of a symptom to arrive


class RankLost(BaseException):
    """The ranks are no longer in step. This is no `Exception`, so that it stops the engine."""


class FailureMonitor:
    """The first failure blows it. That ends the process, because nothing else frees a thread from a collective."""

    def __init__(self, rank: int, stop: Stop) -> None:
        self.cause = ""
        self._rank = rank
        self._stop = stop
        self._lock = threading.Lock()
        self._blown = threading.Event()
        self._farewells: list[Callable[[str], None]] = []

    def on_blow(self, farewell: Callable[[str], None]) -> None:
        self._farewells.append(farewell)

    def blow(self, cause: str) -> RankLost:
        with self._lock:
            if not self.cause:
                self.cause = cause
                self._blown.set()
                try:
                    for farewell in reversed(self._farewells):
                        farewell(cause)
                finally:
                    self._stop(cause)
        return RankLost(self.cause)

    def blow_soon(self, symptom: str) -> RankLost:
        self._blown.wait(_GRACE)
        return self.blow(symptom)

    @contextmanager
    def guard(self) -> Iterator[None]:
        """For work that all ranks do together. If it fails on one, the others would wait for ever."""
        try:
            yield
        except RankLost:
            raise
        except LaunchError as error:
            raise self.blow(f"rank {self._rank}: {error}") from error
        except BaseException as error:
            logger.exception("Rank %d failed", self._rank)
            raise self.blow(f"rank {self._rank} failed: {error!r}") from error
