"""Enforces the limits over all HTTP connections: their number, their deadlines and the bytes that they buffer."""

import asyncio
import logging
import time
from typing import Final, Protocol

from headrace.api.throttled_log import ThrottledLog

MAX_BUFFERED_BYTES: Final = 256 << 20  # the total size of unfinished headers, pipelined requests and unsent replies

_SPARE_CONNECTIONS: Final = 32  # Ordinary requests never take these, so a health probe can always connect.
_SWEEP_SECONDS: Final = 1.0


class Connection(Protocol):
    closes_at: float | None  # the deadline, on the monotonic clock

    def buffered_bytes(self) -> int: ...

    def time_out(self) -> None: ...

    def shutdown(self) -> None:
        """Closes the connection if it is idle, and otherwise after its last reply."""

    def drop(self) -> None:
        """Closes the connection at once, and aborts its requests."""


class ConnectionTracker:
    """Knows every open connection, and which connections are waiting for their client to send something.

    When a new connection exceeds the limit, the connection whose client has been silent longest is closed. Once a
    second, `watch` sweeps over the connections. It closes those that have passed their deadline. If all buffers
    together exceed `MAX_BUFFERED_BYTES`, it also closes stalled connections with large buffers.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.log = ThrottledLog(logging.getLogger(__name__))
        self._buffered: dict[Connection, int] = {}  # every connection, with its buffered bytes at the last sweep
        # The connections that wait for their client, the longest silent first.
        self._waiting: dict[Connection, None] = {}

    @property
    def connections(self) -> list[Connection]:
        return list(self._buffered)

    @property
    def full(self) -> bool:
        """Whether every connection but the spare ones is busy with a request."""
        return len(self._buffered) - len(self._waiting) >= self.limit - _SPARE_CONNECTIONS

    def add(self, connection: Connection) -> None:
        self._buffered[connection] = 0
        self._waiting[connection] = None
        if len(self._buffered) > self.limit:
            self.log.warning(
                "Closed the longest silent connection, because all %d are in use. A higher `ulimit -n` allows more",
                self.limit,
            )
            self._drop(next(iter(self._waiting)))

    def update(self, connection: Connection, waits_for_client: bool) -> None:
        """Records activity on a connection. If it waits for its client, it moves to the end of the eviction order."""
        self._waiting.pop(connection, None)
        if waits_for_client and connection in self._buffered:
            self._waiting[connection] = None

    def remove(self, connection: Connection) -> None:
        self._buffered.pop(connection, None)
        self._waiting.pop(connection, None)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            now = time.monotonic()
            for connection in [each for each in self._waiting if each.closes_at is not None and each.closes_at <= now]:
                connection.time_out()
            self._shed_buffers()

    def _shed_buffers(self) -> None:
        """Drops the connections with the largest buffers until the total is within the budget.

        A connection whose buffer shrank since the last sweep is making progress, so it is spared.
        """
        before, self._buffered = self._buffered, {each: each.buffered_bytes() for each in self._buffered}
        excess = sum(self._buffered.values()) - MAX_BUFFERED_BYTES
        if excess <= 0:
            return
        stuck = [connection for connection, size in self._buffered.items() if 0 < before[connection] <= size]
        for connection in sorted(stuck, key=self._buffered.__getitem__, reverse=True):
            self.log.warning("Closed a stalled connection, because buffers take over %d MiB", MAX_BUFFERED_BYTES >> 20)
            excess -= self._buffered[connection]
            self._drop(connection)
            if excess <= 0:
                return

    def _drop(self, connection: Connection) -> None:
        self.remove(connection)
        connection.drop()
