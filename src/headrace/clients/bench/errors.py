"""What can go wrong in a benchmark."""

from headrace.core.errors import HeadraceError


class BenchmarkError(HeadraceError):
    """The run cannot give figures that mean anything."""


class RefusedError(BenchmarkError):
    """The server was reached, and answered with an error."""
