"""What every route does around its handler: count, check the caller, read the body, notice a disconnect."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from http import HTTPMethod

from msgspec import Struct
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.api.access import Access
from headrace.api.body_budget import PARSED_BYTES_PER_BYTE, BodyBudget
from headrace.api.http.encodings import ACCEPTED
from headrace.api.http.gate import Gate
from headrace.api.http.http_request import HttpRequest
from headrace.api.http.json_responses import Json, reply_bytes
from headrace.core.errors import RequestError
from headrace.service.protocol.parsing import MalformedRequestError
from headrace.service.protocol.trace_headers import note_headers
from headrace.service.service import Service

logger = logging.getLogger(__name__)


class Operation(Struct, frozen=True):
    paths: tuple[str, ...]
    methods: tuple[str, ...]
    handler: Callable[[HttpRequest], Awaitable[ASGIApp]]
    error_body: Callable[[RequestError], object]
    access: Access = Access.CLIENT
    reads_body: bool = False  # the handler does, and then runs to its end even if the client leaves

    @property
    def changes_state(self) -> bool:
        """A route that takes POST does the same for a GET, where it takes one for SGLang's sake."""
        return bool(self.paths) and "POST" in self.methods


class Endpoint:
    """One path's ASGI application. Metrics name it by `label`, so no client can add a series."""

    def __init__(self, label: str, operation: Operation, service: Service, gate: Gate, budget: BodyBudget) -> None:
        self._label = label
        self._operation = operation
        self._service = service
        self._gate = gate
        self._budget = budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stats = self._service.stats
        labels = (self._label, scope["method"] if scope["method"] in HTTPMethod.__members__ else "other")
        stats.http_requests[labels] += 1

        def counting_send(message: Message) -> Awaitable[None]:
            if "status" in message:
                stats.http_responses[*labels, str(message["status"])] += 1
            return send(message)

        request = Request(scope, receive)
        note_headers(request.headers)
        try:
            self._admit(request)
            with self._budget.share() as share:
                await self._serve(HttpRequest(self._service, request, share), counting_send)
        except RequestError as error:
            refusal = self._error(error)
        except ClientDisconnect:
            return
        else:
            return
        await refusal(scope, receive, counting_send)  # By now the error has let go of the part of the body that came.

    async def _serve(self, incoming: HttpRequest, send: Send) -> None:
        if self._operation.reads_body:
            await self._respond(incoming, send)
            return
        await incoming.receive()
        with self._service.budget.hold(0) as reservation:
            # Probes, reports and an operator's calls, such as an abort, pass however full the server is.
            if incoming.size and self._operation.access is Access.CLIENT:
                reservation.reserve(PARSED_BYTES_PER_BYTE * incoming.size)
            await _until_disconnect(self._respond(incoming, send), incoming.request.receive)

    def _admit(self, request: Request) -> None:
        access = Access.PUBLIC if request.method == "OPTIONS" else self._operation.access
        self._gate.check(access, request.method, request.headers, self._operation.changes_state)
        if request.method not in self._operation.methods:
            raise RequestError(f"This route takes {' or '.join(self._operation.methods)}.", 405)

    async def _respond(self, incoming: HttpRequest, send: Send) -> None:
        try:
            response = await self._operation.handler(incoming)
        except RequestError as error:
            response = self._error(error)
        except ClientDisconnect:
            return
        except RecursionError:  # nesting that only just parsed
            response = self._error(MalformedRequestError("The request body is nested too deeply."))
        except Exception:
            logger.exception("%s failed", self._label)
            response = self._error(RequestError("The server failed to handle this request; see its log.", 500))
        with self._service.budget.hold(reply_bytes(response)):
            await response(incoming.request.scope, incoming.request.receive, send)

    def _error(self, error: RequestError) -> Response:
        headers = {
            401: {"www-authenticate": "Bearer"},
            405: {"allow": ", ".join(self._operation.methods)},
            408: {"connection": "close"},
            415: {"accept-encoding": ACCEPTED},
            503: {"retry-after": "1"},
        }
        if self._service.unready:  # a retry on this connection would come here again, and not to a server that is ready
            headers[503]["connection"] = "close"
        return Json(self._operation.error_body(error), error.status, headers.get(error.status))


async def _until_disconnect(work: Awaitable[None], receive: Receive) -> None:
    """Cancel `work` if the client leaves. With the body read, a disconnect is all that `receive` can bring."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
        unfinished = working.cancel()
    if not unfinished:
        working.result()
