"""gpt-oss's format in the three chat dialects, over a scripted engine."""

import json
import random

import httpx
import numpy as np
import pytest

from headrace.api.http.app import create_app
from headrace.core.errors import LaunchError
from headrace.core.messages import Stopped
from headrace.text.grammar.compiler import GrammarCompiler
from headrace.text.tokenizer import dummy_tokenizer, load_tokenizer
from tests.api.dialects import exchange
from tests.service.scripted import scripted_service
from tests.support.markers import HARMONY_MARKERS

pytestmark = pytest.mark.anyio

# Strict where the published template is: one leading instruction, one call a turn, and strings joined with `+`.
TEMPLATE = """\
<|start|>system<|message|>Reasoning: {{ reasoning_effort | default('medium') }}<|end|><|start|>developer<|message|>
{%- if messages[0].role in ('system', 'developer') %}{{ messages[0].content }}{% endif %}
{%- for tool in tools or () %}{{ '//' + tool.function.description + ' type ' + tool.function.name }}
    {%- for name, each in tool.function.parameters.properties.items() %} {{ name }}
        {%- if each.enum and each.default is defined %}{{ ' default: ' + each.default }}{% endif %}
    {%- endfor %}
{%- endfor %}<|end|>
{%- for turn in messages %}
    {%- if turn.tool_calls %}
        {%- if turn.content and turn.thinking %}{{ raise_exception('Not both.') }}{% endif %}
        {%- if turn.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ turn.thinking }}<|end|>{% endif %}
        {%- set call = turn.tool_calls[0].function -%}
        <|start|>assistant to=functions.{{ call.name }}<|channel|>commentary json<|message|>
        {{- call.arguments | tojson }}<|call|>
    {%- elif turn.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ turn.content }}<|end|>
    {%- elif turn.role in ('user', 'tool') %}<|start|>{{ turn.role }}<|message|>{{ turn.content }}<|end|>
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {
    "type": "object",
    "properties": {"n": {"enum": [1, 2], "default": 1}},
    "required": ["n"],
    "additionalProperties": False,
}
FUNCTION = {"name": "f", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
BODIES = {
    CHAT: {"messages": HI, "tools": TOOLS},
    RESPONSES: {"input": "Hi", "tools": [{"type": "function", **FUNCTION}]},
    MESSAGES: {
        "messages": HI,
        "max_tokens": 99,
        "thinking": {"type": "adaptive"},
        "tools": [{"name": "f", "input_schema": SCHEMA}],
    },
}
REASONING = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
PREAMBLE = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
CALL = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n":1}'
EARLY_CALL = ' to=functions.f<|channel|>commentary json<|message|>{"n": 1}'
FINAL = "<|channel|>final<|message|>"


class Harmony:
    def __init__(self, folder):
        dummy_tokenizer(300)._backend.save(str(folder / "tokenizer.json"))
        config = {"eos_token": "<|return|>", "additional_special_tokens": HARMONY_MARKERS}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        (folder / "chat_template.jinja").write_text(TEMPLATE)
        self.folder = str(folder)
        self.tokenizer = load_tokenizer(self.folder)
        self.ends = self.tokens("<|call|><|return|>")
        self.compiler = GrammarCompiler(self.tokenizer, self.tokenizer.vocab_size, self.ends)

    def tokens(self, text):
        return self.tokenizer.encode(text, False)

    async def post(self, path, output="", **fields):
        """The reply, and the engine's request. `output` is a text or its tokens."""
        service, engine = scripted_service(self.folder)
        tokens = [*(self.tokens(output) if isinstance(output, str) else output), self.ends[0]]
        async with httpx.AsyncClient(transport=httpx.ASGITransport(create_app(service)), base_url="http://a") as http:
            reply, requests = await exchange(http, engine, path, BODIES[path] | fields, tokens, Stopped(tokens[-1]))
        return reply, next(iter(requests), None)

    async def prompt(self, path=CHAT, **fields):
        return self.tokenizer.decode((await self.post(path, **fields))[1].prompt, skip_special_tokens=False)

    async def grammar(self, **fields):
        return (await self.post(CHAT, **fields))[1].grammar

    def accepts(self, grammar, text):
        constraint = self.compiler.compile(grammar).result()
        for token in [*self.tokens(text), self.ends[0]]:
            if (mask := constraint.mask()) and not mask[token // 8] >> token % 8 & 1:
                return False
            ended = constraint.advance(token)
        return ended


@pytest.fixture(scope="module")
def harmony(tmp_path_factory):
    return Harmony(tmp_path_factory.mktemp("harmony"))


async def test_each_dialect_gets_reasoning_text_and_call(harmony):
    replies, requests = zip(*[await harmony.post(path, REASONING + PREAMBLE + CALL) for path in BODIES], strict=True)
    assert requests[0].prompt == requests[1].prompt == requests[2].prompt
    chat, response, message = (reply.json() for reply in replies)
    said = chat["choices"][0]["message"]
    assert (said["reasoning_content"], said["content"]) == ("Hm.", "Wait.")
    assert said["tool_calls"][0]["function"] == {"name": "f", "arguments": '{"n": 1}'}
    assert chat["choices"][0]["finish_reason"] == "tool_calls"
    assert chat["usage"]["reasoning_tokens"] == len(harmony.tokens(REASONING.partition("<|start|>")[0]))
    assert [item["type"] for item in response["output"]] == ["reasoning", "message", "function_call"]
    assert [block["type"] for block in message["content"]] == ["thinking", "text", "tool_use"]


@pytest.mark.parametrize("path", BODIES)
async def test_a_stream_shows_no_header(harmony, path):
    text = (await harmony.post(path, f"{REASONING}{FINAL}Four.", stream=True))[0].text
    assert '"Hm."' in text and '"Four."' in text and "<|" not in text and "analysis" not in text


async def test_a_call_ends_the_answer_though_the_config_does_not_say_so(harmony):
    assert set(harmony.ends) <= scripted_service(harmony.folder)[0]._input_processor.eos_token_ids


async def test_the_template_gets_every_instruction_call_and_reasoning(harmony):
    calls = [{"id": n, "function": {"name": "f", "arguments": f'{{"n": {n}}}'}} for n in "12"]
    messages = [
        {"role": "system", "content": "Be."},
        {"role": "developer", "content": "Do."},
        *HI,
        {"role": "assistant", "reasoning_content": "Hm.", "content": "Wait.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": n, "content": n} for n in "12"),
    ]
    results = [
        EARLY_CALL.replace("1", n) + f"<|call|><|start|>tool<|message|>{n}<|end|><|start|>assistant" for n in "12"
    ]
    assert await harmony.prompt(messages=messages, reasoning_effort="xhigh") == (
        "<|start|>system<|message|>Reasoning: high<|end|><|start|>developer<|message|>Be.\n\nDo.// type f n default: 1"
        f"<|end|><|start|>user<|message|>Hi<|end|><|start|>assistant{REASONING}{PREAMBLE}{''.join(results)}"
    )


async def test_without_thinking_the_reasoning_is_empty(harmony):
    prompt = await harmony.prompt(reasoning_effort="none")
    assert "Reasoning: low" in prompt and prompt.endswith(REASONING.replace("Hm.", ""))
    assert prompt == await harmony.prompt(MESSAGES, thinking=None)


async def test_a_continued_message_is_text_from_its_first_token(harmony):
    fields = {"messages": [*HI, {"role": "assistant", "content": "So"}], "continue_final_message": True}
    reply, request = await harmony.post(CHAT, " to=be", regex="[a-z =]+", **fields)
    assert reply.json()["choices"][0]["message"]["content"] == " to=be"
    assert harmony.accepts(request.grammar, " to=be")
    forced = await harmony.grammar(tool_choice="required", **fields)
    assert harmony.accepts(forced, f"<|end|><|start|>assistant{CALL}") and not harmony.accepts(forced, CALL)


async def test_continued_reasoning_is_reasoning_from_its_first_token(harmony):
    chat = {"messages": [*HI, {"role": "assistant", "reasoning_content": "H"}], "continue_final_message": True}
    prefill = {"messages": [*HI, {"role": "assistant", "content": [{"type": "thinking", "thinking": "H"}]}]}
    output = REASONING.partition("H")[2] + f"{FINAL}Four."
    reply, request = await harmony.post(CHAT, output, **chat)
    message = reply.json()["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("m.", "Four.")
    assert harmony.tokenizer.decode(request.prompt, False).endswith("assistant<|channel|>analysis<|message|>H")
    blocks = (await harmony.post(MESSAGES, output, **prefill))[0].json()["content"]
    assert [block.get("thinking") or block["text"] for block in blocks] == ["m.", "Four."]


JSON = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
STRICT = {"tools": [{"type": "function", "function": FUNCTION | {"strict": True}}]}
BUDGET = {"custom_params": {"thinking_budget": 9}}
ANSWER, WRONG_CALL = FINAL + '{"n": 2}', CALL.replace("1", "3")


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"tool_choice": "required"}, [CALL, EARLY_CALL], [ANSWER, PREAMBLE + CALL, WRONG_CALL]),
        (STRICT, [CALL, PREAMBLE + EARLY_CALL, FINAL + "Any."], [WRONG_CALL, CALL.replace(".f", ".g")]),
        (JSON, [CALL, ANSWER], [FINAL + "Any.", ANSWER.replace("final", "commentary")]),
        (JSON | {"tools": None}, [ANSWER, ANSWER.replace("final", "final <|constrain|>json")], [CALL, '{"n": 2}']),
        (BUDGET, [WRONG_CALL, FINAL + "Any."], [REASONING + REASONING + ANSWER]),
        (BUDGET | {"tools": None}, [FINAL + "Any."], [REASONING + REASONING + ANSWER]),
    ],
)
async def test_a_grammar_describes_the_messages_after_the_reasoning(harmony, fields, good, bad):
    grammar = await harmony.grammar(**fields)
    for reasoning in ("", REASONING):
        assert [text for text in good + bad if harmony.accepts(grammar, reasoning + text)] == good


@pytest.mark.parametrize("fields", [{"tool_choice": "required"}, JSON | {"tools": None}])
async def test_whatever_a_grammar_allows_reads_as_what_was_asked(harmony, fields):
    grammar, rng = await harmony.grammar(**fields, **BUDGET), random.Random(0)
    for _ in range(10):
        constraint, tokens = harmony.compiler.compile(grammar).result(), []
        while True:
            allowed = np.flatnonzero(np.unpackbits(np.frombuffer(constraint.mask(), np.uint8), bitorder="little"))
            if constraint.advance(token := int(rng.choice(allowed))):
                break
            tokens.append(token)
        said = (await harmony.post(CHAT, tokens, **fields))[0].json()["choices"][0]["message"]
        text = said["tool_calls"][0]["function"]["arguments"] if "tool_choice" in fields else said["content"]
        assert json.loads(text) in ({"n": 1}, {"n": 2})


async def test_either_flag_chooses_the_format_and_they_must_agree(tiny_model):
    chat = scripted_service(tiny_model, reasoning_parser="gpt-oss")[0].chat
    assert chat.tool_call_parser == chat.reasoning_parser == "gpt-oss"
    with pytest.raises(LaunchError, match="must both be gpt-oss"):
        scripted_service(tiny_model, tool_call_parser="gpt-oss", reasoning_parser="qwen3")
