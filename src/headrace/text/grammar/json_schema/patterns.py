"""Parses the regular expressions of JSON Schema, and writes them in the syntax of Rust's regex engines.

A schema's patterns follow ECMA-262, so `\\d` and `\\w` are ASCII and a pattern may match anywhere in the string.
Pydantic passes its users' patterns on unchanged, so the usual extensions of Python and Rust are read too.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Final

from headrace.text.grammar.budget import OBJECT_BYTES, spend
from headrace.text.grammar.limits import GrammarError
from headrace.text.grammar.regex import with_other_cases
from headrace.text.grammar.tree import Chars, Ranges, complement


@dataclass(eq=False, slots=True)
class NamedClass:
    """A character class that uses a name, such as `\\p{L}`. Only the regex engines know its members."""

    text: str


@dataclass(eq=False, slots=True)
class Sequence:
    items: list["Pattern"]


@dataclass(eq=False, slots=True)
class Choice:
    items: list["Pattern"]


@dataclass(eq=False, slots=True)
class Repeat:
    body: "Pattern"
    min_count: int
    max_count: int | None


@dataclass(eq=False, slots=True)
class Group:
    """A capturing group."""

    body: "Pattern"


@dataclass(eq=False, slots=True)
class Lookaround:
    body: "Pattern"
    behind: bool
    negated: bool


@dataclass(frozen=True, slots=True)
class Anchor:
    text: str  # `^`, `$`, `\b`, `\B`, `(?m:^)` or `(?m:$)`


@dataclass(frozen=True, slots=True)
class Backreference:
    group: int


Pattern = Chars | NamedClass | Sequence | Choice | Repeat | Group | Lookaround | Anchor | Backreference

START: Final = Anchor("^")
END: Final = Anchor("$")
EMPTY: Final = Sequence([])
SURROGATES: Final = (0xD800, 0xDFFF)
ANY_CHAR: Final = Chars(complement([SURROGATES]))
ANY_TEXT: Final = Repeat(ANY_CHAR, 0, None)
WORD: Final[Ranges] = ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A))

_SPACES: Final = "\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"
_CATEGORIES: Final[dict[str, Ranges]] = {
    "d": ((0x30, 0x39),),
    "w": WORD,
    "s": ((0x2000, 0x200A), *((ord(char), ord(char)) for char in _SPACES)),
}
_LINE_BREAKS: Final = ((0x0A, 0x0A), (0x0D, 0x0D), (0x2028, 0x2029))
_CONTROLS: Final = {"0": 0, "a": 7, "b": 8, "t": 9, "n": 10, "v": 11, "f": 12, "r": 13}
_ESCAPED_ANCHORS: Final = {"A": START, "z": END, "Z": END, "b": Anchor(r"\b"), "B": Anchor(r"\B")}
_COUNTS: Final = {"*": (0, None), "+": (1, None), "?": (0, 1)}

_QUANTIFIER: Final = re.compile(r"(?:([*+?])|\{([0-9]{1,9})\}|\{([0-9]{0,9}),([0-9]{0,9})\})\??")
_IGNORED: Final = re.compile(r"(?:\s|#[^\n]*)*+")  # what the `x` flag skips
_FLAGS: Final = re.compile(r"\?([aimsuxU]*+)(?:-([imsuxU]++))?([:)])")
_LOOKAROUND: Final = re.compile(r"\?(<?)([=!])")
_GROUP_NAME: Final = re.compile(r"\?P?<([\w.\[\]]++)>")
_BACKREFERENCE: Final = re.compile(r"\\([1-9][0-9]?)|\\k<(\w++)>|\(\?P=(\w++)\)")
_CLASS_NAME: Final = re.compile(r"\\[pP](?:\{[\w =:-]{1,80}\}|[A-Z])")
_POSIX_NAME: Final = re.compile(r"\[:\^?[a-z]{1,8}:\]")
_SURROGATE_PAIR: Final = re.compile(r"\\u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})", re.IGNORECASE)
_CODE_POINT: Final = re.compile(r"\\(?:[xuU]\{(H{1,6})\}|x(H{2})|u(H{4})|U(H{8}))".replace("H", "[0-9a-fA-F]"))
_CONTROL_LETTER: Final = re.compile(r"\\c([a-zA-Z])")
# A `]` at the start of a class is a member in Python and Rust, and ends the class in ECMA-262. It is taken for a member
# if another `]` would otherwise be left over.
_BRACKET_AS_MEMBER: Final = re.compile(r"\](?=(?:\\.|[^\[\]\\])*+\])")


def parse_pattern(text: str) -> Pattern:
    spend(len(text))
    return _Parser(text).parse()


def literal(text: str) -> Pattern:
    return Sequence([Chars(((code, code),)) for code in map(ord, text)])


def whole(pattern: Pattern) -> Pattern:
    """Returns a pattern that must match the whole string."""
    return Sequence([START, pattern, END])


def without(ranges: Iterable[tuple[int, int]], removed: Iterable[tuple[int, int]]) -> Ranges:
    return complement([*complement(ranges), *removed])


def walk(pattern: Pattern) -> Iterator[Pattern]:
    pending = [pattern]
    while pending:
        yield (each := pending.pop())
        if isinstance(each, Sequence | Choice):
            pending += each.items
        elif isinstance(each, Repeat | Group | Lookaround):
            pending.append(each.body)


def write_pattern(pattern: Pattern) -> str:
    match pattern:
        case Chars(ranges=[(low, high)]) if low == high:
            return _escape(low)
        case Chars():
            return f"[{write_members(pattern.ranges)}]" if pattern.ranges else r"[^\x00-\x{10ffff}]"
        case NamedClass() | Anchor():
            return pattern.text
        case Sequence():
            return "".join(map(write_pattern, pattern.items))
        case Choice():
            return f"(?:{'|'.join(map(write_pattern, pattern.items))})"
        case Repeat():
            max_count = "" if pattern.max_count is None else pattern.max_count
            return f"(?:{write_pattern(pattern.body)}){{{pattern.min_count},{max_count}}}"
        case Group():
            return f"({write_pattern(pattern.body)})"
        case Lookaround():
            return f"(?{'<' * pattern.behind}{'!' if pattern.negated else '='}{write_pattern(pattern.body)})"
        case Backreference():
            return f"(?:\\{pattern.group})"


def write_members(ranges: Ranges) -> str:
    spend(16 * len(ranges))
    return "".join(_escape(low) if low == high else f"{_escape(low)}-{_escape(high)}" for low, high in ranges)


def _escape(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\x{{{code:x}}}"


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._at = 0
        self._flags: set[str] = set()
        self._num_groups = 0
        self._group_numbers: dict[str, int] = {}

    def parse(self) -> Pattern:
        pattern = self._choice()
        if self._at < len(self._text):
            raise self._error("an unmatched `)`")
        return pattern

    def _choice(self) -> Pattern:
        branches = [self._sequence()]
        while self._skip("|"):
            branches.append(self._sequence())
        return branches[0] if len(branches) == 1 else Choice(branches)

    def _sequence(self) -> Pattern:
        items: list[Pattern] = []
        while True:
            spend(OBJECT_BYTES)
            if "x" in self._flags:
                self._take(_IGNORED)
            if self._text[self._at : self._at + 1] in ("", "|", ")"):
                return Sequence(items)
            if quantifier := self._take(_QUANTIFIER):
                if not items:
                    raise self._error("nothing to repeat")
                items[-1] = self._repeat(items[-1], *quantifier.groups())
            elif (item := self._item()) is not EMPTY:
                items.append(item)

    def _repeat(self, body: Pattern, symbol: str | None, count: str | None, low: str, high: str) -> Pattern:
        if symbol:
            return Repeat(body, *_COUNTS[symbol])
        if count:
            return Repeat(body, int(count), int(count))
        if high and int(high) < int(low or 0):
            raise self._error("a repetition with its bounds the wrong way round")
        return Repeat(body, int(low or 0), int(high) if high else None)

    def _item(self) -> Pattern:
        if reference := self._take(_BACKREFERENCE):
            group = int(reference[1] or self._group_numbers.get(reference[2] or reference[3], 0))
            if not 0 < group <= self._num_groups:
                raise self._error("a reference to an unknown group")
            return Backreference(group)
        if self._skip("("):
            return self._group()
        if self._skip("["):
            return self._class()
        if self._skip("."):
            return self._chars(() if "s" in self._flags else _LINE_BREAKS, [], negated=True)
        for anchor in (START, END):
            if self._skip(anchor.text):
                return Anchor(f"(?m:{anchor.text})") if "m" in self._flags else anchor
        if self._text[self._at] == "\\" and (escaped := _ESCAPED_ANCHORS.get(self._text[self._at + 1 : self._at + 2])):
            self._at += 2
            return escaped
        if name := self._take(_CLASS_NAME):
            return self._chars((), [name[0]], negated=False)
        return self._chars(self._member(), [], negated=False)

    def _group(self) -> Pattern:
        outer_flags = self._flags
        pattern: Pattern
        if flags := self._take(_FLAGS):
            self._flags = (self._flags | set(flags[1])) - set(flags[2] or "")
            if flags[3] == ")":  # The flags hold until the enclosing group ends.
                return EMPTY
            pattern = self._choice()
        elif look := self._take(_LOOKAROUND):
            pattern = Lookaround(self._choice(), behind=bool(look[1]), negated=look[2] == "!")
        else:
            self._num_groups += 1
            if name := self._take(_GROUP_NAME):
                self._group_numbers[name[1]] = self._num_groups
            elif self._skip("?"):
                raise self._error("an unsupported kind of group")
            pattern = Group(self._choice())
        if not self._skip(")"):
            raise self._error("an unclosed group")
        self._flags = outer_flags
        return pattern

    def _class(self) -> Pattern:
        negated = self._skip("^")
        ranges = [(ord("]"), ord("]"))] if self._take(_BRACKET_AS_MEMBER) else []
        names: list[str] = []
        while not self._skip("]"):
            spend(OBJECT_BYTES // 2)
            if name := self._take(_CLASS_NAME) or self._take(_POSIX_NAME):
                names.append(name[0])
                continue
            first = self._member()
            if not _is_one_char(first) or self._text.startswith("-]", self._at) or not self._skip("-"):
                ranges += first
            elif not _is_one_char(last := self._member()):
                ranges += (*first, (ord("-"), ord("-")), *last)
            elif last < first:
                raise self._error("a range with its ends the wrong way round")
            else:
                ranges.append((first[0][0], last[0][0]))
        return self._chars(tuple(ranges), names, negated)

    def _member(self) -> Ranges:
        """Reads one character, or one category such as `\\d`."""
        if pair := self._take(_SURROGATE_PAIR):
            code = ord(bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be"))
        elif digits := self._take(_CODE_POINT):
            if (code := int("".join(digits.groups("")), 16)) > sys.maxunicode:
                raise self._error("a code point beyond Unicode")
        elif letter := self._take(_CONTROL_LETTER):
            code = ord(letter[1]) % 32
        else:
            is_escaped = self._skip("\\")
            if not (char := self._text[self._at : self._at + 1]):
                raise self._error("an unfinished escape or character class")
            self._at += 1
            code = ord(char)
            if is_escaped and char.isascii() and char.isalnum():
                if category := _CATEGORIES.get(char.lower()):
                    return category if char.islower() else complement(category)
                if char not in _CONTROLS:
                    raise self._error(f"the unknown escape \\{char}")
                code = _CONTROLS[char]
        return ((code, code),)

    def _chars(self, ranges: Ranges, names: list[str], negated: bool) -> Pattern:
        if "i" in self._flags:
            spend(4096 + sum(min(high - low, 0xFFFF) for low, high in ranges))  # `re` visits each of these characters.
            # With re.ASCII, the Kelvin sign does not count as a `k`, as it does not in ECMA-262.
            is_ascii = all(high < 128 or high == sys.maxunicode for _, high in ranges)
            ranges = with_other_cases(ranges, re.IGNORECASE | (re.ASCII if is_ascii else 0))
        if names:
            text = f"[{'^' * negated}{write_members(without(ranges, [SURROGATES]))}{''.join(names)}]"
            return NamedClass(f"(?i:{text})" if "i" in self._flags else text)
        return Chars(without(complement(ranges) if negated else ranges, [SURROGATES]))

    def _skip(self, text: str) -> bool:
        if found := self._text.startswith(text, self._at):
            self._at += len(text)
        return found

    def _take(self, token: re.Pattern[str]) -> re.Match[str] | None:
        if found := token.match(self._text, self._at):
            self._at = found.end()
        return found

    def _error(self, problem: str) -> GrammarError:
        return GrammarError(f"the pattern {self._text[:60]!r} has {problem} at position {self._at}")


def _is_one_char(ranges: Ranges) -> bool:
    return len(ranges) == 1 and ranges[0][0] == ranges[0][1]
