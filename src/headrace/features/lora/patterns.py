"""Matches the regexes of an adapter's config against module names, in bounded time.

The regex is parsed into a tree, and each node is tried at most once at each position of the name.

Parsing uses the private `re._parser` and `re._compiler`, because no public interface serves. `re` itself backtracks
while it holds the GIL, and has no time limit. RE2 rejects the lookarounds that PEFT configs use, such as
`(?!.*vision).*_proj`, and exposes no parse tree from which to split them out. The tests compare this module with
`re.fullmatch` on random regexes, so they catch a Python release that changes the private modules.
"""

import re
from collections.abc import Iterable
from itertools import groupby
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any, Final

MAX_CHARS: Final = 20_000
# The limit on the steps for matching one module name, where a step tries one node at one position. Real configs take a
# few thousand.
MAX_STEPS: Final = 200_000

# These nodes never backtrack, so `re` itself can match a run of them.
_PLAIN: Final = frozenset(("LITERAL", "NOT_LITERAL", "ANY", "IN", "AT", "FAILURE"))
_REFUSED: Final = {
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive quantifier",
}


class Pattern:
    def __init__(self, source: str) -> None:
        """Raises `re.error` if the regex is invalid, too long or unsupported."""
        if len(source) > MAX_CHARS:
            raise re.error(f"it has {len(source):,} characters, and the limit is {MAX_CHARS:,}")
        parsed = _parser.parse(source)
        self._root = _sequence(parsed, parsed.state.flags)

    def ends(self, name: str, starts: Iterable[int]) -> set[int]:
        """Returns every position at which a match from one of `starts` can end. Raises `re.error` past `MAX_STEPS`."""
        return _Subject(name).advance(self._root, starts)


class _Subject:
    """The text being matched, with the memoized results and the step count."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._known: dict[tuple[_Part, int], set[int]] = {}
        self._steps = 0

    def ends(self, part: "_Part", start: int) -> set[int]:
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise re.error(f"matching it takes more than {MAX_STEPS:,} steps")
        if (part, start) not in self._known:
            self._known[part, start] = part.ends(self, start)
        return self._known[part, start]

    def advance(self, part: "_Part", starts: Iterable[int]) -> set[int]:
        return set().union(*(self.ends(part, start) for start in starts))


class _Part:
    """A node of the parsed regex."""

    def ends(self, subject: _Subject, start: int) -> set[int]:
        """Returns every position at which a match of this node from `start` can end."""
        raise NotImplementedError


class _Plain(_Part):
    def __init__(self, items: list[Any], flags: int) -> None:
        state = _parser.State()
        state.flags = flags
        self._regex = _compiler.compile(_parser.SubPattern(state, items))

    def ends(self, subject: _Subject, start: int) -> set[int]:
        found = self._regex.match(subject.text, start)
        return {found.end()} if found else set()


class _Sequence(_Part):
    def __init__(self, parts: list[_Part]) -> None:
        self._parts = parts

    def ends(self, subject: _Subject, start: int) -> set[int]:
        reached = {start}
        for part in self._parts:
            if not (reached := subject.advance(part, reached)):
                break
        return reached


class _Alternation(_Part):
    def __init__(self, parts: list[_Part]) -> None:
        self._parts = parts

    def ends(self, subject: _Subject, start: int) -> set[int]:
        return set().union(*(subject.ends(part, start) for part in self._parts))


class _Repeat(_Part):
    def __init__(self, part: _Part, min_count: int, max_count: int) -> None:
        self._part, self._min_count, self._max_count = part, min_count, max_count

    def ends(self, subject: _Subject, start: int) -> set[int]:
        # A repetition that is not empty consumes a character, so running more rounds than this changes nothing.
        rounds = len(subject.text) + 1
        newest = {start}
        for _ in range(min(self._min_count, rounds)):
            newest = subject.advance(self._part, newest)
        reached = set(newest)
        for _ in range(self._max_count - self._min_count):
            if not (newest := subject.advance(self._part, newest) - reached):
                break
            reached |= newest
        return reached


class _Lookaround(_Part):
    def __init__(self, part: _Part, behind: bool, negated: bool) -> None:
        self._part, self._behind, self._negated = part, behind, negated

    def ends(self, subject: _Subject, start: int) -> set[int]:
        if self._behind:
            holds = start in subject.advance(self._part, range(start + 1))
        else:
            holds = bool(subject.ends(self._part, start))
        return {start} if holds != self._negated else set()


def _sequence(parsed: Any, flags: int) -> _Part:
    parts: list[_Part] = []
    for is_plain, group in groupby(parsed, lambda item: item[0].name in _PLAIN):
        items = list(group)
        parts += [_Plain(items, flags)] if is_plain else [_part(op.name, value, flags) for op, value in items]
    return parts[0] if len(parts) == 1 else _Sequence(parts)


def _part(op: str, value: Any, flags: int) -> _Part:
    match op:
        case "BRANCH":
            return _Alternation([_sequence(branch, flags) for branch in value[1]])
        case "SUBPATTERN":
            _, added, removed, body = value
            return _sequence(body, _compiler._combine_flags(flags, added, removed))
        case "MAX_REPEAT" | "MIN_REPEAT":
            min_count, max_count, body = value
            return _Repeat(_sequence(body, flags), min_count, max_count)
        case "ASSERT" | "ASSERT_NOT":
            direction, body = value
            return _Lookaround(_sequence(body, flags), direction < 0, op == "ASSERT_NOT")
    raise re.error(f"{_REFUSED.get(op, op)} is not supported")
