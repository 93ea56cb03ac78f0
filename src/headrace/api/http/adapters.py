"""SGLang's routes that load and unload LoRA adapters."""

from starlette.responses import Response

from headrace.api.http.http_request import HttpRequest
from headrace.api.http.json_responses import Json
from headrace.service.protocol.adapter import AdapterName, AdapterResult, AdapterSource


async def load(incoming: HttpRequest) -> Response:
    return _response(await incoming.service.adapters.load(await incoming.json(AdapterSource)))


async def unload(incoming: HttpRequest) -> Response:
    return _response(await incoming.service.adapters.unload(await incoming.json(AdapterName)))


def _response(result: AdapterResult) -> Response:
    return Json(result, 200 if result.success else 400)
