"""Tool call formats detected from the chat template, through the chat route and a scripted engine."""

import json

import httpx
import pytest

from headrace.api.http.app import create_app
from headrace.core.messages import Stopped
from headrace.text.chat.parsers.pieces import ToolCall
from headrace.text.chat.parsers.tool_formats import CALL_BEGIN, CALL_SEPARATOR, CALLS_BEGIN, TOOL_FORMATS
from headrace.text.tokenizer import dummy_tokenizer, load_tokenizer
from tests.api.dialects import exchange
from tests.service.scripted import scripted_service

pytestmark = pytest.mark.anyio

# As DeepSeek's do, these two list no tools, and fail on arguments that are not text.
CALLS = {
    "deepseekv3": f"{CALLS_BEGIN}{CALL_BEGIN}"
    f"{{{{ call.type + '{CALL_SEPARATOR}' + name + '```json' + call.function.arguments }}}}",
    "deepseekv31": f"{CALLS_BEGIN}{CALL_BEGIN}{{{{ name + '{CALL_SEPARATOR}' + call.function.arguments }}}}",
    "gemma4": "<|tool_call>call:{{ name }}{{ call.function.arguments | tojson }}",
    "glm": "<tool_call>{{ name }}<arg_key><arg_value>{{ call.function.arguments | tojson }}",
    "lfm2": "<|tool_call_start|>[{{ name }}{{ call.function.arguments | tojson }}",
    "qwen3_coder": "<tool_call><function={{ name }}><parameter={{ call.function.arguments | tojson }}",
}
TEMPLATE = (
    "{% for turn in messages %}[{{ turn.role }}]{{ turn.content }}"
    "{% for call in turn.tool_calls %}{% set name = call.function.name %}CALL{% endfor %}{% endfor %}"
)
ARGUMENTS = '{"days": 2, "zip": "75001"}'
SCHEMA = {"type": "object", "properties": {"zip": {"type": "string"}, "days": {"type": "integer"}}}
BODY = {
    "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
    "messages": [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": ARGUMENTS}}]},
        {"role": "tool", "tool_call_id": "a", "content": "Rain"},
    ],
}


async def chat(folder, name, output, **flags):
    """The reply's message and the prompt. The format's markers are special tokens."""
    dummy_tokenizer(300)._backend.save(str(folder / "tokenizer.json"))
    config = {"eos_token": "<end>", "additional_special_tokens": TOOL_FORMATS[name].special}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("CALL", CALLS[name]))
    tokenizer, (service, engine) = load_tokenizer(str(folder)), scripted_service(str(folder), **flags)
    tokens = tokenizer.encode(f"{output}<end>", False)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(create_app(service)), base_url="http://a") as http:
        reply, (request,) = await exchange(http, engine, "/v1/chat/completions", BODY, tokens, Stopped(tokens[-1]))
    return reply.json()["choices"][0]["message"], tokenizer.decode(request.prompt, skip_special_tokens=False)


@pytest.mark.parametrize("name", CALLS)
async def test_a_call_is_read_and_the_template_writes_earlier_ones(tmp_path, name):
    message, prompt = await chat(tmp_path, name, "Again." + TOOL_FORMATS[name].write([ToolCall("f", ARGUMENTS)]))
    assert message["content"] == "Again."
    assert [call["function"] for call in message["tool_calls"]] == [{"name": "f", "arguments": ARGUMENTS}]
    assert prompt.endswith(f"{ARGUMENTS}[tool]Rain") and "<tool_response>" not in prompt


async def test_a_parser_that_is_named_keeps_the_templates_own_calls_out_of_the_prompt(tmp_path):
    _, prompt = await chat(tmp_path, "deepseekv3", "", tool_call_parser="hermes")
    assert CALL_SEPARATOR not in prompt and prompt.endswith("<tool_response>\nRain\n</tool_response>")
