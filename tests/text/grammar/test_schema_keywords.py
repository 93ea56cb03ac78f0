"""Which keywords the grammar enforces, and how the others are checked on the finished value."""

import json
import random
from contextlib import nullcontext
from pathlib import Path

import pydantic
import pytest
from openai.lib._pydantic import to_strict_json_schema

from headrace.core.errors import SchemaViolationError
from headrace.text.chat.formats.builtin import FORMATS
from headrace.text.grammar import budget, matcher, value_checks
from headrace.text.grammar.json_schema import checker
from headrace.text.grammar.limits import GrammarError
from headrace.text.grammar.tools import Function
from tests.text.grammar.call_grammars import CallGrammar
from tests.text.grammar.generated_schemas import VALUES, generate
from tests.text.grammar.pydantic_types import TYPES
from tests.text.grammar.schema_walks import compiled, is_valid, outcome, walks
from tests.text.grammar.test_tools import every_format

ZOD = json.loads(Path(__file__).with_name("zod_schemas.json").read_text())
SET = {"type": "array", "uniqueItems": True}


@pytest.fixture(autouse=True)
def no_trial(monkeypatch):
    """Saves starting a process for each of these schemas, none of which is dangerous."""
    monkeypatch.setattr(matcher, "try_compiling", lambda *_: 1)


def test_generated_schemas_can_be_completed_and_their_outputs_validate():
    outcomes = set()
    for seed in range(60):
        schema = generate(random.Random(seed))
        valid = [value for value in VALUES if is_valid(schema, json.dumps(value))]
        try:
            grammar = compiled(schema)
        except GrammarError as error:
            assert "no value can satisfy" in str(error) and not valid, seed
            continue
        for text, violation in walks(grammar, 2, seed):
            assert is_valid(schema, text) == (violation is None), (seed, text)
            outcomes.add((bool(grammar.checks), violation is None))
        for text in map(json.dumps, VALUES):
            if text != "1.5":  # As a multiple of 0.25, llguidance writes it 1.50.
                assert (outcome(grammar, text) is True) == (text in map(json.dumps, valid)), (seed, text)
    assert outcomes == {(False, True), (True, True), (True, False)}


# The schemas of these types say less than Pydantic requires, such as a URL's scheme, or that the bytes are UTF-8.
UNDERSPECIFIED = {
    *("AnyHttpUrl", "HttpUrl", "Base64Str", "Base64UrlStr", "ByteSize", "complex", "Pattern", "Decimal", "price"),
    *("bounded decimal", "dict[int, int]", "dict[pattern, int]", "Json"),
}


@pytest.mark.parametrize("name", TYPES)
def test_pydantic_parses_the_output_for_each_type(name):
    model = pydantic.create_model("Reply", value=TYPES[name])
    grammar = compiled(pydantic.TypeAdapter(TYPES[name]).json_schema())
    assert bool(grammar.checks) == (name in ("set[str]", "frozenset[int]", "uint64", "huge float"))
    for text, violation in walks(grammar, 4):
        if not violation and name not in UNDERSPECIFIED:
            model.model_validate_json(f'{{"value": {text}}}')


def test_the_strict_form_that_openais_sdk_makes_of_them():
    fields = {f"field{number}": each for number, (name, each) in enumerate(TYPES.items()) if "Network" not in name}
    assert compiled(to_strict_json_schema(pydantic.create_model("Reply", **fields))).first_mask


@pytest.mark.parametrize("name", ZOD)
def test_zods_schemas(name):
    if name == "zod3 cidr":  # zod-to-json-schema asks for an IPv4 and an IPv6 network at once.
        with pytest.raises(GrammarError, match="no value can satisfy"):
            compiled(ZOD[name])
        return
    grammar = compiled(ZOD[name])
    assert bool(grammar.checks) == (name in ("zod4 float32", "zod4 float64", "zod4 xorScalars", "zod3 set"))
    if "emoji" in name:  # A random walk would find where the versions of Unicode differ.
        assert outcome(grammar, '{"v": "👍🏽"}') is True and outcome(grammar, '{"v": "a"}') is False
        return
    for text, violation in walks(grammar, 1):
        assert is_valid(ZOD[name], text) == (violation is None), text


@every_format
@pytest.mark.parametrize(
    ("field", "valid"), [("zod4 never", None), ("zod3 tuple", None), ("zod3 base64", "aGk="), ("zod4 duration", "P1D")]
)
def test_zods_schemas_in_a_strict_tool(name, field, valid):
    grammar = CallGrammar(FORMATS[name], [Function("f", ZOD[field], True)])
    assert not grammar.accepts(grammar.write(("f", {"v": "P"})))
    assert valid is None or grammar.accepts(grammar.write(("f", {"v": valid})))


def string(**keywords):
    return {"type": "string"} | keywords


@pytest.mark.parametrize(
    ("schema", "allowed", "forbidden"),
    [
        (SET | {"items": {"enum": [1, 2, 3]}}, [[], [3, 1], [2, 3, 1]], [[1, 1], [1, 2, 1]]),
        ({"propertyNames": {"enum": ["a", "b"]}}, [{}, {"b": 1}, {"a": 1, "b": 2}], [{"c": 1}]),
        ({"propertyNames": {"type": "integer", "enum": [1, 2]}}, [{"2": 0}], [{"3": 0}]),
        ({"propertyNames": {"pattern": "^a", "maxLength": 2}}, [{"ab": 1}], [{"abc": 1}, {"b": 1}]),
        ({"patternProperties": {"^a": {"minimum": 1}, "z$": {"maximum": 2}}}, [{"az": 2, "a": 3}], [{"az": 3}]),
        ({"properties": {"a": {}, "b": {}}, "additionalProperties": False, "minProperties": 1}, [{"b": 1}], [{}]),
        ({"propertyNames": {"minLength": 2, "maxLength": 1}}, [{}], [{"a": 1}]),
        ({"dependencies": {"a": ["b"]}}, [{"b": 1}, {"a": 1, "b": 1}], [{"a": 1}]),
        ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"a": 1}, {"b": 1}], [{"a": 1, "b": 1}, {}, 1]),
        ({"oneOf": [{"const": number % 799} for number in range(800)]}, [1, 798], [0, 799]),
        ({"oneOf": [{"maximum": 5}, {"minimum": 3}]}, [2, 5.5], [3, 4.5, 5]),
        ({"not": {"enum": ["", "no", 0, None]}}, ["n", "not", 0.5, False], ["", "no", 0, None]),
        ({"if": {"maximum": 0}, "then": {"const": -1}, "else": {"const": 1}}, [-1, 1], [0, 2]),
        (string(contentEncoding="base64"), ["", "aGk=", "/+8A"], ["aGk", "a b="]),
        (string(format="date"), ["2024-02-29", "2000-02-29"], ["2023-02-29", "1900-02-29", "0000-01-01"]),
        (string(format="ipvanynetwork"), ["10.64.0.0/10", "fe80::/10", "2001:db8::/32"], ["10.0.0.1/8", "fe81::/10"]),
        (string(format="uri"), ["https://a.io:80/b?c=d#e", "urn:a:b", "file:///a", "http://[::1]/"], ["a", "a://b c"]),
        (string(required=True, minimum="0"), ["a"], [1]),
        (string(format="colour", maxLength=3), ["red"], ["green"]),
        (string(pattern=r"\bcat\b"), ["cat", "a cat."], ["cats", "écat"]),
        (string(pattern=r"^(?!\.)(?!.*\.\.)[a-z.]+@x$"), ["a.b@x"], [".a@x", "a..b@x"]),
        (string(pattern=r"^P(?=\d)(\d+D)?(T(?=\d)(\d+H)?)?$"), ["P1D", "P1DT2H"], ["P", "P1DT"]),
        (string(pattern=r"(?i)^[a-c]\u{e9}[^]]\uD83D\uDE00{,2}{$"), ["BÉx😀{"], ["BÉ]{", "dé.{"]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, [2**63 - 1, -(2**62)], [2**63]),
        ({"items": {"$ref": "#a"}, "$defs": {"n": {"$anchor": "a", "const": 1}}}, [[1]], [[2]]),
        ({"$id": "a/b", "items": {"$ref": "c"}, "$defs": {"n": {"$id": "c", "const": 1}}}, [[1]], [[2]]),
        ({"properties": {"a": {"$ref": "#", "required": ["b"]}, "b": {}}}, [{"a": {"b": 1}}], [{"a": {}}]),
    ],
)
def test_the_grammar_alone_enforces(schema, allowed, forbidden):
    grammar = compiled(schema)
    assert not grammar.checks
    for value in (*allowed, *forbidden):
        assert outcome(grammar, json.dumps(value, ensure_ascii=False)) is any(value is each for each in allowed), value


def test_no_branch_leads_into_a_dead_end():
    endless = {"type": "array", "items": {"$ref": "#/$defs/endless"}, "minItems": 1}
    branches = [{"$ref": "#/$defs/endless"}, string(pattern=r"^a\x01$"), {"const": "\x7f"}, {"type": "null"}]
    grammar = compiled({"anyOf": branches, "$defs": {"endless": endless}})
    assert int.from_bytes(grammar.first_mask, "little") == 1 << ord("n")


@pytest.mark.parametrize(
    ("schema", "valid", "invalid", "problem"),
    [
        (
            SET | {"x-guidance": {"lenient": True}},
            "[1, true]",
            "[1, 1.0]",
            "`uniqueItems` is violated at the top level",
        ),
        (
            {"properties": {"a/b": {"anyOf": [{"type": "null"}, SET]}}},
            "{}",
            '{"a/b": [1, 1]}',
            '`uniqueItems` is violated at "/a~1b"',
        ),
        (
            {"items": {"contains": string(format="date")}},
            '[["2020-01-01"]]',
            '[["x"]]',
            '`contains` is violated at "/0"',
        ),
        (string(pattern=r"^(?<c>.)\k<c>$"), '"aa"', '"ab"', "`pattern` is violated"),
        (string(pattern=r"^\bé\b"), '"é"', '"éa"', "`pattern` is violated"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "12.5", "12", "`oneOf` is violated"),
        ({"type": "integer", "maximum": 2**64 - 1}, str(2**64 - 1), str(2**64), "`maximum` is violated"),
        ({"type": "object", "minProperties": 2}, '{"a": 1, "b": 1}', '{"a": 1, "a": 1}', "`minProperties` is violated"),
    ],
)
def test_the_finished_value_is_checked(schema, valid, invalid, problem):
    grammar = compiled(schema)
    assert grammar.checks and outcome(grammar, valid) is True
    assert outcome(grammar, invalid).startswith(f"The output does not satisfy `json_schema`: in the value, {problem}")


def test_each_value_in_a_structural_tag_is_checked():
    structures = [{"begin": "<set>", "schema": SET, "end": "</>"}, {"begin": "<list>", "schema": {}, "end": "</>"}]
    grammar = compiled({"type": "structural_tag", "triggers": ["<"], "structures": structures}, "structural_tag")
    assert outcome(grammar, "[1, 1] <set>[1]</> <list>[1, 1]</> <set>[2]</>") is True
    assert "`uniqueItems`" in outcome(grammar, "<set>[1]</> <set>[1, 1]</> <set>[1]</>")


def test_a_draft_that_violates_the_schema_can_be_rolled_back(monkeypatch):
    constraint, checked = compiled(SET).start(), []
    monkeypatch.setattr(value_checks, "check", lambda schema, text: checked.append(text) or checker.check(schema, text))
    for token in b"[1,":
        constraint.advance(token)
    for ending in (b"1]", b"2]", b"1]", b"2]"):
        for token in ending:
            constraint.advance(token)
        for _ in range(2):
            with pytest.raises(SchemaViolationError) if ending == b"1]" else nullcontext():
                constraint.mask()
        constraint.roll_back(2)
    assert checked == ["[1,1]", "[1,2]"]


def test_keywords_that_are_too_costly_for_the_grammar_are_checked(monkeypatch):
    schema = string(pattern="^(?!.*aa)")
    assert outcome(compiled(schema), '"baa"') is False
    monkeypatch.setattr(budget, "MAX_STEPS", 10)
    assert "`pattern`" in outcome(compiled(schema), '"baa"')


def test_patterns_that_llguidance_cannot_combine_are_checked(monkeypatch):
    monkeypatch.setattr(budget, "MAX_STEPS", 10)  # Our own test for an empty intersection would give up too, but later.
    grammar = compiled(string(allOf=[{"pattern": "a.{30}$"}, {"pattern": "^([ab]{2})*$"}, {"pattern": "b.{29}$"}]))
    assert grammar.checks and "`pattern`" in outcome(grammar, json.dumps("a" * 32))
    assert outcome(grammar, json.dumps("aa" + "b" * 30)) is True


def test_an_endless_check_is_ended_and_the_next_one_works(monkeypatch):
    grammar = compiled(string(**{"not": {"pattern": r"^(a+)+\1b$"}}))
    with monkeypatch.context() as patch:
        patch.setattr(checker, "CPU_SECONDS", 0.05)
        assert "too much time or memory" in outcome(grammar, json.dumps("a" * 200))
    assert outcome(grammar, '"a"') is True
