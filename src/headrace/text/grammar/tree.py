"""The tree into which every grammar dialect is parsed.

A node may have several parents, and nodes with children compare by identity. The `regular` field of a node caches the
result of `is_regular`. Creating a node counts against the memory limit that `budget.py` enforces.
"""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Final

from headrace.text.grammar.budget import OBJECT_BYTES, spend
from headrace.text.grammar.limits import GrammarError

Ranges = tuple[tuple[int, int], ...]  # ranges of code points, each with both ends included

_SURROGATES: Final = (0xD800, 0xDFFF)
_POINTER_BYTES: Final = 8
_MAX_REPEATS: Final = 1_000_000_000


@dataclass(frozen=True, slots=True)
class Chars:
    """One character out of a set."""

    ranges: Ranges


@dataclass(eq=False, slots=True)
class Concat:
    items: list["Node"]
    regular: bool = field(init=False)

    def __post_init__(self) -> None:
        spend(OBJECT_BYTES + _POINTER_BYTES * len(self.items))
        self.regular = all(map(is_regular, self.items))


@dataclass(eq=False, slots=True)
class Alternatives:
    items: list["Node"]
    regular: bool = field(init=False)

    def __post_init__(self) -> None:
        spend(OBJECT_BYTES + _POINTER_BYTES * len(self.items))
        self.regular = all(map(is_regular, self.items))


@dataclass(eq=False, slots=True)
class Repeat:
    item: "Node"
    min_count: int
    max_count: int | None
    regular: bool = field(init=False)

    def __post_init__(self) -> None:
        self.regular = is_regular(self.item)
        if self.max_count is not None and self.max_count < self.min_count:
            raise GrammarError(
                f"the repetition {{{self.min_count},{self.max_count}}} has its bounds the wrong way round"
            )
        if max(self.min_count, self.max_count or 0) > _MAX_REPEATS:
            raise GrammarError(f"a repetition count is over {_MAX_REPEATS:,}")


@dataclass(eq=False, slots=True)
class Rule:
    """A nonterminal. Only a `Rule` can make a grammar recursive, because its `body` can be set after it is created."""

    body: "Node"


class Prelexed(Rule):
    """The root of a tree whose builder has chosen the lexemes: each character is one, unless it is inside `FreeText`.

    That suits a tree that is mostly fixed text, for which the search in `lexemes.py` would cost far more than it gains.
    """

    __slots__ = ()


@dataclass(eq=False, slots=True)
class JsonValue:
    schema: dict[str, Any]  # the JSON Schema, including llguidance's options
    capture: str = ""  # the name under which llguidance reports the finished value's text, if that is needed


@dataclass(frozen=True, slots=True)
class SpecialToken:
    """A special token, which no text matches."""

    id: int


@dataclass(frozen=True, slots=True)
class FreeText:
    """Any text that contains none of `excludes`, followed by `terminator`.

    With `lazy`, the text ends at the first occurrence of `terminator`. Without `lazy`, any further character could
    still belong to the text, so only a `SpecialToken` or the end of the output may follow this node.
    """

    excludes: tuple[str, ...]
    terminator: str = ""
    lazy: bool = False  # whether the text ends at the first `terminator`
    matches: tuple["Node", ...] = ()  # regular nodes, all of which the text before `terminator` must match


Node = Chars | Concat | Alternatives | Repeat | Rule | JsonValue | SpecialToken | FreeText


def is_regular(node: Node) -> bool:
    """Returns whether the node can be written as a regular expression."""
    return node.regular if isinstance(node, (Concat, Alternatives, Repeat)) else isinstance(node, Chars)


def concat(items: list[Node]) -> Node:
    return items[0] if len(items) == 1 else Concat(items)


def choice(items: list[Node]) -> Node:
    return items[0] if len(items) == 1 else Alternatives(items)


def lexeme(node: Node, terminator: str = "") -> Node:
    """Returns a node that matches a regular node and `terminator` as one lexeme.

    A shorter lexeme that starts at the same place is lost for as long as this one can take the next character.
    """
    return FreeText((), terminator, matches=(node,))


def optional(node: Node) -> Node:
    return Repeat(node, 0, 1)


def separated(item: Node, separator: Node) -> Node:
    """Returns a node for one or more items."""
    return Concat([item, Repeat(Concat([separator, item]), 0, None)])


def rewrite(root: Node, replacement: Callable[[Node], Node | None]) -> Node:
    """Copies a grammar, with each node for which `replacement` returns another exchanged for that."""
    copies: dict[Node, Node] = {}
    unfinished: list[Rule] = []  # the copies that still have the original's body

    def copy(node: Node) -> Node:
        if node not in copies:
            if replaced := replacement(node):
                copies[node] = replaced
            elif isinstance(node, Concat | Alternatives):
                copies[node] = type(node)(list(map(copy, node.items)))
            elif isinstance(node, Repeat):
                copies[node] = Repeat(copy(node.item), node.min_count, node.max_count)
            elif isinstance(node, FreeText):
                copies[node] = replace(node, matches=tuple(map(copy, node.matches)))
            elif isinstance(node, Rule):
                copies[node] = rule = Rule(node.body)
                unfinished.append(rule)
        return copies.get(node, node)

    copied = copy(root)
    while unfinished:
        rule = unfinished.pop()
        rule.body = copy(rule.body)
    return copied


def literal(text: str) -> Node:
    return concat(list(map(_char, text)))


@lru_cache(maxsize=1024)
def _char(char: str) -> Node:
    return Chars(((ord(char), ord(char)),))


def chars(ranges: Iterable[tuple[int, int]], negated: bool = False) -> Chars:
    """Returns a character set with sorted, merged ranges. Surrogates are removed, since UTF-8 cannot encode them."""
    excluded = ranges if negated else complement(ranges)
    kept = complement([*excluded, _SURROGATES])
    if not kept:
        raise GrammarError("a character class matches nothing")
    spend(OBJECT_BYTES * len(kept))
    return Chars(kept)


def complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    gaps, start = [], 0
    for low, high in [*sorted(ranges), (sys.maxunicode + 1, sys.maxunicode + 1)]:
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return tuple(gaps)
