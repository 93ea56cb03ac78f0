import json

import pytest

from headrace.text.chat.parsers.pieces import Text, blocks
from tests.support.parsing import stream

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
DEFINITIONS = {"count": {"type": "integer"}, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, STRING]}}
CODE = "  if a < b:\n    print('</parameter>', '</function></tool_call>')\n"


def read(parameters, **texts):
    tags = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    written = f"<tool_call>\n<function=f>\n{tags}</function>\n</tool_call>"
    (block,) = blocks(stream([written], "qwen3_coder", functions={"f": parameters}))
    return None if block == Text(written) else json.loads(block.arguments)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "12", "12"),
        (STRING, "null", "null"),
        (STRING, '"quoted"', '"quoted"'),
        (STRING, '{"a": 1}', '{"a": 1}'),
        (STRING, "", ""),
        (STRING, CODE, CODE),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "integer"}, "12", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '[1, "a", null]', [1, "a", None]),
        ({"type": "array"}, "[(1, 2)]", [[1, 2]]),
        ({"type": "array"}, '["</parameter><parameter=b>"]', ["</parameter><parameter=b>"]),
        ({"type": "array"}, "main.py", "main.py"),
        ({"type": ["array", "string"]}, "[INFO] Done", "[INFO] Done"),
        ({"type": "object"}, "{'a': False}", {"a": False}),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [STRING, {"type": "number"}]}, "12", 12),
        ({"$ref": "#/$defs/count"}, "12", 12),
        ({"$ref": "#/$defs/loop"}, "12", "12"),
        ({"$ref": "elsewhere", "anyOf": 3}, "12", 12),
        ({"allOf": [{"type": ["string", "integer"]}, STRING]}, "12", "12"),
        ({"type": ["string", "integer"], "oneOf": [STRING, {"const": "x"}]}, "12", "12"),
        ({"type": "string", "nullable": True}, "null", None),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"enum": ["None", None]}, "None", "None"),
        ({"const": 3}, "3", 3),
        (INTEGER, "007", "007"),
        ({"type": "number"}, "1_000", 1000),
        ({"$ref": "#"}, "[1]", [1]),
        ({}, "[1]", [1]),
        ({}, "1e999", "1e999"),
        ({}, "[" * 20_000, "[" * 20_000),
    ],
    ids=lambda each: str(each)[:40],
)
def test_the_schema_says_what_a_text_stands_for(schema, text, value):
    assert json.dumps(read({"properties": {"a": schema}, "$defs": DEFINITIONS}, a=text)) == json.dumps({"a": value})


@pytest.mark.parametrize("text", ['["a", "b"', '"a", "b"]', '["a" "b"]', "[1]]", '{"a": 1', r'["C:\dir\new"]'])
def test_a_damaged_array_breaks_the_call(text):
    assert read({"properties": {"a": {"type": "array"}}}, a=text) is None


def tagged(kind, schema):
    return {"properties": {"kind": {"const": kind}, "a": schema}}


@pytest.mark.parametrize(
    ("parameters", "value"),
    [
        ({"$ref": "#/$defs/top", "$defs": {"top": {"allOf": [{"properties": {"a": STRING}}]}}}, "12"),
        ({"anyOf": [{"properties": {"b": INTEGER}}, {"properties": {"a": STRING}}]}, "12"),
        ({"oneOf": [tagged("count", INTEGER), tagged("label", STRING)]}, "12"),
        ({"oneOf": [tagged("label", INTEGER), tagged("other", STRING)]}, 12),
        ({"if": {}, "then": {"properties": {"a": STRING}}}, "12"),
        ({"additionalProperties": STRING}, "12"),
        ({"patternProperties": {"^a": STRING, "^b": INTEGER}, "additionalProperties": INTEGER}, "12"),
        ({"patternProperties": {"^b": STRING, "(?=": STRING}, "additionalProperties": INTEGER}, 12),
        ({"properties": 3, "anyOf": [3, None], "patternProperties": [], "required": [[]]}, 12),
    ],
)
def test_the_schema_of_an_argument_is_found_anywhere(parameters, value):
    assert read(parameters, kind="label", a="12")["a"] == value


def test_a_schema_that_doubles_at_each_level_takes_bounded_work():
    levels = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(5000)}
    assert read({"$ref": "#/$defs/0", "properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": levels}, a="12") == {"a": 12}
