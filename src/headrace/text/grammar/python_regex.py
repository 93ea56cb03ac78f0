"""Parses a regular expression into plain data. This is the only module that uses Python's private `re._parser`.

A `regex` constraint promises that its output satisfies `re.fullmatch`, so the pattern must be read exactly as `re`
reads it. `re` has no public way to get the syntax tree, and llguidance's own regex dialect gives some patterns another
meaning. `tests/text/grammar/test_python_regex.py` fails if a new Python changes the tree.
"""

from re import _parser  # type: ignore[attr-defined]
from typing import Any

# An opcode's name and its argument:
#   LITERAL, NOT_LITERAL    a code point
#   RANGE                   (first code point, last code point)
#   AT, CATEGORY            the name of the anchor or the category, such as AT_END or CATEGORY_NOT_DIGIT
#   IN                      the members of a character class, which start with NEGATE if the class is negated
#   BRANCH                  the items of each alternative
#   SUBPATTERN              (flags added, flags removed, items)
#   MAX_REPEAT, MIN_REPEAT  (minimum count, maximum count or None, items)
#   any other               None
RegexItem = tuple[str, Any]
RegexItems = tuple[RegexItem, ...]


def parse_regex(pattern: str) -> tuple[RegexItems, int]:
    """Returns the pattern's items and its global flags. Raises `re.error`, `OverflowError` or `ValueError`."""
    parsed = _parser.parse(pattern)
    return _convert(parsed), parsed.state.flags


def _convert(parsed: Any) -> RegexItems:
    items: list[RegexItem] = []
    for opcode, argument in parsed:
        match opcode.name:
            case "LITERAL" | "NOT_LITERAL" | "RANGE":
                value = argument
            case "AT" | "CATEGORY":
                value = argument.name
            case "IN":
                value = _convert(argument)
            case "BRANCH":
                _, branches = argument
                value = tuple(map(_convert, branches))
            case "SUBPATTERN":
                _, added, removed, body = argument
                value = added, removed, _convert(body)
            case "MAX_REPEAT" | "MIN_REPEAT":
                min_count, max_count, body = argument
                value = min_count, None if max_count == _parser.MAXREPEAT else max_count, _convert(body)
            case _:
                value = None
        items.append((opcode.name, value))
    return tuple(items)
