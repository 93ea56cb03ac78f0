"""The grammar of a Python call's keyword arguments, from the schema of an object. The values are JSON."""

import json
import re
from copy import deepcopy
from typing import Any, Final

from headrace.text.grammar.limits import GrammarError
from headrace.text.grammar.regex import read_regex
from headrace.text.grammar.schema import Schema, read_schema
from headrace.text.grammar.tree import Choice, Node, Repeat, Rule, Series, literal
from headrace.text.parsers.tool_formats import NAME

_DEFINITIONS: Final = ("$defs", "definitions")
_NOTES: Final = frozenset(("$schema", "$id", "$comment", "title", "description", "examples", "default", "deprecated"))
_UNDERSTOOD: Final = _NOTES | {"type", "properties", "required", "additionalProperties", *_DEFINITIONS}
_OTHER_REFERENCE: Final = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')


def keyword_arguments(schema: Schema) -> Node:
    if unknown := sorted(schema.keys() - _UNDERSTOOD):
        raise GrammarError(f"a pythonic call cannot enforce `{unknown[0]}` at the top of `parameters`")
    if _OTHER_REFERENCE.search(json.dumps(schema)):
        raise GrammarError("in a pythonic call, a `$ref` must point into `$defs`")
    listed, required = schema.get("properties", {}), schema.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list) or not all(isinstance(x, str) for x in required):
        raise GrammarError("`properties` must be an object, and `required` a list of names")
    others = schema.get("additionalProperties", True)
    if not listed and not required and others is not False:
        argument = Series([read_regex("[A-Za-z_][A-Za-z0-9_]*="), _value(others, schema)])
        return Repeat(Series([argument, Repeat(Series([literal(", "), argument]), 0, None)]), 0, 1)
    return _in_order(listed | {name: others for name in required if name not in listed}, set(required), schema)


def _in_order(listed: dict[str, Any], required: set[str], root: Schema) -> Node:
    # The arguments from one on: when nothing stands before them, and when a comma must.
    first: Node = Series([])
    later: Node = Series([])
    for name, schema in reversed(listed.items()):
        if not name or not NAME.fullmatch(name):
            raise GrammarError(f"the parameter {name[:80]!r} cannot be a keyword of a pythonic call")
        present = Rule(Series([literal(f"{name}="), _value(schema, root), later]))
        after_comma = Series([literal(", "), present])
        first = present if name in required else Rule(Choice([present, first]))
        later = after_comma if name in required else Rule(Choice([after_comma, later]))
    return first


def _value(schema: object, root: Schema) -> Node:
    if isinstance(schema, dict) and schema.get("type") == "boolean" and schema.keys() <= _NOTES | {"type"}:
        return read_regex("True|False|true|false")
    if isinstance(schema, dict) and '"$ref"' in json.dumps(schema):
        schema = schema | {key: deepcopy(root[key]) for key in _DEFINITIONS if key in root}
    return read_schema(schema)
