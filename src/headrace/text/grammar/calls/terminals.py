"""Fits the terminals of a custom tool's recursive grammar into a string.

Each terminal is one lexeme, so it takes the longest match. llguidance's lexer never backtracks: a lexeme that has taken
a byte cannot give it back. In a JSON string, `[ \\n]+` would thus take the backslash of a following `\\"`, and in a raw
string it would take the line break of the closing tag. A terminal that such a character can extend is therefore cut
into several lexemes, in which that character stands alone.
"""

from typing import NamedTuple

from headrace.text.grammar.tree import (
    Alternatives,
    Chars,
    Concat,
    FreeText,
    Node,
    Ranges,
    Repeat,
    choice,
    complement,
    lexeme,
    rewrite,
)


def cut_terminals(root: Node, reserved: Ranges, are_escaped: bool) -> Node:
    """Returns the grammar with lexemes that no `reserved` character extends once they are complete.

    If `are_escaped`, those are the characters that begin with a backslash. A repetition that takes every one of them
    stays whole, because it can finish whichever escape it has begun.
    """
    cutter = _Cutter(reserved, are_escaped)
    return rewrite(root, lambda node: cutter.cut(node.matches[0]) if isinstance(node, FreeText) else None)


class _Traits(NamedTuple):
    may_be_empty: bool
    begins: bool  # whether a match may begin with a reserved character
    extends: bool  # whether a reserved character may continue a complete match


class _Cutter:
    """Results are remembered for each node, because terminals may share their parts."""

    def __init__(self, reserved: Ranges, are_escaped: bool) -> None:
        self._reserved, self._are_escaped = reserved, are_escaped
        self._cut: dict[Node, Node] = {}
        self._traits: dict[Node, _Traits] = {}

    def cut(self, node: Node) -> Node:
        if node not in self._cut:
            self._cut[node] = self._pieces(node) if self._traits_of(node).extends else lexeme(node)
        return self._cut[node]

    def _pieces(self, node: Node) -> Node:
        match node:
            case Repeat(item=Chars(ranges=ranges), min_count=0 | 1, max_count=None):
                # The other characters stay together in runs, because a lexeme for each would make token masks slow.
                plain = complement([*complement(ranges), *self._reserved])
                runs = [lexeme(Repeat(Chars(plain), 1, None))] if plain else []
                return Repeat(choice([lexeme(node.item), *runs]), node.min_count, None)
            case Repeat():
                return Repeat(self.cut(node.item), node.min_count, node.max_count)
            case Alternatives():
                return Alternatives(list(map(self.cut, node.items)))
        assert isinstance(node, Concat)
        at = next(at for at, item in enumerate(node.items) if self._traits_of(item).extends)
        return Concat([lexeme(Concat(node.items[:at])), *map(self.cut, node.items[at:])])

    def _traits_of(self, node: Node) -> _Traits:
        if node not in self._traits:
            self._traits[node] = self._find_traits(node)
        return self._traits[node]

    def _find_traits(self, node: Node) -> _Traits:
        match node:
            case Chars(ranges=ranges):
                overlaps = any(low <= last and first <= high for low, high in self._reserved for first, last in ranges)
                return _Traits(False, overlaps, False)
            case Repeat(item=Chars(ranges=ranges)) if self._are_escaped and self._has_all_reserved(ranges):
                return _Traits(not node.min_count, True, False)
            case Repeat():
                empty, begins, extends = self._traits_of(node.item)
                may_go_on = node.min_count != node.max_count
                return _Traits(empty or not node.min_count, begins, extends or (begins and may_go_on))
            case Alternatives():
                empty, begins, extends = map(any, zip(*map(self._traits_of, node.items), strict=True))
                return _Traits(empty, begins, extends or (empty and begins))
        assert isinstance(node, Concat)
        empty, begins, extends = True, False, False
        for item in map(self._traits_of, node.items):
            begins = begins or (empty and item.begins)
            extends = item.extends or (extends and item.may_be_empty)
            empty = empty and item.may_be_empty
        return _Traits(empty, begins, extends)

    def _has_all_reserved(self, ranges: Ranges) -> bool:
        return complement([*ranges, *self._reserved]) == complement(ranges)
