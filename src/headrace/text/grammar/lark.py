"""Writes a tree in llguidance's dialect of Lark, where upper-case names are lexemes and lower-case ones are rules."""

import json
from collections.abc import Callable
from typing import Final

from headrace.text.grammar.budget import OBJECT_BYTES, spend
from headrace.text.grammar.lexemes import choose_lexemes
from headrace.text.grammar.tree import (
    Alternatives,
    Chars,
    Concat,
    FreeText,
    JsonValue,
    Node,
    Repeat,
    Rule,
    SpecialToken,
)

# When the grammar allows only one continuation, llguidance by default tokenizes all of that forced text ahead. The text
# can be of any length, and all the work would fall on one token mask, so this option turns the feature off.
_OPTIONS: Final = '%llguidance {"no_forcing": true}'
_ANYTHING: Final = "(?s:.*)"


def to_lark(root: Node) -> str:
    return _Writer(choose_lexemes(root)).write(root)


class _Writer:
    """Writes one definition per node, so shared nodes are not repeated and deep trees need no recursion.

    The `lexical` argument says that a node is written as a lexeme, or as part of a lexeme, and not as a parser rule.
    `lexemes.py` explains the difference. A node with several parents may need one definition of each kind.
    """

    def __init__(self, is_lexeme: Callable[[Node], bool]) -> None:
        self._is_lexeme = is_lexeme
        self._names: dict[tuple[Node, bool], str] = {}
        self._unwritten: list[tuple[Node, bool]] = []

    def write(self, root: Node) -> str:
        lines = [_OPTIONS, f"start: {self._name(root, lexical=False)}"]
        while self._unwritten:
            node, lexical = key = self._unwritten.pop()
            lazy = "[lazy]" if isinstance(node, FreeText) and node.lazy and not lexical else ""
            capture = f'[capture="{node.capture}"]' if isinstance(node, JsonValue) and node.capture else ""
            lines.append(f"{self._names[key]}{lazy}{capture}: {self._body(node, lexical)}")
            spend(OBJECT_BYTES + 3 * len(lines[-1]))  # Joining and encoding make two more copies.
        return "\n".join(lines)

    def _name(self, node: Node, lexical: bool) -> str:
        key = node, lexical or self._is_lexeme(node)
        if key not in self._names:
            self._names[key] = f"{'T' if key[1] else 'r'}{len(self._names)}"
            self._unwritten.append(key)
        return self._names[key]

    def _body(self, node: Node, lexical: bool) -> str:
        match node:
            case Chars():
                return "/[" + "".join(f"\\x{{{low:x}}}-\\x{{{high:x}}}" for low, high in node.ranges) + "]/"
            case Concat(items=[]) | Repeat(max_count=0):
                return '""'
            case Concat() if lexical and (text := _fixed_text(node)):
                return f"/{_escape(text)}/"
            case Concat():
                return " ".join(self._name(item, lexical) for item in node.items)
            case Alternatives():
                return " | ".join(self._name(item, lexical) for item in node.items)
            case Repeat():
                return f"{self._name(node.item, lexical)}{{{node.min_count},{node.max_count or ''}}}"
            case Rule():
                return self._name(node.body, lexical)
            case JsonValue():
                return f"%json {json.dumps(node.schema)}"
            case SpecialToken():
                return f"<[{node.id}]>"
            case FreeText():
                return self._free_text(node) if lexical else self._name(node, lexical=True)

    def _free_text(self, node: FreeText) -> str:
        if not node.excludes and not node.matches:
            return f"/{_ANYTHING}{_escape(node.terminator)}/"
        # `A & ~B` matches the text that matches A and does not match B.
        conditions = [self._name(each, lexical=True) for each in node.matches] or [f"/{_ANYTHING}/"]
        if node.excludes:
            conditions.append(f"~/{_ANYTHING}({'|'.join(map(_escape, node.excludes))}){_ANYTHING}/")
        text = f"({' & '.join(conditions)})"
        return f"{text} /{_escape(node.terminator)}/" if node.terminator else text


def _fixed_text(node: Concat) -> str | None:
    characters = []
    for item in node.items:
        match item:
            case Chars(ranges=[(low, high)]) if low == high:
                characters.append(chr(low))
            case _:
                return None
    return "".join(characters)


def _escape(text: str) -> str:
    return "".join(char if char.isalnum() else f"\\x{{{ord(char):x}}}" for char in text)
