import ast
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.core.constraint import Thinking
from headrace.text.chat.formats import builtin
from headrace.text.chat.formats.names import REASONING_PARSERS
from headrace.text.chat.parsers.answer import create_parser
from headrace.text.chat.parsers.layout import markers_in
from headrace.text.chat.parsers.pieces import (
    CallArguments,
    CallEnd,
    CallStart,
    Reasoning,
    Text,
    ToolCall,
    blocks,
    joined,
)
from tests.support.parsing import FUNCTIONS, parse, stream, write

ADD, TIME = ToolCall("add", '{"a": 1, "b": "é"}'), ToolCall("get.time", "{}")
ADD_JSON, TIME_JSON = '{"name": "add", "arguments": {"a":1,"b":"\\u00e9"}}', '{"name": "get.time", "arguments": {}}'
LLAMA_ADD = ADD_JSON.replace("arguments", "parameters")
IN_JSON = ("hermes", "llama3", "mistral", "pythonic", "granite", "lfm2", "nemotron", "deepseekv3", "deepseekv31")
FORMATS = (*IN_JSON, "qwen3_coder", "gemma4", "glm45", "deepseekv32", "kimi_k2", "minimax-m3")
THINK = Thinking("<think>", "</think>", begun=False)
BEGUN = Thinking("<think>", "</think>", begun=True)


def deepseek(text):
    """`<call begin>` stands for the marker of that name."""
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    return re.sub(r"<(calls? \w+|sep)>", lambda name: f"<{bar}tool▁{name[1].replace(' ', '▁')}{bar}>", text)


XML_ADD = "<function=add>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\né\n</parameter>\n</function>"
GLM_ADD = "<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n<arg_key>b</arg_key>\n<arg_value>é</arg_value>\n"
V3_ADD = '<call begin>function<sep>add\n```json\n{"a":1,"b":"é"}\n```<call end>'
V3_TIME = "<call begin>function<sep>get.time\n```json\n{}\n```<call end>"
V31_ADD, V31_TIME = '<call begin>add<sep>{"a":1,"b":"é"}<call end>', "<call begin>get.time<sep>{}<call end>"


@pytest.mark.parametrize(
    ("name", "text", "calls"),
    [
        ("hermes", f"<tool_call>\n{ADD_JSON}\n</tool_call>\n<tool_call>{TIME_JSON}</tool_call>", [ADD, TIME]),
        ("gemma4", '<|tool_call>call:add{a:1,b:<|"|>é<|"|>}<tool_call|><|tool_call>call:get.time{}', [ADD, TIME]),
        ("gemma4", '<|tool_call>call:add{ <|"|>a<|"|>: 1, "b": "\\u00e9" }<tool_call|>', [ADD]),
        (
            "gemma4",
            '<|tool_call>call:add{a b:[None,true,-1e3,{c:<|"|>\\n,"<}<|"|>}]}<tool_call|>',
            [ToolCall("add", r'{"a b": [null, true, -1e3, {"c": "\\n,\"<}"}]}')],
        ),
        ("glm45", f"<tool_call>add\n{GLM_ADD}</tool_call>\n<tool_call>get.time\n</tool_call>", [ADD, TIME]),
        ("glm47", f"<tool_call>add{GLM_ADD.replace(chr(10), '')}</tool_call>", [ADD]),
        ("lfm2", "<|tool_call_start|>[add(a=1, b='é'), get.time()]<|tool_call_end|>", [ADD, TIME]),
        ("nemotron", f"<TOOLCALL>[{ADD_JSON}, {TIME_JSON}]</TOOLCALL>", [ADD, TIME]),
        ("hermes", f"<tool_call>[{ADD_JSON}, {TIME_JSON}]</tool_call>", [ADD, TIME]),
        ("hermes", '<tool_call>{"arguments": "{}", "name": "get.time"}</tool_call>', [TIME]),
        ("hermes", f"<tool_call>{ADD_JSON}", [ADD]),
        ("llama3", f"{LLAMA_ADD}; {TIME_JSON}", [ADD, TIME]),
        ("llama3", f"<|python_tag|>{LLAMA_ADD}", [ADD]),
        ("llama3", '{"type": "function", "name": "get.time", "parameters": {}}', [TIME]),
        ("mistral", f'[TOOL_CALLS] [{ADD_JSON}, {{"name": "get.time", "id": "a1b2c3d4e"}}]', [ADD, TIME]),
        ("mistral", '[TOOL_CALLS]add[ARGS]{"a": 1, "b": "é"}[TOOL_CALLS]get.time[ARGS]{}', [ADD, TIME]),
        ("mistral", "[TOOL_CALLS]get.time[CALL_ID]a1b2c3d4e[ARGS]{}", [TIME]),
        ("pythonic", "[add(a=1, b='é'), get.time()]", [ADD, TIME]),
        ("pythonic", '<|python_start|>[add(\n a = 1,\n b="""é""",\n)]<|python_end|>', [ADD]),
        (
            "qwen3_coder",
            f"<tool_call>\n{XML_ADD}\n</tool_call>\n<tool_call><function=get.time></function>",
            [ADD, TIME],
        ),
        ("qwen3_coder", f"<tool_call>{XML_ADD.replace(chr(10), '')}</tool_call>", [ADD]),
        ("qwen3_coder", f"<tool_call>\n{ADD_JSON}\n</tool_call>", [ADD]),
        ("deepseekv3", deepseek(f"<calls begin>{V3_ADD}\n{V3_TIME}<calls end>"), [ADD, TIME]),
        ("deepseekv31", deepseek(f"<calls begin>{V31_ADD}{V31_TIME}<calls end>"), [ADD, TIME]),
        ("deepseekv31", deepseek(f"<calls begin>{V31_ADD}"), [ADD]),
    ],
)
def test_calls_alone_and_after_text(name, text, calls):
    assert parse(f"\n{text}\n", name) == calls
    assert parse(f"Let me see.\n\n{text}", name) == [Text("Let me see."), *calls]
    assert parse(f"<think>\nHm.\n</think>\n\n{text}", name, THINK) == [Reasoning("Hm."), *calls]


@pytest.mark.parametrize("name", FORMATS)
def test_text_between_and_after_calls_keeps_its_spacing(name):
    call = write(name, TIME)
    assert parse(f"One.{call} Two. {call}\nEnd.\n", name) == [
        Text("One."),
        TIME,
        Text(" Two."),
        TIME,
        Text(" \nEnd.\n"),
    ]


@pytest.mark.parametrize("name", FORMATS)
def test_later_reasoning_stays_text_and_holds_no_call(name):
    call = write(name, TIME)
    reasoning = f"<think>Maybe {call} no.</think>"
    assert parse(f"Hm. {reasoning}4", name, THINK) == [Text(f"Hm. {reasoning}4")]
    assert parse(f"<think>A</think>{reasoning}{call}", name, THINK) == [Reasoning("A"), Text(reasoning), TIME]
    assert parse(f"{call}{reasoning}", name, THINK) == [TIME, Text(reasoning)]
    assert parse(f"Hm. <think>{call}", name, THINK, cut_short=True) == [Text(f"Hm. <think>{call}")]


def test_a_malformed_call_does_not_hide_the_end_of_later_reasoning():
    text = f'Hm. <think><tool_call>{TIME_JSON}</tool_call> or <tool_call>{{"name": "</think>4'
    assert parse(text, "hermes", THINK) == [Text(text)]


@pytest.mark.parametrize("name", FORMATS)
def test_quoted_markers_cost_no_call(name):
    edit = ToolCall("add", '{"a": "</think>"}')
    text = f"I strip <think> tags.{write(name, edit)} Done."
    assert parse(text, name, THINK) == [Text("I strip <think> tags."), edit, Text(" Done.")]


@pytest.mark.parametrize(
    "literal",
    [r"'\x41\101\u00e9\U0001f600\0\a'", r"r'\d\''", "'''a\n'b' '''", "'a\\\nb'", "(1,)", "()", "0x1f", "-.5", "{1: 2}"],
)
def test_a_python_literal_has_the_value_that_python_gives_it(literal):
    (call,) = parse(f"[add(a={literal})]", "pythonic")
    assert call.arguments == json.dumps({"a": ast.literal_eval(literal)}, ensure_ascii=False)


def test_json_keeps_its_digits_and_joins_surrogates():
    (call,) = parse(
        r'<tool_call>{"name": "add", "arguments": {"a":0.12345678901234567890,"b":"\ud83d\ude00\/"}}', "hermes"
    )
    assert call.arguments == '{"a": 0.12345678901234567890, "b": "😀/"}'


def test_python_values_become_json():
    (call,) = parse(r"""[add(from=(1, -2.5e3), x={'k': [True, null, None]}, s='a)"\'\d\/,' "b")]""", "pythonic")
    assert json.loads(call.arguments) == {"from": [1, -2500], "x": {"k": [True, None, None]}, "s": "a)\"'\\d\\/,b"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>{"name": "other", "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "add", "arguments": {"a": }}</tool_call>'),
        ("hermes", '<tool_call>{"name": "add", "arguments": [1]}</tool_call>'),
        ("hermes", '<tool_call>{"name": "add", "arguments": {"a": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "add", "arguments": {"a": 1e999}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "add", "arguments": {"a": "\\ud800"}}</tool_call>'),
        ("hermes", f"<tool_call>{TIME_JSON} and more</tool_call>"),
        ("hermes", "<tool_call>[]</tool_call> a < b <tool_ \n"),
        ("llama3", '{"name": "add", "age": 3}'),
        ("llama3", "<|python_tag|>print(1)"),
        ("gemma4", "<|tool_call>call:other{}<tool_call|>"),
        ("gemma4", "<|tool_call>call:add{a:Paris}<tool_call|>"),
        ("gemma4", '<|tool_call>call:add{a:<|"|>Paris}<tool_call|>'),
        ("gemma4", "<|tool_call>call:add{a:" + "[" * 101 + "]" * 101 + "}<tool_call|>"),
        ("glm45", "<tool_call>add<arg_key>a</arg_key></tool_call>"),
        ("qwen3_coder", "<tool_call>\n<function=other>\n</function>\n</tool_call>"),
        ("deepseekv3", deepseek(f"<calls begin>{V31_ADD}<calls end> <calls begin><calls end>")),
        ("deepseekv31", deepseek("<calls begin><call begin>other<sep>{}<call end><calls end>")),
        ("mistral", "[TOOL_CALLS]other[ARGS]{}"),
        ("pythonic", "[1, 2] [add(1)] [add(a=b)] [add(a=f())] [add(a={1})] [] [add(a=1j)]"),
    ],
)
def test_what_is_no_call_stays_text(name, text):
    assert parse(text, name) == [Text(text)]


def test_a_broken_call_does_not_swallow_the_next():
    broken = '<tool_call>{"name": "add", "arguments": {"a": 1</tool_call>'
    assert parse(f"{broken}<tool_call>{ADD_JSON}</tool_call>", "hermes") == [Text(broken), ADD]


@pytest.mark.parametrize("name", IN_JSON)
def test_deep_nesting_stays_text(name):
    text = write(name, ToolCall("add", '{"a": 7}')).replace("7", "[" * 1_100 + "]" * 1_100)
    assert blocks(stream([text], name)) == [Text(text)]


def test_only_what_could_be_a_marker_is_held_back():
    parser = create_parser(builtin.HERMES, THINK, FUNCTIONS)
    assert parser.feed("<think>One </th") == [Reasoning("One ")]
    assert parser.feed("ink>Two<tool") == [Text("Two")]
    assert joined(parser.feed(f"_call>{TIME_JSON}</tool_call>")) == [
        CallStart("get.time"),
        CallArguments("{}"),
        CallEnd(),
    ]


@pytest.mark.parametrize(
    ("thinking", "text", "pieces"),
    [
        (THINK, "\n<think>\na\n\nb\n</think>\n\n c", [Reasoning("a\n\nb"), Text(" c")]),
        (THINK, "<think>\n\n</think>\n\nc", [Text("c")]),
        (THINK, " <thin c </think>", [Text(" <thin c </think>")]),
        (THINK, "c <think>a</think>", [Text("c <think>a</think>")]),
        (THINK, "<think>a </thi", [Reasoning("a </thi")]),
        (BEGUN, "a</think>c</think>", [Reasoning("a"), Text("c</think>")]),
        (BEGUN, "<think>a</think>c", [Reasoning("a"), Text("c")]),
        (None, "<think>a</think>c", [Text("<think>a</think>c")]),
    ],
)
def test_reasoning(thinking, text, pieces):
    assert parse(text, None, thinking) == parse(text, "hermes", thinking) == pieces


@pytest.mark.parametrize("name", REASONING_PARSERS)
def test_the_prompt_decides_whether_the_output_starts_in_reasoning(name):
    form = REASONING_PARSERS[name]
    assert parse("Answer.", thinking=form.after("assistant\n", wanted=False)) == [Text("Answer.")]
    assert parse("Answer.", thinking=form.after(f"{form.start}\n\n{form.end}\n\n", wanted=True)) == [Text("Answer.")]
    pieces = [Reasoning("a"), Text("b")]
    assert parse(f"a{form.end}b", thinking=form.after(f"assistant\n{form.start}\n", wanted=True)) == pieces
    assert parse(f"{form.start}a{form.end}b", thinking=form.after("assistant\n", wanted=True)) == pieces
    assert form.continuing(f"{form.start}a").begun and form.continuing(f"{form.start}a{form.end}b") is None


FRAGMENTS = [
    *(marker for name in FORMATS for each in builtin.FORMATS[name].answer_markers() for marker in markers_in(each)),
    *(write(name, TIME) for name in FORMATS),
    *(TIME_JSON, "add(", "add", "a=", '"""', "<tool", "</thi", "\n\n", *" \n{}[]()\"'\\,;:<1é"),
]
THINKINGS = [None, *{form.after("", True) for form in REASONING_PARSERS.values()}]


@pytest.mark.parametrize("name", [None, *FORMATS])
@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_any_text_parses_the_same_however_it_is_split(name, data):
    thinking = data.draw(st.sampled_from(sorted(THINKINGS, key=repr)))
    markers = [thinking.start, thinking.end] * 6 if thinking else []
    text = "".join(data.draw(st.lists(st.sampled_from(FRAGMENTS + markers), max_size=7)))
    pieces = parse(text, name, thinking, cut_short=data.draw(st.booleans()))
    calls = [piece for piece in pieces if isinstance(piece, ToolCall)]
    assert all(call.name in FUNCTIONS and isinstance(json.loads(call.arguments), dict) for call in calls)
    assert calls or thinking or "".join(piece.text for piece in pieces) == text


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_in_closed_reasoning_is_no_call(name):
    call = write(name, TIME)
    reasoning = f"<think>\nMaybe {call}\n</think>\n\n"
    assert parse(f"{reasoning}4", name, THINK) == [Reasoning(f"Maybe {call}"), Text("4")]
    assert parse(f"{reasoning}4", name, THINK, separate_reasoning=False) == [Text(f"{reasoning}4")]
    assert parse(reasoning + call, name, THINK, separate_reasoning=False) == [Text(reasoning.rstrip()), TIME]


@pytest.mark.parametrize("name", FORMATS)
def test_calls_that_end_unclosed_reasoning_count(name):
    call = write(name, TIME)
    assert parse(f"Not {call} but\n{call}\n", name, BEGUN) == [Reasoning(f"Not {call} but"), TIME]
    assert parse(f"So\n{call}", name, BEGUN, separate_reasoning=False) == [Text("So"), TIME]
    assert parse(f"So {call}", name, BEGUN, cut_short=True) == [Reasoning(f"So {call}")]


def test_reasoning_ends_even_inside_what_looks_like_a_call():
    opening = '<tool_call>{"name": "add", "arguments": {"b": "'
    assert parse(f"{opening}</think>4", "hermes", BEGUN) == [Reasoning(opening), Text("4")]


def test_gemmas_empty_reasoning_after_a_tools_result_is_not_part_of_the_answer():
    thinking = REASONING_PARSERS["gemma4"].after("<tool_response|>", wanted=False)
    assert parse("<|channel>thought\n<channel|>Rain.", "gemma4", thinking) == [Text("Rain.")]
