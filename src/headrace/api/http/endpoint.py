"""Wraps every HTTP handler: counts the request, checks access, reads the body and cancels on a disconnect."""

import asyncio
import logging
from collections.abc import Awaitable
from http import HTTPMethod

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from headrace.api.access import Access
from headrace.api.body_budget import PARSED_BYTES_PER_BYTE, BodyBudget
from headrace.api.http.access_control import AccessControl
from headrace.api.http.body.encodings import ACCEPTED
from headrace.api.http.http_request import HttpRequest
from headrace.api.http.operation import Operation
from headrace.api.http.reply.json_responses import JsonResponse, reply_bytes
from headrace.core.errors import RequestError
from headrace.service.protocol.parsing import MalformedRequestError
from headrace.service.protocol.trace_headers import note_headers
from headrace.service.service import Service

logger = logging.getLogger(__name__)


class Endpoint:
    """The ASGI application of one path.

    It checks access, receives the body, runs the route's handler and sends the response that the handler returns. If
    the client disconnects, the handler is cancelled, which aborts whatever it had submitted to the engine. Errors are
    written in the route's own format.

    Two memory budgets apply. `BodyBudget` covers a body until it is parsed, and the service's `MemoryBudget` covers the
    request from its arrival until the reply has been sent.

    Metrics name the route by the fixed `label` instead of the requested URL, so a client cannot create new time series.
    """

    def __init__(
        self, label: str, operation: Operation, service: Service, access_control: AccessControl, budget: BodyBudget
    ) -> None:
        self._label = label
        self._operation = operation
        self._service = service
        self._access_control = access_control
        self._body_budget = budget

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
            self._check_access(request)
            with self._body_budget.reservation() as body_reservation:
                await self._serve(HttpRequest(self._service, request, body_reservation), counting_send)
        except RequestError as error:
            rejection = self._error(error)
        except ClientDisconnect:
            return
        else:
            return
        # The rejection is sent outside the `except` block. Inside it, the exception's traceback would keep the partly
        # received body in memory for as long as the client took to read.
        await rejection(scope, receive, counting_send)

    async def _serve(self, raw_request: HttpRequest, send: Send) -> None:
        if self._operation.handler_reads_body:
            await self._respond(raw_request, send)
            return
        await raw_request.receive()
        with self._service.budget.hold(0) as reservation:
            # Only requests with a body to `Access.CLIENT` routes are charged. Health probes, reports and aborts
            # therefore get through even when the budget is used up.
            if raw_request.size and self._operation.access is Access.CLIENT:
                reservation.reserve(PARSED_BYTES_PER_BYTE * raw_request.size)
            await _cancel_on_disconnect(self._respond(raw_request, send), raw_request.starlette.receive)

    def _check_access(self, request: Request) -> None:
        access = Access.PUBLIC if request.method == "OPTIONS" else self._operation.access
        self._access_control.check(access, request.method, request.headers, self._operation.changes_state)
        if request.method not in self._operation.methods:
            if "sec-websocket-key" in request.headers:  # On this status alone, Codex falls back to HTTP at once.
                raise RequestError("This server has no WebSocket routes. Use HTTP.", 426)
            raise RequestError(f"This route takes {' or '.join(self._operation.methods)}.", 405)

    async def _respond(self, raw_request: HttpRequest, send: Send) -> None:
        try:
            response = await self._operation.handler(raw_request)
        except RequestError as error:
            response = self._error(error)
        except ClientDisconnect:
            return
        except RecursionError:  # The body was just shallow enough for the parser, but too deep for later code.
            response = self._error(MalformedRequestError("The request body is nested too deeply."))
        except Exception:
            logger.exception("%s failed", self._label)
            response = self._error(RequestError("The server failed to handle this request; see its log.", 500))
        with self._service.budget.hold(reply_bytes(response)):
            await response(raw_request.starlette.scope, raw_request.starlette.receive, send)

    def _error(self, error: RequestError) -> Response:
        headers = {
            401: {"www-authenticate": "Bearer"},
            405: {"allow": ", ".join(self._operation.methods)},
            408: {"connection": "close"},
            415: {"accept-encoding": ACCEPTED},
            503: {"retry-after": "1"},
        }
        if self._service.not_ready_reason:  # Closing lets a load balancer send the retry to a server that is ready.
            headers[503]["connection"] = "close"
        return JsonResponse(self._operation.error_body(error), error.status, headers.get(error.status))


async def _cancel_on_disconnect(work: Awaitable[None], receive: Receive) -> None:
    """Awaits `work`, and cancels it if the client disconnects.

    The body has been read, so `receive` can return nothing but a disconnect.
    """
    handler, disconnect = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait((handler, disconnect), return_when=asyncio.FIRST_COMPLETED)
    finally:
        disconnect.cancel()
        unfinished = handler.cancel()
    if not unfinished:
        handler.result()
