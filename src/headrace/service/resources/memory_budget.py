"""The budget of `--max-request-memory`: the host memory of accepted API calls, their inputs and their unread output."""

from collections.abc import Callable
from typing import Final, Self

from headrace.core.errors import RequestError

# Estimates, measured on CPython 3.11.
SAMPLE_BYTES: Final = 2048  # a sample's state in the service and in the scheduler
TOKEN_BYTES: Final = 40  # an int in a list
LOGPROB_ROW_BYTES: Final = 200
LOGPROB_ENTRY_BYTES: Final = 12  # one top logprob, or the logprob of one requested token

_LARGE_BYTES: Final = 1 << 20
_HOST_MEMORY_DIVISOR: Final = 8  # the default limit is this fraction of the host's memory: 1/8
_MIN_DEFAULT_BYTES: Final = 512 << 20


def default_limit(host_memory: int) -> int:
    return max(host_memory // _HOST_MEMORY_DIVISOR, _MIN_DEFAULT_BYTES)


class MemoryBudget:
    """The total that all reservations share. Use it only on the service's event loop."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0

    def reserve(self, nbytes: int) -> "Reservation":
        """Reserves memory for new work, or raises a 503 if it does not fit."""
        reservation = Reservation(self)
        reservation.reserve(nbytes)
        return reservation

    def hold(self, nbytes: int) -> "Reservation":
        """Counts memory that is in use already, such as a finished reply. Never raises."""
        reservation = Reservation(self)
        reservation.hold(nbytes)
        return reservation


class Reservation:
    """One API call's share of the budget.

    However large a reservation grows, at most a third of the limit is charged for it. Any valid call therefore fits on
    an idle server, and leaves room for other calls.
    """

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self._nbytes = 0
        self._charged_bytes = 0
        self.on_release: Callable[[], object] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def reserve(self, nbytes: int) -> None:
        """Grows the reservation, or raises a 503. The last eighth of the budget is kept for small calls."""
        budget, total = self._budget, self._nbytes + nbytes
        room = budget.limit if total < _LARGE_BYTES else budget.limit * 7 // 8
        if budget.used - self._charged_bytes + min(total, budget.limit // 3) > room:
            raise RequestError(full_message(budget.limit), 503)
        self.hold(nbytes)

    def hold(self, nbytes: int) -> None:
        """Grows the reservation by memory that is already in use, even if that exceeds the budget."""
        self._nbytes += nbytes
        charged = min(self._nbytes, self._budget.limit // 3)
        self._budget.used += charged - self._charged_bytes
        self._charged_bytes = charged

    def release(self) -> None:
        self.hold(-self._nbytes)
        if on_release := self.on_release:
            self.on_release = None
            on_release()


def full_message(limit: int) -> str:
    return f"Queued requests and unread replies hold the {limit} bytes of --max-request-memory. Try again shortly."
