"""Chooses the parts of a grammar tree that llguidance may match as one lexeme.

llguidance has a lexer, which matches *lexemes* with regular expressions, and a parser, which matches sequences of
lexemes. A token mask is far cheaper to compute inside one long lexeme than when the parser runs at every character. But
the lexer is greedy and never backtracks: it does not end a lexeme while any lexeme can take the next byte. With the
lexemes `[0-9]+` and `[0-9]x` in a row, it would never accept `12x`.

So each subtree that can be written as a regular expression starts as one lexeme. If that lexeme could consume a byte
that might also begin a new lexeme, it is split into its children, and the check is repeated. A lexeme of one character
is never split, so the process ends.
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
    Prelexed,
    Repeat,
    Rule,
    SpecialToken,
    is_regular,
)

_BUDGET: Final = 400_000  # the NFA states that may be built or visited, which takes a few tenths of a second

# A set of bytes is an integer in which bit `b` stands for the byte `b`. UTF-8 uses only the bytes below 0xF5, and
# llguidance marks a special token with 0xFF.
_ANY_TEXT: Final = (1 << 0xF5) - 1
_JSON_START: Final = sum(1 << byte for byte in b'{["-0123456789tfn')
_SPECIAL_TOKEN: Final = 1 << 0xFF


def choose_lexemes(root: Node) -> Callable[[Node], bool]:
    """Returns a predicate that says whether a node is a lexeme. Do not ask it about a node inside a lexeme."""
    split: set[Node] = set()

    def is_lexeme(node: Node) -> bool:
        return is_regular(node) and node not in split

    if is_regular(root):
        return is_lexeme
    budget = _StepBudget()
    if not isinstance(root, Prelexed):
        with suppress(_TooCostlyError, RecursionError):
            while greedy := _Automaton(is_lexeme, budget).greedy_lexemes(root):
                split |= greedy
            return is_lexeme
    # Making each character its own lexeme is always correct, though slow to match where many characters are allowed.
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
    # The possible first bytes of the character that this state consumes. It is 0 if the state consumes nothing.
    consumes: int = 0
    lexeme: Node | None = None  # the lexeme that the character belongs to
    ends_lexeme: bool = False


class _Automaton:
    """A nondeterministic finite automaton (NFA) that accepts every text that the tree accepts, and possibly more.

    The automaton ignores repeat counts, and lets a rule return to any place that uses the rule. Accepting too much is
    safe: at worst, a lexeme is split that could have stayed whole.
    """

    def __init__(self, is_lexeme: Callable[[Node], bool], budget: _StepBudget) -> None:
        self._is_lexeme = is_lexeme
        self._budget = budget
        self._rules: dict[Rule, tuple[_NfaState, _NfaState]] = {}
        self._unbuilt: list[Rule] = []

    def greedy_lexemes(self, root: Node) -> set[Node]:
        """Returns the lexemes that could consume a byte which might also begin a new lexeme.

        The search visits every set of states that some text can lead to, as in the subset construction of a DFA.
        """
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
        """Builds the states that match `node` and then go on to `after`. Returns the first of them."""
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
        """Returns the states that can consume the next character, in two lists.

        The states in the first list continue the current lexeme, and those in the second begin a new one.
        """
        continuing: list[_NfaState] = []
        beginning: list[_NfaState] = []
        pending = [(state, False) for state in states]
        seen = set(pending)
        while pending:
            state, ended = pending.pop()
            if state.consumes:
                consumers = beginning if ended else continuing
                consumers.append(state)
                continue
            fresh = {(each, ended or state.ends_lexeme) for each in state.next} - seen
            seen |= fresh
            pending += fresh
        self._budget.spend(len(seen))
        return continuing, beginning

    def _successors(self, consumers: list[_NfaState]) -> set[frozenset[_NfaState]]:
        """Returns each distinct set of states that one more byte can lead to."""
        by_bytes: defaultdict[int, list[_NfaState]] = defaultdict(list)
        for state in consumers:
            by_bytes[state.consumes] += state.next
        # Split all bytes into classes, such that every state treats the bytes of one class alike.
        byte_classes = [_ANY_TEXT | _SPECIAL_TOKEN]
        for consumes in by_bytes:
            byte_classes = [part for group in byte_classes for part in (group & consumes, group & ~consumes) if part]
        self._budget.spend(len(byte_classes) * len(consumers) // 16)
        return {
            frozenset(each for consumes in by_bytes if consumes & group for each in by_bytes[consumes])
            for group in byte_classes
        }


def _first_bytes(node: Chars) -> int:
    """Returns the set of bytes with which the UTF-8 form of one of the node's characters may begin."""
    found = 0
    for low, high in node.ranges:
        first, last = chr(low).encode()[0], chr(high).encode()[0]
        found |= (2 << last) - (1 << first)  # This sets the bits from `first` to `last`.
    return found
