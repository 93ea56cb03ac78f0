"""Errors whose message is written for the user."""


class HeadraceError(Exception):
    """Base of every error that Headrace raises on purpose."""


class LaunchError(HeadraceError):
    """The server cannot start. The message is one line that names the cause."""


class RequestError(HeadraceError):
    """One call failed, and `status` is the HTTP status that says how."""

    def __init__(self, message: str, status: int, field: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.field = field


class InvalidRequestError(RequestError, ValueError):
    """The caller's input is wrong. The message names `field`."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message, 400, field)


class ConstraintError(InvalidRequestError):
    """The grammar compiled, but the answer reached a state from which no token can continue it."""
