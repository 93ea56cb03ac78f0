"""Turns a JSON Schema into a grammar node. The package `json_schema` does the work."""

import json
from collections.abc import Iterator
from typing import Final

from headrace.text.grammar import tree
from headrace.text.grammar.budget import ValueCheck, current_translation
from headrace.text.grammar.json_schema import patterns
from headrace.text.grammar.json_schema.formats import FORMAT_PATTERNS
from headrace.text.grammar.json_schema.lowering import lower
from headrace.text.grammar.json_schema.normal_form import normal_form, subschemas
from headrace.text.grammar.json_schema.strings import NOTHING, StringRules, restrict_to_alphabet
from headrace.text.grammar.limits import GrammarError
from headrace.text.schemas import Schema

_WHITESPACE: Final = r" |\n[ \t]{0,40}"  # This allows the usual layouts, but no endless whitespace.
_OPTIONS: Final = {"whitespace_pattern": _WHITESPACE, "json_allowed_escapes": 'bfnrt"\\'}
_OPTIONS_WITH_UNICODE_ESCAPES: Final = {"whitespace_pattern": _WHITESPACE, "json_allow_general_unicode_escapes": True}
_RAW_STRING_KEYWORDS: Final = frozenset(("type", "minLength", "maxLength", "pattern", "format", "allOf"))


def read_schema(document: object, subject: str = "the value", unicode_escapes: bool = False) -> tree.JsonValue:
    """Returns the grammar node for a JSON Schema.

    If the grammar cannot enforce all of the schema, this adds a check of the finished value to the current translation.
    `subject` names that value in the error for a violation. With `unicode_escapes`, strings may have `\\u` escapes if
    the schema stays enforced with them.
    """
    if document is True:
        document = {}
    if not isinstance(document, dict):
        raise GrammarError("a schema must be a JSON object")
    schema = normal_form(document)
    lowered = lower(schema)
    may_escape = unicode_escapes and all(_is_safe_to_escape(part) for _, part in subschemas(lowered.schema))
    node = tree.JsonValue(lowered.schema | {"x-guidance": _OPTIONS_WITH_UNICODE_ESCAPES if may_escape else _OPTIONS})
    if not lowered.is_exact:
        checks = current_translation().checks
        # Without this prefix, llguidance skips a value that equals the last one, even if that was rolled back.
        node.capture = f"__LIST_APPEND:{len(checks)}"
        checks[node.capture] = ValueCheck(_for_checker(schema), subject, lowered.may_be_number)
    return node


def any_object() -> tree.JsonValue:
    """Returns the grammar node for any JSON object. With no keys to enforce, its strings may have every escape."""
    return tree.JsonValue({"type": "object", "x-guidance": _OPTIONS_WITH_UNICODE_ESCAPES})


def _is_safe_to_escape(part: Schema) -> bool:
    """Returns whether llguidance handles `\\u` correctly in one subschema.

    In an object that takes further keys, an escaped key would avoid its entry in `properties`. Under a pattern, only
    control characters may follow `\\u`, so a model that means `\\u00e9` would be led to one of those.
    """
    is_closed = not part.get("properties") or part.get("additionalProperties") is False
    return is_closed and not any(map(part.get, ("pattern", "patternProperties", "format")))


def raw_string(document: Schema) -> list[tree.Node] | None:
    """Returns regular nodes, all of which a string must match to satisfy the schema, if it is written without quotes.

    Returns None if that takes more than regular nodes, or if no string fits. The schema's `type` is ignored.
    """
    parts = [part for _, part in subschemas(normal_form(document))]
    branches = (branch for part in parts for branch in part.get("allOf", ()))
    if False in branches or not all(part.keys() <= _RAW_STRING_KEYWORDS for part in parts):
        return None
    rules = StringRules(tuple(parts))
    pieces = (piece for each in rules.expressions for piece in patterns.walk(each))
    if rules.schema is None or not rules.is_exact or any(isinstance(each, patterns.NamedClass) for each in pieces):
        return None
    expressions = [restrict_to_alphabet(each) for each in rules.with_length]
    return None if NOTHING in expressions else list(map(_node, expressions))


def _node(expression: patterns.Pattern) -> tree.Node:
    match expression:
        case patterns.Sequence():
            return tree.concat(list(map(_node, expression.items)))
        case patterns.Choice():
            return tree.choice(list(map(_node, expression.items)))
        case patterns.Repeat():
            return tree.Repeat(_node(expression.body), expression.min_count, expression.max_count)
    assert isinstance(expression, tree.Chars)
    return expression


def _for_checker(schema: Schema) -> str:
    """Returns the schema as `checker.check` takes it. Rewrites its patterns in place, so they mean the same there."""
    formats = {}
    for _, part in subschemas(schema):
        if "pattern" in part:
            part["pattern"] = _rewritten(part["pattern"])
        if "patternProperties" in part:
            part["patternProperties"] = dict(_rewritten_keys(part["patternProperties"]))
        if "format" in part and part["format"] not in formats:
            formats[part["format"]] = _rewritten(FORMAT_PATTERNS[part["format"]])
    return json.dumps([schema, formats])


def _rewritten(pattern: str) -> str:
    return patterns.write_pattern(patterns.parse_pattern(pattern))


def _rewritten_keys(by_pattern: Schema) -> Iterator[tuple[str, object]]:
    # Two spellings of one pattern must stay two keys, so each key gets a number, in a repetition that matches no text.
    return ((f"{_rewritten(key)}(?:{number}){{0}}", each) for number, (key, each) in enumerate(by_pattern.items()))
