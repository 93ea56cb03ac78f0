"""Builds grammars for the text of a string, and writes that text raw or with escapes.

The text is described by a tuple of nodes that it must all match. The empty tuple allows any text. The nodes are
regular, except that a custom tool's recursive grammar is a single node of any kind.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Final

from headrace.text.grammar.calls.literals import Literals
from headrace.text.grammar.calls.shapes import UntranslatableError
from headrace.text.grammar.lexemes import choose_lexemes
from headrace.text.grammar.limits import GrammarError
from headrace.text.grammar.schema import raw_string
from headrace.text.grammar.tree import (
    Alternatives,
    Chars,
    Concat,
    FreeText,
    Node,
    Repeat,
    Rule,
    chars,
    choice,
    complement,
    is_regular,
    lexeme,
    literal,
)
from headrace.text.schemas import Schema

Text = tuple[Node, ...]

ANY_CHAR: Final = chars([], negated=True)
ANY_TEXT: Final = Repeat(ANY_CHAR, 0, None)
_SHORT_ESCAPES: Final = dict(zip("\b\f\n\r\t\\", "bfnrt\\", strict=True))
_LAST_CONTROL: Final = 0x1F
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
    return Concat([_with_lexemes(Concat([text[0], literals.marker(marker)])), gap])


def quoted_string(text: Text, quote: str = '"') -> Node:
    """Returns a node for the text as a string literal. With double quotes, it is valid in both JSON and Python."""

    def escape(node: Node) -> Node | None:
        return _escaped(node, quote) if isinstance(node, Chars) else None

    escaped = tuple(_rewrite(each, escape) for each in text or (ANY_TEXT,))
    if all(map(is_regular, escaped)):
        return Concat([literal(quote), FreeText((), quote, matches=escaped)])
    return Concat([literal(quote), _with_lexemes(Concat([escaped[0], literal(quote)]))])


def _escaped(node: Chars, quote: str) -> Node:
    """Returns a node in which each character that a string literal cannot hold is replaced with its escape."""
    letters = _SHORT_ESCAPES | {quote: quote}
    unescaped = complement([*complement(node.ranges), (0, _LAST_CONTROL), *((ord(each),) * 2 for each in letters)])
    if unescaped == node.ranges:
        return node
    codes = {chr(code): f"u{code:04x}" for code in range(_LAST_CONTROL + 1)} | letters
    escapes = Concat([literal("\\"), choice([literal(code) for char, code in codes.items() if _has(node, char)])])
    return Alternatives([chars(unescaped), escapes]) if unescaped else escapes


def _with_lexemes(root: Node) -> Node:
    """Returns a recursive grammar with its lexemes chosen, as a `Prelexed` tree needs. It must end in fixed text."""
    is_lexeme = choose_lexemes(root)
    return _rewrite(root, lambda node: lexeme(node) if is_lexeme(node) and not isinstance(node, Chars) else None)


def _rewrite(root: Node, replacement: Callable[[Node], Node | None]) -> Node:
    """Copies a grammar, with each node for which `replacement` returns another exchanged for that."""
    copies: dict[Node, Node] = {}

    def copy(node: Node) -> Node:
        if node not in copies:
            if replaced := replacement(node):
                copies[node] = replaced
            elif isinstance(node, Concat | Alternatives):
                copies[node] = type(node)(list(map(copy, node.items)))
            elif isinstance(node, Repeat):
                copies[node] = Repeat(copy(node.item), node.min_count, node.max_count)
            elif isinstance(node, Rule):
                copies[node] = rule = Rule(Concat([]))  # It is stored first, because the body may refer to it.
                rule.body = copy(node.body)
        return copies.get(node, node)

    return copy(root)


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
    while pending:
        match pending.pop():
            case Concat(items=children) | Alternatives(items=children):
                pass
            case Repeat(item=child) | Rule(body=child):
                children = [child]
            case _:
                continue
        pending += set(children) - seen
        seen.update(children)
    return Chars(complement(complement(each for node in seen if isinstance(node, Chars) for each in node.ranges)))
