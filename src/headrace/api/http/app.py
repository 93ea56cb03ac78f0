"""Builds the ASGI application from the `Routes` table of every route module."""

import asyncio
from functools import partial
from http import HTTPMethod
from typing import Final, NoReturn

from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp

from headrace.api.access import Access
from headrace.api.body_budget import BodyBudget
from headrace.api.http.access_control import AccessControl
from headrace.api.http.endpoint import Endpoint
from headrace.api.http.http_request import HttpRequest
from headrace.api.http.operation import GET, JSON, JSON_OBJECT, Contract, Operation, Routes
from headrace.api.http.routes import embeddings, rerank
from headrace.api.http.routes.anthropic import messages
from headrace.api.http.routes.llama_server import infill
from headrace.api.http.routes.openai import chat, completions, models
from headrace.api.http.routes.openai import errors as openai_errors
from headrace.api.http.routes.openai.responses import endpoints as responses
from headrace.api.http.routes.sglang import adapters, control, generate, reports, tokenize, weights
from headrace.api.http.routes.sglang import errors as sglang_errors
from headrace.api.http.routes.status import page
from headrace.config.server_args import ServerArgs
from headrace.core.errors import RequestError
from headrace.service.service import Service

_routes: Final = Routes(sglang_errors.error_body)


@_routes.add(GET, "/openapi.json", contract=Contract("Give this description", reply=JSON_OBJECT))
async def _openapi(raw_request: HttpRequest) -> Response:
    from headrace.api.http.openapi.document import document  # imported on first use, to keep start-up fast

    args = raw_request.service.args.server
    description = await asyncio.to_thread(document, _served(args), bool(args.api_key), bool(args.admin_api_key))
    return Response(description, media_type=JSON)


# The router tries the paths in this order, so the routes that generate come first.
_TABLES: Final = (
    generate.routes,
    chat.routes,
    completions.routes,
    responses.routes,
    messages.routes,
    infill.routes,
    embeddings.routes,
    rerank.routes,
    models.routes,
    tokenize.routes,
    reports.routes,
    control.routes,
    weights.routes,
    adapters.routes,
    _routes,
    page.routes,
)
OPERATIONS: Final = tuple(operation for table in _TABLES for operation in table.operations)


def create_app(service: Service, budget: BodyBudget | None = None) -> ASGIApp:
    access_control = AccessControl(service.args.server)
    endpoint = partial(Endpoint, service=service, access_control=access_control, budget=budget or BodyBudget())
    operations = _served(service.args.server)
    routes = [Route(path, endpoint(path, operation)) for operation in operations for path in operation.paths]
    unknown = Operation((), tuple(HTTPMethod), _not_found, openai_errors.error_body, Contract("Any other path"))
    router = Router(routes, redirect_slashes=False, default=endpoint("other", unknown))
    return access_control.with_cors(router)


def _served(args: ServerArgs) -> tuple[Operation, ...]:
    """With `--grpc-mode`, HTTP serves only the public routes, the admin routes and `/requests`."""
    levels = (Access.PUBLIC, Access.ADMIN) if args.grpc_mode else tuple(Access)
    return tuple(each for each in OPERATIONS if each.access in levels or each.handler is reports.list_requests)


async def _not_found(raw_request: HttpRequest) -> NoReturn:
    raise RequestError("There is no such route.", 404)
