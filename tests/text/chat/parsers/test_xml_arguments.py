import json

import pytest

from headrace.text.chat.parsers.answer import AnswerParser
from headrace.text.chat.parsers.pieces import blocks
from headrace.text.chat.parsers.tool_formats import TOOL_FORMATS

STRING = {"type": "string"}
DEFINITIONS = {"count": {"type": "integer"}, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, STRING]}}
CODE = "  if a < b:\n    print('</parameter>', '</function></tool_call>')\n"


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
        ({"type": "object"}, "{'a': False}", {"a": False}),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [STRING, {"type": "number"}]}, "12", 12),
        ({"$ref": "#/$defs/count"}, "12", 12),
        ({"$ref": "#/$defs/loop"}, "12", "12"),
        ({"$ref": "elsewhere", "anyOf": 3}, "12", 12),
        ({}, "[1]", [1]),
        ({}, "1e999", "1e999"),
        ({}, "[" * 20_000, "[" * 20_000),
    ],
    ids=lambda each: str(each)[:40],
)
def test_the_schema_says_what_a_text_stands_for(schema, text, value):
    parser = AnswerParser(None, TOOL_FORMATS["qwen3_coder"], {"f": {"properties": {"a": schema}, "$defs": DEFINITIONS}})
    written = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    (call,) = blocks(parser.finish(written, cut_short=False))
    assert call.arguments == json.dumps({"a": value})
