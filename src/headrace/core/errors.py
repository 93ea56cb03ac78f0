"""Errors whose message is written for the user."""

from collections.abc import Mapping
from typing import NamedTuple


class HeadraceError(Exception):
    """Base of every error that Headrace raises on purpose."""


class LaunchError(HeadraceError):
    """The server cannot start. The message is one line that names the cause."""


class Field(NamedTuple):
    """The name of a request field, as one part of an error's message.

    The service calls each field by its name in `/generate`. An API that has another name for the field puts that name
    in with `InvalidRequestError.with_field_names`.
    """

    name: str


MessageParts = tuple[str | Field, ...]


class RequestError(HeadraceError):
    """One API call failed, and `status` is the HTTP status that says how.

    A message that mentions request fields is given as a tuple of strings and `Field`s, so that each API can put in its
    own field names. `field` names the request field at fault, and defaults to the first field that the message
    mentions.
    """

    def __init__(self, message: str | MessageParts, status: int, field: str | None = None) -> None:
        self.parts = (message,) if isinstance(message, str) else message
        self.message = "".join(part if isinstance(part, str) else f"`{part.name}`" for part in self.parts)
        self.status = status
        self.field = field or next((part.name for part in self.parts if isinstance(part, Field)), None)
        super().__init__(self.message)


class InvalidRequestError(RequestError, ValueError):
    """The caller's input is wrong. The message names `field`."""

    def __init__(self, message: str | MessageParts, field: str | None = None) -> None:
        super().__init__(message, 400, field)

    def with_field_names(self, names: Mapping[str, str]) -> "InvalidRequestError":
        """Returns the error in an API's own terms. `names` maps `/generate`'s field names to that API's."""
        parts = (part if isinstance(part, str) else Field(names.get(part.name, part.name)) for part in self.parts)
        return InvalidRequestError(tuple(parts), self.field and names.get(self.field, self.field))


class ConstraintError(InvalidRequestError):
    """The grammar compiled, but the answer reached a state from which no token can continue it."""


class SchemaViolationError(ConstraintError):
    """The model finished a JSON value that breaks a keyword of its schema, one that the grammar could not enforce."""
