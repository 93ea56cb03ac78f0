"""The three chat dialects, over a scripted engine."""

import asyncio
import json

import httpx
import pytest

from headrace.api.http.app import create_app
from headrace.api.http.reply import sse
from headrace.core.messages import Aborted, ReachedLength, Stopped
from headrace.core.sampling import StopMatch
from headrace.text.tokenizer import load_tokenizer
from tests.service.scripted import scripted_service, settle

pytestmark = pytest.mark.anyio

HI = [{"role": "user", "content": "Hi"}]
FUNCTION = {"name": "f", "description": "Does.", "parameters": {"type": "object"}}
BODIES = {
    "/v1/chat/completions": {"messages": HI, "tools": [{"type": "function", "function": FUNCTION}]},
    "/v1/responses": {"input": "Hi", "tools": [{"type": "function", **FUNCTION}]},
    "/v1/messages": {"messages": HI, "max_tokens": 1, "tools": [FUNCTION | {"input_schema": {"type": "object"}}]},
}
CALL = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
LOOP_TURNS = 20  # more than it takes a stream to read an output


@pytest.fixture
def play(tiny_model):
    """Send a request, have the engine write `texts` and end, and return the reply and the engine's request."""

    async def play(path, texts, reason, pause=0, **fields):
        service, engine = scripted_service(tiny_model)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(create_app(service)), base_url="http://a") as http:
            reply = asyncio.create_task(http.post(path, json=BODIES[path] | fields))
            await settle(lambda: engine.live or reply.done())
            (request,) = engine.live.values()
            for text in texts:
                engine.emit(request.rid, load_tokenizer(tiny_model).encode(text, False))
                for _ in range(LOOP_TURNS):
                    await asyncio.sleep(pause)
            engine.emit(request.rid, [2] if reason == Stopped(2) else [], reason)
            return await reply, request

    return play


def frames(reply):
    return [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")]


async def test_the_dialects_give_the_same_prompt(play):
    prompts = [(await play(path, [], ReachedLength(0)))[1].prompt for path in BODIES]
    assert prompts[0] == prompts[1] == prompts[2]


async def test_messages_reads_earlier_calls_of_hosted_tools(play, tiny_model):
    page = {"type": "web_search_result", "title": "Tides", "encrypted_content": "opaque"}
    blocks = [
        {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {"query": "Brest"}},
        {"type": "web_search_tool_result", "tool_use_id": "a", "content": [page]},
        {"type": "text", "text": "At noon."},
    ]
    messages = [*HI, {"role": "assistant", "content": blocks}, *HI]
    _, request = await play("/v1/messages", [], ReachedLength(0), messages=messages)
    prompt = load_tokenizer(tiny_model).decode(request.prompt)
    assert prompt.index("Brest") < prompt.index("Tides") < prompt.index("At noon.")
    assert "opaque" not in prompt


async def test_chat_and_messages_read_search_results_and_documents_alike(play, tiny_model):
    found = {"type": "search_result", "title": "Tides", "source": "book", "content": [{"type": "text", "text": "High"}]}
    parts = [found, {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Low"}}]
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": parts}]}
    for path, last in [
        ("/v1/chat/completions", {"role": "tool", "tool_call_id": "a", "content": parts}),
        ("/v1/messages", result),
    ]:
        _, request = await play(path, [], ReachedLength(0), messages=[{"role": "user", "content": parts}, last])
        assert load_tokenizer(tiny_model).decode(request.prompt).count("Title: Tides\nSource: book\nHigh\nLow") == 2


@pytest.mark.parametrize(
    ("reason", "words"),
    [
        (Stopped(2), ["tool_calls", "completed", "tool_use"]),
        (Stopped(StopMatch("x", len(CALL), len(CALL) + 1)), ["tool_calls", "completed", "tool_use"]),
        (ReachedLength(1), ["length", "incomplete", "max_tokens"]),
        (Aborted("Asked."), ["abort", "cancelled", "pause_turn"]),
    ],
)
async def test_a_whole_call_is_kept_and_the_finish_reason_is_accurate(play, reason, words):
    chat, response, message = [(await play(path, [CALL], reason))[0].json() for path in BODIES]
    assert [chat["choices"][0]["finish_reason"], response["status"], message["stop_reason"]] == words
    calls = chat["choices"][0]["message"]["tool_calls"][0]["function"], response["output"][0], message["content"][0]
    assert [call["name"] for call in calls] == ["f"] * 3


async def test_a_failure_is_the_last_event_of_a_stream(play):
    failure = Aborted("The step failed.", 500)
    chat, response, message = [frames((await play(path, ["So"], failure, stream=True))[0])[-1] for path in BODIES]
    assert chat["error"]["message"] == response["response"]["error"]["message"] == failure.message
    assert response["type"] == "response.failed"
    assert message == {"type": "error", "error": {"type": "api_error", "message": failure.message}}


@pytest.mark.parametrize("path", BODIES)
async def test_a_stream_stays_alive_while_a_call_is_held_back(play, path, monkeypatch):
    monkeypatch.setattr(sse, "COMMENT_SECONDS", 0.002)
    reply, _ = await play(path, ["So", CALL[:20], CALL[20:]], Stopped(2), pause=0.002, stream=True)
    assert "\n\n: working\n\n" in reply.text and "<tool_call>" not in reply.text
