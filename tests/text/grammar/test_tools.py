"""Tool-call grammars through the compiler. `test_call_properties.py` covers every format."""

import json
import re

import pytest

from headrace.text.chat.formats.builtin import FORMATS
from headrace.text.chat.formats.description import CallForm, ChatFormat, JsonCall
from headrace.text.chat.formats.writer import write_calls
from headrace.text.chat.parsers.pieces import ToolCall
from headrace.text.grammar.tools import Function, ToolRules
from tests.text.grammar.call_grammars import CallGrammar

MOVE = {
    "type": "object",
    "properties": {"fast": {"type": "boolean"}, "to": {"$ref": "#/$defs/way"}, "steps": {"enum": [1, 12]}},
    "required": ["to"],
    "$defs": {"way": {"enum": ["up", "down"]}},
}
FUNCTIONS = [Function("move", MOVE, True), Function("move_on", {"properties": {}}, True)]
UP, ON, WRONG = ToolCall("move", '{"to": "up"}'), ToolCall("move_on", "{}"), ToolCall("move", '{"to": "left"}')

# One format for each syntax of arguments.
every_format = pytest.mark.parametrize("name", ["hermes", "pythonic", "qwen3_coder", "gemma4"])


def rules(name, required, parallel=True, functions=FUNCTIONS, answer=None):
    return ToolRules(FORMATS[name], functions, required, parallel, answer).grammar().text


def written(name, *calls):
    return write_calls(FORMATS[name].calls[0], calls)


@every_format
def test_a_published_vocabulary_writes_valid_calls(grammars, name):
    reader = CallGrammar(FORMATS[name], FUNCTIONS)
    for text in grammars.walks("tools", rules(name, True), count=3):
        calls = reader.read(text)
        assert calls and all(call == ("move_on", {}) or call[1]["to"] in ("up", "down") for call in calls), text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>{"name":"move","arguments":{"to":"up"}}</tool_call>'),
        ("llama3", '<|python_tag|>{"type": "function", "name": "move", "parameters": {"to": "up"}}'),
        ("llama3", '{"type": "function", "name": "move", "parameters": {"to": "up"}}'),
        ("mistral", '[TOOL_CALLS] [{"name": "move", "arguments": {"to": "up"}, "id": "a1b2c3d4e"}]'),
        ("mistral", '[TOOL_CALLS]move[CALL_ID]a1b2c3d4e[ARGS]{"to": "up"}'),
        ("pythonic", "<|python_start|>[move(fast=True, to='up')]<|python_end|>"),
        ("qwen3_coder", written("hermes", UP)),
    ],
)
@pytest.mark.parametrize("special", [False, True])
def test_other_spellings_of_a_call(name, text, special):
    assert CallGrammar(FORMATS[name], FUNCTIONS, special=special).accepts(text)
    optional = CallGrammar(FORMATS[name], FUNCTIONS, special=special, required=False)
    assert optional.accepts(f"Well. {text}") and not optional.accepts(f"Well. {text.replace('up', 'left')}")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3_coder", written("qwen3_coder", UP).removeprefix("<tool_call>")),
        ("deepseekv31", written("deepseekv31", UP).removeprefix(FORMATS["deepseekv31"].calls[0].start)),
        ("pythonic", '[\n  functions.move(to="up")]'),
    ],
)
def test_a_call_that_the_parser_recovers_is_constrained_too(name, text):
    grammar = CallGrammar(FORMATS[name], FUNCTIONS, required=False)
    assert grammar.read(text) == [("move", {"to": "up"})]
    assert grammar.accepts(text) and not grammar.accepts(text.replace("up", "left"))


@pytest.mark.parametrize("name", ["pythonic", "mistral"])
def test_a_call_and_a_json_answer_may_both_start_with_a_bracket(name):
    grammar = CallGrammar(FORMATS[name], [Function("f", {}, False)], required=False, answer_schema="{}")
    assert grammar.accepts(grammar.write(("f", {}))) and grammar.accepts('[1, "a"]') and grammar.accepts("[\n  true\n]")


@pytest.mark.parametrize(
    ("source", "value"),
    [(r"\x1b[0m\u00e9\ud83d\ude00", "\x1b[0mé😀"), (r"\d\0", "\\d\0"), (r"\ud83d", None), (r"\xg", None)],
)
def test_an_unconstrained_python_string_has_the_escapes_that_the_parser_reads(source, value):
    grammar = CallGrammar(FORMATS["pythonic"], [Function("f", {}, False)], required=False)
    assert grammar.accepts(text := f'[f(a="{source}")]') == (value is not None)
    assert value is None or grammar.read(text) == [("f", {"a": value})]


def test_the_most_optional_tools_compile_where_a_name_opens_the_call(grammars):
    source = rules("pythonic", False, functions=[Function(f"f{number}", {}, False) for number in range(1024)])
    assert grammars.accepts("tools", source, "So [f1023(a=1)]") and not grammars.accepts("tools", source, "[f1(]")


def test_bare_json_calls_cannot_be_told_from_a_json_answer(grammars):
    source = ToolRules(ChatFormat(calls=(CallForm((JsonCall(),)),)), FUNCTIONS, False, True, "{}").grammar().text
    assert "cannot be told from a JSON answer" in grammars.refusal("tools", source)


def one_argument(name, schema, special=False):
    parameters = {"properties": {"a": schema}, "required": ["a"], "$defs": MOVE["$defs"] | {"tree": TREE}}
    return CallGrammar(FORMATS[name], [Function("f", parameters, True)], special=special, parallel=False)


TREE = {"type": "array", "items": {"$ref": "#/$defs/tree"}}
STRING = {"type": "string"}


@pytest.mark.parametrize("name", ["qwen3_coder", "glm47", "deepseekv32", "kimi_k3", "minimax-m3", "gemma4", "lfm2"])
@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        (STRING | {"description": "Code."}, ["", 'a < "b"\\\n\n  é}\n', "12"], []),
        ({"type": ["string", "null"], "maxLength": 2}, ["ab", "\n", None], ["abc"]),
        (STRING | {"minLength": 2, "pattern": "b"}, ["ab", "b\n"], ["b", "aa"]),
        (STRING | {"pattern": "^[a-z]+$", "maxLength": 40}, ["a" * 40], ["a" * 41]),
        (STRING | {"format": "date"}, ["2024-02-29"], ["2023-02-29"]),
        (STRING | {"format": "colour"}, ["red"], []),
        ({"anyOf": [{"$ref": "#/$defs/way"}, {"type": "null"}], "default": None}, ["up", None], ["left", "upper"]),
        ({"anyOf": [{"const": "auto"}, {"type": "integer", "minimum": 1}]}, ["auto", 12], ["none", 0]),
        ({"type": "string", "enum": ["a", "a <b>", 1]}, ["a", "a <b>"], [1]),
        ({"type": "number", "maximum": 20}, [1, -1.5], [21, "a"]),
        ({"type": "array", "items": STRING | {"maxLength": 1}, "minItems": 1}, [["a", "1"]], [[], ["ab"]]),
        ({"type": "object", "properties": {"B": {"type": "boolean"}, "z": STRING}}, [{"B": True, "z": "a"}, {}], []),
    ],
)
def test_a_value_is_enforced_in_the_models_own_syntax(name, schema, allowed, refused):
    grammar = one_argument(name, schema)
    for value in allowed + refused:
        text = grammar.write(("f", {"a": value}))
        assert grammar.accepts(text) == (value in allowed), text
        assert value in refused or grammar.read(text) == [("f", {"a": value})]


@pytest.mark.parametrize("name", ["qwen3_coder", "glm47", "deepseekv32"])
def test_a_json_value_may_quote_the_tags_around_it(name):
    grammar = one_argument(name, {"type": "array"})
    call = "f", {"a": [grammar.write(("f", {"a": 1})).replace('"', "").replace("\n", ""), "<parameter=b>"]}
    assert grammar.accepts(grammar.write(call)) and grammar.read(grammar.write(call)) == [call]


@pytest.mark.parametrize(
    ("schema", "value", "is_allowed"),
    [
        (STRING, r'"S\u00e3o"', True),
        ({"type": "array", "items": STRING | {"maxLength": 1}}, r'["\ud83d\ude00"]', True),
        (STRING | {"pattern": "^S"}, r'"S\u0013o"', False),
        ({"type": "object", "properties": {"b": STRING}}, r'{"\u0062": 1}', False),
    ],
)
def test_unicode_escapes_are_allowed_unless_they_could_corrupt_a_value(schema, value, is_allowed):
    call = f'<tool_call>{{"name": "f", "arguments": {{"a": {value}}}}}</tool_call>'
    assert one_argument("hermes", schema).accepts(call) == is_allowed


def test_a_raw_string_cannot_hold_the_tags_around_it():
    grammar = one_argument("qwen3_coder", STRING)
    for value in ("</parameter>x", "a\n<parameter=b>\nc", "a\n</function>"):
        assert not grammar.accepts(grammar.write(("f", {"a": value})))


@pytest.mark.parametrize(
    ("name", "schema", "call", "allowed", "refused"),
    [
        ("glm47", {"enum": ["</arg_value>"]}, '<tool_call>f{"a": %s}</tool_call>', "</arg_value>", "a"),
        ("glm47", {"type": ["string", "integer"], "maximum": 9}, '<tool_call>f{"a": %s}</tool_call>', "10", 10),
        ("glm47", STRING | {"maxLength": 33}, '<tool_call>f{"a": %s}</tool_call>', "a" * 33, "a" * 34),
        ("lfm2", {"anyOf": [{"$ref": "#"}, {"const": 1}]}, '<|tool_call_start|>[f({"a": %s})]<|tool_call_end|>', 1, 2),
        ("gemma4", {"type": "array", "prefixItems": [STRING]}, "<|tool_call>call:f{a:%s}<tool_call|>", ["a"], [1]),
    ],
)
def test_json_enforces_what_the_models_syntax_cannot(name, schema, call, allowed, refused):
    grammar = one_argument(name, schema)
    assert grammar.accepts(call % json.dumps(allowed)) and not grammar.accepts(call % json.dumps(refused))
    assert grammar.read(call % json.dumps(allowed)) == [("f", {"a": allowed})]


@pytest.mark.parametrize("name", ["minimax-m3", "gemma4", "glm47", "kimi_k3", "lfm2"])
@pytest.mark.parametrize("schema", [{"$ref": "#/$defs/tree"}, {}, {"type": "object"}], ids=str)
def test_recursive_and_open_values_read_back(name, schema):
    grammar = one_argument(name, schema, special=True)
    for text in grammar.walks(3):
        if re.search(r"\d[eE]\+?\d{3}", text):  # The parser refuses a number that overflows a double.
            continue
        ((_, arguments),) = grammar.read(text)
        assert isinstance(arguments["a"], list if "$ref" in schema else dict if schema else object), text
