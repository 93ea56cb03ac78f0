"""The real SmolLM3-3B, launched with no flags, reasons and then uses a tool of its own accord in each chat API."""

import json
from typing import NamedTuple

import pytest
from huggingface_hub import snapshot_download

from tests.clients.agents import anthropic_client, openai_client
from tests.support.server import Server

TIMEOUT = 1800  # seconds; two cores write about four tokens a second

pytestmark = [pytest.mark.smollm3, pytest.mark.timeout(TIMEOUT)]

SYSTEM = "Think briefly."  # replaces the template's long default, which asks for long reasoning
QUESTION = {"role": "user", "content": "What is the temperature in Oslo now?"}
TOOL = {"name": "get_temperature", "description": "Gets the current temperature in a city."}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
RESULT = '{"city": "Oslo", "celsius": 17}'
MAX_TOKENS = 768


class Turn(NamedTuple):
    reasoning: str
    text: str
    calls: list  # the name and the arguments of each
    stop_reason: str


@pytest.fixture(scope="module")
def server():
    model = snapshot_download("HuggingFaceTB/SmolLM3-3B", allow_patterns=["*.json", "*.jinja", "*.safetensors"])
    with Server(model) as server:
        yield server
        server.assert_healthy()


# Each of these generators streams one turn at a time, and answers its calls with `RESULT`.


def chat(server):
    messages = [{"role": "system", "content": SYSTEM}, QUESTION]
    tools = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
    with openai_client(server) as client:
        while True:
            request = {"model": "m", "messages": messages, "tools": tools, "max_tokens": MAX_TOKENS, "temperature": 0}
            with client.chat.completions.stream(**request, timeout=TIMEOUT) as stream:
                (choice,) = stream.get_final_completion().choices
            message, calls = choice.message, choice.message.tool_calls or []
            called = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
            reasoning = getattr(message, "reasoning_content", None) or ""
            yield Turn(reasoning, message.content or "", called, choice.finish_reason)
            messages.append(message.model_dump(exclude_none=True))
            messages += [{"role": "tool", "tool_call_id": call.id, "content": RESULT} for call in calls]


def responses(server):
    request = {"model": "m", "instructions": SYSTEM, "max_output_tokens": MAX_TOKENS, "temperature": 0}
    request |= {"tools": [TOOL | {"type": "function", "parameters": SCHEMA}], "input": [QUESTION]}
    with openai_client(server) as client:
        while True:
            *_, last = client.responses.create(**request, stream=True, timeout=TIMEOUT)
            response = last.response
            reasoning = [part.text for item in response.output if item.type == "reasoning" for part in item.content]
            calls = [item for item in response.output if item.type == "function_call"]
            called = [(call.name, json.loads(call.arguments)) for call in calls]
            yield Turn("".join(reasoning), response.output_text, called, response.status)
            results = [{"type": "function_call_output", "call_id": call.call_id, "output": RESULT} for call in calls]
            request |= {"previous_response_id": response.id, "input": results}


def messages(server):
    history = [QUESTION]
    request = {"model": "m", "system": SYSTEM, "max_tokens": MAX_TOKENS, "extra_body": {"temperature": 0}}
    request |= {"tools": [TOOL | {"input_schema": SCHEMA}], "thinking": {"type": "adaptive"}}
    with anthropic_client(server) as client:
        while True:
            with client.messages.stream(**request, messages=history, timeout=TIMEOUT) as stream:
                message = stream.get_final_message()
            reasoning = "".join(block.thinking for block in message.content if block.type == "thinking")
            text = "".join(block.text for block in message.content if block.type == "text")
            calls = [block for block in message.content if block.type == "tool_use"]
            yield Turn(reasoning, text, [(call.name, call.input) for call in calls], message.stop_reason)
            results = [{"type": "tool_result", "tool_use_id": call.id, "content": RESULT} for call in calls]
            history += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]


@pytest.mark.parametrize(
    ("converse", "stop_reasons"),
    [(chat, ["tool_calls", "stop"]), (responses, ["completed", "completed"]), (messages, ["tool_use", "end_turn"])],
    ids=["chat", "responses", "messages"],
)
def test_an_unforced_tool_loop_with_its_reasoning_separated(server, converse, stop_reasons):
    turns = converse(server)
    first = next(turns)
    print(first)
    assert first.calls == [("get_temperature", {"city": "Oslo"})]
    second = next(turns)
    print(second)
    turns.close()
    assert "17" in second.text and not second.calls
    assert [first.stop_reason, second.stop_reason] == stop_reasons
    assert first.reasoning.strip()
    for turn in (first, second):
        assert "think>" not in turn.reasoning + turn.text and "tool_call>" not in turn.text
