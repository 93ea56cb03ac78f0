"""Builds an OpenAPI 3.1 document from the routes (`Operation`) and what each reads and writes (`Contract`)."""

import re
from collections.abc import Iterator
from functools import cache
from http import HTTPStatus
from typing import Any, Final, get_type_hints

from msgspec.json import encode
from starlette.routing import compile_path

from headrace import __version__
from headrace.api.access import Access
from headrace.api.http.openapi.schemas import Schemas
from headrace.api.http.operation import JSON, Content, Contract, Operation, described
from headrace.service.protocol.call import RoutingFields
from headrace.service.protocol.sampling import SamplingParams

Node = dict[str, Any]

_DESCRIPTION: Final = (
    "A server for language models that speaks SGLang's, OpenAI's and Anthropic's protocols. The routes and keys are "
    "those of this launch. At the top level of a body, a null counts as an absent field."
)
_EVENT_STREAM: Final = described(
    str, "Server-sent events, if `stream` is true. `x-event-data` is the schema of the JSON in each event."
)
_KEY_FORMS: Final = {
    "Bearer": {"type": "http", "scheme": "bearer"},
    "Header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
_KEY_FLAGS: Final = {"apiKey": "--api-key", "adminKey": "--admin-api-key"}
_ACCESS_RULES: Final = {
    Access.PUBLIC: "Never needs a key.",
    Access.CLIENT: "Needs the API key, if there is one.",
    Access.OPERATOR: "Needs the admin key if there is one, or else the API key if there is one.",
    Access.ADMIN: "Needs the admin key if there is one, or else the API key. With neither, it needs a loopback bind.",
}


@cache
def document(operations: tuple[Operation, ...], api_key: bool, admin_key: bool) -> bytes:
    """Returns the OpenAPI document as JSON. `api_key` and `admin_key` say which keys the server has."""
    client = "apiKey" if api_key else None
    admin = "adminKey" if admin_key else client
    keys = {Access.PUBLIC: None, Access.CLIENT: client, Access.OPERATOR: admin, Access.ADMIN: admin}
    schemas = Schemas()
    paths = {
        compile_path(path)[1]: {
            method.lower(): _operation(operation, path, method, keys[operation.access], schemas)
            for method in operation.methods
            if method != "HEAD"
        }
        for operation in operations
        for path in operation.paths
    }
    schemes = {
        key + name: form | {"description": f"The value of `{flag}`."}
        for key, flag in _KEY_FLAGS.items()
        for name, form in _KEY_FORMS.items()
        if key in keys.values()
    }
    return encode(
        {
            "openapi": "3.1.0",
            "info": {"title": "Headrace", "version": __version__, "description": _DESCRIPTION},
            "servers": [{"url": "."}],  # The URL is relative, so it also works behind a proxy.
            "paths": paths,
            "components": {"schemas": _components(schemas), "securitySchemes": schemes},
        }
    )


def _components(schemas: Schemas) -> Node:
    """Finishes the schemas, and describes `sampling_params`, which `GenerateRequest` declares as a plain dict."""
    sampling = schemas.schema_for(SamplingParams | list[SamplingParams])
    components = schemas.finish()
    # The defaults depend on the server and the model, so the schema shows none.
    for field in components["SamplingParams"]["properties"].values():
        field.pop("default", None)
    if generate := components.get("GenerateRequest"):
        generate["properties"]["sampling_params"] = sampling
    return components


def _operation(operation: Operation, path: str, method: str, key: str | None, schemas: Schemas) -> Node:
    contract = operation.contract
    node: Node = {
        "operationId": method.lower() + re.sub(r"\W+", "_", compile_path(path)[1].replace("}", "")),
        "summary": contract.summary,
        "description": _ACCESS_RULES[operation.access],
        "security": [{key + form: []} for form in _KEY_FORMS] if key else [],
        "parameters": list(_parameters(path, contract, schemas)),
        "responses": _responses(operation, contract, schemas),
    }
    # Many clients cannot send a body with GET.
    if contract.body and not (method == "GET" and contract.body_optional):
        file: Node = {"application/octet-stream": {}} if contract.accepts_file else {}
        content = _content(schemas, {JSON: contract.body}) | file
        node["requestBody"] = {"required": not contract.body_optional, "content": content}
    return node


def _parameters(path: str, contract: Contract, schemas: Schemas) -> Iterator[Node]:
    for name in compile_path(path)[2]:
        yield {"name": name, "in": "path", "required": True, "schema": schemas.schema_for(str)}
    for name, shape in contract.query.items():
        yield {"name": name, "in": "query", "schema": schemas.schema_for(shape)}
    if contract.body and issubclass(contract.body, RoutingFields):
        description = "The replica that runs the request. Overrides `routed_dp_rank`."
        yield {
            "name": "X-Data-Parallel-Rank",
            "in": "header",
            "description": description,
            "schema": schemas.schema_for(int),
        }


def _responses(operation: Operation, contract: Contract, schemas: Schemas) -> Node:
    error = {JSON: get_type_hints(operation.error_body)["return"]}
    reply = _content(schemas, contract.reply)
    if contract.events:  # OpenAPI 3.1 has no standard field for the items of a stream.
        reply["text/event-stream"] = {
            "schema": schemas.schema_for(_EVENT_STREAM),
            "x-event-data": schemas.schema_for(contract.events),
        }
    responses: Node = {"200": {"description": "Success.", "content": reply}}
    for status, special_content in contract.errors.items():
        responses[str(status)] = {
            "description": HTTPStatus(status).phrase,
            "content": _content(schemas, special_content, error),
        }
    return responses | {"default": {"description": "Rejected or failed.", "content": _content(schemas, error)}}


def _content(schemas: Schemas, *alternatives: Content) -> Node:
    """Returns an OpenAPI content map that allows any of the alternatives."""
    allowed: dict[str, list[Node]] = {}
    for content in alternatives:
        for media_type, python_type in content.items():
            allowed.setdefault(media_type, []).append(schemas.schema_for(python_type))
    return {
        media_type: {"schema": {"anyOf": each} if len(each) > 1 else each[0]} for media_type, each in allowed.items()
    }
