"""Real generation replies, whole and streamed, fit the schemas in `/openapi.json` and have no field beyond them."""

import asyncio
import json

import httpx
import pytest
from jsonschema import Draft202012Validator

from headrace.api.http.app import create_app
from headrace.api.http.reply import sse
from headrace.core.messages import Aborted, DraftCounts, FinishInfo, ReachedLength, Stopped, Timings, WeightSpan
from headrace.core.sampling import StopMatch
from headrace.text.tokenizer import load_tokenizer
from tests.api.dialects import BODIES, exchange
from tests.service.scripted import scripted_service, settle
from tests.support.server import Server

pytestmark = pytest.mark.anyio

CHAT = "/v1/chat/completions"
EOS = 2
FUNCTION = {"name": "f", "parameters": {"type": "object"}}
TOOLS = {
    CHAT: {"tools": [{"type": "function", "function": FUNCTION}]},
    "/v1/responses": {"tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function", **FUNCTION}]}]},
    "/v1/messages": {"tools": [{"name": "n.f"}], "thinking": {"type": "enabled"}},
}
OUTPUT = '<think>Hm.</think>So.<tool_call>{"name": "%s", "arguments": {}}</tool_call>'
LOGPROBS = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2, "token_ids_logprob": [5]}
SHORT = {"sampling_params": {"max_new_tokens": 3, "n": 2}}


def check(document, path, response, method="post"):
    """Validates a reply or each of its events, and returns them. Here an undeclared field is an error."""
    assert response.status_code == 200, response.text
    content = document["paths"][path][method]["responses"]["200"]["content"]
    if response.headers["content-type"] == "application/json":
        schema, values = content["application/json"]["schema"], [response.json()]
    else:
        schema = content["text/event-stream"]["x-event-data"]
        values = [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]
    closed = {name: each | {"additionalProperties": False} for name, each in document["components"]["schemas"].items()}
    validator = Draft202012Validator(schema | {"components": {"schemas": closed}})
    assert values and not validator.is_valid({})
    for value in values:
        validator.validate(value)
    return values


@pytest.fixture
async def scripted(tiny_model):
    service, engine = scripted_service(tiny_model, reasoning_parser="qwen3")
    async with httpx.AsyncClient(transport=httpx.ASGITransport(create_app(service)), base_url="http://a") as http:
        yield http, engine, (await http.get("/openapi.json")).json()


@pytest.mark.parametrize("path", BODIES)
async def test_reasoning_text_and_tool_calls_fit_under_every_finish_reason(scripted, tiny_model, path):
    http, engine, document = scripted
    tokens = load_tokenizer(tiny_model).encode(OUTPUT % ("f" if path == CHAT else "n.f"), False)
    tokens += [EOS]
    spans, drafts = [WeightSpan("1", 0, len(tokens))], DraftCounts(steps=2, proposed=4, accepted=1)
    reasons = [Stopped(EOS), Stopped(StopMatch("x", 200, 201)), ReachedLength(len(tokens)), Aborted("Asked.")]
    for stream in (False, True):
        body = BODIES[path] | TOOLS.get(path, {}) | {"stream": stream}
        for reason in reasons:
            finish = FinishInfo(reason, spans, Timings(0, 0, 0), spans, drafts=drafts)
            response, _ = await exchange(http, engine, path, body, tokens, finish)
            check(document, path, response)
            if path in TOOLS:  # The markers are gone, so the reply has a block of each kind.
                assert "Hm." in response.text and "<think>" not in response.text and "<tool_call>" not in response.text


@pytest.mark.parametrize("path", BODIES)
async def test_a_stream_s_failure_and_late_rejection_fit(scripted, path, monkeypatch):
    http, engine, document = scripted
    body = BODIES[path] | {"stream": True}
    reply = asyncio.create_task(http.post(path, json=body))
    await settle(lambda: engine.live)
    (rid,) = engine.live
    engine.emit(rid, [504])
    for _ in range(20):  # turns of the loop, in which the stream starts
        await asyncio.sleep(0)
    engine.emit(rid, [], Aborted("The step failed.", 500))
    assert "The step failed." in json.dumps(check(document, path, await reply)[-1])
    monkeypatch.setattr(sse, "STATUS_SECONDS", 0)
    engine.refusal = lambda _: Aborted("The queue is full.", 503)
    assert "The queue is full." in json.dumps(check(document, path, await http.post(path, json=body))[-1])


async def test_a_stored_response_and_its_deletion_fit(scripted):
    http, engine, document = scripted
    created, _ = await exchange(http, engine, "/v1/responses", BODIES["/v1/responses"], [504], ReachedLength(1))
    for method in ("get", "delete"):
        response = await http.request(method, f"/v1/responses/{created.json()['id']}")
        check(document, "/v1/responses/{id}", response, method)


def test_logprobs_token_ids_and_usage_fit(tiny_model):
    options = {"max_tokens": 3, "n": 2, "return_token_ids": True}
    requests = [
        ("/generate", SHORT | LOGPROBS | {"text": "Hi there", "return_prompt_token_ids": True}),
        ("/generate", SHORT | LOGPROBS | {"text": ["word " * 40] * 2, "return_text_in_logprobs": True}),
        ("/generate", SHORT | {"text": "word " * 40}),  # a prefix cache hit
        ("/v1/completions", options | {"prompt": "Hi there", "echo": True, "logprobs": 2}),
        (CHAT, options | {"logprobs": True, "top_logprobs": 2, "return_meta_info": True}),
        (CHAT, options | {"stream_options": {"include_usage": True}}),
        (CHAT, options | {"stream_options": {"continuous_usage_stats": True}}),
    ]
    with Server(tiny_model) as server:
        document = server.http.get("/openapi.json").json()
        for path, fields in requests:
            for stream in (False, True):
                check(document, path, server.post(path, BODIES[path] | fields | {"stream": stream}))
