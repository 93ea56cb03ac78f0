"""The table of routes, and the ASGI application made from it."""

import asyncio
from functools import partial
from http import HTTPMethod
from typing import Final, NoReturn

from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp

from headrace.api.access import Access
from headrace.api.body_budget import BodyBudget
from headrace.api.http import adapters, control, embeddings, native, weights
from headrace.api.http.anthropic import errors as anthropic_errors
from headrace.api.http.anthropic import messages
from headrace.api.http.endpoint import Endpoint, Operation
from headrace.api.http.gate import Gate
from headrace.api.http.http_request import HttpRequest
from headrace.api.http.openai import chat, completions, errors, models, responses
from headrace.api.http.status import page
from headrace.config.server_args import ServerArgs
from headrace.core.errors import RequestError
from headrace.service.service import Service

_GET: Final = ("GET", "HEAD")
_POST: Final = ("POST",)
_EITHER: Final = ("GET", "POST")

_weight_call = partial(Operation, methods=_POST, error_body=weights.error_body, access=Access.ADMIN)


async def _openapi(incoming: HttpRequest) -> Response:
    from headrace.api.http.openapi.document import document

    args = incoming.service.args
    description = await asyncio.to_thread(document, _served(args), bool(args.api_key), bool(args.admin_api_key))
    return Response(description, media_type="application/json")


OPERATIONS: Final = (
    Operation(("/generate",), ("POST", "PUT"), native.generate, native.error_body),
    Operation(("/v1/chat/completions",), _POST, chat.chat_completions, errors.error_body),
    Operation(("/v1/completions",), _POST, completions.completions, errors.error_body),
    Operation(("/v1/responses",), _POST, responses.create_response, errors.error_body),
    Operation(("/v1/responses/{id}",), ("GET", "DELETE"), responses.stored_response, errors.error_body),
    Operation(("/v1/messages",), _POST, messages.messages, anthropic_errors.error_body),
    Operation(("/v1/messages/count_tokens",), _POST, messages.count_tokens, anthropic_errors.error_body),
    Operation(("/v1/embeddings",), _POST, embeddings.openai_embeddings, errors.error_body),
    Operation(("/encode",), ("POST", "PUT"), embeddings.encode, native.error_body),
    Operation(("/v1/rerank",), ("POST", "PUT"), embeddings.rerank, errors.error_body),
    Operation(("/v1/score",), _POST, embeddings.score, errors.error_body),
    Operation(("/v1/models",), _GET, models.list_models, errors.error_body),
    Operation(("/v1/models/{model:path}",), _GET, models.get_model, errors.error_body),
    Operation(("/tokenize", "/v1/tokenize"), _POST, native.tokenize, native.error_body),
    Operation(("/detokenize", "/v1/detokenize"), _POST, native.detokenize, native.error_body),
    Operation(("/model_info", "/get_model_info", "/get_weight_version"), _GET, native.model_info, native.error_body),
    Operation(("/server_info", "/get_server_info"), _GET, native.server_info, native.error_body),
    Operation(("/v1/loads",), _GET, native.loads, native.error_body),
    Operation(("/get_load",), _GET, native.get_load, native.error_body),
    Operation(("/requests",), _GET, native.requests, native.error_body, Access.OPERATOR),  # its ids let one abort
    Operation(("/abort_request",), _POST, control.abort_request, native.error_body, Access.OPERATOR),
    Operation(("/flush_cache",), _EITHER, control.flush_cache, native.error_body, Access.OPERATOR),
    Operation(("/pause_generation",), _POST, control.pause_generation, native.error_body, Access.ADMIN),
    Operation(("/continue_generation",), _POST, control.continue_generation, native.error_body, Access.ADMIN),
    Operation(("/start_profile",), _EITHER, control.start_profile, native.error_body, Access.ADMIN),
    Operation(("/stop_profile",), _EITHER, control.stop_profile, native.error_body, Access.ADMIN),
    _weight_call(("/update_weights_from_disk",), handler=weights.update_from_disk),
    _weight_call(("/update_weights_from_tensor",), handler=weights.update_from_tensor, reads_body=True),
    _weight_call(("/update_weights_from_distributed",), handler=weights.update_from_distributed, reads_body=True),
    _weight_call(("/init_weights_update_group",), handler=weights.init_group),
    _weight_call(("/destroy_weights_update_group",), handler=weights.destroy_group),
    _weight_call(("/begin_weight_update",), handler=weights.begin_update),
    _weight_call(("/end_weight_update",), handler=weights.end_update),
    _weight_call(("/update_weight_version",), handler=weights.update_version),
    Operation(("/get_weights_by_name",), _EITHER, weights.get_by_name, native.error_body, Access.ADMIN),
    Operation(("/release_memory_occupation",), _EITHER, weights.release_memory, native.error_body, Access.ADMIN),
    Operation(("/resume_memory_occupation",), _EITHER, weights.resume_memory, native.error_body, Access.ADMIN),
    Operation(("/load_lora_adapter",), _POST, adapters.load, native.error_body, Access.ADMIN),
    Operation(("/unload_lora_adapter",), _POST, adapters.unload, native.error_body, Access.ADMIN),
    Operation(("/open_session",), _EITHER, control.open_session, native.error_body),
    Operation(("/close_session",), _EITHER, control.close_session, native.error_body),
    Operation(("/health", "/health_generate"), _GET, control.health, native.error_body, Access.PUBLIC),
    Operation(("/ready",), _GET, control.ready, native.error_body, Access.PUBLIC),
    Operation(("/metrics", "/metrics/"), _GET, native.scrape, native.error_body, Access.PUBLIC),
    Operation(("/openapi.json",), _GET, _openapi, native.error_body),
    Operation(("/",), _GET, page.index, native.error_body, Access.PUBLIC),
    Operation(("/status/{file}",), _GET, page.asset, native.error_body, Access.PUBLIC),
)


def create_app(service: Service, budget: BodyBudget | None = None) -> ASGIApp:
    gate = Gate(service.args)
    endpoint = partial(Endpoint, service=service, gate=gate, budget=budget or BodyBudget())
    operations = _served(service.args)
    routes = [Route(path, endpoint(path, operation)) for operation in operations for path in operation.paths]
    unknown = Operation((), tuple(HTTPMethod), _not_found, errors.error_body)
    router = Router(routes, redirect_slashes=False, default=endpoint("other", unknown))
    return gate.with_cors(router)


def _served(args: ServerArgs) -> tuple[Operation, ...]:
    """Beside `--grpc-mode`, HTTP is for probes, metrics, the overview and the admin routes."""
    levels = (Access.PUBLIC, Access.ADMIN) if args.grpc_mode else tuple(Access)
    return tuple(each for each in OPERATIONS if each.access in levels or each.handler is native.requests)


async def _not_found(incoming: HttpRequest) -> NoReturn:
    raise RequestError("There is no such route.", 404)
