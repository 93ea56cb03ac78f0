"""The errors of `headrace bench`."""

from headrace.core.errors import HeadraceError


class BenchmarkError(HeadraceError):
    """The run cannot produce meaningful measurements."""


class RefusedError(BenchmarkError):
    """The server was reached, and answered with an error."""
