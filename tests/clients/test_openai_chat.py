import json
import re

import openai
import pytest

from tests.clients.agents import CALL, QUESTION, WEATHER, City, openai_client
from tests.support.markers import write_marker_model
from tests.support.server import Server

TOOL = {"type": "function", "function": {"name": "get_weather", "description": "Gets weather.", "parameters": WEATHER}}
STRICT = {"type": "function", "function": TOOL["function"] | {"strict": True}}
CLOCK = {"type": "function", "function": {"name": "get_time"}}
NAMED = {"type": "function", "function": {"name": "get_weather"}}
NO_REASONING = {"chat_template_kwargs": {"enable_thinking": False}}


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]


def ask(server, messages=QUESTION, extra=None, **fields):
    """Returns the non-streaming reply, after checking that the client's stream helper assembles the same one."""
    fields = {"model": "m", "messages": messages, "temperature": 0, "max_tokens": 150, "extra_body": extra} | fields
    with openai_client(server) as client:
        whole = client.chat.completions.create(**fields)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(stream=True, stream_options={"include_usage": True}, **fields):
            state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot

    def gist(reply):
        reasonings = [getattr(each.message, "reasoning_content", None) for each in reply.choices]
        answers = [(each.message.content or "", calls_of(each.message), each.finish_reason) for each in reply.choices]
        return reasonings, answers, reply.usage.completion_tokens, reply.usage.reasoning_tokens

    assert gist(streamed) == gist(whole)
    return whole


def saying(server, text, **fields):
    """Returns the choice of a reply in which the model is forced to write `text`."""
    return ask(server, extra={"regex": re.escape(text), **NO_REASONING}, **fields).choices[0]


def test_a_whole_tool_loop_on_a_model_whose_template_knows_no_tools(smol):
    first = ask(smol, tools=[CLOCK, TOOL], tool_choice="required").choices[0]
    assert (first.finish_reason, first.message.content) == ("tool_calls", None)
    assert calls_of(first.message) == [("get_weather", {"city": "Paris"})]
    result = {"role": "tool", "tool_call_id": first.message.tool_calls[0].id, "content": "It is 23 degrees in Paris."}
    history = [*QUESTION, first.message, result]
    assert "23" in ask(smol, history, tools=[CLOCK, TOOL], tool_choice="none", max_tokens=40).choices[0].message.content


def test_the_clients_own_helpers_parse_calls_and_structured_output(smol):
    fields = {"model": "smol", "messages": QUESTION, "temperature": 0, "max_tokens": 100}
    tools = {"tools": [openai.pydantic_function_tool(City)], "tool_choice": "required", "parallel_tool_calls": False}
    with openai_client(smol) as client:
        city = client.chat.completions.parse(response_format=City, **fields).choices[0].message.parsed
        with client.chat.completions.stream(response_format=City, **fields) as stream:
            assert stream.get_final_completion().choices[0].message.parsed == city
        with client.chat.completions.stream(**tools, **fields) as stream:
            (done,) = [event for event in stream if event.type == "tool_calls.function.arguments.done"]
    assert isinstance(city, City) and isinstance(done.parsed_arguments, City)


def test_text_and_parallel_calls(thinker):
    choice = saying(thinker, f"Looking.\n{CALL % 'Paris'}\n{CALL % 'Rome'}", tools=[TOOL], max_tokens=300)
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Looking.")
    assert calls_of(choice.message) == [("get_weather", {"city": "Paris"}), ("get_weather", {"city": "Rome"})]
    assert len({call.id for call in choice.message.tool_calls}) == 2


def test_an_unfinished_or_invalid_call_is_text(thinker):
    text = CALL % "Paris"
    for tools, fields in (([CLOCK], {}), ([TOOL], {"tool_choice": "none"})):
        choice = saying(thinker, text, tools=tools, **fields)
        assert (choice.finish_reason, choice.message.content, choice.message.tool_calls) == ("stop", text, None)
    cut = ask(thinker, extra=NO_REASONING, tools=[TOOL], tool_choice="required", max_tokens=12).choices[0]
    assert (cut.finish_reason, cut.message.tool_calls) == ("length", None)
    assert "".join(cut.message.content.split()).startswith("<tool_call>{")


@pytest.mark.parametrize("parser", ["llama3", "mistral", "pythonic"])
def test_forced_calls_in_each_format_whose_markers_are_special_tokens(tmp_path, parser):
    with Server(write_marker_model(tmp_path), "--tool-call-parser", parser) as server:
        assert server.http.get("/model_info").json()["tool_call_parser"] == parser
        markers = server.post("/tokenize", {"prompt": "<|python_tag|>[TOOL_CALLS][ARGS]<|python_start|>"}).json()
        bias = dict.fromkeys(map(str, markers["tokens"]), 50)
        reply = ask(server, tools=[STRICT], parallel_tool_calls=False, logit_bias=bias, n=2, temperature=1, seed=1)
        for choice in reply.choices:
            ((name, arguments),) = calls_of(choice.message)
            assert name == "get_weather" and arguments["city"] in ("Paris", "Rome")
            assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        # Without tools, the same tokens stay hidden.
        assert ask(server, logit_bias=bias, max_tokens=3).choices[0].message.content == ""


def test_a_budget_ends_the_reasoning_and_the_grammar_then_applies(thinker):
    budget = {"custom_params": {"thinking_budget": 7}}
    schema = {"type": "json_schema", "json_schema": {"name": "weather", "schema": WEATHER}}
    reply = ask(thinker, extra=budget, response_format=schema)
    message = reply.choices[0].message
    assert message.reasoning_content and json.loads(message.content)["city"] in ("Paris", "Rome")
    assert reply.usage.completion_tokens_details.reasoning_tokens == 7 + 1

    called = ask(thinker, extra=budget, tools=[TOOL], tool_choice=NAMED).choices[0]
    assert called.message.reasoning_content and called.finish_reason == "tool_calls"

    joined = ask(thinker, extra=budget | {"separate_reasoning": False}, response_format=schema).choices[0].message
    assert joined.content.lstrip() == f"{message.reasoning_content}</think>{message.content}"
    assert joined.reasoning_content is None

    body = {"messages": QUESTION, "temperature": 0, "max_tokens": 12, "stream_reasoning": False, **budget}
    with thinker.stream("/v1/chat/completions", **body) as frames:
        reasonings = [frame["choices"][0]["delta"].get("reasoning_content") for frame in frames]
    assert list(filter(None, reasonings)) == [message.reasoning_content]


@pytest.mark.parametrize("off", [NO_REASONING, {"reasoning_effort": "none"}])
def test_without_thinking_the_answer_is_in_content(thinker, off):
    reply = ask(thinker, extra=off, max_tokens=5)
    assert reply.choices[0].message.content and reply.choices[0].message.reasoning_content is None
    assert reply.usage.reasoning_tokens == 0


def test_generate_counts_reasoning_and_defers_its_grammar(thinker):
    assert thinker.http.get("/model_info").json()["reasoning_parser"] == "qwen3"
    params = {"regex": "yes", "temperature": 0, "skip_special_tokens": False}
    plain = thinker.generate(text="Hi", sampling_params=params)
    assert (plain["text"], plain["meta_info"]["reasoning_tokens"]) == ("yes", 0)
    reasoning = thinker.generate(text="Hi", sampling_params=params, require_reasoning=True, max_thinking_tokens=3)
    assert reasoning["text"].endswith("</think>yes") and reasoning["meta_info"]["reasoning_tokens"] == 3 + 1


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"tool_choice": "required"}, "tool_choice", "no `tools`"),
        ({"tools": [CLOCK], "tool_choice": NAMED}, "tool_choice", "get_weather"),
        ({"tools": [TOOL], "tool_choice": "any"}, "tool_choice", "must be"),
        ({"tools": [TOOL, TOOL]}, "tools", "two functions"),
        ({"tools": [{"type": "custom"}]}, "tools", "custom"),
        ({"tools": [{"function": {"name": "a b"}}]}, "tools", "name"),
        ({"tools": [{"function": {"name": "a", "strict": True, "parameters": {"not": {}}}}]}, "tools", "no value"),
        ({"tools": [STRICT], "regex": "a"}, "regex", "combined"),
        ({"custom_params": {"thinking_budget": 5}}, "custom_params", "--reasoning-parser"),
        ({"custom_params": {"thinking_budget": -2}}, "custom_params.thinking_budget", ">= -1"),
    ],
)
def test_a_refusal_names_its_cause_before_any_stream(smol, fields, param, cause):
    with openai_client(smol) as client, pytest.raises(openai.BadRequestError, match=cause) as caught:
        client.chat.completions.create(model="smol", messages=QUESTION, stream=True, extra_body=fields)
    assert caught.value.param == param
