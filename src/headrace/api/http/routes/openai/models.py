"""`/v1/models`. OpenAI and Anthropic both use this path, so a reply has the fields of both."""

from datetime import UTC, datetime
from typing import Any, Final, Literal, NotRequired, TypedDict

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

    # Anthropic's fields.
    type: Literal["model"]
    display_name: str
    created_at: str
    lifecycle: Literal["active"]
    max_input_tokens: int
    max_tokens: int


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]
    has_more: bool  # always false, because one page holds every model
    first_id: str
    last_id: str
    models: NotRequired[list[Any]]  # only for Codex, and always empty


@routes.add(
    GET,
    "/v1/models",
    contract=Contract("List the served model and its adapters", reply={JSON: ModelList}, query={"client_version": str}),
)
async def list_models(raw_request: HttpRequest) -> Response:
    cards = list(_cards(raw_request.service).values())
    reply = ModelList(object="list", data=cards, has_more=False, first_id=cards[0]["id"], last_id=cards[-1]["id"])
    if raw_request.query("client_version", str, ""):
        # Codex sends this parameter, and logs an error unless the reply has a catalog. An entry would replace Codex's
        # own instructions and choice of tools, so the catalog is empty.
        reply["models"] = []
    return JsonResponse(reply)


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
    base, created = service.reports.model_name, int(service.reports.started_at)
    context = service.info.limits.max_request_tokens
    card: ModelCard = {
        "id": base,
        "object": "model",
        "created": created,
        "owned_by": "sglang",  # Gateways read this value to decide which protocol the worker speaks.
        "root": service.weights.model_path,
        "parent": None,
        "max_model_len": context,
        "type": "model",
        "display_name": base,
        "created_at": datetime.fromtimestamp(created, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "lifecycle": "active",
        "max_input_tokens": context,
        "max_tokens": context,
    }
    roots = {name: adapter.source.lora_path for name, adapter in service.adapters.loaded.items()}
    return {base: card} | {
        name: card | {"id": name, "display_name": name, "root": root, "parent": base} for name, root in roots.items()
    }
