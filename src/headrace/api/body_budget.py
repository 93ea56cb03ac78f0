"""One memory budget for all HTTP and gRPC request bodies that are arriving or waiting to be parsed."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Final, NoReturn, Self

from headrace.api.throttled_log import ThrottledLog
from headrace.core.errors import RequestError

MAX_UNPARSED_BYTES: Final = 256 << 20
SMALL_BODY_BYTES: Final = 256 << 10
# This extra room is only for small bodies, so that large uploads can never shut out ordinary requests.
SMALL_BODY_RESERVE: Final = 64 << 20
WAIT_SECONDS: Final = 2.0
# The service has a separate budget, `MemoryBudget`, for the requests that it is working on. Once a body has arrived,
# that budget is charged this many bytes for each byte of the body, as an estimate of the parsed request's size.
PARSED_BYTES_PER_BYTE: Final = 4

_MAX_WAITERS: Final = 512  # Each waiting request holds up to 320 KiB in its connection's buffer.
_POLL_SECONDS: Final = 0.05


class BodyBudget:
    """Limits the total size of the request bodies that are not yet parsed.

    When a body does not fit, the budget first evicts uploads that have stalled. If that is not enough, the body waits
    briefly, so that a burst is served in turn. After `WAIT_SECONDS` it is refused with a 503.
    """

    def __init__(self) -> None:
        self._used = 0
        self._waiters = 0
        # For each upload that is waiting for more bytes: the time from which it counts as stalled, and the function
        # that interrupts it.
        self._arriving: dict[BodyReservation, tuple[float, Callable[[], object]]] = {}
        self._next_search_at = 0.0
        self._log = ThrottledLog(logging.getLogger(__name__))

    def reservation(self) -> "BodyReservation":
        return BodyReservation(self)

    async def _make_room(self, extra: int, body_size: int) -> None:
        """Waits until `extra` more bytes fit, for a body that will then have `body_size` bytes, or raises a 503."""
        give_up_at = time.monotonic() + WAIT_SECONDS
        while not self._fits(extra, body_size) and not self._evict_for(extra, body_size):
            if time.monotonic() >= give_up_at or self._waiters >= _MAX_WAITERS:
                self._reject()
            self._waiters += 1
            try:
                await asyncio.sleep(_POLL_SECONDS)
            finally:
                self._waiters -= 1

    def _fits(self, extra: int, body_size: int) -> bool:
        reserve = SMALL_BODY_RESERVE if body_size <= SMALL_BODY_BYTES else 0
        return self._used + extra <= MAX_UNPARSED_BYTES + reserve

    def _evict_for(self, extra: int, body_size: int) -> bool:
        """Evicts stalled uploads until `extra` more bytes fit, and returns whether they do."""
        now = time.monotonic()
        # After a search that freed too little, skip searching for a moment. Hundreds of waiting requests would
        # otherwise each repeat the same search.
        if now < self._next_search_at:
            return False
        for reservation, (stalls_at, interrupt) in list(self._arriving.items()):
            if stalls_at <= now and reservation.size:
                self._log.warning("Dropped a stalled upload, because other requests needed its memory")
                reservation.release()
                interrupt()
                if self._fits(extra, body_size):
                    return True
        self._next_search_at = now + _POLL_SECONDS
        return False

    def _reject(self) -> NoReturn:
        self._log.warning("Refused a request, because other request bodies already take %d MiB", self._used >> 20)
        raise RequestError("The server has no memory to spare for another request body. Try again shortly.", 503)


class BodyReservation:
    """One request's part of the budget. Leaving the `with` block releases it."""

    def __init__(self, budget: BodyBudget) -> None:
        self.size = 0
        self._budget = budget

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    async def grow_to(self, size: int) -> None:
        """Grows the reservation to `size` bytes, waiting briefly for room. Raises a 503 if no room appears."""
        if size > self.size:
            await self._budget._make_room(size - self.size, size)
            self._resize(size)

    def mark_arriving(self, stalls_at: float, interrupt: Callable[[], object]) -> None:
        """Records that the upload is waiting for more bytes from its client.

        From the monotonic time `stalls_at` on, the budget may evict the upload to make room for another request. It
        then releases this reservation and calls `interrupt`, which must make the upload fail.
        """
        self._budget._arriving[self] = (stalls_at, interrupt)

    def mark_arrived(self) -> None:
        self._budget._arriving.pop(self, None)

    def release(self) -> None:
        self.mark_arrived()
        self._resize(0)

    def _resize(self, size: int) -> None:
        self._budget._used += size - self.size
        self.size = size
