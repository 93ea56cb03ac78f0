"""Builds grammars for arguments that are written as tags, such as `<parameter=x>1</parameter>`.

A string has no quotes there. Unless the tag names the type, the parser reads text such as `1` as a number if the schema
allows one. The grammar must therefore allow only texts that are valid in the way that the parser will read them.
"""

import re
from itertools import takewhile
from typing import Final

from headrace.text.chat.formats.description import Slot, TagArguments
from headrace.text.chat.formats.writer import CDATA_END, CDATA_START
from headrace.text.chat.parsers.layout import markers_in
from headrace.text.grammar.calls.literals import Literals
from headrace.text.grammar.calls.shapes import Parameters, UntranslatableError, is_plain, members
from headrace.text.grammar.calls.strings import ANY_TEXT, Text, string_text, unquoted_string
from headrace.text.grammar.regex import read_regex
from headrace.text.grammar.tree import (
    Alternatives,
    Concat,
    FreeText,
    Node,
    Repeat,
    Rule,
    choice,
    is_regular,
    lexeme,
    literal,
    optional,
    separated,
)
from headrace.text.schemas import JSON_TYPES, Schema, possible_types

_WHOLE_TAG: Final = re.compile(r"<[^<>\]]+>")
# Chat templates write constants as Python does, so models do too. A longer number would be read as a string.
_SCALARS: Final = {
    "null": "null|None",
    "boolean": "true|false|True|False",
    "integer": r"-?(0|[1-9]\d{0,19})",
    "number": r"-?(0|[1-9]\d{0,15})(\.\d{1,18})?([eE][+-]?\d\d?)?",
}


class TagGrammar:
    def __init__(self, tags: TagArguments, call_ends: tuple[str, ...], literals: Literals) -> None:
        self._tags, self._literals = tags, literals
        at = tags.parts.index(Slot.VALUE)
        opener, closer = str(tags.parts[at - 1]), str(tags.parts[at + 1])
        self._head, self._tail = (*tags.parts[: at - 1], opener.rstrip()), tags.parts[at + 2 :]
        self._padding, self._closer = literal(opener[len(opener.rstrip()) :]), closer
        # Inside a value, the parser may take any of these for a sign that the model has made a mistake.
        markers = (found for part in tags.parts if isinstance(part, str) for found in _WHOLE_TAG.findall(part))
        cdata_markers = (CDATA_START, CDATA_END) if tags.cdata else ()
        self._forbidden = tuple(
            dict.fromkeys((markers_in(str(tags.parts[0]))[0], *markers, *call_ends, *cdata_markers))
        )
        self._separator = literals.lenient(tags.separator)
        inner = r"""\x00-\x1f<>"'""" + re.escape(str(tags.parts[tags.parts.index(Slot.KEY) + 1]).strip()[:1])
        self._key_pattern = rf"[^{inner}\s/{{](?:[^{inner}]*[^{inner}\s])?"
        self._any_key = lexeme(read_regex(self._key_pattern))
        self._nested: dict[int, Node | None] = {}  # the node for each schema of nested tags, by the schema's `id`

    def unconstrained(self) -> Node:
        key = self._any_key
        value = self._any_nested(key) if self._tags.item_key else self._string((), forbidden=())
        head = self._parts(self._head, key, read_regex("[a-z]{1,8}"))
        argument = Concat([head, value, self._parts(self._tail, key)])
        return optional(separated(Rule(argument), self._separator))

    def only_string(self, key: str, text: Text) -> Node:
        return self._tag(literal(key), [self._tags.string_type], self._string(text, self._forbidden))

    def arguments(self, parameters: Parameters) -> Node:
        branch, *others = parameters.branches(parameters.root)
        if others:
            raise UntranslatableError
        return self._members(branch, parameters)

    def _members(self, branch: Schema, parameters: Parameters) -> Node:
        return members(branch, lambda key, schema: self._member(key, schema, parameters), self._separator)

    def _member(self, name: str | None, schema: object, parameters: Parameters) -> Node:
        if name is None and Slot.KEY in self._tail:  # No grammar can make the closing tag repeat a free key.
            raise UntranslatableError
        if name is not None and not re.fullmatch(self._key_pattern, name):
            raise UntranslatableError
        key = self._any_key if name is None else literal(name)
        branches = parameters.branches(schema)
        if branches == [{}]:
            branches = [{"type": name} for name in JSON_TYPES]
        strings = [each for each in branches if "string" in possible_types(each, parameters.root)]
        others = [each for each in branches if each not in strings]
        if any(each.get("type") != "string" for each in strings):
            raise UntranslatableError
        texts = [string_text(each, (*self._forbidden, self._closer.strip())) for each in strings]
        if Slot.TYPE not in self._head:
            return self._tag(key, [], self._untyped_value(schema, strings, texts, others, parameters))
        tags = [self._tag(key, [self._tags.string_type], self._string(text, self._forbidden)) for text in texts]
        if others:
            types = sorted(possible_types({"anyOf": others}, parameters.root) | {"number"})
            labels = [self._tags.other_type] if self._tags.other_type else types
            tags.append(self._tag(key, labels, self._closed(parameters.union_in_json(others))))
        return choice(tags)

    def _untyped_value(
        self, schema: object, strings: list[Schema], texts: list[Text], others: list[Schema], parameters: Parameters
    ) -> Node:
        """Returns a node for a value whose type only the schema tells, and for the literal after it."""
        scalars = [each for each in others if is_plain(each, *(_SCALARS if strings else ("null", "boolean")))]
        others = [each for each in others if each not in scalars]
        containers = possible_types({"anyOf": others}, parameters.root) & {"array", "object"}
        if self._tags.item_key and containers:
            if strings or len(others) > 1:
                raise UntranslatableError
            rest = [self._closed(self._nested_tags(schema, others[0], parameters))]
        elif () in texts and all(is_plain(each, "array", "object") for each in others):
            return self._string((), self._forbidden)  # Any text is valid, whichever type it is read as.
        elif others and not all("enum" in each for each in strings):
            raise UntranslatableError
        else:
            rest = [self._closed(parameters.union_in_json(others))] if others else []
        if scalars:
            scalar = read_regex("|".join(_SCALARS[each["type"]] for each in scalars))
            rest.append(self._raw((scalar,), ()) if strings else self._closed(scalar))
        return choice([*(self._string(text, self._forbidden) for text in texts), *rest])

    def _nested_tags(self, schema: object, branch: Schema, parameters: Parameters) -> Node:
        if id(schema) not in self._nested:
            self._nested[id(schema)] = None  # A schema that is met again before this is replaced is recursive.
            if branch.get("type") == "array" and branch.keys() <= {"type", "items", "minItems", "maxItems"}:
                least, most = branch.get("minItems", 0), branch.get("maxItems")
                if any(type(bound) is not int for bound in (least, most or 0)) or least < 0:
                    raise UntranslatableError
                item = self._member(self._tags.item_key, branch.get("items", True), parameters)
                self._nested[id(schema)] = Rule(Repeat(Rule(Concat([item, self._separator])), least, most))
            else:
                self._nested[id(schema)] = Rule(self._members(branch, parameters))
        if (node := self._nested[id(schema)]) is None:
            raise UntranslatableError
        return node

    def _any_nested(self, key: Node) -> Node:
        """Returns a node for any text and tags, up to the literal that closes the value."""
        opener = str(self._head[0])
        shared = sum(takewhile(bool, map(str.__eq__, opener, self._closer)))  # the length of their common prefix
        value = Rule(Concat([]))
        head, tail = self._parts(self._head[1:], key), self._parts(self._tail, key)
        nested = Concat([self._literals.text_until((), opener, shared), head, value, tail])
        value.body = Concat([Repeat(nested, 0, None), self._literals.text_until((), self._closer, shared)])
        return value

    def _string(self, text: Text, forbidden: tuple[str, ...]) -> Node:
        if not self._tags.cdata:
            return self._raw(text, forbidden)
        bare = self._raw(text, (*forbidden, CDATA_START))
        if not all(map(is_regular, text)):
            return bare
        wrapped = tuple(Concat([literal(CDATA_START), each]) for each in text or (ANY_TEXT,))
        return Alternatives([bare, self._closed(FreeText((CDATA_END,), CDATA_END, lazy=True, matches=wrapped))])

    def _raw(self, text: Text, forbidden: tuple[str, ...]) -> Node:
        return unquoted_string(text, self._closer, forbidden, self._literals)

    def _closed(self, value: Node) -> Node:
        return Concat([value, self._literals.lenient(self._closer)])

    def _tag(self, key: Node, labels: list[str], value: Node) -> Node:
        label = choice(list(map(literal, labels))) if labels else None
        return Concat([self._parts(self._head, key, label), self._padding, value, self._parts(self._tail, key)])

    def _parts(self, parts: tuple[str | Slot, ...], key: Node, label: Node | None = None) -> Node:
        slots = {Slot.KEY: key, Slot.TYPE: label or Concat([])}
        return Concat([self._literals.lenient(part) if isinstance(part, str) else slots[part] for part in parts])
