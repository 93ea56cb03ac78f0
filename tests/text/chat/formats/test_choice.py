"""The choice of a chat format, for templates whose markers no built-in format has."""

import json

import pytest

from headrace.core.errors import LaunchError
from headrace.text.chat import jinja
from headrace.text.chat.formats.builtin import FORMATS, HARMONY, HERMES
from headrace.text.chat.formats.choice import choose_format
from headrace.text.chat.formats.description import ReasoningFormat
from headrace.text.chat.formats.names import TOOL_CALL_PARSERS
from headrace.text.chat.formats.writer import write_calls
from headrace.text.chat.parsers.answer import create_parser
from headrace.text.chat.parsers.pieces import Reasoning, Text, ToolCall, blocks
from headrace.text.chat.template import ChatTemplate

ARGUMENTS = {"days": 2, "port": "St. Malo", "zip": "35400"}
TYPES = {"days": "integer", "port": "string", "zip": "string"}
FUNCTIONS = {
    "tide": {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}},
    "clock": {"type": "object", "properties": {}},
}
CALLS = [ToolCall("tide", json.dumps(ARGUMENTS)), ToolCall("clock", "{}")]
LISTING = "{% if tools %}Tools: {{ tools | tojson }}{% endif %}"
EACH = "{% for key, value in f.arguments.items() %}"
RAW = "{{ value if value is string else value | tojson }}"
JSON_CALL = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
HERMES_CALL = f"<tool_call>\n{JSON_CALL}\n</tool_call>"


def template(call="", start="", separator="", end="", text="{{ m.content }}", system=LISTING, prefill=""):
    """Returns a template that writes each call as `call`, in which `f` is the function and `c` the whole call."""
    calls = (
        f"{{% if m.tool_calls %}}{start}{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}"
        f"{{% if not loop.last %}}{separator}{{% endif %}}{{% endfor %}}{end}{{% endif %}}"
    )
    source = (
        f"{system}{{% for m in messages %}}<|{{{{ m.role }}}}|>{{% if m.role == 'assistant' %}}{text}"
        f"{calls if call else ''}{{% else %}}{{{{ m.content }}}}{{% endif %}}<|over|>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|assistant|>{prefill}{{% endif %}}"
    )
    # Jinja would drop a line break that follows a block.
    return ChatTemplate({"default": source.replace("%}\n", "%}{{ '\\n' }}")}, {})


def parse(choice, output, prompt=""):
    reasoning = choice.format.reasoning
    parser = create_parser(choice.format, reasoning and reasoning.after(prompt, wanted=True), FUNCTIONS)
    pieces = [piece for char in output for piece in parser.feed(char)] + parser.finish("", cut_short=False)
    return [
        ToolCall(each.name, json.dumps(json.loads(each.arguments))) if isinstance(each, ToolCall) else each
        for each in blocks(pieces)
    ]


def written(chat_template, calls=CALLS):
    tool_calls = [
        {"id": f"id{index}", "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for index, call in enumerate(calls)
    ]
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": tool_calls}]
    prompt = chat_template.render(messages, add_generation_prompt=False)
    return prompt.partition("<|assistant|>")[2].removesuffix("<|over|>")


INVENTED = {
    "json": template(f"<zap>{JSON_CALL}</zap>", separator="\n"),
    "json list": template('{"op": "{{ f.name }}", "with": {{ f.arguments | tojson }}}', "«do»[", ", ", "]«/do»"),
    "json with ids": template(
        '{"ref": "{{ c.id }}", "op": "{{ f.name }}", "with": {{ f.arguments | tojson }}}', "[ACT][", ",", "]"
    ),
    "name as the key": template('<zap>{"{{ f.name }}": {{ f.arguments | tojson }}}</zap>'),
    "nested json": template(f'<zap>{{"type": "function", "function": {JSON_CALL}}}</zap>'),
    "tagged name": template("<|run|>{{ f.name }}<|with|>{{ f.arguments | tojson }}<|ran|>", "<|job|>", "", "<|/job|>"),
    "prose": template("Action: {{ f.name }}\nAction Input: {{ f.arguments | tojson }}", separator="\n"),
    "index": template("<run n={{ loop.index }} to={{ f.name }}>{{ f.arguments | tojson }}</run>"),
    "id": template("<run>{{ c.id }}<to>{{ f.name }}<with>{{ f.arguments | tojson }}</run>"),
    "tags": template(
        f"<use {{{{ f.name }}}}>{EACH}<set {{{{ key }}}}>{RAW}</set>{{% endfor %}}</use>", "<b>", "", "</b>"
    ),
    "padded tags": template(f"[use={{{{ f.name }}}}]\n{EACH}[set={{{{ key }}}}]\n{RAW}\n[/set]\n{{% endfor %}}[/use]"),
    "keys as tags": template(
        f"<use>{{{{ f.name }}}}\n{EACH}<p:{{{{ key }}}}>{RAW}</p:{{{{ key }}}}>{{% endfor %}}</use>"
    ),
    "typed tags": template(
        f"<use to='{{{{ f.name }}}}'>{EACH}<set as='{{{{ 'raw' if value is string else 'json' }}}}' "
        f"key='{{{{ key }}}}'>{RAW}</set>{{% endfor %}}</use>"
    ),
    "python": template(
        "{{ f.name }}(" + EACH + "{{ key }}={{ value | tojson }}{{ '' if loop.last else ', ' }}{% endfor %})",
        "```run\n",
        "\n",
        "\n```",
    ),
}


@pytest.mark.parametrize("name", INVENTED)
def test_calls_are_inferred(name):
    choice, output = choose_format(INVENTED[name]), written(INVENTED[name])
    assert (choice.tool_call_parser, choice.reasoning_parser, choice.tools_refusal) == ("inferred", None, None)
    assert parse(choice, f"Looking.\n{output}") == [Text("Looking."), *CALLS]
    if "id" not in name:
        assert write_calls(choice.format.calls[0], CALLS) == output


def test_a_template_that_writes_one_call_gets_a_format_for_one():
    single = template(f"{{% if loop.first %}}<zap>{JSON_CALL}</zap>{{% endif %}}")
    choice = choose_format(single)
    assert choice.format.calls[0].separator is None
    assert parse(choice, written(single)) == CALLS[:1]


def test_a_format_that_differs_only_in_the_padding_of_values_is_not_taken_for_the_built_in_one():
    def function_tags(padding):
        value = f"{EACH}<parameter={{{{ key }}}}>{padding}{RAW}{padding}</parameter>\n{{% endfor %}}"
        return template(f"<tool_call>\n<function={{{{ f.name }}}}>\n{value}</function>\n</tool_call>", separator="\n")

    assert choose_format(function_tags("\n")).tool_call_parser == "qwen3_coder"
    choice, calls = choose_format(function_tags("")), [ToolCall("tide", json.dumps({"port": "\nBrest\n"}))]
    assert choice.tool_call_parser == "inferred"
    assert parse(choice, written(function_tags(""), calls)) == calls


def test_the_form_that_the_template_writes_comes_first():
    choice = choose_format(template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"))
    assert choice.tool_call_parser == "mistral"
    assert write_calls(choice.format.calls[0], CALLS[1:]) == "[TOOL_CALLS]clock[ARGS]{}"
    assert set(choice.format.calls) == set(FORMATS["mistral"].calls)


@pytest.mark.parametrize(
    "call",
    [
        f"call: {{{{ f.name }}}}\n{EACH}  {{{{ key }}}}: {{{{ value }}}}\n{{% endfor %}}",
        "<use {{ f.name }}>" + EACH + "<set {{ key }}>{{ value | escape }}</set>{% endfor %}</use>",
        "{{ f.name }} with {{ f.arguments | tojson }}",
        "<zap>{{ f.name }}</zap>",
        "<zap>{{ f.name }}{% if f.arguments %}<with>{{ f.arguments | tojson }}{% endif %}</zap>",
        "<zap>{{ f.name | upper }}{{ f.arguments | tojson }}</zap>",
    ],
    ids=["yaml", "escaped values", "no marker", "no arguments", "another form without arguments", "changed name"],
)
def test_a_format_that_cannot_be_read_back_refuses_tools(call):
    choice = choose_format(template(call))
    assert (choice.tool_call_parser, choice.takes_forced_calls) == (None, False)
    assert "probe_first" in choice.tools_refusal.lower() and "--tool-call-parser" in choice.tools_refusal


def test_a_template_that_knows_nothing_of_tools_gets_hermes():
    choice = choose_format(template(system=""))
    assert (choice.format, choice.tool_call_parser, choice.tools_refusal) == (HERMES, None, None)


@pytest.mark.parametrize(
    ("words", "name", "output"),
    [
        ('Write <tool_call>\n{"name": <name>, "arguments": <json>}\n</tool_call>', "qwen", None),
        ("Respond with <|tool_call|> followed by a JSON list.", "granite", None),
        ("List of tools: [", "lfm2", None),
        ("<tool_call><function=f><parameter=a>1</parameter></function></tool_call>", "qwen3_coder", None),
        (
            'Write <zap>[{"name": N, "parameters": P}]</zap>',
            "inferred",
            '<zap>[{"name": "clock", "parameters": {}}]</zap>',
        ),
        ('Write [GO] {"name": N, "arguments": P}', "inferred", '[GO] {"name": "clock", "arguments": {}}'),
    ],
)
def test_a_format_that_only_the_instructions_teach(words, name, output):
    choice = choose_format(template(system=f"{{% raw %}}{words}{{% endraw %}}{LISTING}"))
    assert choice.tool_call_parser == name
    assert parse(choice, output or write_calls(TOOL_CALL_PARSERS[name].calls[0], CALLS[1:])) == CALLS[1:]


@pytest.mark.parametrize(
    "words", ["", "Write <tool_call>f(a=1)</tool_call>", 'Write <tool_call>{"tool": N, "input": A}</tool_call>']
)
def test_a_template_that_shows_no_known_format_takes_only_forced_calls(words):
    choice = choose_format(template(system=words + LISTING))
    assert "does not show how" in choice.tools_refusal
    assert (choice.format, choice.takes_forced_calls) == (HERMES, True)


PYTHON_CALLS = '[tide(days=2, port="St. Malo", zip="35400"), clock()]'


@pytest.mark.parametrize("argument", ["{{ key }}={{ value }}, ", "{{ key }}={{ value | tojson }}"])
def test_python_calls_are_read_if_the_template_asks_for_them_and_garbles_earlier_ones(argument, caplog):
    call = "{{ f.name }}(" + EACH + argument + "{% endfor %})"
    asking = template(call, "[", ", ", "]", system=f"Answer with a python list of function calls. {LISTING}")
    for flag in ("auto", "pythonic"):
        choice = choose_format(asking, None, flag)
        assert (choice.tool_call_parser, parse(choice, PYTHON_CALLS)) == ("pythonic", CALLS)
    assert not caplog.text
    assert choose_format(template(call, "[", ", ", "]")).tools_refusal


def test_python_calls_are_read_beside_json_if_the_template_has_their_markers():
    text = "{% if m.tool_calls %}<|python_start|>{{ m.content }}<|python_end|>{% else %}{{ m.content }}{% endif %}"
    chat_template = template(JSON_CALL.replace('"arguments"', '"parameters"'), text=text)
    choice = choose_format(chat_template)
    for output in (written(chat_template), PYTHON_CALLS, f"<|python_start|>{PYTHON_CALLS}<|python_end|>"):
        assert parse(choice, output) == CALLS


def test_calls_that_no_request_makes_the_template_write_are_read_beside_hermes():
    call = "{% if m.content is none %}[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments }}{% endif %}"
    choice = choose_format(template(call, system=""))
    assert (choice.format.calls[0], choice.tools_refusal) == (HERMES.calls[0], None)
    assert parse(choice, "[TOOL_CALLS]clock[ARGS]{}") == CALLS[1:]


def test_the_spacing_of_the_assistants_header_does_not_make_it_a_part_of_the_answer():
    source = (
        "{% for m in messages %}{{ '<|user|>' if m.role == 'user' else '  <|assistant|>' }}{{ m.content }}{% endfor %}"
        "{{ ' <|assistant|>' if add_generation_prompt }}"
    )
    assert choose_format(ChatTemplate({"default": source}, {})).format == HERMES


def reasoned(start, end, rest="{{ m.content }}"):
    return f"{{% if m.reasoning_content %}}{start}{{{{ m.reasoning_content }}}}{end}{{% endif %}}{rest}"


@pytest.mark.parametrize(
    ("options", "output"),
    [
        ({"text": reasoned("<muse>\n", "\n</muse>\n\n")}, "<muse>\nHm.\n</muse>\n\nYes."),
        ({"text": reasoned("<muse>", "</muse>"), "prefill": "<muse>"}, "Hm.</muse>Yes."),
        ({"text": "<muse>{{ m.reasoning_content }}</muse>{{ m.content }}"}, "<muse>Hm.</muse>Yes."),
        ({"text": reasoned("## Notes\n", "\n## Reply\n")}, "## Notes\nHm.\n## Reply\nYes."),
        ({"text": reasoned("<a>", "</a>", "<say>{{ m.content }}</say>")}, "<a>Hm.</a><say>Yes.</say>"),
        ({"text": "<a>{{ m.reasoning_content }}</a><say>{{ m.content }}</say>"}, "<a>Hm.</a><say>Yes.</say>"),
        ({"text": "{{ m.content.split('</muse>')[-1] }}", "prefill": "<muse>\n"}, "Hm.</muse>Yes."),
        ({"text": reasoned("<|pad|><think>", "</think><|say|>")}, "<|pad|><think>Hm.</think><|say|>Yes."),
        ({"system": "Think between [reason] and [/reason]."}, "[reason]Hm.[/reason]Yes."),
    ],
)
def test_reasoning_and_text_markers_are_inferred(options, output):
    chat_template = template(f"<zap>{JSON_CALL}</zap>", **options)
    choice = choose_format(chat_template)
    assert (choice.reasoning_parser, choice.tool_call_parser) == ("inferred", "inferred")
    assert parse(choice, output, options.get("prefill", "")) == [Reasoning("Hm."), Text("Yes.")]
    assert parse(choice, written(chat_template)) == CALLS


def test_text_markers_are_inferred_without_tools_or_reasoning():
    choice = choose_format(template(text="<say>{{ m.content }}</say>", system=""))
    assert parse(choice, "<say>Yes.</say>") == [Text("Yes.")]


@pytest.mark.parametrize(
    ("options", "output"),
    [
        ({"text": "<say>{{ m.content }}</say>", "prefill": "<say>"}, "Yes.</say>"),
        ({"system": "Answer in <say></say>.", "prefill": "<say>"}, "Yes."),
        ({"text": "{% if m.tool_calls %}<aside>{{ m.content }}</aside>{% else %}{{ m.content }}{% endif %}"},
         "<aside>Yes.</aside>"),
        ({"text": reasoned("<think>", "</think><say>", "{{ m.content }}{{ '</say>' if m.reasoning_content }}")},
         "<think></think><say>Yes.</say>"),
    ],
    ids=["opened by the prompt", "never closed", "only before a call", "only after reasoning"],
)  # fmt: skip
def test_markers_that_only_some_answers_have_around_their_text(options, output, caplog):
    choice = choose_format(template(HERMES_CALL, **options))
    assert parse(choice, output, options.get("prefill", "")) == [Text("Yes.")]
    assert (choice.tool_call_parser, caplog.text) == ("qwen", "")


def test_a_prompt_that_opens_built_in_reasoning_selects_it():
    choice = choose_format(template(system="", prefill="<think>"))
    assert parse(choice, "Hm.</think>Yes.", "<think>") == [Reasoning("Hm."), Text("Yes.")]


@pytest.mark.parametrize(
    "text",
    [
        "{{ m.content }}{% if m.reasoning_content %}<why>{{ m.reasoning_content }}</why>{% endif %}",
        "{% if m.reasoning_content and m.tool_calls %}Plan: {{ m.reasoning_content }} {% endif %}{{ m.content }}",
    ],
)
def test_reasoning_that_no_markers_describe_stays_in_the_text_with_a_warning(text, caplog):
    choice = choose_format(template(HERMES_CALL, text=text))
    assert (choice.reasoning_parser, choice.tool_call_parser) == (None, "qwen")
    assert "may stay in `content`" in caplog.text


def test_a_marker_that_opens_the_whole_turn_is_not_reasoning():
    source = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}</{{ m.role }}>{% endfor %}<assistant>{# </assistant> #}"
    )
    assert choose_format(ChatTemplate({"default": source}, {})).format == HERMES


def test_an_end_marker_in_the_source_selects_built_in_reasoning():
    choice = choose_format(template(text="{{ m.content.split('</think>')[-1] }}", system=""))
    assert (choice.reasoning_parser, choice.format.reasoning) == ("qwen3", ReasoningFormat())


def calls_field(**field):
    return {"start_anchor": "<|assistant|>", "fields": {"tool_calls": {"repeats": True} | field}}


NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
WHOLE = {"type": "function", "function": "{content}"}
EACH_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
DECLARED = [
    (calls_field(open_pattern=r"\s*<zap>", close="</zap>", content="json", transform=WHOLE), "json"),
    (
        calls_field(
            open="«do»",
            close="«/do»",
            content="json",
            transform_each=True,
            transform={"function": {"name": "{op}", "arguments": "{with}"}},
        ),
        "json list",
    ),
    (
        calls_field(
            open_pattern=r"<run>(?P<id>\w+)<to>(?P<name>[^<(]+)<with>", close=["</run>", "<halt>"], content="json",
            transform=NAMED,
        ),
        "id",
    ),
    (
        calls_field(
            open_pattern=r"\s*\[use=(?P<name>[^\]\n]+)\]",
            close_pattern=r"\s*\[/use\]",
            content="xml-inline",
            content_args={"tag_pattern": r"\[set=(?P<key>\w+)\]\s*(?P<value>.*?)\s*(?:\[/set\]|(?=\[set=))"},
            transform=NAMED,
        ),
        "padded tags",
    ),
    (
        calls_field(
            open_pattern=r"<use to='(?P<name>\w+)'>",
            close="</use>",
            content="xml-inline",
            content_args={
                "tag_pattern": r"<set as='(?P<as>\w+)' key='(?P<key>\w+)'>(?P<value>.*?)</set>",
                "value_parser_by": {"group": "as", "parsers": {"raw": {"name": "text"}, "json": {"name": "json"}}},
            },
            transform=NAMED,
        ),
        "typed tags",
    ),
]  # fmt: skip


@pytest.mark.parametrize(("response_template", "name"), DECLARED)
def test_a_response_template_comes_first(response_template, name):
    output = written(INVENTED[name])
    for chat_template in (INVENTED[name], template()):
        choice = choose_format(chat_template, response_template)
        assert (choice.tool_call_parser, choice.tools_refusal) == ("response_template", None)
        assert parse(choice, output) == CALLS


def test_a_response_template_gives_reasoning_text_markers_and_python_calls():
    fields = {
        "thinking": {"open": "<muse>\n", "close": "</muse>"},
        "content": {"open_pattern": r"\s*(?:<say>|<tell>)", "close": "</say>"},
        "tool_calls": {
            "open": "<go>", "close": "</go>", "content": "python-call-list", "transform_each": True,
            "transform": EACH_NAMED,
        },
    }  # fmt: skip
    choice = choose_format(template(), {"start_anchor": "<|assistant|>", "fields": fields})
    assert choice.reasoning_parser == "response_template"
    parsed = parse(choice, "<muse>\nHm.</muse><tell>Yes.</say><go>[clock()]</go>")
    assert parsed == [Reasoning("Hm."), Text("Yes."), CALLS[1]]


@pytest.mark.parametrize(
    "response_template",
    [
        "text",
        {"fields": []},
        {"version": 2, "fields": {}},
        {"fields": {"thinking": {"open": " ", "close": ""}}},
        calls_field(open="<other>", close="</other>", content="json", transform=WHOLE),
        calls_field(open=" ", content="json", transform=WHOLE),
        calls_field(open="<tool_call>", content="json", transform=[1]),
        calls_field(open_pattern="(a+)+$", content="json", transform=WHOLE),
        calls_field(open_pattern="(?:" + "(?=" * 150, content="json", transform=WHOLE),
        calls_field(open_pattern="(?:a|b)" * 70, content="json", transform=WHOLE),
        calls_field(open_pattern="x" * 10**6, content="json", transform=WHOLE),
        calls_field(open_pattern="<(?P<name>.+)>", content="kv-lines", transform=NAMED),
        calls_field(
            open_pattern="<(?P<name>.+)>",
            content="xml-inline",
            content_args={"tag_pattern": "(?P<key>.*)(?P<value>.*)"},
            transform=NAMED,
        ),
    ],
)
def test_a_bad_response_template_is_ignored_with_a_warning(response_template, caplog):
    assert choose_format(template(HERMES_CALL), response_template).format == HERMES
    assert "response_template" in caplog.text


@pytest.mark.parametrize(
    "source",
    [
        "{{ raise_exception('No') }}",
        "{% for a in range(9999) if messages[0].content[5] == ' ' %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
        "{% for m in messages %}{{ m.content }}{{ '<' * 500000 }}{% endfor %}",
        "{% for m in messages %}{{ m.content }}{{ '{' * 1000 }}{{ m.tool_calls }}{% endfor %}",
        "{% for m in messages %}{{ m.content }}\ue000\ue001{{ m.tool_calls | tojson if m.tool_calls }}{% endfor %}",
    ],
)
def test_a_broken_template_gets_no_format(source, monkeypatch):
    monkeypatch.setattr(jinja, "MAX_RENDER_SECONDS", 0.01)
    assert choose_format(ChatTemplate({"default": source}, {})).tool_call_parser is None


def test_a_flag_that_fits_keeps_its_name(caplog):
    choice = choose_format(template(HERMES_CALL, text=reasoned("<think>", "</think>")), None, "qwen25", "deepseek-r1")
    assert (choice.tool_call_parser, choice.reasoning_parser) == ("qwen25", "deepseek-r1")
    assert choice.format.reasoning.always and not caplog.text


def test_a_flag_that_does_not_fit_yields_to_the_template_but_its_calls_are_still_read(caplog):
    chat_template = template(f"<zap>{JSON_CALL}</zap>", text=reasoned("<muse>", "</muse>"))
    choice = choose_format(chat_template, None, "hermes", "qwen3")
    assert (choice.tool_call_parser, choice.format.reasoning.start) == ("inferred", "<muse>")
    assert write_calls(choice.format.calls[0], CALLS) == written(chat_template)
    assert parse(choice, write_calls(HERMES.calls[0], CALLS)) == CALLS
    assert "--tool-call-parser hermes does not fit" in caplog.text and "--reasoning-parser qwen3 does" in caplog.text


@pytest.mark.parametrize("call", ["", "<zap>{{ f.name }}</zap>"])
def test_a_flag_is_obeyed_if_the_template_gives_nothing_better(call):
    choice = choose_format(template(call), None, "llama3", "kimi")
    assert (choice.tool_call_parser, choice.reasoning_parser, choice.tools_refusal) == ("llama3", "kimi", None)
    assert choice.format.calls == FORMATS["llama3"].calls


def test_without_a_reasoning_parser_the_markers_are_still_known():
    choice = choose_format(template(HERMES_CALL, text=reasoned("<muse>", "</muse>")), None, "auto", "none")
    assert (choice.reasoning_parser, choice.format.reasoning.end) == (None, "</muse>")


def test_either_flag_selects_harmony():
    for flags in (("gpt-oss", "auto"), ("auto", "gpt-oss")):
        choice = choose_format(template(), None, *flags)
        assert (choice.format, choice.tool_call_parser, choice.reasoning_parser) == (HARMONY, "gpt-oss", "gpt-oss")
    for flags in (("gpt-oss", "qwen3"), ("hermes", "gpt-oss")):
        with pytest.raises(LaunchError, match="must both be gpt-oss"):
            choose_format(template(), None, *flags)


def test_a_series_of_messages_is_inferred():
    call = "<|to|>{{ f.name }}<|with|>{{ f.arguments | tojson }}"
    said = "{% if m.content %}<|say|>{{ m.content }}{{ '<|done|><|assistant|>' if m.tool_calls }}{% endif %}"
    text = reasoned("<|muse|>", "<|done|><|assistant|>", said)
    chat_template = template(call, separator="<|done|><|assistant|>", text=text)
    choice = choose_format(chat_template)
    output = f"<|muse|>Hm.<|done|><|assistant|><|say|>Yes.<|done|><|assistant|>{written(chat_template)}"
    assert parse(choice, output, "<|assistant|>") == [Reasoning("Hm."), Text("Yes."), *CALLS]
    assert (choice.tool_call_parser, choice.reasoning_parser) == ("inferred", "inferred")
