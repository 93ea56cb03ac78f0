"""Reads the JSON and Python values that calls are written in."""

import ast
import json
import re
import warnings
from typing import Any, Final

from headrace.text.chat.parsers.cursor import Cursor, Read

_BARE: Final = re.compile(r"[\w\s:.+-]*")
_IN_STRING: Final = re.compile(r"""[^"'\\]*""")
_JSON_CONSTANTS: Final = {"true": True, "false": False, "null": None}


class NotACallError(Exception):
    """What began like a call is ordinary text."""


def expect(cursor: Cursor, literal: str) -> Read[None]:
    if not (yield from cursor.accept(literal)):
        raise NotACallError


def read_json(cursor: Cursor) -> Read[Any]:
    """An object or an array."""
    if (yield from cursor.peek()) not in ("{", "["):
        raise NotACallError
    return load_json((yield from _bracketed(cursor, ('"',))))


def read_python(cursor: Cursor) -> Read[Any]:
    """One argument's value. JSON's three constants may stand in for Python's."""
    quotes = ('"""', "'''", '"', "'")
    pieces = [(yield from cursor.span(_BARE))]
    while (letter := (yield from cursor.peek())) not in (",", ")"):
        pieces.append((yield from (_string if letter in quotes else _bracketed)(cursor, quotes)))
        pieces.append((yield from cursor.span(_BARE)))
    return load_python("".join(pieces))


def load_python(text: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # an unknown escape would put the model's text in the log
            return ast.literal_eval(_JsonConstants().visit(ast.parse(text.strip(), mode="eval")))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise NotACallError from None


def load_json(text: str) -> Any:
    try:
        return json.loads(text, strict=False)  # models do write line breaks inside strings
    except (ValueError, RecursionError):
        raise NotACallError from None


def dump_arguments(arguments: object) -> str:
    if not isinstance(arguments, dict):
        raise NotACallError
    try:
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        text.encode()  # an escape can spell half a surrogate pair
    except (ValueError, TypeError, RecursionError):
        raise NotACallError from None
    return text


def _bracketed(cursor: Cursor, quotes: tuple[str, ...]) -> Read[str]:
    """Gives up before a character that no value holds, which may begin the next call."""
    pieces: list[str] = []
    depth = 0
    while True:
        letter = yield from cursor.peek()
        if letter in quotes:
            pieces.append((yield from _string(cursor, quotes)))
        elif letter in ("{", "[", "(") or (depth and letter in ("}", "]", ")", ",")):
            depth += (letter in "{[(") - (letter in "}])")
            pieces.append((yield from cursor.take()))
        else:
            raise NotACallError
        if not depth:
            return "".join(pieces)
        pieces.append((yield from cursor.span(_BARE)))


def _string(cursor: Cursor, quotes: tuple[str, ...]) -> Read[str]:
    for quote in quotes:
        if (yield from cursor.accept(quote)):
            break
    pieces = [quote, (yield from cursor.span(_IN_STRING))]
    while not (yield from cursor.accept(quote)):
        if not (letter := (yield from cursor.take())):
            raise NotACallError
        escaped = (yield from cursor.take()) if letter == "\\" else ""
        pieces += (letter, escaped, (yield from cursor.span(_IN_STRING)))
    return "".join(pieces) + quote


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node
