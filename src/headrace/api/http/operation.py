"""How a module declares its routes: paths, methods, access level, error format and OpenAPI contract."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Annotated, Any, Final

from msgspec import Meta, Struct
from starlette.types import ASGIApp

from headrace.api.access import Access
from headrace.api.http.http_request import HttpRequest
from headrace.core.errors import RequestError

Handler = Callable[[HttpRequest], Awaitable[ASGIApp]]
# Turns an error into a response body. `/openapi.json` uses the function's return annotation as the schema of the
# route's errors.
ErrorFormatter = Callable[[RequestError], object]
Content = Mapping[str, object]  # the Python type of a body, by media type

GET: Final = ("GET", "HEAD")
POST: Final = ("POST",)
POST_OR_PUT: Final = ("POST", "PUT")
GET_OR_POST: Final = ("GET", "POST")

JSON: Final = "application/json"
TEXT: Final[Content] = {"text/plain": str}
JSON_OBJECT: Final[Content] = {JSON: dict[str, Any]}
JSON_OBJECTS: Final[Content] = {JSON: list[dict[str, Any]]}


class Contract(Struct, frozen=True):
    """What a route reads and writes. Only `/openapi.json` uses it, and tests check that the handler agrees."""

    summary: str
    body: type[Struct] | None = None
    reply: Content = {}
    events: object = None  # the type of each server-sent event's data, if the route can stream
    body_optional: bool = False
    accepts_file: bool = False  # whether the body may be a file in place of JSON
    query: Mapping[str, object] = {}  # the type of each query parameter
    errors: Mapping[int, Content] = {}  # the error replies that are not in the route's error format, by status


class Operation(Struct, frozen=True, eq=False):
    """One HTTP route: a handler, with the paths and methods that lead to it. The name is OpenAPI's."""

    paths: tuple[str, ...]
    methods: tuple[str, ...]
    handler: Handler
    error_body: ErrorFormatter
    contract: Contract
    access: Access = Access.CLIENT
    # Whether the handler receives the body itself. Such a handler is not cancelled if the client disconnects.
    handler_reads_body: bool = False

    @property
    def changes_state(self) -> bool:
        """Whether calling the route may change the server's state, which is assumed of every route that takes POST.

        Some of these routes, such as `/flush_cache`, also take GET for SGLang's clients, with the same effect.
        """
        return bool(self.paths) and "POST" in self.methods


class Routes:
    """The operations of one module, which share an error format and a default access level."""

    def __init__(self, error_body: ErrorFormatter, access: Access = Access.CLIENT) -> None:
        self.operations: list[Operation] = []
        self._error_body = error_body
        self._access = access

    def add(
        self,
        methods: tuple[str, ...],
        *paths: str,
        contract: Contract,
        access: Access | None = None,
        error_body: ErrorFormatter | None = None,
        handler_reads_body: bool = False,
    ) -> Callable[[Handler], Handler]:
        """Returns a decorator that registers a handler."""

        def register(handler: Handler) -> Handler:
            formatter, level = error_body or self._error_body, access or self._access
            self.operations.append(Operation(paths, methods, handler, formatter, contract, level, handler_reads_body))
            return handler

        return register


def described(python_type: object, description: str) -> object:
    """Returns the type with a description for its schema."""
    return Annotated[python_type, Meta(description=description)]
