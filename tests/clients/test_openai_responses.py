import json
import re
from itertools import groupby

import openai
import pytest

from tests.clients.agents import CALL, QUESTION, WEATHER, City, openai_client

TOOL = {"type": "function", "name": "get_weather", "description": "Gets weather.", "parameters": WEATHER}
NAMED = {"type": "function", "name": "get_weather"}
PLAIN = {"model": "m", "temperature": 0, "max_output_tokens": 100}


@pytest.fixture
def client(smol):
    with openai_client(smol, strict=True) as client:
        yield client


@pytest.fixture
def thinking(thinker):
    with openai_client(thinker, strict=True) as client:
        yield client


def whole(client, **fields):
    return client.responses.parse(**PLAIN | fields)


def streamed(client, **fields):
    with client.responses.stream(**PLAIN | fields) as stream:
        return stream.get_final_response()


@pytest.mark.parametrize("respond", [whole, streamed])
def test_a_whole_tool_loop_and_structured_output(client, respond):
    first = respond(client, input=QUESTION, tools=[TOOL], tool_choice=NAMED)
    (call,) = first.output
    assert (first.status, call.name, json.loads(call.arguments)) == ("completed", "get_weather", {"city": "Paris"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "It is 23 degrees in Paris."}
    rest = {"tools": [TOOL], "tool_choice": "none", "text_format": City}
    stored = respond(client, input=[result], previous_response_id=first.id, **rest)
    replayed = respond(client, input=[*QUESTION, call.model_dump(), result], store=False, **rest)
    assert isinstance(stored.output_parsed, City) and stored.output_text == replayed.output_text
    assert stored.usage.input_tokens == replayed.usage.input_tokens


def test_the_events_of_reasoning_text_and_calls(thinking):
    extra = {
        "regex": re.escape(f"Looking.\n{CALL % 'Paris'}\n{CALL % 'Rome'}"),
        "custom_params": {"thinking_budget": 4},
    }
    fields = PLAIN | {"input": "Hi", "tools": [TOOL], "max_output_tokens": 300, "extra_body": extra}
    events = list(thinking.responses.create(stream=True, **fields))

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def text(kind):
        return item("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")

    call = item("function_call_arguments.delta", "function_call_arguments.done")
    expected = ["created", "in_progress", *text("reasoning_text"), *text("output_text"), *call, *call, "completed"]
    assert [kind for kind, _ in groupby(event.type.removeprefix("response.") for event in events)] == expected
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert response.output == [event.item for event in events if event.type == "response.output_item.done"]
    assert response.output_text == "Looking." and response.usage.output_tokens_details.reasoning_tokens == 4 + 1
    reasoning = "".join(event.delta for event in events if event.type == "response.reasoning_text.delta")
    assert thinking.responses.create(**fields).output[0].content[0].text == reasoning


@pytest.mark.parametrize("stream", [False, True])
def test_a_function_in_a_namespace_is_called_by_both_names(thinking, stream):
    space = {"type": "namespace", "name": "sky", "description": "The sky.", "tools": [TOOL]}
    fields = PLAIN | {"reasoning": {"effort": "none"}, "max_output_tokens": 200}
    tools = [TOOL, space, {"type": "web_search", "external_web_access": False}]
    text = f"{CALL % 'Paris'}\n{(CALL % 'Rome').replace('get_weather', 'sky.get_weather')}"
    reply = thinking.responses.create(
        input=QUESTION, tools=tools, stream=stream, extra_body={"regex": re.escape(text)}, **fields
    )
    first = list(reply)[-1].response if stream else reply
    assert [(call.namespace, call.name) for call in first.output] == [(None, "get_weather"), ("sky", "get_weather")]

    def next_prompt(**history):
        return thinking.responses.create(**fields | {"max_output_tokens": 1} | history).usage.input_tokens

    plain, inside = (call.model_dump() for call in first.output)
    flat = inside | {"namespace": None, "name": "sky.get_weather"}
    stored = next_prompt(input="On.", previous_response_id=first.id)
    for call in (inside, flat):
        assert next_prompt(input=[*QUESTION, plain, call, {"role": "user", "content": "On."}]) == stored


def test_a_response_that_is_cut_short_is_incomplete(thinking):
    fields = PLAIN | {"input": "Hi", "max_output_tokens": 3, "reasoning": {"effort": "none"}}
    *_, last = thinking.responses.create(stream=True, **fields)
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert [(item.type, item.status) for item in last.response.output] == [("message", "incomplete")]


def test_responses_are_stored_fetched_and_deleted(thinking):
    def create(**fields):
        return thinking.responses.create(**PLAIN | {"input": "Hi", "max_output_tokens": 2} | fields)

    plain, instructed, unstored = create(), create(instructions="Be brief.", metadata={"a": "b"}), create(store=False)
    assert thinking.responses.retrieve(instructed.id) == instructed and instructed.metadata == {"a": "b"}
    assert instructed.usage.input_tokens > plain.usage.input_tokens
    follower = create(previous_response_id=plain.id)
    thinking.responses.delete(plain.id)
    assert create(previous_response_id=follower.id).usage.input_tokens > follower.usage.input_tokens
    for gone in (plain.id, unstored.id):
        for use in (thinking.responses.retrieve, thinking.responses.delete, lambda id: create(previous_response_id=id)):
            with pytest.raises(openai.NotFoundError):
                use(gone)


def test_instructions_do_not_carry_over(thinking):
    fields = PLAIN | {"input": "Hi", "reasoning": {"effort": "none"}, "extra_body": {"regex": "Yes"}}
    firsts = [thinking.responses.create(instructions=text, **fields) for text in ("Be brief.", None)]
    seconds = [thinking.responses.create(previous_response_id=first.id, **fields) for first in firsts]
    assert seconds[0].usage.input_tokens == seconds[1].usage.input_tokens


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"background": True}, "background"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "web_search"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "x"}]}]}, "only text"),
        ({"input": [{"type": "computer_call", "id": "x"}]}, "computer_call"),
        ({"tools": [{"type": "namespace", "name": "a", "tools": [{"type": "mcp"}]}]}, "mcp"),
        ({"input": []}, "`input`"),
        ({"max_output_tokens": -2}, "`max_output_tokens`"),
        ({"text": {"format": {"type": "json_schema", "name": "a", "schema": {"not": {}}}}}, "text.format"),
    ],
)
def test_a_refusal_names_its_cause(thinking, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        thinking.responses.create(stream=True, **PLAIN | {"input": "Hi"} | fields)


@pytest.mark.parametrize("respond", [whole, streamed])
def test_a_custom_tool_gets_plain_text(thinking, respond):
    written = '<tool_call>\n{"name": "note", "arguments": {"input": "a\\n\\"b\\""}}\n</tool_call>'
    fields = {"tools": [{"type": "custom", "name": "note"}], "reasoning": {"effort": "none"}}
    (call,) = respond(thinking, input="Hi", extra_body={"regex": re.escape(written)}, **fields).output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "note", 'a\n"b"')


@pytest.mark.parametrize(
    ("syntax", "definition"), [("regex", r'say "[ab]{3}"\n'), ("lark", r'start: "say \"" /[ab]{3}/ "\"\n"')]
)
def test_a_forced_custom_tool_follows_its_grammar(thinking, syntax, definition):
    tool = {"type": "custom", "name": "run", "format": {"type": "grammar", "syntax": syntax, "definition": definition}}
    fields = {"tools": [tool], "tool_choice": {"type": "custom", "name": "run"}, "reasoning": {"effort": "none"}}
    (call,) = streamed(thinking, input="Hi", **fields).output
    assert re.fullmatch('say "[ab]{3}"\n', call.input)


def test_a_forced_shell_gives_its_own_kind_of_call(client):
    (call,) = streamed(client, input="Run `ls`.", tools=[{"type": "shell"}], tool_choice={"type": "shell"}).output
    assert (call.type, call.action.commands) == ("shell_call", ["ls"])


def test_input_items_are_counted_and_paged(thinking):
    items = [
        {"role": "developer", "content": "Be brief."},
        {"type": "additional_tools", "role": "developer", "tools": [{"type": "custom", "name": "note"}]},
        *QUESTION,
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"role": "assistant", "content": "Looking."},
        {"type": "custom_tool_call", "call_id": "a", "name": "note", "input": "b"},
        {"type": "custom_tool_call_output", "call_id": "a", "output": "c"},
    ]
    response = thinking.responses.create(**PLAIN | {"input": items, "max_output_tokens": 1})
    assert thinking.responses.input_tokens.count(input=items).input_tokens == response.usage.input_tokens
    listed = list(thinking.responses.input_items.list(response.id, order="asc", limit=3))
    assert [item.type for item in listed] == [item.get("type", "message") for item in items]
    assert list(thinking.responses.input_items.list(response.id, limit=2)) == listed[::-1]
    references = [{"type": "item_reference", "id": item.id} for item in listed]
    assert thinking.responses.input_tokens.count(input=references).input_tokens == response.usage.input_tokens


def test_a_compacted_conversation_is_shorter_and_goes_on(thinker):
    chat = [*QUESTION, {"role": "assistant", "content": "It is warm. " * 80}]
    with openai_client(thinker) as client:  # The SDK's strict types have no room for the user messages that are kept.
        compacted = client.responses.compact(
            model="m", input=chat, reasoning={"effort": "none"}, extra_body={"seed": 1}
        )
        assert [item.type for item in compacted.output] == ["message", "compaction"]
        assert compacted.usage.output_tokens > 0
        later = client.responses.create(**PLAIN | {"input": [*compacted.output, *QUESTION], "max_output_tokens": 1})
        assert later.usage.input_tokens < client.responses.input_tokens.count(input=chat).input_tokens
