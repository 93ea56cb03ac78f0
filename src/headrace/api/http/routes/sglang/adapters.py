"""SGLang's routes that load and unload LoRA adapters."""

from typing import Final

from starlette.responses import Response

from headrace.api.access import Access
from headrace.api.http.http_request import HttpRequest
from headrace.api.http.operation import (
    JSON,
    POST,
    Contract,
    Routes,
)
from headrace.api.http.reply.json_responses import JsonResponse
from headrace.api.http.routes.sglang.errors import error_body
from headrace.service.protocol.adapter import AdapterName, AdapterResult, AdapterSource

routes: Final = Routes(error_body, Access.ADMIN)

_RESULT: Final = {JSON: AdapterResult}


@routes.add(
    POST, "/load_lora_adapter", contract=Contract("Load a LoRA adapter", AdapterSource, _RESULT, errors={400: _RESULT})
)
async def load(raw_request: HttpRequest) -> Response:
    return _response(await raw_request.service.adapters.load(await raw_request.json(AdapterSource)))


@routes.add(
    POST,
    "/unload_lora_adapter",
    contract=Contract("Unload a LoRA adapter", AdapterName, _RESULT, errors={400: _RESULT}),
)
async def unload(raw_request: HttpRequest) -> Response:
    return _response(await raw_request.service.adapters.unload(await raw_request.json(AdapterName)))


def _response(result: AdapterResult) -> Response:
    return JsonResponse(result, 200 if result.success else 400)
