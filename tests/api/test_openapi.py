"""`/openapi.json` is valid, and says what the handlers really do."""

import pkgutil
import subprocess
import sys
from importlib import import_module

import pytest
from jsonschema import Draft202012Validator
from openapi_spec_validator import OpenAPIV31SpecValidator
from starlette.routing import compile_path

from headrace.api.http import routes
from headrace.api.http.app import OPERATIONS
from headrace.api.http.http_request import HttpRequest
from headrace.api.http.operation import Routes
from headrace.core.errors import RequestError

pytestmark = pytest.mark.anyio

KEYS = {"api_key": "apiKey", "admin_api_key": "adminKey"}  # each is named after its security scheme
MESSAGES = [{"role": "user", "content": "Hello"}]


def bearer(key):
    return {"authorization": f"Bearer {key}"}


async def described(http):
    return (await http.get("/openapi.json", headers=bearer("apiKey"))).json()


def calls(document):
    return [(method, path, node) for path, item in document["paths"].items() for method, node in item.items()]


def validator(document, schema):
    return Draft202012Validator(schema | {"components": document["components"]})


def check_reply(document, node, response):
    content = node["responses"].get(str(response.status_code), node["responses"]["default"])["content"]
    if not response.content:
        assert not content, response.url
        return
    media_type = response.headers["content-type"].partition(";")[0]
    body = response.json() if media_type == "application/json" else response.text
    validator(document, content[media_type]["schema"]).validate(body)


async def test_the_document_is_valid_openapi(connect):
    http, _ = connect(**KEYS)
    document = await described(http)
    OpenAPIV31SpecValidator(document).validate()
    required = {scheme for *_, node in calls(document) for choice in node["security"] for scheme in choice}
    assert required == set(document["components"]["securitySchemes"])


async def test_the_document_has_every_route_and_no_other(connect):
    http, _ = connect()
    assert {(method.upper(), path) for method, path, _ in calls(await described(http))} == {
        (method, compile_path(path)[1])
        for operation in OPERATIONS
        for path in operation.paths
        for method in operation.methods
        if method != "HEAD"
    }


def test_the_app_serves_the_routes_of_every_module():
    names = [each.name for each in pkgutil.walk_packages(routes.__path__, f"{routes.__name__}.")]
    tables = [value for name in names for value in vars(import_module(name)).values() if isinstance(value, Routes)]
    declared = {path for table in tables for operation in table.operations for path in operation.paths}
    assert sorted(path for each in OPERATIONS for path in each.paths) == sorted(declared | {"/openapi.json"})


async def test_each_contract_names_what_its_handler_parses(connect, monkeypatch):
    real_query, read = HttpRequest.query, {}

    def body_reader(optional):
        def record(_, shape):
            read.update(body=shape, optional=optional)
            raise RequestError("Seen.", 418)

        return record

    def query(raw_request, name, *rest):
        read["query"].add(name)
        return real_query(raw_request, name, *rest)

    monkeypatch.setattr(HttpRequest, "json", body_reader(optional=False))
    monkeypatch.setattr(HttpRequest, "optional_json", body_reader(optional=True))
    monkeypatch.setattr(HttpRequest, "query", query)
    http, _ = connect(admin_api_key="adminKey")
    for operation in OPERATIONS:
        path, contract = operation.paths[0], operation.contract
        read.update(body=None, optional=False, query=set())
        await http.request(operation.methods[0], path, json={}, headers=bearer("adminKey"))
        query_names = set() if contract.accepts_file else set(contract.query)  # only a file has its options there
        assert read == {"body": contract.body, "optional": contract.body_optional, "query": query_names}, path


async def test_a_file_takes_the_query_that_is_described(connect):
    http, _ = connect()
    response = await http.post("/update_weights_from_tensor?other=1", content=bytes(8))
    (contract,) = [each.contract for each in OPERATIONS if each.contract.accepts_file]
    assert response.json()["message"].endswith(f"of {', '.join(contract.query)}.")


@pytest.mark.parametrize("flags", [(), ("api_key",), ("admin_api_key",), tuple(KEYS)])
async def test_the_keys_that_it_asks_for_are_those_that_are_checked(connect, flags):
    http, _ = connect(**{flag: KEYS[flag] for flag in flags})
    document = await described(http)
    for _, path, node in calls(document):
        wanted = {scheme.removesuffix("Bearer").removesuffix("Header") for each in node["security"] for scheme in each}
        for key in ("wrong", *KEYS.values()):
            # No route takes this method, and the key is checked first.
            response = await http.patch(path, headers=bearer(key))
            assert response.status_code == (401 if wanted and key not in wanted else 405), (path, key)


async def test_replies_and_errors_fit_their_schemas(connect):
    http, _ = connect(api_key="apiKey")
    document = await described(http)
    good = {
        "/tokenize": {"prompt": ["Hello", "there"]},
        "/v1/tokenize": {"messages": MESSAGES},
        "/detokenize": {"tokens": [5]},
        "/v1/messages/count_tokens": {"messages": MESSAGES},
        "/update_weight_version": {"new_version": "2"},
        "/unload_lora_adapter": {"lora_name": "absent"},
    }
    statuses = set()
    for method, path, node in calls(document):
        if "profile" in path:  # it would write a file
            continue
        url = path.replace("{model}", "scripted")
        for key, body in ("wrong", {}), ("apiKey", []), ("apiKey", good.get(path, {})):
            response = await http.request(method, url, json=body, headers=bearer(key))
            check_reply(document, node, response)
            statuses.add(response.status_code)
        assert response.status_code == 200 or path not in good or "lora" in path, response.text
    assert {200, 400, 401, 404} <= statuses


@pytest.mark.parametrize(
    ("path", "body", "valid"),
    [
        ("/generate", {"text": "a", "sampling_params": {"temperature": 0.5, "stop": ["b"]}}, True),
        ("/generate", {"text": ["a"], "sampling_params": [{"max_new_tokens": None}]}, True),
        ("/generate", {"text": "a", "sampling_params": {"top_p": 2}}, False),
        ("/generate", {"text": 5}, False),
        ("/v1/chat/completions", {"messages": MESSAGES, "stream_options": {"include_usage": True}}, True),
        ("/v1/messages", {"messages": MESSAGES, "max_tokens": 1}, True),
        ("/v1/messages", {"messages": MESSAGES}, False),
        ("/pause_generation", {"mode": "sideways"}, False),
    ],
)
async def test_a_body_s_schema_tells_good_from_bad(connect, path, body, valid):
    http, _ = connect()
    document = await described(http)
    schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert validator(document, schema).is_valid(body) == valid


def test_a_launch_does_not_import_the_builder():
    code = "import sys, headrace.api.http.server; sys.exit('headrace.api.http.openapi' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
