"""What can go wrong in a batch."""

from collections.abc import Iterator
from contextlib import contextmanager

from headrace.core.errors import HeadraceError


class BatchError(HeadraceError):
    """The run cannot go on."""


class LineError(HeadraceError):
    """A line is no request. That is its result, and the run goes on."""

    def __init__(self, code: str, cause: str, custom_id: str | None = None) -> None:
        super().__init__(cause)
        self.code = code
        self.custom_id = custom_id


@contextmanager
def explained(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BatchError(f"Cannot {action}: {error.strerror}.") from None
