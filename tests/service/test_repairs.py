"""Any conversation reaches any template whole. `tests/templates` checks the same properties on published templates."""

from itertools import count
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from headrace.core.errors import InvalidRequestError
from headrace.service.chat.rendering import Renderer
from headrace.service.protocol.call import Conversation
from headrace.text.chat import jinja
from headrace.text.chat.formats.builtin import FORMATS, HERMES
from headrace.text.chat.formats.description import ReasoningFormat
from headrace.text.chat.template import ChatTemplate
from tests.support.conversations import SPECIAL_TOKENS, check_template, is_prefix_stable

THINKING = replace(HERMES, reasoning=ReasoningFormat())
PARTS = {
    "tools": "{% for tool in tools or () %}{{ tool.function | tojson }}{% endfor %}",
    "shown": "true",
    "check": "",
    "header": "[{{ turn.role }}]",
    "reasoning": "{% if turn.reasoning_content %}<think>\n{{ turn.reasoning_content }}</think>{% endif %}",
    "text": "{{ turn.content }}",
    "calls": "{% for call in turn.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}",
    "asking": "[assistant]",
}


def source(**changes):
    return (
        "{{% set seen = namespace(count=0) %}}{tools}{{% for turn in messages if {shown} %}}"
        "{{% set before = loop.previtem or {{}} %}}{check}{header}{reasoning}{text}{calls}[end]{{% endfor %}}"
        "{{% if add_generation_prompt %}}{asking}{{% endif %}}"
    ).format(**PARTS | changes)


def refuses(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('No.') }}}}{{% endif %}}"


def each_parameter(body):
    return (
        "{% for tool in tools or () %}{{ tool.function.name + tool.function.description }}"
        "{% for name, schema in tool.function.parameters.properties.items() %}" + body + "{% endfor %}{% endfor %}"
    )


TEXT_WITHOUT_CALLS = "{% if not turn.tool_calls %}{{ turn.content }}{% endif %}"
SOURCES = {
    "lenient": source(),
    "no tool support": source(tools="", calls="", reasoning="", shown="turn.role != 'tool'"),
    "strict turns": source(tools="", calls="", check=refuses("turn.role != loop.cycle('user', 'assistant')")),
    "turns around calls": source(
        check=refuses("turn.role == 'system' and not loop.first")
        + refuses("not turn.content and not turn.tool_calls")
        + refuses("turn.role == 'tool' and turn.tool_call_id | length != 9")
        + "{% if turn.role in ('user', 'assistant') and not turn.tool_calls %}"
        + refuses("(turn.role == 'user') != (seen.count is even)")
        + "{% set seen.count = seen.count + 1 %}{% endif %}",
        text=TEXT_WITHOUT_CALLS,
    ),
    "no last call": source(calls="{% if not loop.last %}" + PARTS["calls"] + "{% endif %}"),
    "no system": source(check=refuses("turn.role == 'system' and loop.first")),
    "one call": source(check=refuses("turn.tool_calls | length > 1")),
    "first call": source(calls=PARTS["calls"].replace("turn.tool_calls", "(turn.tool_calls or [])[:1]")),
    "results need a call": source(check=refuses("turn.role == 'tool' and not (before.tool_calls or before.name)")),
    "results need a name": source(check=refuses("turn.role == 'tool' and not turn.name")),
    "needs a user": source(check=refuses("not messages | selectattr('role', 'eq', 'user') | list")),
    "hoists the system": source(
        tools=PARTS["tools"] + "{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join }}",
        shown="turn.role != 'system'",
    ),
    "developer first": source(shown="turn.role != 'developer' or turn == messages[0]"),
    "text after calls": source(text="", calls=PARTS["calls"] + PARTS["text"]),
    "text or reasoning": source(check=refuses("turn.tool_calls and turn.content and turn.reasoning_content")),
    "wrapped text": source(text="{% if not turn.tool_calls %}<text>{{ turn.content }}</text>{% endif %}"),
    "calls as text": source(calls=""),
    "simple schemas": source(tools=each_parameter("{{ name + schema.type + schema.description }}")),
    "typed parameters": source(tools=each_parameter("{% if schema.type %}{{ name }}{% endif %}")),
    "skips keywords": source(tools=each_parameter("{% if name != 'type' %}{{ name }}={{ schema }}{% endif %}")),
    "queues calls": source(
        tools=PARTS["tools"] + "{% set queue = [] %}",
        check="{% for call in turn.tool_calls %}{% set _ = queue.append(call.function.name) %}{% endfor %}",
        header="[{{ queue.pop(0) if turn.role == 'tool' and queue else turn.role }}]",
    ),
    "trims": source(header="[{{ turn.role }}]{{ '\\n' }}", text="{{ turn.content | trim }}"),
    "opens reasoning": source(reasoning="", asking="[assistant]<think>{{ '\\n' }}"),
    "closes reasoning": source(reasoning="", asking="[assistant]<think></think>"),
    "continues in reasoning": source(reasoning="{% if loop.last and turn.role == 'assistant' %}<think>{% endif %}"),
}


def renderer(name, chat_format=THINKING):
    return Renderer(ChatTemplate({"default": SOURCES[name]}, {}), chat_format, None)


def render(name, *messages, chat_format=THINKING, **fields):
    return renderer(name, chat_format).render(Conversation(messages=list(messages), **fields))


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calls(*names, content=None, **fields):
    tool_calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in names]
    return says("assistant", content, tool_calls=tool_calls, **fields)


def result(name):
    return says("tool", name.upper(), tool_call_id=name)


def written(name):
    return f'<tool_call>{{"name": "{name}", "arguments": {{}}}}</tool_call>'


USER = says("user", "Hi")
TOOLS = [{"type": "function", "function": {"name": "f", "description": "Adds."}}]


@pytest.mark.parametrize("name", SOURCES)
def test_random_conversations(name):
    template = ChatTemplate({"default": SOURCES[name]}, SPECIAL_TOKENS)
    compared = check_template(SOURCES[name], template, THINKING, range(27))
    assert compared > (10 if name == "lenient" else 0)
    assert is_prefix_stable(renderer(name))


def test_a_user_may_follow_a_result_and_the_calls_keep_their_form():
    prompt = render("turns around calls", USER, calls("f", content="Wait."), result("f"), says("user", ""))
    assert prompt == f"[user]Hi[end][assistant]Wait.{written('f')}[end][tool]F[end][user][end][assistant]"


def test_parallel_calls_go_one_by_one_each_with_its_result():
    prompt = render("one call", USER, calls("a", "b", "c", content="Wait."), result("b"), result("a"))
    turns = [f"[assistant]Wait.{written('c')}", f"[assistant]{written('b')}", "[tool]B", f"[assistant]{written('a')}"]
    assert prompt.split("[end]") == ["[user]Hi", *turns, "[tool]A", "[assistant]"]


def test_calls_take_the_order_of_their_results():
    prompt = render("lenient", USER, calls("a", "b", "c"), result("c"), result("b"))
    assert prompt.endswith(f"{written('c')}{written('b')}{written('a')}[end][tool]C[end][tool]B[end][assistant]")


def test_a_result_is_not_labelled_with_an_earlier_call_that_has_none():
    prompt = render("queues calls", USER, calls("a", "b"), result("b"), USER, calls("c"), result("c"))
    assert "[b]B[end][a]No result was given.[end][user]" in prompt and prompt.endswith("[c]C[end][assistant]")


def test_text_stays_before_a_call_that_has_no_result():
    results = "{% for each in messages if turn.tool_calls and each.role == 'tool' %}{{ each.content }}{% endfor %}"
    text_last = source(shown="turn.role != 'tool'", text="", calls=PARTS["calls"] + results + PARTS["text"])
    conversation = Conversation(messages=[USER, calls("f", content="Wait."), USER])
    prompt = Renderer(ChatTemplate({"default": text_last}, {}), HERMES, None).render(conversation)
    assert f"Wait.{written('f')}" in prompt


def test_whitespace_beside_a_call_does_not_cost_the_call_its_form():
    prompt = render("text or reasoning", USER, calls("f", content="\n\n", reasoning_content="Hm"), result("f"))
    assert prompt.endswith(f"Hm</think>{written('f')}[end][tool]F[end][assistant]")


def test_a_parameter_may_be_named_like_a_keyword():
    inner = {"properties": {"type": {}, "properties": {"type": "object"}}, "required": ["type"]}
    tools = [{"function": TOOLS[0]["function"] | {"parameters": {"properties": {"type": inner}}}}]
    assert render("skips keywords", USER, tools=tools).startswith(f"fAdds.type={inner}[user]")


def test_a_late_system_message_stays_out_of_a_result_that_became_text():
    shown = "turn.role in ('user', 'assistant') or turn == messages[0]"
    template = ChatTemplate({"default": source(calls="", shown=shown)}, {})
    conversation = Conversation(messages=[USER, calls("f"), result("f"), says("system", "Be.")])
    assert "F\n</tool_response>\n\nBe.[end]" in Renderer(template, HERMES, None).render(conversation)


def test_a_deep_value_is_refused_even_if_nothing_is_masked():
    deep = {}
    for _ in range(2000):
        deep = {"items": deep}
    with pytest.raises(InvalidRequestError, match="nests too deeply"):
        render("no tool support", USER, tools=[{"function": {"name": "f", "parameters": deep}}])


def test_only_a_result_without_a_call_becomes_text():
    prompt = render("results need a name", USER, calls("f"), result("g"), result("f"))
    assert prompt.endswith("[tool]F[end][user]<tool_response>\nG\n</tool_response>[end][assistant]")


def test_a_late_system_message_joins_its_neighbour():
    roles = ["system", "developer", "user", "system", "assistant", "system", "user", "assistant", "system"]
    prompt = render("hoists the system", *(says(role, str(at)) for at, role in enumerate(roles)))
    turns = ["0\n\n1[user]2\n\n3", "[assistant]4", "[user]5\n\n6", "[assistant]7", "[user]8", "[assistant]"]
    assert prompt.split("[end]") == turns


def test_a_template_that_refuses_an_opening_system_message_never_gets_that_role():
    assert render("no system", USER, says("system", "Be.")) == "[user]Hi[end][user]Be.[end][assistant]"


def test_a_template_without_tools_gets_tools_calls_and_results_as_text():
    messages = [says("developer", "Be."), USER, calls("f"), result("f"), result("g")]
    system, _, calling, results, _ = render("no tool support", *messages, tools=TOOLS).split("[end]")
    assert system.startswith("[system]Be.\n\nYou can call") and '{"name": "f", "description": "Adds."}' in system
    assert calling == '[assistant]<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    assert results == "[user]<tool_response>\nF\n</tool_response>\n<tool_response>\nG\n</tool_response>"


def test_a_template_that_marks_results_but_writes_no_calls_keeps_its_results():
    prompt = render("calls as text", USER, calls("f"), result("f"), chat_format=FORMATS["lfm2"])
    assert prompt == "[user]Hi[end][assistant]<|tool_call_start|>[f()]<|tool_call_end|>[end][tool]F[end][assistant]"


@pytest.mark.parametrize(("name", "call"), [("hermes", written("f")), ("nemotron", '<TOOLCALL>[{"name": "f"')])
def test_earlier_calls_have_the_form_that_the_server_teaches(name, call):
    template = ChatTemplate({"default": source(tools="")}, {})
    conversation = Conversation(messages=[USER, calls("f"), result("f")], tools=TOOLS)
    assert f"[assistant]{call}" in Renderer(template, FORMATS[name], None).render(conversation)


def test_only_the_tool_that_the_template_fails_on_is_rewritten():
    def tool(name, schema):
        return {"type": "function", "function": {"name": name, "parameters": {"properties": {"x": schema}}}}

    prompt = render("simple schemas", USER, tools=[tool("f", {"type": "string"}), tool("g", {"const": 1})])
    assert prompt.startswith(
        'fxstringgIts arguments follow this JSON Schema: {"properties": {"x": {"const": 1}}}[user]'
    )


@pytest.mark.parametrize(
    ("name", "text", "ending"),
    [
        ("lenient", None, "<think>\nHm, "),
        ("opens reasoning", None, "<think>\nHm, "),
        ("closes reasoning", None, "<think>Hm, "),
        ("lenient", "It is ", "<think>\nHm, </think>It is "),
        ("closes reasoning", "It is ", "<think>Hm, </think>It is "),
        ("continues in reasoning", "It is ", "<think>Hm, </think>It is "),
    ],
)
def test_the_last_message_is_continued_in_its_reasoning_or_after_it(name, text, ending):
    last = says("assistant", text, reasoning_content="Hm, ")
    assert render(name, USER, last, continue_final_message=True) == f"[user]Hi[end][assistant]{ending}"


@pytest.mark.parametrize("name", ["opens reasoning", "closes reasoning", "continues in reasoning"])
@pytest.mark.parametrize("text", ["<think>", "<think>\nHm, ", "<think>Hm.</think>\nIt is "])
def test_reasoning_that_a_continued_text_opens_is_the_only_reasoning(name, text):
    assert render(name, USER, says("assistant", text), continue_final_message=True) == f"[user]Hi[end][assistant]{text}"


@pytest.mark.parametrize(("text", "ending"), [("", "\n"), (" ", "\n"), ("It is ", "\nIt is")])
def test_a_template_that_trims_a_continued_text_keeps_its_header_whole(text, ending):
    assert render("trims", USER, says("assistant", text), continue_final_message=True).endswith(f"[assistant]{ending}")


def test_a_continued_message_keeps_its_calls():
    prompt = render("lenient", USER, calls("f", content="Wait."), continue_final_message=True)
    assert prompt.endswith('[assistant]Wait.\n<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>')


def test_a_long_conversation_is_rendered_a_fixed_number_of_times(monkeypatch):
    strict, sizes, run = renderer("turns around calls"), [], ChatTemplate._run

    def counted(self, template, variables):
        sizes.append(len(variables["messages"]))
        return run(self, template, variables)

    monkeypatch.setattr(ChatTemplate, "_run", counted)
    messages = [USER, calls(*map(str, range(500))), *map(result, map(str, range(500))), *[USER, calls("f")] * 200]
    assert strict.render(Conversation(messages=messages)).count("<tool_call>") == 700
    assert sum(size > 100 for size in sizes) == 3


def test_the_search_for_each_tools_rewrite_shares_one_time_limit(monkeypatch):
    simple = renderer("simple schemas")
    monkeypatch.setattr(jinja, "MAX_RENDER_SECONDS", 100)
    monkeypatch.setattr(jinja, "time", SimpleNamespace(monotonic=count().__next__, thread_time=count().__next__))
    assert simple.render(Conversation(messages=[USER], tools=TOOLS))
    with pytest.raises(jinja.TemplateTooSlowError):
        simple.render(Conversation(messages=[USER], tools=TOOLS * 30))
