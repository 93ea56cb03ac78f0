"""Builds grammars for arguments that are written as Python keywords: `x=1, y='a'`."""

import re
from typing import Final

from headrace.text.grammar.calls.literals import Literals
from headrace.text.grammar.calls.shapes import Parameters, UntranslatableError, is_plain, members
from headrace.text.grammar.calls.strings import Text, quoted_string, string_text
from headrace.text.grammar.regex import read_regex
from headrace.text.grammar.tree import (
    Alternatives,
    Concat,
    Node,
    Rule,
    choice,
    lexeme,
    literal,
    optional,
    separated,
)

_KEY: Final = r"[A-Za-z_$@][A-Za-z0-9_$@.-]*"
_CONSTANTS: Final = {"null": "None|null", "boolean": "True|False|true|false"}
# The escapes that the parser reads. Python keeps an unknown one, such as `\d`, as it is. A surrogate needs its pair.
_ESCAPE: Final = r"\\([^NUux\x00-\x1f]|xHH|u(([0-9a-cefA-CEF]H|[dD][0-7])HH|[dD][89abAB]HH\\u[dD][c-fC-F]HH))".replace(
    "H", "[0-9a-fA-F]"
)
_NUMBER: Final = r"-?(0|[1-9]\d{0,99})(\.\d+)?([eE][+-]?\d\d?)?"


class PythonGrammar:
    def __init__(self, literals: Literals) -> None:
        self._comma = comma = literals.lenient(", ")
        self._any_key = lexeme(read_regex(_KEY), "=")
        self._any = value = Rule(Concat([]))
        # Some templates write a string's line breaks as they are.
        texts = {quote: read_regex(rf"([^{quote}\\\x00-\x08\x0b-\x1f]|{_ESCAPE})*") for quote in "\"'"}
        string = Alternatives([Concat([literal(quote), lexeme(text, quote)]) for quote, text in texts.items()])
        member = Concat([string, literals.lenient(": "), value])
        value.body = Alternatives(
            [
                string,
                read_regex("|".join([_NUMBER, *_CONSTANTS.values()])),
                Concat([literal("["), optional(separated(value, comma)), literal("]")]),
                Concat([literal("{"), optional(separated(member, comma)), literal("}")]),
            ]
        )

    def unconstrained(self) -> Node:
        return optional(separated(Concat([self._any_key, self._any]), self._comma))

    def only_string(self, key: str, text: Text) -> Node:
        return Concat([literal(f"{key}="), choice([quoted_string(text, quote) for quote in "\"'"])])

    def arguments(self, parameters: Parameters) -> Node:
        def keyword(name: str | None, schema: object) -> Node:
            if name is not None and not re.fullmatch(_KEY, name):
                raise UntranslatableError
            return Concat([literal(f"{name}=") if name else self._any_key, self._value(schema, parameters)])

        branch, *others = parameters.branches(parameters.root)
        if others:
            raise UntranslatableError
        return members(branch, keyword, self._comma)

    def _value(self, schema: object, parameters: Parameters) -> Node:
        """Returns a node for the value as JSON, and in the spellings that only Python has."""
        try:
            branches = parameters.branches(schema)
        except UntranslatableError:
            branches = []
        if branches == [{}]:
            return self._any
        nodes = [parameters.in_json(schema)]
        for branch in branches:
            if is_plain(branch, *_CONSTANTS):
                nodes.append(read_regex("None" if branch["type"] == "null" else "True|False"))
            elif branch.get("type") == "string" and branch.keys() <= {"type", "enum"}:
                nodes.append(quoted_string(string_text(branch, ()), "'"))
        return choice(nodes)
