import json

import pytest

from headrace.core.errors import SchemaViolationError
from headrace.text.chat.parsers.pieces import ToolCall
from headrace.text.grammar import relaxing
from headrace.text.grammar.tools import Function
from tests.text.grammar.test_tools import FUNCTIONS, UP, WRONG, every_format, rules, written

DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SET = {"type": "array", "items": DIGIT, "uniqueItems": True}


def loose(schema, **top):
    return [Function("f", {"properties": {"a": schema}, "required": ["a"]} | top, False)]


def calling(value, name="hermes"):
    return written(name, ToolCall("f", json.dumps({"a": value})))


def logged(caplog):
    (record,) = caplog.records
    return record.fields["keywords"]


@every_format
def test_a_keyword_that_cannot_be_enforced_is_checked_and_the_others_are_enforced(grammars, caplog, name):
    others = [Function(each.name, each.parameters, False) for each in FUNCTIONS]
    source = rules(name, True, functions=loose(SET) + others)
    for text in (calling([1, 2], name), written(name, UP)):
        assert grammars.accepts("tools", source, text)
    for text in (calling([10], name), written(name, WRONG)):
        assert not grammars.accepts("tools", source, text)
    with pytest.raises(SchemaViolationError, match="`uniqueItems` is violated"):
        grammars.accepts("tools", source, calling([1, 1], name))
    assert not caplog.records


def test_harmony_keeps_the_other_keywords_too(grammars):
    source = rules("gpt-oss", True, functions=loose(SET))
    call = '<|channel|>commentary to=functions.f<|message|>{"a": [%d]}'
    assert grammars.accepts("tools", source, call % 1) and not grammars.accepts("tools", source, call % 10)


@pytest.mark.parametrize(
    ("schema", "keyword", "allowed", "refused"),
    [
        ({"type": "string", "pattern": "(", "maxLength": 3}, "pattern", "red", "green"),
        ({"properties": {"b": DIGIT}, "required": True}, "required", {"b": 1}, {"b": 10}),
        ({"type": "str", "enum": ["a"]}, "type", "a", "b"),
        ({"type": "array", "items": {"$ref": "#/$defs/none"}, "maxItems": 1}, "items/$ref", [1], [1, 2]),
        ({"properties": {"b": "string", "c": DIGIT}}, "properties/b", {"b": 1, "c": 1}, {"c": 10}),
        (
            {"type": "object", "patternProperties": {"(": {}}, "additionalProperties": False},
            "patternProperties",
            {"b": 1},
            1,
        ),
    ],
)
def test_each_kind_of_keyword(grammars, caplog, schema, keyword, allowed, refused):
    source = rules("hermes", True, functions=loose(schema))
    assert grammars.accepts("tools", source, calling(allowed))
    assert not grammars.accepts("tools", source, calling(refused))
    assert logged(caplog) == [f"f#/properties/a/{keyword}"]


def test_a_definition_takes_the_blame_and_not_its_reference(grammars, caplog):
    functions = loose({"$ref": "#/$defs/n"}, **{"$defs": {"n": DIGIT | {"enum": 1}}})
    assert not grammars.accepts("tools", rules("hermes", True, functions=functions), calling(10))
    assert logged(caplog) == ["f#/$defs/n/enum"]


def test_a_strict_tool_and_the_answers_schema_are_never_relaxed(grammars):
    strict = Function("g", {"properties": {"a": {"type": "str"}}}, True)
    assert "`type`" in grammars.refusal("tools", rules("hermes", True, functions=[*loose(SET), strict]))
    assert "`enum`" in grammars.refusal("tools", rules("hermes", False, True, loose(DIGIT), '{"enum": 1}'))


def test_the_log_and_the_search_are_bounded(grammars, caplog, monkeypatch):
    def many(schema):
        return rules("hermes", True, functions=loose({"properties": {"x" * 999 + str(n): schema for n in range(12)}}))

    grammars.start("tools", many({"type": "str"}))
    assert caplog.records[0].fields["count"] == 12 and len(str(logged(caplog))) < 2000
    monkeypatch.setattr(relaxing, "MAX_ATTEMPTS", 3)
    assert "too many keywords" in grammars.refusal("tools", many({"type": "int"}))
