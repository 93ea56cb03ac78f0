"""Translates a Python regular expression into a grammar tree, so that every output satisfies `re.fullmatch`."""

import re
import sys
from functools import cache, lru_cache
from typing import Any, Final

import numpy as np

from headrace.text.grammar.limits import GrammarError
from headrace.text.grammar.python_regex import RegexItems, parse_regex
from headrace.text.grammar.tree import Chars, Node, Ranges, Repeat, chars, choice, complement, concat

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
_LAST_CASED: Final = 0x1E943  # the highest code point that has an upper and a lower case


def read_regex(pattern: str) -> Node:
    try:
        items, flags = parse_regex(pattern)
    except (re.error, OverflowError, ValueError) as error:
        raise GrammarError(str(error)) from None
    return _sequence(items, flags, first=True, last=True)


def _sequence(parsed: RegexItems, flags: int, first: bool, last: bool) -> Node:
    """Translates a sequence of regex items.

    `first` and `last` say that no text can come before or after the sequence. An anchor at such an end always holds, so
    it is dropped. Any other anchor is rejected.
    """
    items = list(parsed)
    while first and items and items[0][0] == "AT" and items[0][1].startswith("AT_BEGINNING"):
        del items[0]
    while last and items and items[-1][0] == "AT" and items[-1][1].startswith("AT_END"):
        del items[-1]
    end = len(items) - 1
    return concat([_item(*item, flags, first and at == 0, last and at == end) for at, item in enumerate(items)])


def _item(op: str, value: Any, flags: int, first: bool, last: bool) -> Node:
    match op:
        case "LITERAL" | "NOT_LITERAL":
            return _chars(((value, value),), op == "NOT_LITERAL", flags)
        case "ANY":
            return chars([] if flags & re.DOTALL else [(ord("\n"), ord("\n"))], negated=True)
        case "IN":
            return _char_class(value, flags)
        case "BRANCH":
            return choice([_sequence(branch, flags, first, last) for branch in value])
        case "SUBPATTERN":
            added, removed, body = value
            return _sequence(body, (flags | added) & ~removed, first, last)
        case "MAX_REPEAT" | "MIN_REPEAT":
            min_count, max_count, body = value
            item = _sequence(body, flags, first and max_count == 1, last and max_count == 1)
            return Repeat(item, min_count, max_count)
    raise GrammarError(f"{_UNSUPPORTED.get(op, op)} is not supported")


@lru_cache(maxsize=64)
def _char_class(members: RegexItems, flags: int) -> Chars:
    negated = members[0][0] == "NEGATE"
    ranges: list[tuple[int, int]] = []
    categories: list[tuple[int, int]] = []
    for op, value in members[1:] if negated else members:
        if op == "CATEGORY" and (op, value.replace("_", "_NOT_", 1)) in members:  # `[\s\S]` is any character.
            categories += complement(())
        elif op == "CATEGORY":
            categories += _category(value, negated, bool(flags & re.ASCII))
        else:
            ranges.append(value if op == "RANGE" else (value, value))
    return chars([*with_other_cases(tuple(ranges), flags), *categories], negated)


def _chars(ranges: Ranges, negated: bool, flags: int) -> Chars:
    return chars(with_other_cases(ranges, flags), negated)


def _category(name: str, negated: bool, ascii_only: bool) -> Ranges:
    """Returns the code points of a category, such as CATEGORY_DIGIT, in a character class that may be `negated`.

    A pattern that allows digits or spaces gets only the ASCII ones, because its author does not want Tamil digits or an
    em space. A pattern that excludes digits or spaces excludes all of Unicode's, so that the output still satisfies
    `re.fullmatch`.
    """
    inverted = "_NOT_" in name
    escape = _CATEGORIES[name.rpartition("_")[2]]
    is_allowed = inverted == negated  # as in `[\d]` and `[^\D]`
    ranges = _matching(escape, ascii_only or (escape != r"\w" and is_allowed))
    return complement(ranges) if inverted else ranges


@cache
def _matching(escape: str, ascii_only: bool) -> Ranges:
    runs = re.finditer(f"{escape}+", _alphabet(127 if ascii_only else sys.maxunicode), re.ASCII if ascii_only else 0)
    return tuple((run.start(), run.end() - 1) for run in runs)


def with_other_cases(ranges: Ranges, flags: int) -> Ranges:
    if not ranges or not flags & re.IGNORECASE:
        return ranges
    members = "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in ranges)
    found = re.findall(f"[{members}]", _cased_letters(), flags & (re.IGNORECASE | re.ASCII))
    return (*ranges, *((code, code) for code in map(ord, found)))


@cache
def _cased_letters() -> str:
    return "".join(letter for letter in _alphabet(_LAST_CASED) if letter.lower() != letter.upper())


def _alphabet(last: int) -> str:
    """Returns a string of every code point up to `last`, so that a character's index is its code point."""
    return np.arange(last + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
