"""Reads the regular expressions of custom tools, whose syntax is Rust's, by respelling them as Python's."""

import re
import sys
import unicodedata
from collections import defaultdict
from functools import cache
from itertools import groupby
from typing import Final

from headrace.text.grammar.budget import OBJECT_BYTES, spend
from headrace.text.grammar.limits import GrammarError
from headrace.text.grammar.regex import read_regex
from headrace.text.grammar.tree import Node, Ranges, complement

# A character class, or an escape outside one. A class that is not closed runs to the end, and Python then reports it.
_PIECE: Final = re.compile(
    r"(?P<opener>\[\^?\]?)(?P<members>(?:\[:\^?[a-z]+:\]|\\.|[^\]])*+)|\\[pPxu](?:\{[^{}\\]*+\}|[A-Z])|\\.|\(\?<(?=\w)",
    re.DOTALL,
)
_MEMBER: Final = re.compile(
    r"""\\[xu]\{(?P<code>[0-9A-Fa-f]{1,6})\}
      | \\[pP](?P<category>\{[^{}\\]*+\}|[A-Z])
      | \[:\^?(?P<posix>[a-z]+):\]
      | (?P<operator>&&|--|~~)(?=\[|\\[pPdDsSwW])
      | \\.""",
    re.VERBOSE,
)
_SPELLINGS: Final = {"\\z": "\\Z", "(?<": "(?P<"}
# Each two characters are the ends of a range.
_POSIX_CLASSES: Final = {
    "alnum": "09AZaz",
    "alpha": "AZaz",
    "ascii": "\0\x7f",
    "blank": "\t\t  ",
    "cntrl": "\0\x1f\x7f\x7f",
    "digit": "09",
    "graph": "!~",
    "lower": "az",
    "print": " ~",
    "punct": "!/:@[`{~",
    "space": "\t\r  ",
    "upper": "AZ",
    "word": "09AZ__az",
    "xdigit": "09AFaf",
}


def read_rust_regex(pattern: str) -> Node:
    return read_regex(_PIECE.sub(_respell, pattern))


def _respell(piece: re.Match[str]) -> str:
    if piece["opener"]:
        return piece["opener"] + _MEMBER.sub(_respell_member, piece["members"])
    text = _SPELLINGS.get(piece[0]) or _MEMBER.sub(_respell_member, piece[0])
    return f"[{text}]" if piece[0].startswith(("\\p", "\\P")) else text


def _respell_member(member: re.Match[str]) -> str:
    if member["operator"]:  # Python would read it as two more members.
        raise GrammarError(f"`{member['operator']}` between character classes is not supported")
    if member["code"]:
        return f"\\U{member['code']:0>8}"
    if member["posix"]:
        ends = list(map(ord, _POSIX_CLASSES.get(member["posix"], "")))
        ranges = tuple(zip(ends[::2], ends[1::2], strict=True))
    elif member["category"]:
        ranges = _general_categories().get(member["category"].strip("{}"), ())
    else:
        return member[0]
    if not ranges:
        raise GrammarError(f"`{member[0][:40]}` is neither a POSIX class nor a general category such as `\\p{{Lu}}`")
    spend(2 * OBJECT_BYTES * len(ranges))
    is_negated = member[0].startswith(("\\P", "[:^"))
    return "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in (complement(ranges) if is_negated else ranges))


@cache
def _general_categories() -> dict[str, Ranges]:
    """Returns the code points of each of Unicode's categories, such as `Lu`, and of each group of them, such as `L`."""
    found: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
    low = 0
    for name, run in groupby(unicodedata.category(chr(code)) for code in range(sys.maxunicode + 1)):
        high = low + len(list(run)) - 1
        found[name].append((low, high))
        found[name[0]].append((low, high))
        low = high + 1
    return {name: complement(complement(ranges)) for name, ranges in found.items()}
