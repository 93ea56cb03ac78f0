"""Turns patterns with lookaround, word boundaries or negation into an ordinary regular expression.

The patterns become one nondeterministic automaton (NFA). A lookahead asks that two paths through the NFA both succeed,
or that one fails, so a state of the deterministic automaton (DFA) is a Boolean formula over NFA states, and not just a
set of them. The DFA is built on demand, minimized, and written as an expression by eliminating one state at a time.
Each of these steps can take exponential time, so all of them count against a budget.
"""

import math
from bisect import bisect_left
from collections import defaultdict, deque
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from typing import Final, Literal, NamedTuple, TypeAlias

from headrace.text.grammar.budget import TooCostlyError, spend_steps
from headrace.text.grammar.json_schema.patterns import (
    ANY_CHAR,
    ANY_TEXT,
    EMPTY,
    WORD,
    Anchor,
    Choice,
    Group,
    Lookaround,
    Pattern,
    Repeat,
    Sequence,
    walk,
    without,
)
from headrace.text.grammar.tree import Chars, Ranges

# Strings have no `\u` escapes, so they cannot hold most control characters.
UNWRITABLE: Final[Ranges] = ((0x00, 0x07), (0x0B, 0x0B), (0x0E, 0x1F), (0x7F, 0x7F))
ALPHABET: Final = without(ANY_CHAR.ranges, UNWRITABLE)

_MAX_STEPS: Final = 150_000  # for one automaton, which is a few tenths of a second
_MAX_EXPRESSION_SIZE: Final = 4000  # in character sets
_ASCII: Final[Ranges] = ((0, 127),)
_NEWLINE: Final[Ranges] = ((10, 10),)

# A symbol is a set of characters that all the patterns treat alike. Each symbol is one bit, so a set of symbols is an
# integer. The lowest bit stands for the edge of the string: what comes before its start, and after its end.
_EDGE: Final = 1


class Term(NamedTuple):
    """A condition on a string: that the pattern matches somewhere in it, or if `negated` that it does not."""

    pattern: Pattern
    negated: bool = False


@dataclass(eq=False, slots=True)
class _State:
    """An NFA state.

    "char" consumes one of `symbols`. "before" and "after" consume nothing, and require the previous or the next symbol
    to be among `symbols`. "look" requires a match from `body` at this position, and "not" requires that there is none.
    """

    kind: Literal["accept", "split", "char", "before", "after", "look", "not"]
    next: list["_State"] = field(default_factory=list)
    symbols: int = 0
    body: "_State | None" = None


# A formula holds if, in one of its sets, every state leads to a match and no nested formula holds.
_Formula: TypeAlias = "frozenset[frozenset[_State | _Formula]]"
_FALSE: Final[_Formula] = frozenset()
_TRUE: Final[_Formula] = frozenset([frozenset()])
_DfaState: TypeAlias = "tuple[_Formula, int]"  # with the previous symbol
_Sized: TypeAlias = tuple[Pattern, int]


class Automaton:
    """Accepts the strings over `ALPHABET` that satisfy every term.

    Its methods raise `TooCostlyError` if the budget runs out, or a pattern has a part that an automaton cannot express.
    """

    def __init__(self, terms: list[Term]) -> None:
        self._steps = 0
        parts = [part for term in terms for part in walk(term.pattern)]
        self._spend(len(parts))
        sets = [part.ranges for part in parts if isinstance(part, Chars)]
        self._symbols_of, self._ranges_of = self._partition([WORD, _ASCII, _NEWLINE, ANY_CHAR.ranges, *sets])
        self._tested_before: set[int] = set()
        self._moves: dict[tuple[_State, int, int], _Formula] = {}
        self._accept = state = _State("accept")
        for pattern, negated in terms:
            state = self._build(Lookaround(Sequence([ANY_TEXT, pattern]), False, negated), state, negated=False)
        self._start: _DfaState = frozenset([frozenset([state])]), _EDGE
        # Symbols that no "before" state tells apart are remembered as the same previous symbol.
        alike: dict[tuple[bool, ...], int] = {}
        self._remembered = {
            symbol: alike.setdefault(tuple(bool(symbol & each) for each in self._tested_before), symbol)
            for symbol in self._ranges_of
        }

    def is_empty(self, min_length: int = 0, max_length: int | None = None) -> bool:
        """Returns whether no string with a length in this range is accepted."""
        pending, seen = deque([(self._start, 0)]), {(self._start, 0)}
        accepts, successors = cache(self._accepts), cache(self._successors)  # A state can recur at every length.
        while pending:
            state, length = pending.popleft()
            self._spend(1)
            if length >= min_length and accepts(state):
                return False
            if length == max_length:
                continue
            for target in successors(state):
                if (key := (target, min(length + 1, min_length))) not in seen:
                    seen.add(key)
                    pending.append((target, length + 1))
        return True

    def expression(self) -> Pattern | None:
        """Returns an expression that matches exactly the accepted strings, as a whole. None if there are none."""
        numbers, states = {self._start: 0}, [self._start]
        edges: list[dict[int, int]] = []
        for state in states:
            edges.append({})
            for target, symbols in self._successors(state).items():
                if numbers.setdefault(target, len(states)) == len(states):
                    states.append(target)
                edges[-1][numbers[target]] = symbols
        accepting = [self._accepts(state) for state in states]
        blocks = self._equivalence_classes(edges, accepting)
        start, end = -1, -2
        graph: dict[int, dict[int, _Sized]] = {start: {blocks[0]: (EMPTY, 0)}}
        for number, block in enumerate(blocks):
            if block not in graph:
                graph[block] = {
                    target: (self._chars(symbols), 1) for target, symbols in _by_block(edges[number], blocks).items()
                }
                if accepting[number]:
                    graph[block][end] = EMPTY, 0
        self._eliminate(graph, sorted(set(blocks)))
        return graph[start][end][0] if end in graph[start] else None

    def _spend(self, steps: int) -> None:
        self._steps += steps
        spend_steps(steps)
        if self._steps > _MAX_STEPS:
            raise TooCostlyError

    def _partition(self, sets: list[Ranges]) -> tuple[dict[Ranges, int], dict[int, list[tuple[int, int]]]]:
        """Returns the symbols of each character set, and the characters of each symbol."""
        sets = list(dict.fromkeys([ALPHABET, *sets]))
        bounds = sorted({bound for ranges in sets for low, high in ranges for bound in (low, high + 1)})
        owners: list[list[int]] = [[] for _ in bounds]  # the sets that hold the characters from each bound to the next
        for number, ranges in enumerate(sets):
            for low, high in ranges:
                span = range(bisect_left(bounds, low), bisect_left(bounds, high + 1))
                self._spend(1 + len(span) // 8)
                for index in span:
                    owners[index].append(number)
        groups: defaultdict[tuple[int, ...], list[tuple[int, int]]] = defaultdict(list)
        for index, numbers in enumerate(owners):
            if numbers[:1] == [0]:
                groups[tuple(numbers)].append((bounds[index], bounds[index + 1] - 1))
        symbols = [0] * len(sets)
        for bit, group in enumerate(groups, 1):
            for number in group:
                symbols[number] |= 1 << bit
        return dict(zip(sets, symbols, strict=True)), {1 << bit: each for bit, each in enumerate(groups.values(), 1)}

    def _chars(self, symbols: int) -> Chars:
        return Chars(without((each for bit, ranges in self._ranges_of.items() if bit & symbols for each in ranges), ()))

    def _build(self, pattern: Pattern, after: _State, negated: bool) -> _State:
        """Returns the state that matches `pattern` and goes on to `after`. `negated` says that a match is unwanted."""
        self._spend(1)
        match pattern:
            case Chars():
                return _State("char", [after], self._symbols_of[pattern.ranges])
            case Sequence():
                for item in reversed(pattern.items):
                    after = self._build(item, after, negated)
                return after
            case Choice():
                return _State("split", [self._build(item, after, negated) for item in pattern.items])
            case Group():
                return self._build(pattern.body, after, negated)
            case Repeat():
                state = _State("split", [after])
                if pattern.max_count is None:
                    state.next.append(self._build(pattern.body, state, negated))
                for _ in range(pattern.min_count, pattern.max_count or 0):
                    state = _State("split", [after, self._build(pattern.body, state, negated)])
                for _ in range(pattern.min_count):
                    state = self._build(pattern.body, state, negated)
                return state
            case Lookaround(behind=False):
                body = self._build(pattern.body, self._accept, negated != pattern.negated)
                return _State("not" if pattern.negated else "look", [after], body=body)
            case Lookaround(body=Sequence(items=[Chars(ranges=ranges)])):
                return self._before(~self._symbols_of[ranges] if pattern.negated else self._symbols_of[ranges], after)
            case Anchor():
                return self._anchor(pattern.text, after, negated)
        raise TooCostlyError  # a named class, a backreference or a longer lookbehind

    def _anchor(self, text: str, after: _State, negated: bool) -> _State:
        if text not in (r"\b", r"\B"):
            symbols = _EDGE | (self._symbols_of[_NEWLINE] if "m" in text else 0)
            return self._before(symbols, after) if "^" in text else _State("after", [after], symbols)
        # Pydantic counts `é` as a word character, and ECMA-262 does not. A match that is wanted must suit both.
        word = self._symbols_of[WORD]
        other = ~word if negated else (self._symbols_of[_ASCII] | _EDGE) & ~word
        pairs = ((word, other), (other, word)) if text == r"\b" else ((word, word), (other, other))
        return _State("split", [self._before(left, _State("after", [after], right)) for left, right in pairs])

    def _before(self, symbols: int, after: _State) -> _State:
        self._tested_before.add(symbols)
        return _State("before", [after], symbols)

    def _accepts(self, state: _DfaState) -> bool:
        return self._step(*state, _EDGE) == _TRUE

    def _successors(self, state: _DfaState) -> dict[_DfaState, int]:
        """Returns the states that one more character can lead to, each with the symbols that lead to it."""
        targets: defaultdict[_DfaState, int] = defaultdict(int)
        for symbol, remembered in self._remembered.items():
            if formula := self._step(*state, symbol):
                targets[formula, remembered] |= symbol
        return targets

    def _step(self, formula: _Formula, previous: int, symbol: int) -> _Formula:
        """Returns the condition on the rest of the string, once `symbol` has been read."""
        self._spend(1)
        branches = []
        for conditions in formula:
            parts = []
            for each in conditions:
                if not isinstance(each, _State):
                    moved = _not(self._step(each, previous, symbol))
                elif (key := (each, previous, symbol)) in self._moves:
                    moved = self._moves[key]
                else:
                    moved = self._moves[key] = self._move(each, previous, symbol, frozenset())
                parts.append(moved)
            branches.append(self._and(parts))
        return _or(branches)

    def _move(self, start: _State, previous: int, symbol: int, passed: frozenset[_State]) -> _Formula:
        """Like `_step`, for one NFA state. `passed` has the lookaheads on the way here, which a loop may return to."""
        branches: list[_Formula] = []
        pending, seen = [start], set(passed)
        while pending:
            if (state := pending.pop()) in seen:
                continue
            seen.add(state)
            if state.kind == "accept":
                branches.append(_TRUE)
            elif state.kind == "char":
                if symbol & state.symbols:
                    branches.append(frozenset([frozenset(state.next)]))
            elif state.body:
                ahead = self._move(state.body, previous, symbol, frozenset())
                rest = self._move(state.next[0], previous, symbol, passed | {state})
                branches.append(self._and([ahead if state.kind == "look" else _not(ahead), rest]))
            elif state.kind == "split" or state.symbols & (previous if state.kind == "before" else symbol):
                pending += state.next
        self._spend(1 + len(seen) // 4)
        return _or(branches)

    def _and(self, formulas: list[_Formula]) -> _Formula:
        # The cost must not depend on the order of a set, or a schema could get another grammar in another process.
        self._spend(len(formulas) * math.prod(map(len, formulas)))
        return _or([frozenset(frozenset().union(*chosen) for chosen in product(*formulas))])

    def _equivalence_classes(self, edges: list[dict[int, int]], accepting: list[bool]) -> list[int]:
        """Returns a block number for each DFA state. States in one block accept the same strings (Moore's method)."""
        blocks = [int(each) for each in accepting]
        while True:
            self._spend(len(edges))
            numbers: dict[object, int] = {}
            refined = [
                numbers.setdefault((block, frozenset(_by_block(targets, blocks).items())), len(numbers))
                for block, targets in zip(blocks, edges, strict=True)
            ]
            if len(numbers) == len(set(blocks)):
                return refined
            blocks = refined

    def _eliminate(self, graph: dict[int, dict[int, _Sized]], states: list[int]) -> None:
        """Removes `states` from the graph, and labels the remaining edges with the paths that led through them."""
        sources: defaultdict[int, dict[int, None]] = defaultdict(dict)
        for source, targets in graph.items():
            for target in targets:
                sources[target][source] = None

        def growth(state: int) -> int:
            size_in = sum(graph[source][state][1] for source in sources[state])
            size_out = sum(size for _, size in graph[state].values())
            return size_in * (len(graph[state]) - 1) + size_out * (len(sources[state]) - 1)

        while states:
            self._spend(len(states))
            states.remove(state := min(states, key=growth))
            exits = graph.pop(state)
            loop, loop_size = exits.pop(state, (EMPTY, 0))
            loop = loop if loop is EMPTY else Repeat(loop, 0, None)
            sources[state].pop(state, None)
            for target in exits:
                del sources[target][state]
            for source in sources.pop(state):
                entry, entry_size = graph[source].pop(state)
                self._spend(len(exits))
                for target, (leave, leave_size) in exits.items():
                    path: Pattern = Sequence(_parts(entry) + _parts(loop) + _parts(leave))
                    size = entry_size + loop_size + leave_size
                    if known := graph[source].get(target):
                        others = known[0].items if isinstance(known[0], Choice) else [known[0]]
                        path, size = Choice([*others, path]), size + known[1]
                    if size > _MAX_EXPRESSION_SIZE:
                        raise TooCostlyError
                    graph[source][target], sources[target][source] = (path, size), None


def _parts(pattern: Pattern) -> list[Pattern]:
    return pattern.items if isinstance(pattern, Sequence) else [pattern]


def _by_block(targets: dict[int, int], blocks: list[int]) -> dict[int, int]:
    merged: defaultdict[int, int] = defaultdict(int)
    for target, symbols in targets.items():
        merged[blocks[target]] |= symbols
    return merged


def _or(formulas: list[_Formula]) -> _Formula:
    union = _FALSE.union(*formulas)
    return _TRUE if frozenset() in union else union


def _not(formula: _Formula) -> _Formula:
    if formula == _TRUE:
        return _FALSE
    return frozenset([frozenset([formula])]) if formula else _TRUE
