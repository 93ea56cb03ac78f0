"""The errors of `headrace batch`."""

from collections.abc import Iterator
from contextlib import contextmanager

from headrace.core.errors import HeadraceError


class BatchError(HeadraceError):
    """The whole run must stop."""


class LineError(HeadraceError):
    """An input line is not a valid request. The error becomes that line's result, and the run continues."""

    def __init__(self, code: str, cause: str, custom_id: str | None = None) -> None:
        super().__init__(cause)
        self.code = code
        self.custom_id = custom_id


@contextmanager
def os_errors_as_batch_error(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BatchError(f"Cannot {action}: {error.strerror}.") from None
