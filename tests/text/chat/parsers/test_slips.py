"""The mistakes that models make in calls, and markup that an answer only quotes."""

import json
import re

import pytest

from headrace.core.constraint import Thinking
from headrace.text.chat.parsers.pieces import Reasoning, Text, ToolCall
from tests.support.parsing import parse, write

FUNCTIONS = {"tide": {"properties": {"port": {"type": "string"}, "days": {"type": "integer"}}, "required": ["port"]}}
TIDE = ToolCall("tide", '{"port": "Brest", "days": 2}')


def changed(name, *replacements):
    text = write(name, TIDE)
    for old, new in zip(replacements[::2], replacements[1::2], strict=True):
        assert old in text
        text = text.replace(old, new, 1)
    return name, text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        changed("qwen3_coder", "<tool_call>\n", ""),
        changed("qwen3_coder", "<tool_call>\n", "", "\n</tool_call>", ""),
        changed("qwen3_coder", "</parameter>\n", ""),
        changed("qwen3_coder", "2\n</parameter>", "2"),
        changed("qwen3_coder", "</function>\n", ""),
        changed("qwen3_coder", "</function>\n</tool_call>", ""),
        changed("qwen3_coder", "=tide>", "=tide"),
        ("qwen3_coder", f"<tool_call>\n<function=tide>\n{TIDE.arguments}\n</function>\n</tool_call>"),
        changed("seed_oss", "</parameter>", ""),
        changed("glm47", "<arg_value>", ""),
        changed("glm47", "</arg_value>", ""),
        changed("minimax-m2", "<minimax:tool_call>\n", ""),
        changed("minimax-m2", "</invoke>", ""),
        changed("deepseekv4", "<\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE}tool_calls>\n", ""),
        changed("deepseekv4", ' string="true"', "", ' string="false"', ""),
        changed("deepseekv3", "```json", "", "```", ""),
        changed("kimi_k2", "<|tool_calls_section_begin|>", ""),
        changed("kimi_k2", ":0", ""),
        changed("hermes", "<tool_call>\n", ""),
        changed("hermes", "}}", "}"),
        changed("hermes", "}}", "}}}"),
        changed("hermes", "2}", "2,}"),
        changed("hermes", '"tide"', '"functions.tide"'),
        ("hermes", write("hermes", TIDE).replace('"', "'")),
        ("hermes", f'<tool_call>{{"arguments": {json.dumps(TIDE.arguments)}, "name": "tide"}}</tool_call>'),
        changed("mistral", "[{", "{", "}]", "}"),
        ("mistral", f"[TOOL_CALLS]tide{TIDE.arguments}"),
        changed("lfm2", "[", "", "]", ""),
        ("pythonic", f"[tide({TIDE.arguments})]"),
    ],
)
def test_a_slip_with_one_meaning_is_repaired(name, text):
    assert parse(f"So.\n{text}", name, functions=FUNCTIONS) == [Text("So."), TIDE]
    if text.startswith("<"):
        unclosed = Thinking("<think>", "</think>", begun=True)
        assert parse(f"So.\n{text}", name, unclosed, functions=FUNCTIONS) == [Reasoning("So."), TIDE]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        changed("qwen3_coder", "</parameter>", "</paramter>"),
        changed("qwen3_coder", "</parameter>", "</port>"),
        changed("qwen3_coder", "<parameter=days>", "<paramter=days>"),
        changed("qwen3_coder", "</parameter>", "</parameter> and"),
        changed("qwen3_coder", "\n</parameter>\n", " "),
        ("qwen3_coder", "<tool_call>\n<function=tide>\n<parameter=days>\n2\n</parameter>\n"),
        ("qwen3_coder", "Write <function=tide></function> to call it."),
        changed("qwen3_coder", "<parameter=days>", "</function>\n<parameter=days>"),
        ("glm47", "<tool_call>tide<arg_key>port</arg_key><arg_value>Brest" + "</arg_value></tool_call>" * 2),
        changed("qwen3_coder", "Brest", "split('</parameter><parameter=x>')"),
        changed("qwen3_coder", "Brest", "split('</parameter><parameter=port>')"),
        changed("glm47", "<arg_key>days", "days"),
        changed("glm47", "<arg_value>", "<arg_valu>"),
        changed("glm47", "<arg_value>", "arg_value>"),
        changed("minicpm5", "Brest", "<![DATA[Brest]]>"),
        changed("hermes", '"Brest"', '{"city": "Brest"}', "2}", "2}}"),
        changed("hermes", "Brest", r"C:\dir\new"),
        changed("hermes", '"Brest"', '"Brest"}'),
        changed("hermes", '"Brest"', '{"city": "Brest"'),
        changed("hermes", "<tool_call>\n", "", "\n</tool_call>", ""),
        changed("hermes", "<tool_call>\n", '{"inner": '),
        changed("pythonic", '"Brest"', '"Brest")'),
        changed("pythonic", '"Brest"', '["Brest" "Cork"]'),
        ("mistral", '[TOOL_CALLS]tide[ARGS]{"port": "Brest"}, "days": 2}'),
    ],
)
def test_a_slip_with_a_doubtful_meaning_stays_text(name, text):
    assert parse(text, name, functions=FUNCTIONS) == [Text(text)]


def test_under_a_grammar_a_call_needs_a_marker():
    _, text = changed("hermes", "<tool_call>\n", "")
    assert parse(text, "hermes", functions=FUNCTIONS, constrained=True) == [Text(text)]


@pytest.mark.parametrize("name", ["hermes", "pythonic", "deepseekv32", "kimi_k2"])
def test_a_call_to_an_unknown_function_costs_no_earlier_call(name):
    first, rest = parse(write(name, TIDE, ToolCall("other", "{}")), name, functions=FUNCTIONS)
    assert first == TIDE and "other" in rest.text


def test_several_calls_may_share_their_markers():
    call = f'{{"name": "tide", "arguments": {TIDE.arguments}}}'
    assert parse(f"<tool_call>\n{call}\n{call}\n</tool_call>", "hermes", functions=FUNCTIONS) == [TIDE, TIDE]


@pytest.mark.parametrize("name", ["qwen3_coder", "seed_oss", "minimax-m2", "glm45", "deepseekv32", "minicpm5"])
def test_a_value_may_quote_whole_calls(name):
    quoting = ToolCall(
        "tide", json.dumps({"port": f"Like this:\n{write(name, TIDE, TIDE)}\nDone.", "days": 2}, ensure_ascii=False)
    )
    assert parse(write(name, quoting), name, functions=FUNCTIONS) == [quoting]


def call_end(name):
    return write(name, ToolCall("tide", '{"port": "HERE"}')).partition("HERE")[2]


@pytest.mark.parametrize("name", ["qwen3_coder", "seed_oss", "minimax-m2", "glm45", "glm47", "deepseekv32", "muse"])
@pytest.mark.parametrize("rest", [{}, {"days": 2}], ids=["last", "first"])
def test_a_value_may_quote_the_end_of_a_call(name, rest):
    for text in (f"End with:{call_end(name)}\nThat is all.", f"END = '{call_end(name)}'\nCALL = '{write(name, TIDE)}'"):
        call = ToolCall("tide", json.dumps({"port": text} | rest, ensure_ascii=False))
        assert parse(write(name, call), name, functions=FUNCTIONS) == [call]


def test_a_value_may_hold_xml_that_ends_like_a_call():
    call = ToolCall("tide", json.dumps({"port": "<function>\n  <parameter>x</parameter>\n</function>\n<para/>\n"}))
    text = write("qwen3_coder", call)
    assert parse(text, "qwen3_coder", functions=FUNCTIONS) == [call]
    text = text[: text.index("<para/>") + 6]
    assert parse(text, "qwen3_coder", functions=FUNCTIONS, cut_short=True) == [Text(text)]


def test_under_a_grammar_a_value_ends_where_the_grammar_ended_it():
    call, rest = ToolCall("tide", '{"port": "Brest"}'), f"And{call_end('glm47')}"
    assert parse(write("glm47", call) + rest, "glm47", functions=FUNCTIONS, constrained=True) == [call, Text(rest)]


def test_an_argument_that_the_schema_lacks_is_kept():
    call = ToolCall("tide", '{"port": "Brest", "unit": "m"}')
    assert parse(write("qwen3_coder", call), "qwen3_coder", functions=FUNCTIONS) == [call]


def test_a_call_without_arguments_may_be_an_empty_tag():
    calls = [ToolCall("tide", "{}"), TIDE, ToolCall("tide", "{}")]
    text, count = re.subn(r'">\n</.DSML.invoke>', '"/>', write("deepseekv4", *calls))
    assert count == 2 and parse(text, "deepseekv4", functions=FUNCTIONS) == calls


@pytest.mark.parametrize("name", ["qwen3_coder", "seed_oss", "minimax-m2"])
def test_a_value_may_hold_xml_with_similar_tags(name):
    xml = '<parameters>\n  <parameter name="a" value="1"/>\n  <parameter id="b">2</parameter>\n</parameters>\n'
    call = ToolCall("tide", json.dumps({"port": xml, "days": 2}))
    assert parse(write(name, call), name, functions=FUNCTIONS) == [call]


@pytest.mark.parametrize(
    ("name", "text", "answer"),
    [
        ("granite", "<response>Hi.</response>\n", "Hi.\n"),
        ("granite", "<response>Send <response>1</response></response>", "Send <response>1</response>"),
        ("granite", "Send <response>1</response>", "Send <response>1</response>"),
        ("kimi_k3", "Hi.<|close|>response<|sep|><|close|>message<|sep|>", "Hi."),
        ("functionary_v32", "all\nTry\n>>> tide\n>>>1 + 1", "Try\n>>> tide\n>>>1 + 1"),
        ("glm4", "tide is a function.", "tide is a function."),
        ("inkling", "<|content_text|>End with <|end_message|>.<|end_message|>", "End with <|end_message|>."),
    ],
)
def test_the_markers_around_text_are_dropped_unless_they_are_quoted(name, text, answer):
    assert parse(text, name, functions=FUNCTIONS) == [Text(answer)]


@pytest.mark.parametrize(("name", "text"), [("granite", " <response>"), ("glm4", f"tide\n{TIDE.arguments}")])
def test_continued_text_has_no_header(name, text):
    assert parse(text, name, functions=FUNCTIONS, in_text=True) == [Text(text)]
