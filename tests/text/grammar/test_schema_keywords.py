"""Which keywords the grammar enforces, and how the others are checked on the finished value."""

import base64
import json
import random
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
DRAFT_4 = "http://json-schema.org/draft-04/schema#"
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


# The schemas of these types say less than Pydantic requires, such as a URL's scheme.
UNDERSPECIFIED = {
    *("AnyHttpUrl", "HttpUrl", "ByteSize", "complex", "Pattern", "Decimal", "price"),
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
    grammar = compiled(ZOD[name])
    assert bool(grammar.checks) == (name in ("zod4 float32", "zod4 float64", "zod4 xorScalars", "zod3 set"))
    if name == "zod3 cidr":  # zod-to-json-schema asks for an IPv4 and an IPv6 network at once, but Zod takes either.
        outcomes = [outcome(grammar, json.dumps({"v": text})) for text in ("10.0.0.0/8", "fe80::/10", "10.0.0.0")]
        assert outcomes == [True, True, False]
        return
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
        (string(format="base64", contentEncoding="base64"), ["/+8A"], ["aGk"]),
        (string(format="hostname"), ["a." * 126 + "a"], ["a." * 126 + "ab"]),
        (string(pattern=r"(?U)^(?<a.b>\U{e9}+)$"), ["éé"], ["e"]),
        ({"enum": [1e20]}, [10**20], [10**19]),
        ({"patternProperties": {f"^p{n}_": {"const": n} for n in range(30)}}, [{"p29_": 29, "q": 0}], [{"p29_": 2}]),
        (
            {"$ref": "a", "$defs": {"n": {"$id": "a", "const": 1}}, "default": {"$id": "a", "const": 2}},
            [1],
            [2],
        ),
        ({"$schema": DRAFT_4, "items": {"$ref": "#a"}, "definitions": {"n": {"id": "#a", "enum": [1]}}}, [[1]], [[2]]),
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


@pytest.mark.parametrize(("name", "encode"), [("base64", base64.b64encode), ("base64url", base64.urlsafe_b64encode)])
def test_pydantics_base64_is_exactly_that_of_text(name, encode):
    grammar = compiled(string(format=name))
    valid = [chr(code).encode() for code in (0, 0x7F, 0x80, 0x7FF, 0x800, 0xD7FF, 0xE000, 0xFFFF, 0x10000, 0x10FFFF)]
    invalid = list(map(bytes.fromhex, ("80", "c1bf", "c2", "e09fbf", "eda080", "f08fbfbf", "f4908080", "ff")))
    for data in (*valid, *invalid):
        for offset in range(3):
            text = encode(b"a" * offset + data + "é".encode() * offset).decode()
            assert outcome(grammar, f'"{text}"') is (data in valid), text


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
        ({"type": "number", "exclusiveMaximum": 1e23}, "9" * 23, "1e23", "`exclusiveMaximum` is violated"),
        ({"items": [{}], "unevaluatedItems": False}, "[1]", "[1, 2]", "`unevaluatedItems` is violated"),
        (
            {"patternProperties": {f"^p{number}": {"const": number} for number in range(16)}},
            '{"p2": 2}',
            '{"p10": 10}',
            "`enum` is violated",
        ),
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


def test_a_value_is_checked_only_if_it_is_not_rolled_back(monkeypatch):
    constraint, checked = compiled(SET).start(), []
    monkeypatch.setattr(value_checks, "check", lambda schema, text: checked.append(text) or checker.check(schema, text))

    def advance(text):
        for token in text:
            assert not constraint.needs_check()
            constraint.advance(token)
        assert constraint.needs_check()

    advance(b"[1,1]")
    constraint.roll_back(2)
    advance(b"2]")
    assert constraint.mask() and not constraint.needs_check()
    for _ in range(2):  # The second time, the value equals the one that was rolled back.
        constraint.roll_back(2)
        advance(b"1]")
    for _ in range(2):
        with pytest.raises(SchemaViolationError):
            constraint.mask()
    assert checked == ["[1,2]", "[1,1]"]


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


def test_a_child_is_reused_unless_it_has_died_or_worked_for_long(monkeypatch):
    schema = json.dumps([SET, {}])
    checker.end_idle_children()
    monkeypatch.setattr(checker, "_REUSE_SECONDS", 60)
    assert checker.check(schema, "[1]") is None
    (child,) = checker._idle
    assert checker.check(schema, "[1, 1]") and list(checker._idle) == [child]
    child.kill()
    child.wait()
    monkeypatch.setattr(checker, "_REUSE_SECONDS", -1)
    assert checker.check(schema, "[1]") is None and not checker._idle
