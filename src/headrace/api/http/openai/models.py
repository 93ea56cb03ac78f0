"""`/v1/models`."""

from typing import Literal, TypedDict

from starlette.responses import Response

from headrace.api.http.http_request import HttpRequest
from headrace.api.http.json_responses import Json
from headrace.core.errors import RequestError
from headrace.service.service import Service


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    parent: str | None
    max_model_len: int


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


async def list_models(incoming: HttpRequest) -> Response:
    return Json(ModelList(object="list", data=list(_cards(incoming.service).values())))


async def get_model(incoming: HttpRequest) -> Response:
    name = incoming.service.reports.model_name
    card = _cards(incoming.service).get(incoming.request.path_params["model"].removeprefix(f"{name}:"))
    if card is None:
        raise RequestError(f"There is no such `model`. This server has {name!r}.", 404, "model")
    return Json(card)


def _cards(service: Service) -> dict[str, ModelCard]:
    """The base model's comes first."""
    base = service.reports.model_name
    card: ModelCard = {
        "id": base,
        "object": "model",
        "created": int(service.reports.started_at),
        "owned_by": "sglang",  # gateways choose a worker's protocol by this
        "root": service.weights.model_path,
        "parent": None,
        "max_model_len": service.info.limits.max_request_tokens,
    }
    roots = {name: adapter.source.lora_path for name, adapter in service.adapters.loaded.items()}
    return {base: card} | {name: card | {"id": name, "root": root, "parent": base} for name, root in roots.items()}
