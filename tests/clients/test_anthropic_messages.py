import json

import anthropic
import pytest

from tests.clients.agents import QUESTION, WEATHER, City, anthropic_client

CACHED = {"cache_control": {"type": "ephemeral"}}
TOOL = {"name": "get_weather", "description": "Gets weather.", "input_schema": WEATHER, **CACHED}
PLAIN = {"model": "m", "max_tokens": 100, "messages": QUESTION, "extra_body": {"temperature": 0}}


@pytest.fixture
def client(smol):
    with anthropic_client(smol) as client:
        yield client


@pytest.fixture
def thinking(thinker):
    with anthropic_client(thinker) as client:
        yield client


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def ask(client, **fields):
    """Returns the non-streaming reply, after checking that the client's stream helper assembles the same one."""

    def gist(message):
        blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, prompt_tokens(message), message.usage.output_tokens

    whole = client.messages.parse(**PLAIN | fields)
    with client.messages.stream(**PLAIN | fields) as stream:
        assert gist(stream.get_final_message()) == gist(whole)
    return whole


def test_a_whole_tool_loop(client):
    first = ask(client, tools=[TOOL], tool_choice={"type": "any", "disable_parallel_tool_use": True})
    (call,) = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "get_weather", {"city": "Paris"})
    text = [{"type": "text", "text": "It is 23 degrees in Paris."}]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": text, **CACHED}
    history = [*QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    (answer,) = ask(client, messages=history, tools=[TOOL], tool_choice={"type": "none"}, max_tokens=40).content
    assert "23" in answer.text


def test_structured_output(client):
    message = ask(client, output_format=City)
    assert isinstance(message.parsed_output, City) and message.stop_reason == "end_turn"


def test_a_prefill_is_continued_up_to_a_stop_sequence(client):
    messages = [{"role": "user", "content": "Count to ten."}, {"role": "assistant", "content": "1, 2, 3,"}]
    message = ask(client, messages=messages, stop_sequences=["6"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (" 4, 5, ", "stop_sequence", "6")


def test_a_budget_means_nothing_to_a_model_that_does_not_think(client):
    message = ask(client, thinking={"type": "enabled", "budget_tokens": 1024}, max_tokens=3)
    assert ([block.type for block in message.content], message.stop_reason) == (["text"], "max_tokens")


def test_thinking_comes_before_a_call_and_goes_back_into_the_prompt(thinking):
    fields = {"tools": [TOOL], "thinking": {"type": "enabled", "budget_tokens": 6}}
    message = ask(thinking, tool_choice={"type": "tool", "name": "get_weather"}, **fields)
    reasoning, call = message.content
    assert reasoning.thinking and reasoning.signature and call.input["city"] in ("Paris", "Rome")
    assert message.usage.output_tokens_details.thinking_tokens == 6 + 1

    def count(*content):
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id}]}
        history = [*QUESTION, {"role": "assistant", "content": content}, result]
        return thinking.messages.count_tokens(model="m", messages=history, **fields).input_tokens

    assert count(reasoning, call) > count(call)
    assert [block.type for block in ask(thinking, max_tokens=3).content] == ["text"]


def test_tokens_are_counted_as_a_message_and_a_chat_count_them(thinker, thinking):
    fields = {"system": [{"type": "text", "text": "Be brief.", **CACHED}], "tools": [TOOL]}
    blocks = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    count = thinking.messages.count_tokens(model="m", messages=blocks, **fields).input_tokens
    function = {"name": TOOL["name"], "description": TOOL["description"], "parameters": WEATHER}
    chat = {
        "messages": [{"role": "system", "content": "Be brief."}, *QUESTION],
        "tools": [{"type": "function", "function": function}],
        "chat_template_kwargs": {"enable_thinking": False},
    }
    assert (
        count == prompt_tokens(ask(thinking, max_tokens=1, **fields)) == thinker.post("/tokenize", chat).json()["count"]
    )


def test_a_billing_line_stays_out_of_the_prompt(thinking):
    def send(*texts):
        system = [{"type": "text", "text": text} for text in (*texts, "Be kind. " * 40)]
        return thinking.messages.create(**PLAIN | {"system": system, "max_tokens": 1})

    plain, billed = send(), send("x-anthropic-billing-header: cc_version=2.1; cch=1a2b3;")
    assert prompt_tokens(billed) == prompt_tokens(plain) and billed.usage.input_tokens <= 16


def test_a_tool_search_may_return_references(thinking):
    def count(content):
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "search", "input": {}}]}
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": content}]}
        return thinking.messages.count_tokens(model="m", messages=[*QUESTION, call, result]).input_tokens

    assert count([{"type": "tool_reference", "tool_name": "find"}]) == count("The tool find is available.")


def test_a_length_beyond_the_context_is_clipped(thinking):
    message = ask(thinking, messages=[{"role": "user", "content": " a" * 1000}], max_tokens=8000)
    assert message.stop_reason == "model_context_window_exceeded"
    assert prompt_tokens(message) + message.usage.output_tokens == 1024


def test_events_are_named_and_an_abort_pauses_the_turn(thinker):
    assert thinker.post("/pause_generation", {}).status_code == 200
    with thinker.http.stream(
        "POST", "/v1/messages", json={"messages": QUESTION, "max_tokens": 9, "stream": True}
    ) as reply:
        thinker.post("/abort_request", {"rid": "msg_", "prefix": True})
        lines = [line.split(": ", 1)[1] for line in reply.iter_lines() if line]
    thinker.post("/continue_generation", {})
    events = [json.loads(line) for line in lines[1::2]]
    assert lines[::2] == [event["type"] for event in events] == ["message_start", "message_delta", "message_stop"]
    assert events[1]["delta"]["stop_reason"] == "pause_turn"


def test_a_wrong_key_is_refused(thinker):
    with anthropic_client(thinker, key="wrong") as client, pytest.raises(anthropic.AuthenticationError) as caught:
        client.messages.create(**PLAIN)
    assert caught.value.body == {"type": "error", "error": {"type": "authentication_error", "message": "Unauthorized"}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "`messages`"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]}, "image"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "other"}}, "other"),
        ({"messages": [{"role": "user", "content": " a" * 2000}]}, "prompt is too long: .* 1024 tokens"),
        ({"max_tokens": -2}, "`max_tokens`"),
        ({"stop_sequences": ["a"] * 99}, "`stop_sequences`"),
    ],
)
def test_a_refusal_names_its_cause(thinking, fields, cause):
    with pytest.raises(anthropic.BadRequestError, match=cause) as caught:
        thinking.messages.create(stream=True, **PLAIN | fields)
    assert caught.value.body["error"]["type"] == "invalid_request_error"
