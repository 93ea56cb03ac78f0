"""SGLang's routes that load and unload LoRA adapters."""

from starlette.responses import Response

from headrace.api.http.incoming import Incoming
from headrace.api.http.outgoing import Json
from headrace.service.adapter import AdapterName, AdapterResult, AdapterSource


async def load(incoming: Incoming) -> Response:
    return _response(await incoming.service.adapters.load(await incoming.json(AdapterSource)))


async def unload(incoming: Incoming) -> Response:
    return _response(await incoming.service.adapters.unload(await incoming.json(AdapterName)))


def _response(result: AdapterResult) -> Response:
    return Json(result, 200 if result.success else 400)
