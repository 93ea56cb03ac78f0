"""Takes a JSON Schema apart, for the syntaxes of arguments that are not JSON.

A *branch* is a schema for values of one type, without annotations. The empty branch allows any value.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Final

from headrace.text.grammar.budget import OBJECT_BYTES, spend
from headrace.text.grammar.limits import GrammarError
from headrace.text.grammar.schema import read_schema
from headrace.text.grammar.tree import Alternatives, Concat, Node, Rule, optional, separated
from headrace.text.schemas import JSON_TYPES, Schema, resolve, type_of

_NUMERIC: Final = "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf"
# The keywords that constrain a value, by the type that they apply to. JSON Schema treats all others as annotations.
_KEYWORDS: Final = {
    "any": "type enum const $ref $dynamicRef $recursiveRef allOf anyOf oneOf not if then else",
    "string": "minLength maxLength pattern format contentEncoding",
    "integer": _NUMERIC,
    "number": _NUMERIC,
    "array": "items prefixItems additionalItems unevaluatedItems minItems maxItems uniqueItems contains minContains "
    "maxContains",
    "object": "properties required additionalProperties patternProperties unevaluatedProperties propertyNames "
    "minProperties maxProperties dependencies dependentRequired dependentSchemas",
}
_CONSTRAINING: Final = frozenset(" ".join(_KEYWORDS.values()).split())
_APPLYING: Final = {name: frozenset(f"{_KEYWORDS['any']} {_KEYWORDS.get(name, '')}".split()) for name in JSON_TYPES}
_REF_OUTSIDE_DEFS: Final = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_MAX_INDIRECTIONS: Final = 8


class UntranslatableError(Exception):
    """A syntax cannot enforce a schema, so the value or the arguments must be written as JSON."""


class Parameters:
    """The schema of one function's arguments, against which the references in its parts are resolved."""

    def __init__(self, root: Schema, subject: str) -> None:
        # A part is compiled on its own, with only the definitions beside it.
        if _REF_OUTSIDE_DEFS.search(json.dumps(root)):
            raise UntranslatableError
        self.root = root
        self._subject = subject

    def branches(self, schema: object, depth: int = 0) -> list[Schema]:
        """Splits a schema into branches. A schema that cannot be split, such as a `oneOf`, is returned whole."""
        spend(OBJECT_BYTES)
        if schema is True:
            return [{}]
        if not isinstance(schema, dict) or depth > _MAX_INDIRECTIONS:
            raise UntranslatableError
        bare = {key: value for key, value in schema.items() if key in _CONSTRAINING}
        match list(bare.items()):
            case [("$ref", _)]:
                return self.branches(resolve(bare, self.root), depth + 1)
            case [("anyOf", [*options])] | [("allOf", [_] as options)] if options:
                found = [branch for option in options for branch in self.branches(option, depth + 1)]
            case _:
                found = list(_by_type(bare))
        if not found:
            raise UntranslatableError
        return [{}] if {} in found else found

    def in_json(self, schema: object) -> Node:
        if isinstance(schema, dict) and '"$ref"' in json.dumps(schema):
            schema = schema | {key: self.root[key] for key in ("$defs", "definitions") if key in self.root}
        try:
            return read_schema(schema, self._subject, unicode_escapes=True)
        except GrammarError:
            # A part may be unusable alone, as an optional property that nothing satisfies is. The whole schema decides.
            raise UntranslatableError from None

    def union_in_json(self, branches: list[Schema]) -> Node:
        return self.in_json(branches[0] if len(branches) == 1 else {"anyOf": branches})


def _by_type(schema: Schema) -> Iterator[Schema]:
    if "const" in schema and "enum" not in schema:
        schema = {key: value for key, value in schema.items() if key != "const"} | {"enum": [schema["const"]]}
    listed = schema.get("enum")
    implied = JSON_TYPES if isinstance(listed, list) else "object" if "properties" in schema else ()
    declared = schema.get("type", implied)
    names = declared if isinstance(declared, list | tuple) else [declared]
    if not names or not all(name in JSON_TYPES for name in names):
        yield schema
        return
    for name in dict.fromkeys(names):
        branch = {key: value for key, value in schema.items() if key in _APPLYING[name]} | {"type": name}
        if isinstance(listed, list):
            types = ("integer", "number") if name == "number" and "integer" not in names else (name,)
            branch["enum"] = [value for value in listed if type_of(value) in types]
        if branch.get("enum") != []:
            yield branch


def is_plain(branch: Schema, *types: str) -> bool:
    """Returns whether the branch allows every value of one of `types`."""
    return branch.keys() == {"type"} and branch["type"] in types


def members(branch: Schema, member: Callable[[str | None, object], Node], separator: Node) -> Node:
    """Returns a node for the members of an object, in the order of its `properties`.

    `member` builds one member from its key and its schema. The key is None for an object that may have any keys.
    """
    properties, required = branch.get("properties", {}), branch.get("required", [])
    additional = branch.get("additionalProperties", True)
    if (
        branch.get("type") != "object"
        or not branch.keys() <= {"type", "properties", "required", "additionalProperties"}
        or not isinstance(properties, dict)
        or not isinstance(required, list)
        or not all(isinstance(name, str) for name in required)
    ):
        raise UntranslatableError
    if not properties and not required and additional is not False:
        return optional(separated(Rule(member(None, additional)), separator))
    if isinstance(additional, dict) and additional:  # Further keys would have to differ from the listed ones.
        raise UntranslatableError
    properties = properties | {name: additional for name in required if name not in properties}
    # The node is built from the last member backwards, in two versions. Both match the members that the loop has
    # visited so far. `at_start` is for when no member has been written yet. `after_member` is for when one has, so the
    # next member needs a separator in front.
    at_start: Node = Concat([])
    after_member: Node = Concat([])
    needed = set(required)
    for name, schema in reversed(properties.items()):
        present = Rule(Concat([member(name, schema), after_member]))
        following = Concat([separator, present])
        at_start = present if name in needed else Rule(Alternatives([present, at_start]))
        after_member = following if name in needed else Rule(Alternatives([following, after_member]))
    return at_start
