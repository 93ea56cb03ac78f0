"""The two JSON forms of a structural tag, as xgrammar and SGLang define them."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

_Text = Annotated[str, Meta(min_length=1)]
_Schema = dict[str, Any] | bool | str


class _Format(Struct, forbid_unknown_fields=True):
    pass


class ConstString(_Format, tag="const_string"):
    value: str


class JsonSchema(_Format, tag="json_schema"):
    json_schema: _Schema
    style: Literal["json"] = "json"


class Regex(_Format, tag="regex"):
    pattern: str


class Ebnf(_Format, tag="grammar"):
    grammar: str


class AnyText(_Format, tag="any_text"):
    excludes: tuple[_Text, ...] = ()


class Sequence(_Format, tag="sequence"):
    elements: Annotated[list["Format"], Meta(min_length=1)]


class Or(_Format, tag="or"):
    elements: Annotated[list["Format"], Meta(min_length=1)]


class Maybe(_Format, tag="optional"):
    content: "Format"


class Star(_Format, tag="star"):
    content: "Format"


class Plus(_Format, tag="plus"):
    content: "Format"


class Times(_Format, tag="repeat"):
    content: "Format"
    min: Annotated[int, Meta(ge=0)]
    max: Annotated[int, Meta(ge=-1)]  # -1 for no limit


class Tag(_Format, tag="tag"):
    begin: str
    content: "Format"
    end: str | Annotated[list[str], Meta(min_length=1)]


class TriggeredTags(_Format, tag="triggered_tags"):
    triggers: list[_Text]
    tags: Annotated[list[Tag], Meta(min_length=1)]
    at_least_one: bool = False
    stop_after_first: bool = False
    excludes: tuple[_Text, ...] = ()


class SeparatedTags(_Format, tag="tags_with_separator"):
    tags: Annotated[list[Tag], Meta(min_length=1)]
    separator: str
    at_least_one: bool = False
    stop_after_first: bool = False


Format = (
    ConstString
    | JsonSchema
    | Regex
    | Ebnf
    | AnyText
    | Sequence
    | Or
    | Maybe
    | Star
    | Plus
    | Times
    | Tag
    | TriggeredTags
    | SeparatedTags
)


class StructuralTag(_Format, tag="structural_tag"):
    """xgrammar's form, a tree of formats."""

    format: Format


class Structure(_Format):
    begin: str
    end: str
    schema: _Schema | None = None


class LegacyStructuralTag(_Format, tag="structural_tag"):
    """SGLang's older form, a flat list of structures. `format` converts it to xgrammar's form."""

    structures: Annotated[list[Structure], Meta(min_length=1)]
    triggers: list[_Text]
    at_least_one: bool = False

    @property
    def format(self) -> TriggeredTags:
        schemas = (True if each.schema is None else each.schema for each in self.structures)
        tags = [
            Tag(each.begin, JsonSchema(schema), each.end) for each, schema in zip(self.structures, schemas, strict=True)
        ]
        return TriggeredTags(self.triggers, tags, self.at_least_one)
