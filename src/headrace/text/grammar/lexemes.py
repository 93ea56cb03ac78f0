"""Chooses the parts of a tree that llguidance may match as one lexeme.

A mask inside a long lexeme is far cheaper than one that calls the parser at every character. But the lexer is greedy
and never goes back: while any lexeme can take the next byte, none ends. With the lexemes `[0-9]+` and `[0-9]x` in a
row, it would never accept `12x`. So each regular subtree starts as one lexeme, and is split wherever it could take a
byte that might also begin a new lexeme. Lexemes of one character never do that, so splitting ends.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Final

from headrace.text.grammar.tree import (
    Alternatives,
    Chars,
    FreeText,
    Json,
    Node,
    Repeat,
    Rule,
    Series,
    Token,
    is_regular,
)

_BUDGET: Final = 400_000  # states built or visited: a few tenths of a second

# Sets of bytes, one bit each.
_ANY_TEXT: Final = (1 << 0xF5) - 1
_JSON_START: Final = sum(1 << byte for byte in b'{["-0123456789tfn')
_SPECIAL_TOKEN: Final = 1 << 0xFF


def choose_lexemes(root: Node) -> Callable[[Node], bool]:
    """Return a test for nodes that are not inside a lexeme already."""
    split: set[Node] = set()

    def is_lexeme(node: Node) -> bool:
        return is_regular(node) and node not in split

    if is_regular(root):
        return is_lexeme
    budget = _Budget()
    with suppress(_TooCostlyError, RecursionError):
        while greedy := _Automaton(is_lexeme, budget).greedy_lexemes(root):
            split |= greedy
        return is_lexeme
    return lambda node: isinstance(node, Chars)


class _TooCostlyError(Exception):
    pass


class _Budget:
    def __init__(self) -> None:
        self._left = _BUDGET

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise _TooCostlyError


@dataclass(eq=False, slots=True)
class _State:
    next: list["_State"] = field(default_factory=list)
    takes: int = 0  # the first bytes of the character that it takes, if it takes one
    lexeme: Node | None = None
    ends_lexeme: bool = False


class _Automaton:
    """Accepts more than the tree does: it counts no repetitions, and a rule returns to any of its callers."""

    def __init__(self, is_lexeme: Callable[[Node], bool], budget: _Budget) -> None:
        self._is_lexeme = is_lexeme
        self._budget = budget
        self._rules: dict[Rule, tuple[_State, _State]] = {}
        self._unbuilt: list[Rule] = []

    def greedy_lexemes(self, root: Node) -> set[Node]:
        start = _State([self._build(root, _State(), None)], ends_lexeme=True)
        while self._unbuilt:
            entry, leave = self._rules[rule := self._unbuilt.pop()]
            entry.next.append(self._build(rule.body, leave, None))
        greedy: set[Node] = set()
        pending = [frozenset([start])]
        seen = set(pending)
        while pending:
            going_on, beginning = self._takers(pending.pop())
            first_bytes = 0
            for state in beginning:
                first_bytes |= state.takes
            greedy.update(state.lexeme for state in going_on if state.lexeme and state.takes & first_bytes)
            fresh = self._successors(going_on + beginning) - seen
            seen |= fresh
            pending += fresh
        return greedy

    def _build(self, node: Node, after: _State, lexeme: Node | None) -> _State:
        self._budget.spend(1)
        if lexeme is None and self._is_lexeme(node):
            lexeme, after = node, _State([after], ends_lexeme=True)
        match node:
            case Chars():
                return _State([after], _first_bytes(node), lexeme)
            case Series():
                for item in reversed(node.items):
                    after = self._build(item, after, lexeme)
                return after
            case Alternatives():
                return _State([self._build(item, after, lexeme) for item in node.items])
            case Repeat():
                again = _State([after])
                body = self._build(node.item, again, lexeme)
                if node.most is None or node.most > 1:
                    again.next.append(body)
                return body if node.least else _State([body, after])
            case Rule():
                return self._call(node, after)
            case Json() | Token() | FreeText():
                takes = {Json: _JSON_START, Token: _SPECIAL_TOKEN, FreeText: _ANY_TEXT}[type(node)]
                return _State([_State([after], ends_lexeme=True)], takes)

    def _call(self, rule: Rule, after: _State) -> _State:
        if rule not in self._rules:
            self._rules[rule] = _State(), _State()
            self._unbuilt.append(rule)
        entry, leave = self._rules[rule]
        leave.next.append(after)
        return entry

    def _takers(self, states: frozenset[_State]) -> tuple[list[_State], list[_State]]:
        """Those that may take the next character: inside the current lexeme, and at the start of a new one."""
        takers: tuple[list[_State], list[_State]] = [], []
        pending = [(state, False) for state in states]
        seen = set(pending)
        while pending:
            state, ended = pending.pop()
            if state.takes:
                takers[ended].append(state)
                continue
            fresh = {(each, ended or state.ends_lexeme) for each in state.next} - seen
            seen |= fresh
            pending += fresh
        self._budget.spend(len(seen))
        return takers

    def _successors(self, takers: list[_State]) -> set[frozenset[_State]]:
        by_bytes: defaultdict[int, list[_State]] = defaultdict(list)
        for state in takers:
            by_bytes[state.takes] += state.next
        alike = [_ANY_TEXT | _SPECIAL_TOKEN]  # groups of bytes that no taker tells apart
        for takes in by_bytes:
            alike = [part for group in alike for part in (group & takes, group & ~takes) if part]
        self._budget.spend(len(alike) * len(takers) // 16)
        return {frozenset(each for takes in by_bytes if takes & group for each in by_bytes[takes]) for group in alike}


def _first_bytes(node: Chars) -> int:
    found = 0
    for low, high in node.ranges:
        found |= (2 << chr(high).encode()[0]) - (1 << chr(low).encode()[0])
    return found
