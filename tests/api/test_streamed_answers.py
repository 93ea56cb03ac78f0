"""Streamed tool calls as the real SDKs read them, and the logprobs of an answer with reasoning."""

import asyncio
import json
from contextlib import asynccontextmanager

import anthropic
import httpx2
import openai
import pytest

from headrace.api.http.app import create_app
from headrace.api.http.routes.openai.broken_calls import BROKEN_ARGUMENTS
from headrace.core.messages import ReachedLength, Stopped
from headrace.core.sampling import TokenLogprob
from headrace.service.chat.answer_plan import AnswerPlan
from headrace.service.outputs.answer_reader import BrokenCall, CallArguments, CallEnd, CallStart, Text
from headrace.text.tokenizer import load_tokenizer
from tests.service.scripted import scripted_service, settle

pytestmark = pytest.mark.anyio

HI = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "write", "parameters": SCHEMA}}]
EOS = 7
LOOP_TURNS = 20  # more than it takes a stream to read an output

GOOD = [[CallStart("write")], [CallArguments('{"text": "a')], [CallArguments('b"}'), CallEnd()]]
BROKEN = [[CallStart("write"), CallArguments('{"text": "c')], [BrokenCall("<call>c")]]
BROKEN_AT_ONCE = [[CallStart("write")], [BrokenCall("<call>")]]


class ScriptedParser:
    """Emits the next list of pieces for each token, which the tests make one character long."""

    def __init__(self, steps):
        self._steps = iter(steps)

    def feed(self, text):
        return [piece for _ in text for piece in next(self._steps)]

    def finish(self, text, cut_short):
        return self.feed(text)


@pytest.fixture
def model(tiny_model):
    """Serves one request, whose output is `tokens`, `group` of them at a time. Gives the arguments of an SDK client."""

    @asynccontextmanager
    async def model(tokens, reason, group=1, **flags):
        service, engine = scripted_service(tiny_model, **flags)

        async def write():
            await settle(lambda: engine.live)
            (rid,) = engine.live
            for start in range(0, len(tokens), group):
                part = tokens[start : start + group]
                scores = [TokenLogprob(token, float(-index)) for index, token in enumerate(part, start)]
                engine.emit(rid, part, reason if start + group >= len(tokens) else None, logprobs=scores)
                for _ in range(LOOP_TURNS):
                    await asyncio.sleep(0)

        writer = asyncio.create_task(write())
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(create_app(service))) as http:
            yield {"http_client": http, "api_key": "none", "max_retries": 0}
        await writer

    return model


@pytest.fixture
def parsed_as(model, tiny_model, monkeypatch):
    def parsed_as(steps, cut_short=False):
        monkeypatch.setattr(AnswerPlan, "parser", lambda _: ScriptedParser(steps))
        tokens = load_tokenizer(tiny_model).encode("a", False) * len(steps)
        return model(tokens, ReachedLength(len(tokens))) if cut_short else model([*tokens, EOS], Stopped(EOS))

    return parsed_as


def chat_client(options):
    return openai.AsyncOpenAI(base_url="http://127.0.0.1/v1", **options).chat.completions


async def test_openais_sdk_assembles_each_call_from_its_fragments(parsed_as):
    steps = [[Text("So.")], *GOOD[:2], GOOD[2] + GOOD[0] + GOOD[1], GOOD[2]]
    async with parsed_as(steps) as options, chat_client(options).stream(**HI) as stream:
        events = [event async for event in stream if event.type == "tool_calls.function.arguments.delta"]
        (choice,) = (await stream.get_final_completion()).choices
    fragments = [(0, ""), (0, '{"text": "a'), (0, 'b"}'), (1, '{"text": "a'), (1, 'b"}')]
    assert [(event.index, event.arguments_delta) for event in events] == fragments
    calls = choice.message.tool_calls
    assert [(call.function.name, call.function.arguments) for call in calls] == [("write", '{"text": "ab"}')] * 2
    assert (choice.finish_reason, choice.message.content, len({call.id for call in calls})) == ("tool_calls", "So.", 2)


async def test_the_older_functions_get_a_function_call(parsed_as):
    fields = HI | {"functions": [{"name": "write", "parameters": SCHEMA}], "function_call": {"name": "write"}}
    async with parsed_as(GOOD) as options:
        (whole,) = (await chat_client(options).create(**fields)).choices
        with pytest.raises(openai.BadRequestError, match="`functions` cannot be combined with `tools`"):
            await chat_client(options).create(**fields, tools=[{"type": "function", "function": {"name": "f"}}])
        with pytest.raises(openai.BadRequestError, match="`function_call` names 'read', which is not in `functions`"):
            await chat_client(options).create(**fields | {"function_call": {"name": "read"}})
    async with parsed_as(GOOD) as options, chat_client(options).stream(**fields) as stream:
        (streamed,) = (await stream.get_final_completion()).choices
    for choice in (whole, streamed):
        assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
        assert (choice.message.function_call.name, choice.message.function_call.arguments) == (
            "write",
            '{"text": "ab"}',
        )


@pytest.mark.parametrize("broken", [BROKEN, BROKEN_AT_ONCE])
async def test_a_broken_call_in_a_chat_is_text_or_else_unusable(parsed_as, broken):
    raw = broken[-1][0].text
    async with parsed_as(GOOD + broken) as options:
        (choice,) = (await chat_client(options).create(**HI)).choices
    assert (choice.finish_reason, choice.message.content, len(choice.message.tool_calls)) == ("tool_calls", raw, 1)

    async with parsed_as(GOOD + broken) as options, chat_client(options).stream(**HI) as stream:
        (choice,) = (await stream.get_final_completion()).choices
    assert (choice.finish_reason, choice.message.content) == ("stop", raw)
    for ending in ("", "}", '"}'):  # what a client may add to repair the arguments
        with pytest.raises(json.JSONDecodeError):
            json.loads(choice.message.tool_calls[1].function.arguments + ending)


@pytest.mark.parametrize(
    ("steps", "cut_short", "stop_reason", "texts"),
    [
        (GOOD, False, "tool_use", ["ab"]),
        (BROKEN, True, "max_tokens", []),
        ([*BROKEN, [Text("Oops.")], *GOOD], False, "end_turn", []),
        (BROKEN_AT_ONCE, False, "end_turn", []),
    ],
)
async def test_anthropics_tool_runner_runs_only_a_complete_call(parsed_as, steps, cut_short, stop_reason, texts):
    written = []

    @anthropic.beta_async_tool
    async def write(text: str = "") -> str:
        """Writes."""
        written.append(text)
        return "Done."

    async with parsed_as(steps, cut_short) as options:
        client = anthropic.AsyncAnthropic(base_url="http://127.0.0.1", **options)
        runner = client.beta.messages.tool_runner(**HI, max_tokens=2, tools=[write], stream=True, max_iterations=1)
        async for stream in runner:
            fragments = [event.partial_json async for event in stream if event.type == "input_json"]
            message = await stream.get_final_message()
    assert (message.stop_reason, written, len(message.content)) == (stop_reason, texts, len(texts))
    assert fragments[0].startswith("{") and len(fragments) == 1 + len(texts)


async def test_a_broken_call_in_a_response_is_never_completed(parsed_as):
    async with parsed_as(GOOD + BROKEN) as options:
        client = openai.AsyncOpenAI(base_url="http://127.0.0.1/v1", **options)
        tools = [{"type": "function", "name": "write", "parameters": SCHEMA}]
        events = [event async for event in await client.responses.create(input="Hi", tools=tools, stream=True)]
    done = [event.arguments for event in events if event.type == "response.function_call_arguments.done"]
    calls = [item for item in events[-1].response.output if item.type == "function_call"]
    assert done == [call.arguments for call in calls if call.status == "completed"] == ['{"text": "ab"}']
    deltas = [event.delta for event in events if event.type == "response.function_call_arguments.delta"]
    assert "".join(deltas[2:]) == calls[1].arguments == '{"text": "c' + BROKEN_ARGUMENTS


CALL = '<tool_call>\n{"name": "write", "arguments": {"text": "think"}}\n</tool_call>'


async def test_a_long_argument_arrives_as_the_model_writes_it(model, tiny_model):
    words = " one two three four five six"
    tokens = load_tokenizer(tiny_model).encode(CALL.replace("think", words), False)
    async with model([*tokens, EOS], Stopped(EOS)) as options, chat_client(options).stream(**HI, tools=TOOLS) as stream:
        parts = [each.arguments_delta async for each in stream if each.type == "tool_calls.function.arguments.delta"]
        (choice,) = (await stream.get_final_completion()).choices
    assert {" two", " three", " four", " five"} <= set(parts)
    assert (choice.finish_reason, json.loads("".join(parts))) == ("tool_calls", {"text": words})


@pytest.mark.parametrize(
    ("parts", "fields", "reported"),
    [
        (["<think>\nthink so\n</think>", "\n\n", "think 🦀 <", " so"], {}, [2, 3]),
        (["<think>so</think>", "think", "\n", CALL], {}, [1]),
        (["<think>", "never closed"], {}, []),
        (["<think>a</think>", CALL[: CALL.index('"text"')], "<", "<", "b"], {}, [1, 2, 3, 4]),
        (["<", "thin ice"], {}, [0, 1]),
        (["<think>a</think>", "b"], {"stop_regex": "z+"}, [1]),
        (["<think>a</think>", "b"], {"separate_reasoning": False}, [0, 1]),
        (["<think>a</think>", "b"], {"return_token_ids": True}, [0, 1]),
    ],
)
async def test_logprobs_are_those_of_the_content(model, tiny_model, parts, fields, reported):
    tokenizer = load_tokenizer(tiny_model)
    tagged = [(token, index) for index, part in enumerate(parts) for token in tokenizer.encode(part, False)]
    tokens = [token for token, _ in tagged]
    expected = [-position for position, (_, index) in enumerate(tagged) if index in reported]
    for stream, group in (False, len(tokens)), (True, 1):
        async with model(tokens, ReachedLength(len(tokens)), group, reasoning_parser="qwen3") as options:
            reply = await chat_client(options).create(
                **HI, tools=TOOLS, logprobs=True, stream=stream, extra_body=fields
            )
            chunks = [chunk async for chunk in reply] if stream else [reply]
        assert [item.logprob for chunk in chunks for item in chunk.choices[0].logprobs.content] == expected
