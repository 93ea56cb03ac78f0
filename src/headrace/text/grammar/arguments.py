"""Builds grammars for tool arguments written as Python keywords, as XML or in Gemma 4's syntax, from a schema."""

import json
import re
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any, Final

from msgspec import Struct

from headrace.text.chat.parsers import gemma_arguments as gemma
from headrace.text.chat.parsers import xml_arguments as xml
from headrace.text.chat.parsers.tool_formats import NAME
from headrace.text.grammar.limits import GrammarError
from headrace.text.grammar.regex import read_regex
from headrace.text.grammar.schema import read_schema
from headrace.text.grammar.tags import MarkerBuilder
from headrace.text.grammar.tree import Alternatives, Concat, FreeText, Node, Repeat, Rule, choice, literal
from headrace.text.schemas import Schema, possible_types, resolve, type_of

_DEFINITIONS: Final = ("$defs", "definitions")
_ANNOTATIONS: Final = frozenset(
    ("$schema", "$id", "$comment", "title", "description", "examples", "default", "deprecated")
)
_SUPPORTED: Final = _ANNOTATIONS | {"type", "properties", "required", "additionalProperties", *_DEFINITIONS}
_REF_OUTSIDE_DEFS: Final = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_XML_END: Final = f"\n{xml.PARAMETER_CLOSE}\n"


class _Syntax(Struct, frozen=True):
    description: str  # the syntax's name in error messages
    # Builds the node for one argument from the node for its name, its schema and the root schema.
    argument: Callable[[Node, object, Schema], Node]
    separator: str


def keyword_arguments(schema: Schema) -> Node:
    """Returns a grammar for `name=value, ...`, with JSON values."""
    return _arguments(schema, _Syntax("a pythonic call", _keyword_argument, ", "))


def xml_arguments(schema: Schema) -> Node:
    """Returns a grammar for a series of `<parameter=name>` elements."""
    return _arguments(schema, _Syntax("an XML call", _xml_argument, ""))


class GemmaValues:
    """Builds grammars for values in Gemma 4's syntax.

    llguidance enforces a schema only on JSON. So a value with a constraint that is not translated here, such as a
    string's `pattern`, is written in JSON, which the parser reads too. Numbers are the same in both.
    """

    def __init__(self, markers: MarkerBuilder) -> None:
        self._quote = Rule(markers.marker(gemma.QUOTE))
        self._string = Rule(Concat([self._quote, markers.text_until((), gemma.QUOTE, len(gemma.QUOTE))]))
        self._any = Rule(Concat([]))
        constant = read_schema({"type": ["number", "boolean", "null"]})
        member = Concat([read_regex(r"[\w.$@/-]+:"), self._any])
        containers = _bracketed("[", self._any, "]"), _bracketed("{", member, "}")
        self._any.body = Alternatives([self._string, constant, *containers])

    def arguments(self, schema: Schema) -> Node:
        return self._object(schema, schema) or read_schema(schema)

    def _object(self, schema: Schema, root: Schema) -> Node | None:
        if isinstance(properties := schema.get("properties"), dict):
            schema = schema | {"properties": gemma.sorted_keys(properties)}
        try:
            members = _arguments(schema, _Syntax("a Gemma 4 call", partial(self._member, root), ","))
        except GrammarError:
            return None
        return Concat([Rule(literal("{")), members, literal("}")])

    def _member(self, root: Schema, name: Node, schema: object, _parent: Schema) -> Node:
        return Concat([Concat([name, literal(":")]), self._value(schema, root)])

    def _value(self, schema: object, root: Schema) -> Node:
        nodes: list[Node] = []
        in_json: list[Schema] = []
        for branch in chain.from_iterable(map(_one_type_each, _branches(schema, root))):
            if node := self._translate(branch, root):
                nodes.append(node)
            else:
                in_json.append(branch)
        if not nodes:
            return _in_json(schema, root)
        return choice([*nodes, _in_json({"anyOf": in_json}, root)] if in_json else nodes)

    def _translate(self, schema: Schema, root: Schema) -> Node | None:
        """Returns None if the value must be written in JSON."""
        if not schema:
            return self._any
        if schema == {"type": "string"}:
            return self._string
        values = _listed_values(schema, root)
        if values and all(isinstance(value, str) and value and "<" not in value for value in values):
            return Concat([self._quote, Rule(choice([literal(str(value)) for value in values])), self._quote])
        if '"$ref"' in json.dumps(schema):  # The schema may be recursive.
            return None
        if schema.get("type") == "array" and schema.keys() <= {"type", "items"}:
            return _bracketed("[", self._value(schema.get("items", True), root), "]")
        return self._object(schema, root) if schema.get("type") == "object" else None


def _one_type_each(schema: Schema) -> list[Schema]:
    """Splits a schema that lists several types, as a nullable string's does, into one schema for each type."""
    types = schema.get("type")
    if not isinstance(types, list) or not types:
        return [schema]
    # A type that `enum` rules out is left out, because llguidance refuses a schema that nothing can match.
    enum = schema.get("enum")
    if isinstance(enum, list) and all(value is None or isinstance(value, str) for value in enum):
        types = [name for name in types if name in map(type_of, enum)] or types
    return [schema | {"type": name} for name in types]


def _bracketed(opener: str, item: Node, closer: str) -> Node:
    items = Concat([item, Repeat(Concat([literal(","), item]), 0, None)])
    return Concat([Rule(literal(opener)), Repeat(items, 0, 1), literal(closer)])


def _arguments(schema: Schema, syntax: _Syntax) -> Node:
    if unknown := sorted(schema.keys() - _SUPPORTED):
        raise GrammarError(f"{syntax.description} cannot enforce `{unknown[0]}` at the top of `parameters`")
    if _REF_OUTSIDE_DEFS.search(json.dumps(schema)):
        raise GrammarError(f"in {syntax.description}, a `$ref` must point into `$defs`")
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if (
        not isinstance(properties, dict)
        or not isinstance(required, list)
        or not all(isinstance(x, str) for x in required)
    ):
        raise GrammarError("`properties` must be an object, and `required` a list of names")
    additional = schema.get("additionalProperties", True)
    if not properties and not required and additional is not False:
        argument = syntax.argument(read_regex(r"[A-Za-z_][A-Za-z0-9_]*"), additional, schema)
        return Repeat(Concat([argument, Repeat(Concat([literal(syntax.separator), argument]), 0, None)]), 0, 1)
    return _in_order(
        properties | {name: additional for name in required if name not in properties}, set(required), schema, syntax
    )


def _in_order(properties: dict[str, Any], required: set[str], root: Schema, syntax: _Syntax) -> Node:
    """Returns a node for the listed arguments in their order, in which those that are not required may be absent."""
    # The node is built from the last argument backwards, in two versions. Both match the arguments that the loop has
    # visited so far. `at_start` is for when no argument has been written yet. `after_argument` is for when an argument
    # has been written, so the next argument needs a separator in front.
    at_start: Node = Concat([])
    after_argument: Node = Concat([])
    for name, schema in reversed(properties.items()):
        if not name or not NAME.fullmatch(name):
            raise GrammarError(f"the parameter {name[:80]!r} cannot be a keyword of {syntax.description}")
        present = Rule(Concat([syntax.argument(literal(name), schema, root), after_argument]))
        separated = Concat([literal(syntax.separator), present])
        at_start = present if name in required else Rule(Alternatives([present, at_start]))
        after_argument = separated if name in required else Rule(Alternatives([separated, after_argument]))
    return at_start


def _keyword_argument(name: Node, schema: object, root: Schema) -> Node:
    return Concat([Concat([name, literal("=")]), _json_value(schema, root)])


def _json_value(schema: object, root: Schema) -> Node:
    if isinstance(schema, dict) and schema.get("type") == "boolean" and schema.keys() <= _ANNOTATIONS | {"type"}:
        return read_regex("True|False|true|false")
    return _in_json(schema, root)


def _in_json(schema: object, root: Schema) -> Node:
    if isinstance(schema, dict) and '"$ref"' in json.dumps(schema):
        schema = schema | {key: root[key] for key in _DEFINITIONS if key in root}
    return read_schema(schema)


def _xml_argument(name: Node, schema: object, root: Schema) -> Node:
    opening, types = Concat([literal(xml.PARAMETER_OPEN), name, literal(">\n")]), possible_types(schema, root)
    if "string" not in types:
        return Concat([opening, _json_value(schema, root), literal(_XML_END)])
    if _is_any_text(schema, root):
        return Concat([opening, FreeText((), xml.PARAMETER_CLOSE, lazy=True), literal("\n")])
    values = _listed_values(schema, root)
    texts = list(map(xml.format_value, values))
    # XML strings have no quotes, so the XML parser must read each allowed value back as that same value. No value may
    # contain "<" either, which could be the start of a tag.
    if not values or [xml.parse_value(text, types) for text in texts] != values or "<" in "".join(texts):
        raise GrammarError("an XML call cannot enforce this kind of string")
    return Concat([opening, choice([literal(text + _XML_END) for text in texts])])


def _is_any_text(schema: object, root: Schema) -> bool:
    """Returns whether the schema accepts every value that the XML parser could produce from free text."""
    return all(branch.keys() <= {"type"} for branch in _branches(schema, root))


def _listed_values(schema: object, root: Schema) -> list[object]:
    """Returns the allowed values if the schema is only an enumeration, and otherwise an empty list."""
    values: list[object] = []
    for branch in _branches(schema, root):
        listed = branch.get("enum", [branch.get("const")])
        is_enumeration = branch.keys() - {"type"} in ({"enum"}, {"const"}) or branch == {"type": "null"}
        if not is_enumeration or not isinstance(listed, list):
            return []
        types = possible_types({"type": branch["type"]} if "type" in branch else True, root)
        values += (value for value in listed if type_of(value) in types)
    return values


def _branches(schema: object, root: Schema) -> list[Schema]:
    """Returns the branches of a bare `anyOf`, or else the schema, with annotations removed and `$ref` resolved."""

    def bare(subschema: object) -> Schema:
        if not isinstance(subschema, dict):
            return {} if subschema is True else {"not": {}}
        return {key: value for key, value in subschema.items() if key not in _ANNOTATIONS}

    def followed(subschema: object) -> Schema:
        return bare(resolve(subschema, root) if bare(subschema).keys() == {"$ref"} else subschema)

    top = followed(schema)
    return list(map(followed, top["anyOf"])) if top.keys() == {"anyOf"} and isinstance(top["anyOf"], list) else [top]
