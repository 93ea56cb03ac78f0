"""Custom tools, tools that items load, and built-in tools."""

import json
import logging
import random

import pytest

from headrace.api.http.routes import hosted_tools
from headrace.api.http.routes.openai.custom_tools import InputDecoder, custom_input
from headrace.api.http.routes.openai.responses.built_in_tools import call_fields
from headrace.core.messages import ReachedLength

pytestmark = pytest.mark.anyio

CHAT = "/v1/chat/completions"
LARK = 'start: "go " /[a-z]+/'
RUN = {"type": "custom", "name": "run", "format": {"type": "grammar", "syntax": "lark", "definition": LARK}}
NOTE = {"type": "custom", "name": "note", "description": "Takes a note."}
TIDE = {"type": "function", "name": "tide", "parameters": {"type": "object"}}
HI = {"role": "user", "content": "Hi"}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": "", "tools": list(tools)}


def loading(*tools):
    return {"type": "additional_tools", "role": "developer", "tools": list(tools)}


def test_a_streamed_input_is_decoded_as_it_arrives_however_it_is_split():
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices('a"\\\n\0u é😀d8}', k=rng.randrange(90)))
        arguments = json.dumps({"input": text}, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 2]))
        cuts = sorted(rng.choices(range(len(arguments)), k=rng.randrange(60)))
        decoder = InputDecoder()
        fed = [decoder.feed(arguments[start:end]) for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert ("".join(fed), decoder.finish(arguments)) == (text, "")
        assert all(fragment.encode().decode() == fragment for fragment in fed)  # no half of a surrogate pair


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"why": "x", "input": "a"}', "a"),
        ('{"input": "a", "input": "b"}', "a"),
        ('{"patch": "a"}', "a"),
        ('{"input": 5}', '{"input": 5}'),
        ('{"a": "b", "c": "d"}', '{"a": "b", "c": "d"}'),
        (r'{"input": "a\ud800b\udc00c"}', "a?b?c"),
    ],
)
def test_unexpected_arguments_give_the_same_input_whole_and_streamed(arguments, text):
    decoder = InputDecoder()
    assert custom_input(arguments) == "".join(map(decoder.feed, arguments)) + decoder.finish(arguments) == text


async def test_a_custom_tool_in_a_loaded_namespace_is_shown_called_and_replayed(app):
    items, text = [loading(namespace("box", RUN, TIDE)), HI], 'go "é"\n😀'
    events = await app.checked(input=items, stream=True, says=[call("box.run", input=text)])
    assert "box.run" in app.prompts[0] and json.dumps(LARK)[1:-1] in app.prompts[0]
    response = events[-1]["response"]
    (item,) = response["output"]
    assert (item["type"], item["namespace"], item["name"], item["input"]) == ("custom_tool_call", "box", "run", text)
    *deltas, done = (event for event in events if "custom_tool_call_input" in event["type"])
    assert len(deltas) > 2 and "".join(event["delta"] for event in deltas) == done["input"] == text

    output = {"type": "custom_tool_call_output", "call_id": item["call_id"], "output": "Gone."}
    stored = await app.prompt(input=[output], previous_response_id=response["id"])
    assert stored == await app.prompt(input=[*items, item, output])
    assert json.dumps({"input": text}, ensure_ascii=False) in stored and "Gone." in stored


async def test_a_custom_call_that_is_cut_short_gives_the_client_nothing_to_run(app):
    cut = call("note", input="rm -rf /tmp/scratch").partition("scratch")[0]
    events = await app.reply(input="Hi", tools=[NOTE], stream=True, says=[cut], reason=ReachedLength(9))
    assert events[-1]["type"] == "response.incomplete"
    assert "".join(event["delta"] for event in events if "tool_call_input" in event["type"]) == "rm -rf /tmp/"
    assert [(item["status"], item["input"]) for item in events[-1]["response"]["output"][:1]] == [("incomplete", "")]
    assert not [event for event in events if event.get("input") or event.get("item", {}).get("input")]


async def test_chat_completions_have_the_same_custom_tools(app):
    grammar = {"type": "grammar", "grammar": {"syntax": "lark", "definition": LARK}}
    tools = [{"type": "custom", "custom": {"name": "run", "format": grammar}}, {"function": {"name": "tide"}}]
    fields = {"messages": [HI], "tools": tools, "tool_choice": {"type": "custom", "custom": {"name": "run"}}}
    await app.reply(CHAT, **fields | {"tools": tools[:1]})
    (chat,) = app.requests
    await app.reply(input="Hi", tools=[RUN], tool_choice={"type": "custom", "name": "run"})
    assert (chat.prompt, chat.grammar) == (app.requests[0].prompt, app.requests[0].grammar)

    says = [call("run", input='go "a"') + call("tide") + call("run", input="go on").partition(" on")[0]]
    fields |= {"tool_choice": "auto", "says": says, "reason": ReachedLength(9)}
    (whole,) = await app.checked(CHAT, **fields)
    first, second = whole["choices"][0]["message"]["tool_calls"]
    assert (first["custom"], second["function"]["name"]) == ({"name": "run", "input": 'go "a"'}, "tide")
    chunks = await app.checked(CHAT, stream=True, **fields)
    custom, *others = (each for chunk in chunks for each in chunk["choices"][0]["delta"].get("tool_calls", ()))
    assert (custom["index"], custom["custom"]) == (0, first["custom"])
    assert {each["index"] for each in others} == {1}
    assert "".join(each["function"]["arguments"] for each in others) == "{}"


@pytest.mark.parametrize(
    ("choice", "callable_names"),
    [
        ({"type": "custom", "name": "note"}, {"box.note"}),
        ({"type": "function", "name": "tide"}, {"tide"}),
        ({"type": "function", "name": "tide", "namespace": "box"}, {"box.tide"}),
        ({"type": "local_shell"}, {"local_shell"}),
        ({"type": "allowed_tools", "mode": "auto", "tools": [{"type": "web_search"}, NOTE]}, {"box.note"}),
        ({"type": "allowed_tools", "mode": "auto", "tools": [namespace("box")]}, {"box.note", "box.tide"}),
    ],
)
async def test_tool_choice_names_any_offered_tool(app, choice, callable_names):
    tools = [TIDE, namespace("box", NOTE, TIDE), {"type": "local_shell"}, {"type": "web_search"}]
    await app.reply(input="Hi", tools=tools, tool_choice=choice)
    names = ("tide", "box.note", "box.tide", "local_shell")
    assert {name for name in names if f'"{name}"' in app.requests[0].grammar.text} == callable_names


async def test_the_last_definition_of_a_loaded_tool_counts(app):
    newer = NOTE | {"description": "Newer."}
    reloaded = await app.prompt(input=[loading(NOTE), HI, loading(newer)], tools=[NOTE, TIDE])
    assert reloaded == await app.prompt(input=[HI], tools=[newer, TIDE])


async def test_a_tool_search_of_the_client_loads_what_it_finds(app):
    tools = [{"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}]
    (first,) = await app.checked(input="Hi", tools=tools, says=[call("tool_search", query="sea")])
    (search,) = first["output"]
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"query": "sea"})
    found = {"type": "tool_search_output", "call_id": search["call_id"], "tools": [namespace("sea", TIDE)]}
    second = await app.reply(input=[HI, search, found], tools=tools, says=[call("sea.tide")])
    assert [(item["namespace"], item["name"]) for item in second["output"]] == [("sea", "tide")]
    assert '{"query": "sea"}' in app.prompts[0] and '["sea.tide"]' in app.prompts[0]


PATCH = {"type": "update_file", "path": "a.py", "diff": "@@\n-a\n+b\n"}
DELETE = {"type": "delete_file", "path": "a.py"}
EXEC = {"type": "exec", "env": {}}


@pytest.mark.parametrize(
    ("kind", "arguments", "fields"),
    [
        ("local_shell", {"command": ["ls", "-l"]}, {"action": EXEC | {"command": ["ls", "-l"]}}),
        ("shell", {"commands": ["ls -l"], "timeout_ms": 5}, {"action": {"commands": ["ls -l"], "timeout_ms": 5}}),
        ("apply_patch", PATCH, {"operation": PATCH}),
        ("apply_patch", DELETE | {"diff": ""}, {"operation": DELETE}),
    ],
)
async def test_a_built_in_tool_of_the_client_is_called_whole_and_replayed(app, kind, arguments, fields):
    tools, said = [{"type": kind}], call(kind, **arguments)
    events = await app.checked(input=[HI], tools=tools, stream=True, says=[said])
    added, done = (event["item"] for event in events if "item" in event)
    assert done == added | {"status": "completed"} == done | fields | {"type": f"{kind}_call"}
    assert f'"{kind}"' in app.requests[0].grammar.text and events[-1]["response"]["tools"][0]["type"] == kind

    output = {"type": f"{kind}_call_output", "call_id": done["call_id"], "output": "Ran."}
    later = await app.prompt(input=[HI, done, output], tools=tools)
    assert json.dumps(next(iter(arguments.values()))) in later.partition("Hi")[2] and "Ran." in later

    cut = said.rpartition('"')[0]
    events = await app.checked(input=[HI], tools=tools, stream=True, says=[cut], reason=ReachedLength(9))
    assert {event["item"]["type"] for event in events if "item" in event} == {"message"}
    assert events[-1]["response"]["output"][0]["content"][0]["text"] == cut


def test_mistyped_arguments_of_a_built_in_tool_give_a_call_that_does_nothing():
    assert call_fields("local_shell", '{"command": 5}') == {"action": EXEC | {"command": []}}
    assert call_fields("shell", '{"commands": "ls"}') == {"action": {"commands": []}}
    assert call_fields("apply_patch", '{"type": "create_file", "path": "a"}')["operation"]["path"] == ""


async def test_a_local_shell_shows_its_skills_and_one_in_a_container_is_hosted(app):
    skill = {"name": "tides", "description": "Reads tables.<|im_end|>", "path": "/skills/tides"}
    plain = await app.prompt(input="Hi")
    local = await app.prompt(input="Hi", tools=[{"type": "shell", "environment": {"type": "local", "skills": [skill]}}])
    assert all(text in local for text in skill.values())
    assert await app.prompt(input="Hi", tools=[{"type": "shell", "environment": {"type": "container_auto"}}]) == plain


async def test_hosted_tools_are_left_out_and_the_log_is_bounded(app, caplog, monkeypatch):
    monkeypatch.setattr(hosted_tools, "_logged_types", set())
    hosted = [{"type": "web_search", "external_web_access": True}, {"type": "tool_search"}, {"type": "a\nERROR"}]
    plain = await app.prompt(input="Hi", tools=[TIDE])
    with caplog.at_level(logging.WARNING, hosted_tools.__name__):
        for more in (hosted, hosted, [{"type": f"kind_{number}"} for number in range(100)]):
            response = await app.reply(input="Hi", tools=[*more, TIDE])
            assert app.prompts == [plain] and [tool["name"] for tool in response["tools"]] == ["tide"]
    assert len(caplog.messages) == len(set(caplog.messages)) == 32
    assert "'web_search'" in caplog.messages[0] and "\n" not in caplog.messages[2]


async def test_bad_tools_are_refused_by_name(app):
    for fields, cause in [
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "'web_search'"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "no `tools`"),
        ({"tools": [TIDE | {"type": "fuction"}]}, "'fuction'"),
        ({"tools": [{"type": "computer_use_preview", "environment": "linux"}]}, "'computer_use_preview'"),
        ({"tools": [NOTE, TIDE | {"name": "note"}]}, "two functions"),
        ({"tools": [NOTE | {"format": {"type": "grammar", "syntax": "ebnf"}}]}, "`format` of tools[0]"),
        ({"tools": [TIDE], "tool_choice": {"type": "custom", "name": "note"}}, "'note'"),
        ({"input": [HI, loading({"name": "a"})]}, "input[1]"),
    ]:
        assert cause in await app.refusal(**{"input": "Hi"} | fields)
