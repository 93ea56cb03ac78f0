"""Keeps as many requests in flight as the server accepts, and retries those that fail."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterator
from typing import Final

from headrace.clients.batch.attempt import CompletedLine, FailedAttempt, FailureScope
from headrace.clients.batch.errors import BatchError
from headrace.clients.batch.report import ProgressReport
from headrace.clients.batch.request import BatchRequest

# The limit on request bodies that are in flight or awaiting a retry. The last body admitted may exceed it.
MAX_HELD_BYTES: Final = 64 << 20
_MAX_TRIES: Final = 3  # the limit for a line that may itself be what makes the server fail
_MIN_BACKOFF_SECONDS: Final = 0.1
_MAX_BACKOFF_SECONDS: Final = 5.0
_RAISE_LIMIT_AFTER_SECONDS: Final = 1.0

_Attempt = asyncio.Future[CompletedLine | FailedAttempt]


class RequestPool:
    """Sends requests under an adaptive concurrency limit.

    Each failed attempt lowers the limit to the number of requests still in flight, but not below one. Each result
    raises the limit by one, up to `concurrency`. A server whose queue is full therefore gets new requests only as fast
    as it finishes old ones, and a server that is down sees one request at a time.
    """

    def __init__(
        self,
        send: Callable[[BatchRequest], Awaitable[CompletedLine | FailedAttempt]],
        save: Callable[[CompletedLine], None],
        report: ProgressReport,
        concurrency: int,
        retry_timeout: float,
    ) -> None:
        self._send = send
        self._save = save
        self._report = report
        self._concurrency = self._limit = concurrency
        self._retry_timeout = retry_timeout
        self._in_flight: dict[_Attempt, BatchRequest] = {}
        self._finished: asyncio.Queue[_Attempt] = asyncio.Queue()
        self._retries: deque[BatchRequest] = deque()
        self._held_bytes = 0
        self._failure_counts: Counter[int] = Counter()
        self._last_failure: FailedAttempt | None = None  # the latest failure, if nothing has succeeded since
        self._failing_since = 0.0
        self._backoff = _MIN_BACKOFF_SECONDS

    async def run(self, work: Iterator[BatchRequest | CompletedLine]) -> None:
        """Sends every request in `work`. A `CompletedLine` in `work` needs no server, and is saved directly."""
        try:
            while await self._fill(work):
                await self._wait_for_one()
                if self._last_failure and not self._in_flight:
                    await self._back_off(self._last_failure)
        finally:
            for attempt in self._in_flight:
                attempt.cancel()
            await asyncio.gather(*self._in_flight, return_exceptions=True)

    async def _fill(self, work: Iterator[BatchRequest | CompletedLine]) -> bool:
        """Starts requests up to the limit, and returns whether any is in flight.

        New lines go before retries, so that a few lines which always fail delay no others.
        """
        while len(self._in_flight) < self._limit and not (self._in_flight and self._retry_timed_out()):
            held = len(self._in_flight) + len(self._retries)
            has_room = held < self._concurrency and self._held_bytes < MAX_HELD_BYTES
            request = await self._next_request(work) if has_room else None
            if request is None and not self._retries:
                break
            request = request or self._retries.popleft()
            attempt = asyncio.ensure_future(self._send(request))
            attempt.add_done_callback(self._finished.put_nowait)
            self._in_flight[attempt] = request
        return bool(self._in_flight)

    async def _next_request(self, work: Iterator[BatchRequest | CompletedLine]) -> BatchRequest | None:
        for item in work:
            if isinstance(item, BatchRequest):
                self._held_bytes += len(item.body)
                return item
            self._save(item)
            await asyncio.sleep(0)  # lets Ctrl-C end a long run of bad lines
        return None

    async def _wait_for_one(self) -> None:
        try:
            async with asyncio.timeout(_RAISE_LIMIT_AFTER_SECONDS):
                attempt = await self._finished.get()
        except TimeoutError:
            # The limit also rises with time, or a few slow requests would keep it low long after a failure.
            self._raise_limit()
        else:
            self._handle_outcome(self._in_flight.pop(attempt), attempt.result())

    def _handle_outcome(self, request: BatchRequest, outcome: CompletedLine | FailedAttempt) -> None:
        if isinstance(outcome, CompletedLine):
            self._save(outcome)
            self._release(request)
            self._raise_limit()
            self._last_failure, self._backoff = None, _MIN_BACKOFF_SECONDS
            return
        if outcome.scope is FailureScope.RUN:
            raise BatchError(outcome.cause)
        if self._last_failure is None:
            self._failing_since = time.monotonic()
        self._last_failure, self._limit = outcome, max(1, len(self._in_flight))
        if outcome.scope is FailureScope.UNCLEAR:
            self._failure_counts[request.number] += 1
        if self._failure_counts[request.number] < _MAX_TRIES:
            self._retries.append(request)
        else:
            self._report.skipped(request.number, outcome.cause)
            self._release(request)

    async def _back_off(self, failure: FailedAttempt) -> None:
        if self._retry_timed_out():
            raise BatchError(f"Nothing was answered for {self._retry_timeout:g} s. {failure.cause}")
        self._report.waiting(failure.cause)
        await asyncio.sleep(min(self._backoff, self._retry_timeout))
        self._backoff = min(2 * self._backoff, _MAX_BACKOFF_SECONDS)

    def _retry_timed_out(self) -> bool:
        return self._last_failure is not None and time.monotonic() - self._failing_since >= self._retry_timeout

    def _raise_limit(self) -> None:
        self._limit = min(self._limit + 1, self._concurrency)

    def _release(self, request: BatchRequest) -> None:
        self._held_bytes -= len(request.body)
        self._failure_counts.pop(request.number, None)
