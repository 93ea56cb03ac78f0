"""What Claude Code adds to a Messages request: system messages that change tools or effort, and hosted tools."""

import pytest

from headrace.api.http.routes.anthropic.request import CountRequest
from headrace.core.errors import InvalidRequestError
from headrace.service.protocol.parsing import parse

HI = {"role": "user", "content": "Hi"}
TIDE, WIND = {"name": "tide"}, {"name": "wind"}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def conversation(*later, **fields):
    return parse({"messages": [HI, *later], **fields}, CountRequest).conversation()


def offered(*later, **fields):
    return [tool["function"]["name"] for tool in conversation(*later, **fields).tools or ()]


def change(kind, **tool):
    tool_type = "tool_definition" if "definition" in tool else "tool_reference"
    return {"role": "system", "content": [{"type": f"tool_{kind}", "tool": {"type": tool_type, **tool}}]}


def effort(level):
    return {"role": "system", "output_config": {"effort": level}}


def test_the_last_effort_counts():
    request = {"output_config": {"effort": "low"}}
    assert conversation(**request).template_kwargs == {"reasoning_effort": "low"}
    changed = conversation(effort("max"), effort("high"), effort(None), **request)
    assert changed.template_kwargs == {"reasoning_effort": "high"}
    assert changed.messages == [HI]


def test_system_messages_add_and_remove_tools():
    assert offered(change("addition", definition=WIND), tools=[TIDE]) == ["tide", "wind"]
    assert offered(change("removal", name="tide"), tools=[TIDE, WIND]) == ["wind"]
    assert offered(change("removal", name="tide"), change("addition", name="tide"), tools=[TIDE]) == ["tide"]
    (redefined,) = conversation(change("addition", definition=TIDE | {"description": "New"}), tools=[TIDE]).tools
    assert redefined["function"]["description"] == "New"
    removed = conversation(change("removal", name="tide"), tools=[TIDE])
    assert removed.tools is None and removed.messages[-1]["content"] == "The tool tide is no longer available."


def test_a_cleared_message_loses_only_its_text():
    cleared = change("addition", definition=WIND) | effort("high") | {"clear_at": "next_user_message"}
    later = conversation(cleared, HI)
    assert [message["role"] for message in later.messages] == ["user"]
    assert later.tools and later.template_kwargs == {"reasoning_effort": "high"}


def test_a_hosted_tool_is_left_out_beside_a_function():
    assert offered(tools=[SEARCH, TIDE, {"type": "advisor_20260301", "name": "advisor"}]) == ["tide"]


@pytest.mark.parametrize(
    ("later", "fields", "cause"),
    [
        ([], {"tools": [SEARCH]}, "web_search_20250305"),
        ([], {"tools": [SEARCH, TIDE], "tool_choice": {"type": "tool", "name": "web_search"}}, "web_search_20250305"),
        ([], {"tools": [{"type": "bash_20250124", "name": "bash"}, TIDE]}, "bash_20250124"),
        ([change("addition", name="wind")], {"tools": [TIDE]}, "'wind', which is not defined"),
        ([change("removal", definition=TIDE)], {"tools": [TIDE]}, r"messages\[1\].content\[0\].tool"),
        ([change("addition", definition={"name": 5})], {}, "name"),
        ([change("addition", name="tide") | {"role": "user"}], {"tools": [TIDE]}, "tool_addition"),
        ([HI | {"output_config": {"effort": "low"}}], {}, "only to a system message"),
        ([{"role": "system", "output_config": {"format": {"type": "json_schema"}}}], {}, "format"),
        ([{"role": "user"}], {}, r"messages\[1\].content` is required"),
    ],
)
def test_a_refusal_names_its_cause(later, fields, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        conversation(*later, **fields)
