"""The chat format that is chosen at launch, through the chat route and a scripted engine."""

import json

import httpx
import pytest

from headrace.api.http.app import create_app
from headrace.core.messages import Stopped
from headrace.text.tokenizer import dummy_tokenizer, load_tokenizer
from tests.api.dialects import exchange
from tests.service.scripted import scripted_service

pytestmark = pytest.mark.anyio

TEMPLATE = (
    "{% for turn in messages %}[{{ turn.role }}]{{ turn.content }}"
    "{% for call in turn.tool_calls %}{% set f = call.function %}CALL{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
ARGUMENTS = '{"days": 2, "zip": "75001"}'
# Each case has a call in Jinja, the same call as the model writes it, and the markers that are special tokens.
CALLS = {
    # As DeepSeek's templates do, this one fails on arguments that are not text.
    "mistral": (
        "{{ '[TOOL_CALLS]' + f.name + '[ARGS]' + f.arguments }}",
        f"[TOOL_CALLS]f[ARGS]{ARGUMENTS}",
        ["[TOOL_CALLS]", "[ARGS]"],
    ),
    "inferred": (
        "<|use|>{{ f.name }}{% for key, value in f.arguments.items() %}<|key|>{{ key }}<|is|>{{ value }}<|;|>"
        "{% endfor %}<|used|>",
        "<|use|>f<|key|>days<|is|>2<|;|><|key|>zip<|is|>75001<|;|><|used|>",
        ["<|use|>", "<|key|>", "<|is|>", "<|;|>", "<|used|>"],
    ),
}
SCHEMA = {"type": "object", "properties": {"zip": {"type": "string"}, "days": {"type": "integer"}}}
BODY = {
    "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
    "messages": [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": ARGUMENTS}}]},
        {"role": "tool", "tool_call_id": "a", "content": "Rain"},
    ],
}
FUNCTION = {"name": "f", "arguments": ARGUMENTS}


def serve(folder, call, special=(), config=None, template=TEMPLATE, **flags):
    dummy_tokenizer(300)._backend.save(str(folder / "tokenizer.json"))
    config = {"eos_token": "<end>", "additional_special_tokens": special} | (config or {})
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(template.replace("CALL", call))
    service, engine = scripted_service(str(folder), **flags)
    return httpx.AsyncClient(transport=httpx.ASGITransport(create_app(service)), base_url="http://a"), engine


async def chat(folder, http, engine, output, body=BODY):
    """Returns the reply's message and the prompt."""
    tokenizer = load_tokenizer(str(folder))
    tokens = tokenizer.encode(f"{output}<end>", False)
    reply, (request,) = await exchange(http, engine, "/v1/chat/completions", body, tokens, Stopped(tokens[-1]))
    return reply.json()["choices"][0]["message"], tokenizer.decode(request.prompt, skip_special_tokens=False)


@pytest.mark.parametrize("flag", ["auto", "hermes"])
@pytest.mark.parametrize("name", CALLS)
async def test_a_call_is_read_and_the_template_writes_earlier_ones(tmp_path, name, flag, caplog):
    call, output, special = CALLS[name]
    with caplog.at_level("INFO", "headrace"):
        http, engine = serve(tmp_path, call, special, tool_call_parser=flag)
    async with http:
        message, prompt = await chat(tmp_path, http, engine, f"Again.{output}")
        info = (await http.get("/model_info")).json()
    assert (message["content"], [call["function"] for call in message["tool_calls"]]) == ("Again.", [FUNCTION])
    assert prompt.endswith(f"{output}<end>[tool]Rain<end>[assistant]")
    assert info["tool_call_parser"] == name and info["chat_format"].startswith(f"tool calls: {name} (")
    assert f"Chat format: {info['chat_format']}" in caplog.text


async def test_the_checkpoints_response_template_is_used(tmp_path):
    calls = {"open": "<go>", "close": "</go>", "content": "json", "transform": {"function": "{content}"}}
    fields = {"thinking": {"open": "<hm>", "close": "</hm>"}, "tool_calls": calls}
    http, engine = serve(tmp_path, "", config={"response_template": {"start_anchor": "[assistant]", "fields": fields}})
    async with http:
        message, _ = await chat(
            tmp_path, http, engine, f'<hm>So.</hm><go>{{"name": "f", "arguments": {ARGUMENTS}}}</go>'
        )
    assert (message["reasoning_content"], [call["function"] for call in message["tool_calls"]]) == ("So.", [FUNCTION])


async def test_tools_are_refused_if_their_format_cannot_be_parsed(tmp_path):
    http, engine = serve(tmp_path, "do {{ f.name }} with {{ f.arguments.values() | join(' and ') }}")
    async with http:
        reply = await http.post("/v1/chat/completions", json=BODY)
        message, _ = await chat(tmp_path, http, engine, "Hello.", BODY | {"tool_choice": "none"})
        info = (await http.get("/model_info")).json()
    assert reply.status_code == 400 and "cannot be parsed: 'do probe_first with" in reply.text
    assert message["content"] == "Hello."
    assert info["tool_call_parser"] is None and info["chat_format"].startswith("tool calls: refused")


async def test_a_template_that_only_lists_tools_takes_a_forced_call(tmp_path):
    http, engine = serve(tmp_path, "", template="{{ tools | tojson }}" + TEMPLATE)
    output = f'<tool_call>\n{{"name": "f", "arguments": {ARGUMENTS}}}\n</tool_call>'
    async with http:
        reply = await http.post("/v1/chat/completions", json=BODY)
        message, _ = await chat(tmp_path, http, engine, output, BODY | {"tool_choice": "required"})
    assert reply.status_code == 400 and "`tool_choice` must force a call" in reply.text
    assert [call["function"] for call in message["tool_calls"]] == [FUNCTION]


async def test_the_prompt_may_open_reasoning_with_a_marker_of_many_tokens(tmp_path):
    start = "<my_private_notes_on_the_question>"
    turn = "{% if turn.thinking %}" + start + "{{ turn.thinking }}<reply>{% endif %}{{ turn.content }}"
    template = TEMPLATE.replace("{{ turn.content }}", turn).replace("%}[assistant]", "%}[assistant]" + start)
    http, engine = serve(tmp_path, "", template=template)
    async with http:
        message, _ = await chat(tmp_path, http, engine, "Hm.<reply>Yes.", {"messages": BODY["messages"][:1]})
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "Yes.")
