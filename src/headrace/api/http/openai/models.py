"""`/v1/models`."""

from starlette.responses import Response

from headrace.api.http.incoming import Incoming
from headrace.api.http.outgoing import Json
from headrace.core.errors import RequestError
from headrace.service.service import Service


async def list_models(incoming: Incoming) -> Response:
    return Json({"object": "list", "data": [_card(incoming.service)]})


async def get_model(incoming: Incoming) -> Response:
    name = incoming.service.reports.model_name
    if incoming.request.path_params["model"] != name:
        raise RequestError(f"There is no such `model`. This server has {name!r}.", 404, "model")
    return Json(_card(incoming.service))


def _card(service: Service) -> dict[str, object]:
    return {
        "id": service.reports.model_name,
        "object": "model",
        "created": int(service.reports.started_at),
        "owned_by": "sglang",  # gateways choose a worker's protocol by this
        "root": service.args.model_path,
        "parent": None,
        "max_model_len": service.info.limits.max_request_tokens,
    }
