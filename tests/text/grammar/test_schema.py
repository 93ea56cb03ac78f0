import datetime
import enum
import json
from typing import Annotated, Literal

import pytest
from pydantic import UUID4, BaseModel, ConfigDict, Field, SecretStr


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Colour(enum.Enum):
    RED = "red"
    GREEN = "grün"


class Cat(Strict):
    kind: Literal["cat"] = "cat"
    lives: Annotated[int, Field(ge=1, le=9)] = 9


class Dog(Strict):
    kind: Literal["dog", "wolf"]
    friend: "Annotated[Cat | Dog, Field(discriminator='kind')] | None"


class Person(Strict):
    name: Annotated[str, Field(min_length=1, max_length=12)]
    code: Annotated[str, Field(pattern=r"^[A-Z]{2}\d{2}$")]
    height: Annotated[float, Field(gt=0, le=3)] | None
    colours: Annotated[list[Colour], Field(max_length=3)]
    wakes: datetime.time | None = None
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    key: UUID4
    secret: SecretStr
    pair: tuple[bool, Literal[1, 2]]


class Tree(Strict):
    kind: Literal["tree"] = "tree"
    children: "Annotated[list[Annotated[Tree | Cat, Field(discriminator='kind')]], Field(max_length=2)]"
    graft: "Tree | None" = Field(None, description="Annotations may stand beside a reference.")


@pytest.mark.parametrize("model", [Person, Tree])
def test_pydantic_accepts_what_its_schema_allows(grammars, model):
    for text in grammars.walks("json_schema", model.model_json_schema()):
        model.model_validate_json(text)


@pytest.mark.parametrize("layout", [{}, {"separators": (",", ":")}, {"indent": 4}, {"indent": "\t"}])
def test_usual_layouts_are_accepted(grammars, layout):
    value = {"a": [1, -2.5e-9, {"b": None, "é": 'x"\n😀'}], "c": {}}
    assert grammars.accepts("json_schema", {"type": "object"}, json.dumps(value, ensure_ascii=False, **layout))


@pytest.mark.parametrize("text", ["{  }", "{\n\n}", "{\n" + " " * 41 + "}", "{ \n}", " {}", "{}\n"])
def test_whitespace_is_bounded(grammars, text):
    assert not grammars.accepts("json_schema", {"type": "object"}, text)


def test_a_discriminator_with_a_default_must_be_written(grammars):
    schema = {"oneOf": [Cat.model_json_schema(), {"type": "object", "properties": {"kind": {"const": "eel"}}}]}
    assert grammars.accepts("json_schema", schema, '{"kind": "cat"}')
    assert not grammars.accepts("json_schema", schema, "{}")


def test_names_and_values_are_not_taken_for_keywords(grammars):
    schema = {"properties": {"uniqueItems": False, "a": {"const": {"format": "path"}}}, "uniqueItems": False}
    assert grammars.accepts("json_schema", "\ufeff" + json.dumps(schema), '{"a": {"format": "path"}}')
    assert not grammars.accepts("json_schema", schema, '{"uniqueItems": 1}')


def test_an_escaped_key_does_not_dodge_its_schema(grammars):
    assert not grammars.accepts("json_schema", {"properties": {"a": {"type": "null"}}}, r'{"\u0061": 1}')


def test_an_old_draft_keeps_its_own_forms_and_switches_nothing_off(grammars):
    items = [{"const": 2}, {"type": "integer", "minimum": 0, "exclusiveMinimum": True}]
    schema = {"$schema": "http://json-schema.org/draft-04/schema#", "items": items}
    assert [text for text in ("[2, 1]", "[1, 1]", "[2, 0]") if grammars.accepts("json_schema", schema, text)] == [
        "[2, 1]"
    ]


def test_one_of_several_types(grammars):
    schema = {"type": "array", "items": {"oneOf": [{"$ref": "#/$defs/a"}, {"type": "null"}]}}
    assert grammars.accepts("json_schema", schema | {"$defs": {"a": {"type": "object"}}}, "[null, {}]")


def test_large_schemas(grammars):
    assert grammars.accepts("json_schema", {"enum": [f"city {number}" for number in range(10_000)]}, '"city 9876"')
    assert not grammars.accepts("json_schema", {"type": "array", "minItems": 10**9}, "[1, 2]")
    names = [f"p{number}" for number in range(1000)]
    wide = {"properties": {name: {"type": "null"} for name in names}, "required": names, "additionalProperties": False}
    assert grammars.accepts("json_schema", wide, json.dumps(dict.fromkeys(names)))


def test_a_chain_of_references_that_overflows_the_stack_is_refused(grammars):
    chain = {str(link): {"$ref": f"#/$defs/{link + 1}"} for link in range(2000)} | {"2000": {}}
    assert "nested more than" in grammars.refusal("json_schema", {"$ref": "#/$defs/0", "$defs": chain})


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "object", "properties": {"age": 7}}, "must be an object or boolean"),
        ({"type": "str"}, "`type` at '#' must be the name of a JSON type"),
        ({"items": {"minLength": -1}}, "`minLength` at '#/items' must be"),
        ({"pattern": "(a"}, "unclosed group"),
        ({"pattern": r"^\p{Nonsense}$"}, "property not found"),
        ({"not": {"pattern": r"\p{Nonsense}"}}, "checking failed"),
        ({"$ref": "other.json"}, "points to nothing within the schema"),
        ({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "no value can satisfy"),
        ({"enum": [2**70]}, "beyond 2^53"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"$ref": "#"}, "no value can satisfy"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "no value can satisfy"),
        ("[]", "must be a JSON object"),
        ('{"type": ', "truncated"),
    ],
)
def test_refusals_are_the_same_twice(grammars, schema, cause):
    message = grammars.refusal("json_schema", schema)
    assert cause in message
    assert grammars.refusal("json_schema", schema) == message
