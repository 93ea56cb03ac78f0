import json

import pytest

from headrace.text.chat.parsers.answer import create_parser
from headrace.text.chat.parsers.pieces import ToolCall, blocks
from headrace.text.chat.parsers.tool_formats import TOOL_FORMATS
from headrace.text.grammar.tools import Function, ToolRules

MOVE = {
    "type": "object",
    "properties": {"fast": {"type": "boolean"}, "to": {"$ref": "#/$defs/way"}, "steps": {"enum": [1, 12]}},
    "required": ["to"],
    "$defs": {"way": {"enum": ["up", "down"]}},
}
FUNCTIONS = [Function("move", MOVE, True), Function("move_on", {"properties": {}}, True)]
UP, ON, WRONG = ToolCall("move", '{"to": "up"}'), ToolCall("move_on", "{}"), ToolCall("move", '{"to": "left"}')

# GLM is left out, because its grammar is Hermes's.
every_format = pytest.mark.parametrize("name", sorted({each.name for each in TOOL_FORMATS.values()} - {"glm"}))


def rules(name, required, parallel=True, functions=FUNCTIONS, answer=None):
    return ToolRules(name, functions, required, parallel, answer).grammar().text


def written(name, *calls):
    return TOOL_FORMATS[name].write(list(calls))


@every_format
@pytest.mark.parametrize("parallel", [True, False])
def test_whatever_a_forced_grammar_allows_parses_as_valid_calls(grammars, name, parallel):
    for text in grammars.walks("tools", rules(name, True, parallel), count=8):
        calls = blocks(
            create_parser(TOOL_FORMATS[name].chat_format, None, {"move": MOVE, "move_on": {}}).finish(text, False)
        )
        assert calls and all(isinstance(call, ToolCall) for call in calls), text
        assert parallel or len(calls) == 1
        for call in calls:
            arguments = json.loads(call.arguments)
            assert arguments == {} if call.name == "move_on" else arguments["to"] in ("up", "down")
            assert arguments.keys() <= MOVE["properties"].keys()


@every_format
def test_required(grammars, name):
    def accepts(text, parallel=True):
        return grammars.accepts("tools", rules(name, True, parallel), text)

    full = ToolCall("move", '{"fast": true, "to": "down", "steps": 12}')
    assert accepts(written(name, UP, ON, full)) and accepts(written(name, ON), parallel=False)
    assert not accepts(written(name, UP, ON), parallel=False)
    missing, unknown = ToolCall("move", "{}"), ToolCall("jump", "{}")
    for text in ("", "Hello", "Hi " + written(name, UP), *(written(name, call) for call in (WRONG, missing, unknown))):
        assert not accepts(text), text


@every_format
def test_auto_frees_the_text_and_binds_the_calls(grammars, name):
    def accepts(text, parallel=True):
        return grammars.accepts("tools", rules(name, False, parallel), text)

    up = written(name, UP)
    assert accepts("") and accepts('No call [1] {"a": 1} <b>', parallel=False)
    assert accepts(f"One: {up} two: {written(name, ON, UP)} end") and accepts(f"One: {up}", parallel=False)
    assert not accepts(f"One: {written(name, WRONG)}")
    assert not accepts(up + up, parallel=False) and not accepts(written(name, UP, UP), parallel=False)


@every_format
def test_an_answer_is_either_calls_or_json(grammars, name):
    source = rules(name, False, answer='{"properties": {"name": {"const": 1}}, "type": "object"}')
    tag = "<|python_tag|>" if name == "llama3" else ""
    assert grammars.accepts("tools", source, tag + written(name, UP))
    assert grammars.accepts("tools", source, '{"name": 1}') and not grammars.accepts("tools", source, "Hello")


@every_format
def test_a_schema_that_cannot_be_enforced_is_refused_only_if_strict(grammars, name):
    schema = {"properties": {"ids": {"type": "array", "uniqueItems": True}}, "required": ["ids"]}
    assert "uniqueItems" in grammars.refusal("tools", rules(name, True, functions=[Function("f", schema, True)]))
    source = rules(name, True, functions=[Function("f", schema, False), Function("g", {}, False)])
    assert grammars.accepts("tools", source, written(name, ToolCall("f", '{"ids": [1]}'), ToolCall("g", '{"x": 1}')))
    assert not grammars.accepts("tools", source, written(name, ToolCall("f", '{"ids": 1}')))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", written("hermes", UP)),
        ("llama3", "<|python_tag|>" + written("llama3", UP)),
        ("mistral", '[TOOL_CALLS] [{"name": "move", "arguments": {"to": "up"}, "id": "a1b2c3d4e"}]'),
        ("mistral", '[TOOL_CALLS]move[ARGS]{"to": "up"}[TOOL_CALLS]move_on[CALL_ID]a1b2c3d4e[ARGS]{}'),
        ("pythonic", '<|python_start|>[move(fast=True, to="up")]<|python_end|>'),
        *((name, written(name, UP, ON)) for name in ("qwen3_coder", "gemma4", "lfm2", "deepseekv3", "deepseekv31")),
    ],
)
def test_markers_may_be_special_tokens(grammars, marker_grammars, name, text):
    assert marker_grammars.tokenizer.encode(text, False)[0] in marker_grammars.tokenizer.special_ids
    for each in (grammars, marker_grammars):
        assert each.accepts("tools", rules(name, True), text)
        assert each.accepts("tools", rules(name, False), "Well. " + text)
        assert not each.accepts("tools", rules(name, False), "Well. " + text.replace("up", "left"))


def one_argument(schema):
    return [Function("f", {"properties": {"a": schema}, "required": ["a"], "$defs": MOVE["$defs"]}, True)]


def calling(name, value):
    return written(name, ToolCall("f", json.dumps({"a": value})))


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        ({"type": "string", "description": "Code."}, ["", "a < b\n\n  é\n", "12"], ["</parameter>x"]),
        ({"anyOf": [{"type": "string"}, {"type": "null"}], "default": None}, ["a", None], []),
        ({"anyOf": [{"$ref": "#/$defs/way"}, {"type": "null"}]}, ["up", None], ["left", "upper"]),
        ({"type": "string", "enum": ["a", "a b", 1]}, ["a", "a b"], [1]),
        ({"type": "integer", "maximum": 20}, [1, 12], [21, "a"]),
        ({"type": "array", "items": {"type": "string"}}, [[], ["a"]], [[1]]),
    ],
)
def test_xml_holds_strings_bare_and_other_values_as_json(grammars, schema, allowed, refused):
    source = rules("qwen3_coder", True, functions=one_argument(schema))
    for value in (*allowed, *refused):
        assert grammars.accepts("tools", source, calling("qwen3_coder", value)) == (value in allowed), value


@pytest.mark.parametrize(
    "schema", [{"type": "string", "maxLength": 2}, {"enum": ["ab", "1", 1]}, {"enum": ["ab", "<"]}]
)
def test_a_schema_that_xml_cannot_hold_is_enforced_in_json(grammars, schema):
    source = rules("qwen3_coder", True, functions=[*one_argument(schema), *FUNCTIONS])
    assert grammars.accepts("tools", source, calling("hermes", "ab") + "\n" + written("hermes", UP))
    for text in (calling("hermes", "abc"), calling("qwen3_coder", "abc"), written("qwen3_coder", UP)):
        assert not grammars.accepts("tools", source, text)


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        ({"type": "string"}, ["", 'a < "b"\\\n é}'], [1]),
        ({"anyOf": [{"$ref": "#/$defs/way"}, {"type": "null"}]}, ["up", None], ["left", "upper"]),
        ({"type": "array", "items": {"type": "string"}}, [[], ["a", "b"]], [[1]]),
        ({"type": "array", "items": {"type": "integer", "maximum": 20}}, [[1, 12]], [[21]]),
        ({"type": "object", "properties": {"z": {"type": "string"}, "B": {}}}, [{"z": "a", "B": 1}, {}], [{"z": 1}]),
        ({"type": ["string", "null"]}, ["a", None], [1]),
        ({"type": ["string", "null"], "enum": ["a", None]}, ["a", None], ["b"]),
        ({"type": ["string", "null"], "enum": ["a"]}, ["a"], ["b", None]),
        ({"type": ["array", "null"], "items": {"type": "string"}}, [["a"], None], [[1]]),
        ({}, ["a", -1.5, True, None, [[], {"x-y": {"z": ["a", 2]}}]], []),
    ],
)
def test_gemma_values_keep_their_own_syntax(grammars, marker_grammars, schema, allowed, refused):
    source = rules("gemma4", True, functions=one_argument(schema))
    for each in (grammars, marker_grammars):
        for value in allowed + refused:
            assert each.accepts("tools", source, calling("gemma4", value)) == (value in allowed), value


def test_gemma_writes_json_where_a_constraint_has_no_translation(grammars):
    either = Function("g", {"anyOf": [{"required": ["x"]}, {"required": ["y"]}]}, True)
    source = rules("gemma4", True, functions=[*one_argument({"type": "string", "pattern": "^a+$"}), either])
    for call, is_valid in (('f{a:"aa"}', True), ('f{a:"b"}', False), ('g{"y": 1}', True), ('g{"z": 1}', False)):
        assert grammars.accepts("tools", source, f"<|tool_call>call:{call}<tool_call|>") == is_valid


def test_glm_is_constrained_to_json_that_its_parser_reads(grammars):
    text = written("hermes", UP, ON)
    assert grammars.accepts("tools", rules("glm", True), text)
    assert blocks(
        create_parser(TOOL_FORMATS["glm"].chat_format, None, {"move": MOVE, "move_on": {}}).finish(text, False)
    ) == [
        UP,
        ON,
    ]
