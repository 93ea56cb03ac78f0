"""Reads a regular expression with Python's own parser, so that every output satisfies `re.fullmatch`."""

import re
import sys
from functools import cache, lru_cache
from re import _parser  # type: ignore[attr-defined]
from typing import Any, Final

import numpy as np

from headrace.text.grammar.limits import GrammarError
from headrace.text.grammar.tree import Chars, Node, Ranges, Repeat, chars, choice, complement, series

_UNSUPPORTED: Final = {
    "ASSERT": "lookahead or lookbehind",
    "ASSERT_NOT": "lookahead or lookbehind",
    "FAILURE": "lookahead or lookbehind",
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive quantifier",
    "AT": "a word boundary, or an anchor in the middle of the pattern,",
}
_CATEGORIES: Final = {"DIGIT": r"\d", "SPACE": r"\s", "WORD": r"\w"}
_LAST_CASED: Final = 0x1E943


def read_regex(pattern: str) -> Node:
    try:
        parsed = _parser.parse(pattern)
    except (re.error, OverflowError, ValueError) as error:
        raise GrammarError(str(error)) from None
    return _series(parsed, parsed.state.flags, first=True, last=True)


def _series(parsed: Any, flags: int, first: bool, last: bool) -> Node:
    """`first` and `last` say that no text comes before or after, so an anchor there always holds."""
    items = [(op.name, value) for op, value in parsed]
    while first and items and items[0][0] == "AT" and items[0][1].name.startswith("AT_BEGINNING"):
        del items[0]
    while last and items and items[-1][0] == "AT" and items[-1][1].name.startswith("AT_END"):
        del items[-1]
    end = len(items) - 1
    return series([_item(*item, flags, first and at == 0, last and at == end) for at, item in enumerate(items)])


def _item(op: str, value: Any, flags: int, first: bool, last: bool) -> Node:
    match op:
        case "LITERAL" | "NOT_LITERAL":
            return _chars(((value, value),), op == "NOT_LITERAL", flags)
        case "ANY":
            return chars([] if flags & re.DOTALL else [(10, 10)], negated=True)
        case "IN":
            return _class(tuple(value), flags)
        case "BRANCH":
            return choice([_series(branch, flags, first, last) for branch in value[1]])
        case "SUBPATTERN":
            _, added, removed, body = value
            return _series(body, (flags | added) & ~removed, first, last)
        case "MAX_REPEAT" | "MIN_REPEAT":
            least, most, body = value
            item = _series(body, flags, first and most == 1, last and most == 1)
            return Repeat(item, least, None if most == _parser.MAXREPEAT else most)
    raise GrammarError(f"{_UNSUPPORTED.get(op, op)} is not supported")


@lru_cache(maxsize=64)
def _class(members: tuple[Any, ...], flags: int) -> Chars:
    negated = members[0][0].name == "NEGATE"
    ranges: list[tuple[int, int]] = []
    categories: list[tuple[int, int]] = []
    for op, value in members[negated:]:
        if op.name == "CATEGORY":
            categories += _category(value.name, negated, bool(flags & re.ASCII))
        else:
            ranges.append(value if op.name == "RANGE" else (value, value))
    return chars([*_with_other_cases(tuple(ranges), flags), *categories], negated)


def _chars(ranges: Ranges, negated: bool, flags: int) -> Chars:
    return chars(_with_other_cases(ranges, flags), negated)


def _category(name: str, negated: bool, ascii_only: bool) -> Ranges:
    """Nobody who asks for `\\d` or `\\s` wants Tamil digits or an em space. Ruling them out rules out all."""
    inverted = "_NOT_" in name
    escape = _CATEGORIES[name.rpartition("_")[2]]
    ranges = _matching(escape, ascii_only or (escape != r"\w" and inverted == negated))
    return complement(ranges) if inverted else ranges


@cache
def _matching(escape: str, ascii_only: bool) -> Ranges:
    runs = re.finditer(f"{escape}+", _alphabet(127 if ascii_only else sys.maxunicode), re.ASCII if ascii_only else 0)
    return tuple((run.start(), run.end() - 1) for run in runs)


def _with_other_cases(ranges: Ranges, flags: int) -> Ranges:
    if not ranges or not flags & re.IGNORECASE:
        return ranges
    members = "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in ranges)
    found = re.findall(f"[{members}]", _cased_letters(), flags & (re.IGNORECASE | re.ASCII))
    return (*ranges, *((code, code) for code in map(ord, found)))


@cache
def _cased_letters() -> str:
    return "".join(letter for letter in _alphabet(_LAST_CASED) if letter.lower() != letter.upper())


def _alphabet(last: int) -> str:
    return np.arange(last + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
