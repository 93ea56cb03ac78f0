import pytest

from headrace.service.chat.rendering import Renderer
from headrace.service.protocol.call import Conversation
from headrace.text.chat.message import normalize_messages
from headrace.text.chat.parsers.tool_formats import HERMES, TOOL_FORMATS
from headrace.text.chat.template import ChatTemplate
from headrace.text.chat.tool_turns import ToolMessageAdapter

TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds."}}]
CALL = {"id": "call_0123456789", "type": "function", "function": {"name": "add", "arguments": '{"a":1}'}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "Add."}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL, CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "content": "1"},
    {"role": "tool", "tool_call_id": CALL["id"], "content": "2"},
]
KNOWING = ChatTemplate(
    {"default": "{{ tools | tojson }}{% for each in messages %}{{ each.tool_calls }}{% endfor %}"}, {}
)
# Like DeepSeek's original template, this one mentions tool calls but would not render these.
IGNORANT = ChatTemplate(
    {"default": "No tools. {% for each in messages if each.content is none %}{{ each.tool_calls }}{% endfor %}"}, {}
)


def test_a_template_that_knows_tools_gets_the_messages_as_they_are():
    assert ToolMessageAdapter(KNOWING, HERMES).fit(MESSAGES, TOOLS) == normalize_messages(MESSAGES)


def test_any_other_template_gets_tools_calls_and_results_as_text():
    question, calls, results = ToolMessageAdapter(IGNORANT, HERMES).fit(MESSAGES, TOOLS)
    assert '{"name": "add", "description": "Adds."}' in question["content"] and question["content"].endswith("\n\nAdd.")
    call = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    assert calls == {"role": "assistant", "content": f"{call}\n{call}"}
    assert results["role"] == "user"
    assert results["content"] == "<tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response>"
    assert MESSAGES[1]["content"] is None


def test_tools_are_described_in_the_system_message_if_there_is_one():
    system, question = ToolMessageAdapter(IGNORANT, HERMES).fit(
        [{"role": "developer", "content": "Be."}, MESSAGES[0]], TOOLS
    )
    assert system["role"] == "system" and system["content"].startswith("Be.\n\nYou can call")
    assert question["content"] == "Add."


def test_mistral_gets_ids_of_nine_characters_that_still_match():
    _, calls, result, _ = ToolMessageAdapter(KNOWING, TOOL_FORMATS["mistral"]).fit(MESSAGES, TOOLS)
    assert calls["tool_calls"][0]["id"] == result["tool_call_id"] and len(result["tool_call_id"]) == 9


def test_llama_gets_parallel_calls_one_by_one_each_with_its_result():
    calls = {"role": "assistant", "tool_calls": [CALL | {"id": name} for name in "abc"]}
    results = [{"role": "tool", "tool_call_id": name} for name in "ba"]
    fitted = ToolMessageAdapter(KNOWING, TOOL_FORMATS["llama3"]).fit([MESSAGES[0], calls, *results, MESSAGES[0]], TOOLS)
    ids = [each.get("tool_call_id") or [call["id"] for call in each.get("tool_calls", ())] for each in fitted]
    assert ids == [[], ["b"], "b", ["a"], "a", ["c"], []]


@pytest.mark.parametrize("late_system", ["{{ raise_exception('Roles must alternate') }}", ""])
def test_a_later_system_message_joins_a_neighbour_if_the_template_would_refuse_or_drop_it(late_system):
    source = (
        "{% for each in messages %}{% if each.role == 'system' and not loop.first %}"
        + late_system
        + "{% else %}{{ each.content }}{% endif %}{% endfor %}"
    )
    roles = ["system", "developer", "user", "system", "assistant", "system", "user", "assistant", "system"]
    messages = [{"role": role, "content": str(at)} for at, role in enumerate(roles)]
    fitted = ToolMessageAdapter(ChatTemplate({"default": source}, {}), HERMES).fit(messages, None)
    assert [each["role"] for each in fitted] == ["system", "user", "assistant", "user", "assistant", "user"]
    assert [each["content"] for each in fitted] == ["0\n\n1", "2\n\n3", "4", "5\n\n6", "7", "8"]


def test_a_later_system_message_stays_if_the_template_writes_it():
    template = ChatTemplate({"default": "{% for each in messages %}{{ each.content }}{% endfor %}"}, {})
    messages = [{"role": role, "content": "a"} for role in ("user", "system")]
    assert ToolMessageAdapter(template, HERMES).fit(messages, None) == messages


@pytest.mark.parametrize(("refused", "opening"), [("system", ["user"]), ("narrator", ["system", "user"])])
def test_a_template_like_gemmas_gets_roles_that_alternate(refused, opening):
    source = (
        "{% for each in messages %}"
        "{% if each.role in (refused, (loop.previtem or {}).role) %}{{ raise_exception('No') }}{% endif %}"
        "{{ each.content }}|{% endfor %}"
    )
    template = ChatTemplate({"default": source}, {"refused": refused})
    question = {"role": "user", "content": "And?"}
    messages = [{"role": "system", "content": "Be."}, question, *MESSAGES, question]
    fitted = ToolMessageAdapter(template, HERMES).fit(messages, None)
    assert [each["role"] for each in fitted] == [*opening, "assistant", "user"]
    prompt = template.render(fitted)
    assert prompt.startswith("Be.") and "And?\n\nAdd.|" in prompt and prompt.endswith("</tool_response>\n\nAnd?|")


def test_lfm2_gets_calls_as_text_and_results_in_their_own_role():
    template = ChatTemplate({"default": "{{ tools }}{% for each in messages %}{{ each.content }}{% endfor %}"}, {})
    _, calls, *results = ToolMessageAdapter(template, TOOL_FORMATS["lfm2"]).fit(MESSAGES, TOOLS)
    assert calls == {"role": "assistant", "content": "<|tool_call_start|>[add(a=1), add(a=1)]<|tool_call_end|>"}
    assert results == MESSAGES[2:]


def test_text_beside_gemmas_call_precedes_it_and_leaves_the_turn_open():
    source = (
        "{% for each in messages if each.role != 'tool' %}{% for call in each.tool_calls %}"
        "<|tool_call>call:{{ call.function.name }}{{ call.function.arguments }}"
        " response:{{ call.function.name }}={{ messages[-1].content }}{% endfor %}"
        "{% if each.content %}{{ each.content }}<turn|>{% endif %}{% endfor %}"
    )
    template = ChatTemplate({"default": source}, {})
    renderer = Renderer(template, ToolMessageAdapter(template, TOOL_FORMATS["gemma4"]), None, is_harmony=False)
    messages = [MESSAGES[0], {"role": "assistant", "content": "Well.", "tool_calls": [CALL]}, MESSAGES[2]]
    prompt = renderer.render(Conversation(messages=messages))
    assert prompt == 'Add.<turn|>Well.<|tool_call>call:add{"a": 1} response:add=1'
