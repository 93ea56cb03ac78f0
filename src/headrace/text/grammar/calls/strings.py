"""Builds grammars for the text of a string, and writes that text raw or with escapes.

The text is described by a tuple of nodes that it must all match. The empty tuple allows any text. The nodes are
regular, except that a custom tool's recursive grammar is a single node whose terminals are lexemes.
"""

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Final

from headrace.text.grammar.calls.literals import Literals
from headrace.text.grammar.calls.shapes import UntranslatableError
from headrace.text.grammar.calls.terminals import cut_terminals
from headrace.text.grammar.limits import GrammarError
from headrace.text.grammar.regex import read_regex
from headrace.text.grammar.schema import raw_string
from headrace.text.grammar.tree import (
    Alternatives,
    Chars,
    Concat,
    FreeText,
    Node,
    Ranges,
    Repeat,
    Rule,
    chars,
    choice,
    complement,
    is_regular,
    literal,
    rewrite,
)
from headrace.text.schemas import Schema

Text = tuple[Node, ...]

ANY_CHAR: Final = chars([], negated=True)
ANY_TEXT: Final = Repeat(ANY_CHAR, 0, None)
_SHORT_ESCAPES: Final = dict(zip("\b\f\n\r\t\\", "bfnrt\\", strict=True))
_LAST_CONTROL: Final = 0x1F
_HEX_DIGIT: Final = chars([(0x30, 0x39), (0x41, 0x46), (0x61, 0x66)])
_SURROGATE_PAIR: Final = r"u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_MAX_COUNT: Final = 32


def string_text(branch: Schema, forbidden: tuple[str, ...]) -> Text:
    """Returns the text that a branch of type string allows. `forbidden` is what a raw string cannot contain."""
    if "enum" not in branch:
        with suppress(GrammarError):  # The error is reported when the schema is read for JSON.
            if (text := raw_string(branch)) is not None:
                return tuple(text)
        raise UntranslatableError
    listed = branch["enum"]
    if branch.keys() != {"type", "enum"} or not isinstance(listed, list):
        raise UntranslatableError
    if any(each in value for value in listed for each in forbidden):
        raise UntranslatableError
    return (choice(list(map(literal, listed))),)


def unquoted_string(text: Text, closer: str, forbidden: tuple[str, ...], literals: Literals) -> Node:
    """Returns a node for the text as it is, followed by `closer`. The text contains neither that nor `forbidden`."""
    marker = closer.rstrip()
    gap = literals.lenient(closer[len(marker) :])
    forbidden = tuple(each for each in forbidden if each != marker.lstrip())
    if not text:  # Any whitespace before the closer can be part of the text.
        return Concat([literals.text_until(forbidden, marker.lstrip(), len(marker.lstrip())), gap])
    alphabets = list(map(_alphabet, text))
    excludes = tuple(
        each for each in (marker.lstrip(), *forbidden) if all(_has(some, char) for some in alphabets for char in each)
    )
    # llguidance cannot exclude a string from a recursive grammar. Excluding one from a long counted repetition can take
    # more work than a token mask is allowed.
    if excludes and any(not is_regular(each) or _count(each, {}) > _MAX_COUNT for each in text):
        raise UntranslatableError
    if is_regular(text[0]):
        return Concat([literals.text_until(excludes, marker, len(marker), text), gap])
    first = ord(marker[0])
    return Concat([cut_terminals(text[0], ((first, first),), are_escaped=False), literals.marker(marker), gap])


def quoted_string(text: Text, quote: str = '"') -> Node:
    """Returns a node for the text as a string literal. With double quotes, it is valid in both JSON and Python."""

    def escape(node: Node) -> Node | None:
        return _escaped(node, quote) if isinstance(node, Chars) else None

    if all(map(is_regular, text)):
        escaped = tuple(rewrite(each, escape) for each in text or (ANY_TEXT,))
        return Concat([literal(quote), FreeText((), quote, matches=escaped)])
    recursive = cut_terminals(text[0], _needing_escapes(quote), are_escaped=True)
    return Concat([literal(quote), rewrite(recursive, escape), literal(quote)])


def _needing_escapes(quote: str) -> Ranges:
    return (0, _LAST_CONTROL), *((ord(each),) * 2 for each in ("\\", quote))


def _escaped(node: Chars, quote: str) -> Node:
    """Returns a node in which each character that a string literal cannot hold is replaced with its escape.

    If the set has such a character, any other member may be escaped too. Some models write `é` as `\\u00e9`, and would
    be led to a control character if only those could follow `\\u00`.
    """
    unescaped = complement([*complement(node.ranges), *_needing_escapes(quote)])
    if unescaped == node.ranges:
        return node
    letters = _SHORT_ESCAPES | {quote: quote}
    escapes = [literal(letter) for char, letter in letters.items() if _has(node, char)]
    numbered = complement([*complement(node.ranges), *((ord(char),) * 2 for char in letters)])
    if digits := _hex_digits(numbered, start=0, count=4):
        escapes.append(Concat([literal("u"), digits]))
    if any(low <= 0x10000 and high == sys.maxunicode for low, high in numbered):
        escapes.append(read_regex(_SURROGATE_PAIR))
    escape = Concat([literal("\\"), choice(escapes)])
    return Alternatives([chars(unescaped), escape]) if unescaped else escape


def _hex_digits(ranges: Ranges, start: int, count: int) -> Node | None:
    """Returns a node for the last `count` digits of those code points from `start` on that are in `ranges`, if any."""
    end = start + 16**count - 1
    inside = tuple((max(low, start), min(high, end)) for low, high in ranges if low <= end and start <= high)
    if inside == ((start, end),):
        return Repeat(_HEX_DIGIT, count, count)
    branches: list[Node] = []
    for digit in range(16 if inside else 0):
        if rest := _hex_digits(inside, start + digit * 16 ** (count - 1), count - 1):
            branches.append(Concat([chars((ord(each),) * 2 for each in f"{digit:x}{digit:X}"), rest]))
    return choice(branches) if branches else None


def _count(node: Node, known: dict[Node, int]) -> int:
    """Returns how far a regular node has to count, which is the largest product of the bounds of nested repetitions."""
    if isinstance(node, Repeat):
        return (node.max_count or node.min_count or 1) * _count(node.item, known)
    if isinstance(node, Concat | Alternatives) and node not in known:
        known[node] = max((_count(item, known) for item in node.items), default=1)
    return known.get(node, 1)


def _has(node: Chars, char: str) -> bool:
    return any(low <= ord(char) <= high for low, high in node.ranges)


def _alphabet(root: Node) -> Chars:
    """Returns every character that a grammar mentions."""
    pending, seen = [root], {root}
    children: Sequence[Node]
    while pending:
        match pending.pop():
            case Concat(items=children) | Alternatives(items=children) | FreeText(matches=children):
                pass
            case Repeat(item=child) | Rule(body=child):
                children = [child]
            case _:
                continue
        pending += set(children) - seen
        seen.update(children)
    return Chars(complement(complement(each for node in seen if isinstance(node, Chars) for each in node.ranges)))
