"""Gemma 4's tool arguments. They look like JSON, but keys are bare, and strings have no escapes and a quote token."""

import json
import re
from typing import Any, Final

from headrace.text.chat.parsers.cursor import SPACE, Cursor, Read
from headrace.text.chat.parsers.values import NotACallError, expect, load_python, read_json_string

QUOTE: Final = '<|"|>'

_MAX_DEPTH: Final = 64
_BARE_KEY: Final = re.compile(r'[^:,{}<"]*')
_CONSTANT: Final = re.compile(r"[\w.+-]*")
_NO_QUOTE: Final = re.compile(r"[^<]*")


def read_value(cursor: Cursor, depth: int = 0) -> Read[Any]:
    """Reads a value. Any part of it may be in JSON, which the grammar uses for a schema that it cannot translate."""
    if depth > _MAX_DEPTH:
        raise NotACallError
    yield from cursor.span(SPACE)
    if (yield from cursor.accept("{")):
        members: dict[str, Any] = {}
        while (yield from _has_item(cursor, "}", is_first=not members)):
            key = yield from _read_key(cursor)
            members[key] = yield from read_value(cursor, depth + 1)
        return members
    if (yield from cursor.accept("[")):
        items: list[Any] = []
        while (yield from _has_item(cursor, "]", is_first=not items)):
            items.append((yield from read_value(cursor, depth + 1)))
        return items
    if (text := (yield from _read_string(cursor))) is not None:
        return text
    return load_python((yield from cursor.span(_CONSTANT)))  # The chat template writes null as Python's `None`.


def write_value(value: object) -> str:
    match value:
        case str():
            return QUOTE + value + QUOTE
        case list():
            return f"[{','.join(map(write_value, value))}]"
        case dict():
            return "{" + ",".join(f"{key}:{write_value(each)}" for key, each in sorted_keys(value).items()) + "}"
    return json.dumps(value)


def sorted_keys(members: dict[str, Any]) -> dict[str, Any]:
    """Puts keys in the order in which the chat template lists them, and in which the model therefore writes them."""
    return {key: members[key] for key in sorted(members, key=str.lower)}


def _has_item(cursor: Cursor, closer: str, is_first: bool) -> Read[bool]:
    """Consumes either the closing bracket, or what precedes the next item. Returns whether an item follows."""
    yield from cursor.span(SPACE)
    if (yield from cursor.accept(closer)):
        return False
    if not is_first:
        yield from expect(cursor, ",")
        yield from cursor.span(SPACE)
    return True


def _read_key(cursor: Cursor) -> Read[str]:
    if (key := (yield from _read_string(cursor))) is None:
        key = (yield from cursor.span(_BARE_KEY)).rstrip()
    yield from cursor.span(SPACE)
    yield from expect(cursor, ":")
    return key


def _read_string(cursor: Cursor) -> Read[str | None]:
    """Returns None, and consumes nothing, if no string comes next."""
    if (yield from cursor.starts_with('"')):
        return (yield from read_json_string(cursor))
    if not (yield from cursor.accept(QUOTE)):
        return None
    pieces = [(yield from cursor.span(_NO_QUOTE))]
    while not (yield from cursor.accept(QUOTE)):
        yield from expect(cursor, "<")
        pieces += "<", (yield from cursor.span(_NO_QUOTE))
    return "".join(pieces)
