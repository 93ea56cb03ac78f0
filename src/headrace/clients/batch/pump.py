"""Keeps as many requests in flight as the server takes, and sends again those that it did not answer."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterator
from typing import Final

from headrace.clients.batch.attempt import Answered, Blame, Setback
from headrace.clients.batch.errors import BatchError
from headrace.clients.batch.report import Report
from headrace.clients.batch.request import Request

MAX_HELD_BYTES: Final = 64 << 20  # of bodies in flight or due again; the one that passes it is the last
_TRIES: Final = 3  # for a line that may itself be what makes the server fail
_FIRST_PAUSE_SECONDS: Final = 0.1
_LONGEST_PAUSE_SECONDS: Final = 5.0
_QUIET_SECONDS: Final = 1.0

_Attempt = asyncio.Future[Answered | Setback]


class Pump:
    """The window narrows to what is still in flight at each setback, and widens by one with each answer.

    So a full queue is fed as fast as it empties, and a server that is away sees one request at a time.
    """

    def __init__(
        self,
        send: Callable[[Request], Awaitable[Answered | Setback]],
        keep: Callable[[Answered], None],
        report: Report,
        concurrency: int,
        patience: float,
    ) -> None:
        self._send = send
        self._keep = keep
        self._report = report
        self._concurrency = self._window = concurrency
        self._patience = patience
        self._in_flight: dict[_Attempt, Request] = {}
        self._ended: asyncio.Queue[_Attempt] = asyncio.Queue()
        self._due_again: deque[Request] = deque()
        self._held_bytes = 0
        self._strikes: Counter[int] = Counter()
        self._trouble: Setback | None = None  # the latest, if nothing has been answered since
        self._troubled_since = 0.0
        self._pause = _FIRST_PAUSE_SECONDS

    async def run(self, work: Iterator[Request | Answered]) -> None:
        """`work` gives an `Answered` for a line that needs no server."""
        try:
            while await self._fill(work):
                await self._settle_one()
                if self._trouble and not self._in_flight:
                    await self._wait_out(self._trouble)
        finally:
            for attempt in self._in_flight:
                attempt.cancel()
            await asyncio.gather(*self._in_flight, return_exceptions=True)

    async def _fill(self, work: Iterator[Request | Answered]) -> bool:
        """Whether anything is in flight. New lines go first, so that a few which always fail hold up no others."""
        while len(self._in_flight) < self._window and not (self._in_flight and self._out_of_patience()):
            held = len(self._in_flight) + len(self._due_again)
            has_room = held < self._concurrency and self._held_bytes < MAX_HELD_BYTES
            request = await self._next_request(work) if has_room else None
            if request is None and not self._due_again:
                break
            request = request or self._due_again.popleft()
            attempt = asyncio.ensure_future(self._send(request))
            attempt.add_done_callback(self._ended.put_nowait)
            self._in_flight[attempt] = request
        return bool(self._in_flight)

    async def _next_request(self, work: Iterator[Request | Answered]) -> Request | None:
        for item in work:
            if isinstance(item, Request):
                self._held_bytes += len(item.body)
                return item
            self._keep(item)
            await asyncio.sleep(0)  # lets Ctrl-C end a long run of bad lines
        return None

    async def _settle_one(self) -> None:
        try:
            async with asyncio.timeout(_QUIET_SECONDS):
                attempt = await self._ended.get()
        except TimeoutError:
            self._widen()  # long answers must not keep it narrow
        else:
            self._settle(self._in_flight.pop(attempt), attempt.result())

    def _settle(self, request: Request, outcome: Answered | Setback) -> None:
        if isinstance(outcome, Answered):
            self._keep(outcome)
            self._let_go(request)
            self._widen()
            self._trouble, self._pause = None, _FIRST_PAUSE_SECONDS
            return
        if outcome.blame is Blame.RUN:
            raise BatchError(outcome.cause)
        if self._trouble is None:
            self._troubled_since = time.monotonic()
        self._trouble, self._window = outcome, max(1, len(self._in_flight))
        self._strikes[request.number] += outcome.blame is Blame.UNCLEAR
        if self._strikes[request.number] < _TRIES:
            self._due_again.append(request)
        else:
            self._report.set_aside(request.number, outcome.cause)
            self._let_go(request)

    async def _wait_out(self, trouble: Setback) -> None:
        if self._out_of_patience():
            raise BatchError(f"Nothing was answered for {self._patience:g} s. {trouble.cause}")
        self._report.waiting(trouble.cause)
        await asyncio.sleep(min(self._pause, self._patience))
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)

    def _out_of_patience(self) -> bool:
        return self._trouble is not None and time.monotonic() - self._troubled_since >= self._patience

    def _widen(self) -> None:
        self._window = min(self._window + 1, self._concurrency)

    def _let_go(self, request: Request) -> None:
        self._held_bytes -= len(request.body)
        self._strikes.pop(request.number, None)
