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
    Concat,
    FreeText,
    JsonValue,
    Node,
    Repeat,
    Rule,
    SpecialToken,
    is_regular,
)

_BUDGET: Final = 400_000  # states built or visited: a few tenths of a second

# Sets of bytes, one bit each.
_ANY_TEXT: Final = (1 << 0xF5) - 1
_JSON_START: Final = sum(1 << byte for byte in b'{["-0123456789tfn')
_SPECIAL_TOKEN: Final = 1 << 0xFF


def choose_lexemes(root: Node) -> Callable[[Node], bool]:
    """Returns a predicate that says whether a node is a lexeme. It is valid for nodes outside any other lexeme."""
    split: set[Node] = set()

    def is_lexeme(node: Node) -> bool:
        return is_regular(node) and node not in split

    if is_regular(root):
        return is_lexeme
    budget = _StepBudget()
    with suppress(_TooCostlyError, RecursionError):
        while greedy := _Automaton(is_lexeme, budget).greedy_lexemes(root):
            split |= greedy
        return is_lexeme
    return lambda node: isinstance(node, Chars)


class _TooCostlyError(Exception):
    pass


class _StepBudget:
    def __init__(self) -> None:
        self._left = _BUDGET

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise _TooCostlyError


@dataclass(eq=False, slots=True)
class _NfaState:
    next: list["_NfaState"] = field(default_factory=list)
    consumes: int = 0  # the possible first bytes of the character that it consumes, if any
    lexeme: Node | None = None
    ends_lexeme: bool = False


class _Automaton:
    """An NFA that over-approximates the tree: it ignores repeat counts, and a rule may return to any caller."""

    def __init__(self, is_lexeme: Callable[[Node], bool], budget: _StepBudget) -> None:
        self._is_lexeme = is_lexeme
        self._budget = budget
        self._rules: dict[Rule, tuple[_NfaState, _NfaState]] = {}
        self._unbuilt: list[Rule] = []

    def greedy_lexemes(self, root: Node) -> set[Node]:
        """Returns the lexemes that could consume a byte which might also begin a new lexeme."""
        start = _NfaState([self._build(root, _NfaState(), None)], ends_lexeme=True)
        while self._unbuilt:
            entry, leave = self._rules[rule := self._unbuilt.pop()]
            entry.next.append(self._build(rule.body, leave, None))
        greedy: set[Node] = set()
        pending = [frozenset([start])]
        seen = set(pending)
        while pending:
            continuing, beginning = self._consumers(pending.pop())
            first_bytes = 0
            for state in beginning:
                first_bytes |= state.consumes
            greedy.update(state.lexeme for state in continuing if state.lexeme and state.consumes & first_bytes)
            fresh = self._successors(continuing + beginning) - seen
            seen |= fresh
            pending += fresh
        return greedy

    def _build(self, node: Node, after: _NfaState, lexeme: Node | None) -> _NfaState:
        self._budget.spend(1)
        if lexeme is None and self._is_lexeme(node):
            lexeme, after = node, _NfaState([after], ends_lexeme=True)
        match node:
            case Chars():
                return _NfaState([after], _first_bytes(node), lexeme)
            case Concat():
                for item in reversed(node.items):
                    after = self._build(item, after, lexeme)
                return after
            case Alternatives():
                return _NfaState([self._build(item, after, lexeme) for item in node.items])
            case Repeat():
                again = _NfaState([after])
                body = self._build(node.item, again, lexeme)
                if node.max_count is None or node.max_count > 1:
                    again.next.append(body)
                return body if node.min_count else _NfaState([body, after])
            case Rule():
                return self._call(node, after)
            case JsonValue() | SpecialToken() | FreeText():
                consumes = {JsonValue: _JSON_START, SpecialToken: _SPECIAL_TOKEN, FreeText: _ANY_TEXT}[type(node)]
                return _NfaState([_NfaState([after], ends_lexeme=True)], consumes)

    def _call(self, rule: Rule, after: _NfaState) -> _NfaState:
        if rule not in self._rules:
            self._rules[rule] = _NfaState(), _NfaState()
            self._unbuilt.append(rule)
        entry, leave = self._rules[rule]
        leave.next.append(after)
        return entry

    def _consumers(self, states: frozenset[_NfaState]) -> tuple[list[_NfaState], list[_NfaState]]:
        """Returns the states that can consume the next character: those inside the lexeme, and those starting a new
        one.
        """
        consumers: tuple[list[_NfaState], list[_NfaState]] = [], []
        pending = [(state, False) for state in states]
        seen = set(pending)
        while pending:
            state, ended = pending.pop()
            if state.consumes:
                consumers[ended].append(state)
                continue
            fresh = {(each, ended or state.ends_lexeme) for each in state.next} - seen
            seen |= fresh
            pending += fresh
        self._budget.spend(len(seen))
        return consumers

    def _successors(self, consumers: list[_NfaState]) -> set[frozenset[_NfaState]]:
        by_bytes: defaultdict[int, list[_NfaState]] = defaultdict(list)
        for state in consumers:
            by_bytes[state.consumes] += state.next
        byte_classes = [_ANY_TEXT | _SPECIAL_TOKEN]  # classes of bytes that no state distinguishes
        for consumes in by_bytes:
            byte_classes = [part for group in byte_classes for part in (group & consumes, group & ~consumes) if part]
        self._budget.spend(len(byte_classes) * len(consumers) // 16)
        return {
            frozenset(each for consumes in by_bytes if consumes & group for each in by_bytes[consumes])
            for group in byte_classes
        }


def _first_bytes(node: Chars) -> int:
    found = 0
    for low, high in node.ranges:
        found |= (2 << chr(high).encode()[0]) - (1 << chr(low).encode()[0])
    return found
