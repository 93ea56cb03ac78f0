"""The table of routes, and the ASGI application made from it."""

from http import HTTPMethod
from typing import Final, NoReturn

from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route, Router
from starlette.types import ASGIApp

from headrace.api.access import Access
from headrace.api.http import control, embeddings, native
from headrace.api.http.anthropic import errors as anthropic_errors
from headrace.api.http.anthropic import messages
from headrace.api.http.endpoint import Endpoint, Operation
from headrace.api.http.gate import Gate
from headrace.api.http.incoming import Incoming
from headrace.api.http.openai import chat, completions, errors, models, responses
from headrace.core.errors import RequestError
from headrace.service.service import Service

_GET: Final = ("GET", "HEAD")
_POST: Final = ("POST",)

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
    Operation(("/model_info", "/get_model_info"), _GET, native.model_info, native.error_body),
    Operation(("/server_info", "/get_server_info"), _GET, native.server_info, native.error_body),
    Operation(("/v1/loads",), _GET, native.loads, native.error_body),
    Operation(("/get_load",), _GET, native.get_load, native.error_body),
    Operation(("/abort_request",), _POST, control.abort_request, native.error_body, Access.OPERATOR),
    Operation(("/flush_cache",), ("GET", "POST"), control.flush_cache, native.error_body, Access.OPERATOR),
    Operation(("/pause_generation",), _POST, control.pause_generation, native.error_body, Access.ADMIN),
    Operation(("/continue_generation",), _POST, control.continue_generation, native.error_body, Access.ADMIN),
    Operation(("/start_profile",), ("GET", "POST"), control.start_profile, native.error_body, Access.ADMIN),
    Operation(("/stop_profile",), ("GET", "POST"), control.stop_profile, native.error_body, Access.ADMIN),
    Operation(("/open_session",), ("GET", "POST"), control.open_session, native.error_body),
    Operation(("/close_session",), ("GET", "POST"), control.close_session, native.error_body),
    Operation(("/health", "/health_generate"), _GET, control.health, native.error_body, Access.PUBLIC),
    Operation(("/ready",), _GET, control.ready, native.error_body, Access.PUBLIC),
    Operation(("/metrics", "/metrics/"), _GET, native.scrape, native.error_body, Access.PUBLIC),
)


def create_app(service: Service) -> ASGIApp:
    gate = Gate(service.args)
    # Beside `--grpc-mode`, HTTP is for probes, metrics and the admin routes.
    levels = (Access.PUBLIC, Access.ADMIN) if service.args.grpc_mode else tuple(Access)
    operations = [operation for operation in OPERATIONS if operation.access in levels]
    routes = [
        Route(path, Endpoint(path, operation, service, gate)) for operation in operations for path in operation.paths
    ]
    unknown = Operation((), tuple(HTTPMethod), _not_found, errors.error_body)
    router = Router(routes, redirect_slashes=False, default=Endpoint("other", unknown, service, gate))
    if not gate.keys.guard(Access.CLIENT):
        return router
    # A browser never adds a bearer key by itself, so a page that sends one was given it.
    return CORSMiddleware(router, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"])


async def _not_found(incoming: Incoming) -> NoReturn:
    raise RequestError("There is no such route.", 404)
