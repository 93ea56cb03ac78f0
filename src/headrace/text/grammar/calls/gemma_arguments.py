"""Builds grammars for arguments in Gemma 4's syntax: `{x:1,y:<|"|>a<|"|>}`."""

import re
from contextlib import suppress
from typing import Final

from headrace.text.chat.formats.writer import sorted_keys
from headrace.text.grammar.calls.literals import Literals
from headrace.text.grammar.calls.shapes import Parameters, UntranslatableError, members
from headrace.text.grammar.calls.strings import Text, quoted_string, string_text, unquoted_string
from headrace.text.grammar.regex import read_regex
from headrace.text.grammar.tree import (
    Alternatives,
    Concat,
    Node,
    Repeat,
    Rule,
    choice,
    lexeme,
    literal,
    optional,
    separated,
)
from headrace.text.schemas import Schema

_KEY: Final = r"""[^\s\x00-\x1f<"':,{}\[\]]+"""
_CONSTANT: Final = r"null|None|true|false|-?(0|[1-9]\d{0,99})(\.\d+)?([eE][+-]?\d\d?)?"


class GemmaGrammar:
    """A value that cannot be translated is written as JSON. Numbers are the same in both."""

    def __init__(self, quote: str, literals: Literals) -> None:
        self._quote, self._literals = quote, literals
        self._any_key = lexeme(read_regex(_KEY), ":")
        self._any = value = Rule(Concat([]))
        self._any_object = _bracketed("{", optional(separated(Concat([self._any_key, value]), literal(","))), "}")
        any_array = _bracketed("[", optional(separated(value, literal(","))), "]")
        value.body = Alternatives([self._string(()), read_regex(_CONSTANT), any_array, self._any_object])
        self._values: dict[int, Node | None] = {}  # the node for each schema, by the schema's `id`

    def unconstrained(self) -> Node:
        return self._any_object

    def only_string(self, key: str, text: Text) -> Node:
        try:
            value = self._string(text)
        except UntranslatableError:
            value = quoted_string(text)
        return _bracketed("{", Concat([literal(f"{key}:"), value]), "}")

    def arguments(self, parameters: Parameters) -> Node:
        branch, *others = parameters.branches(parameters.root)
        if others:
            raise UntranslatableError
        return self._object(branch, parameters)

    def _value(self, schema: object, parameters: Parameters) -> Node:
        if id(schema) in self._values:  # The entry is None while the schema is being translated, so it is recursive.
            return self._values[id(schema)] or parameters.in_json(schema)
        self._values[id(schema)] = None
        try:
            node = self._union(parameters.branches(schema), parameters)
        except UntranslatableError:
            node = parameters.in_json(schema)
        self._values[id(schema)] = rule = Rule(node)
        return rule

    def _union(self, branches: list[Schema], parameters: Parameters) -> Node:
        if branches == [{}]:
            return self._any
        nodes: list[Node] = []
        in_json: list[Schema] = []
        types = [branch.get("type") for branch in branches]
        for branch in branches:
            # The lexer cannot tell the bracket of JSON from that of this syntax, so each kind of bracket has one user.
            if branch.get("type") == "string" or (None not in types and types.count(branch["type"]) == 1):
                with suppress(UntranslatableError):
                    nodes.append(self._branch(branch, parameters))
                    continue
            in_json.append(branch)
        return choice([*nodes, parameters.union_in_json(in_json)] if in_json else nodes)

    def _branch(self, branch: Schema, parameters: Parameters) -> Node:
        if branch["type"] == "string":
            return self._string(string_text(branch, (self._quote,)))
        if branch == {"type": "null"}:
            return read_regex("null|None")
        if branch["type"] != "array":
            return self._object(branch, parameters)
        least, most = branch.get("minItems", 0), branch.get("maxItems")
        is_counted = type(least) is int and (most is None or (type(most) is int and max(least, 1) <= most))
        if not is_counted or not branch.keys() <= {"type", "items", "minItems", "maxItems"}:
            raise UntranslatableError
        item = self._value(branch.get("items", True), parameters)
        items = Concat([item, Repeat(Concat([literal(","), item]), max(least - 1, 0), most and most - 1)])
        return _bracketed("[", items if least > 0 else optional(items), "]")

    def _object(self, branch: Schema, parameters: Parameters) -> Node:
        def member(name: str | None, schema: object) -> Node:
            if name is not None and not re.fullmatch(_KEY, name):
                raise UntranslatableError
            return Concat([literal(f"{name}:") if name else self._any_key, self._value(schema, parameters)])

        if isinstance(properties := branch.get("properties"), dict):
            branch = branch | {"properties": sorted_keys(properties)}
        return _bracketed("{", members(branch, member, literal(",")), "}")

    def _string(self, text: Text) -> Node:
        return Concat(
            [Rule(self._literals.marker(self._quote)), unquoted_string(text, self._quote, (), self._literals)]
        )


def _bracketed(opener: str, content: Node, closer: str) -> Node:
    return Concat([Rule(literal(opener)), content, literal(closer)])
