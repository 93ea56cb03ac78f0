"""`/v1/models`."""

from typing import Final, Literal, TypedDict

from starlette.responses import Response

from headrace.api.http.http_request import HttpRequest
from headrace.api.http.operation import (
    GET,
    JSON,
    Contract,
    Routes,
)
from headrace.api.http.reply.json_responses import JsonResponse
from headrace.api.http.routes.openai.errors import error_body
from headrace.core.errors import RequestError
from headrace.service.service import Service

routes: Final = Routes(error_body)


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


@routes.add(GET, "/v1/models", contract=Contract("List the served model and its adapters", reply={JSON: ModelList}))
async def list_models(raw_request: HttpRequest) -> Response:
    return JsonResponse(ModelList(object="list", data=list(_cards(raw_request.service).values())))


@routes.add(
    GET,
    "/v1/models/{model:path}",
    contract=Contract("Describe the served model or an adapter", reply={JSON: ModelCard}),
)
async def get_model(raw_request: HttpRequest) -> Response:
    name = raw_request.service.reports.model_name
    card = _cards(raw_request.service).get(raw_request.starlette.path_params["model"].removeprefix(f"{name}:"))
    if card is None:
        raise RequestError(f"There is no such `model`. This server has {name!r}.", 404, "model")
    return JsonResponse(card)


def _cards(service: Service) -> dict[str, ModelCard]:
    """Returns the cards by name: the base model's first, and then each adapter's."""
    base = service.reports.model_name
    card: ModelCard = {
        "id": base,
        "object": "model",
        "created": int(service.reports.started_at),
        "owned_by": "sglang",  # Gateways read this value to decide which protocol the worker speaks.
        "root": service.weights.model_path,
        "parent": None,
        "max_model_len": service.info.limits.max_request_tokens,
    }
    roots = {name: adapter.source.lora_path for name, adapter in service.adapters.loaded.items()}
    return {base: card} | {name: card | {"id": name, "root": root, "parent": base} for name, root in roots.items()}
