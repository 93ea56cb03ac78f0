"""Parses the JSON and Python literals inside tool calls."""

import ast
import json
import re
import warnings
from typing import Any, Final

from headrace.text.chat.parsers.cursor import Cursor, Read

_UNQUOTED: Final = re.compile(r"[\w\s:.+-]*")  # the text between strings, brackets and commas
_IN_STRING: Final = re.compile(r"""[^"'\\]*""")
_JSON_CONSTANTS: Final = {"true": True, "false": False, "null": None}


class NotACallError(Exception):
    """Text that began like a tool call turned out to be ordinary text."""


def expect(cursor: Cursor, literal: str) -> Read[None]:
    if not (yield from cursor.accept(literal)):
        raise NotACallError


def read_json(cursor: Cursor) -> Read[Any]:
    """Reads a JSON object or array."""
    if (yield from cursor.peek()) not in ("{", "["):
        raise NotACallError
    return load_json((yield from _read_bracketed(cursor, ('"',))))


def read_json_string(cursor: Cursor) -> Read[str]:
    """Reads a JSON string, whose opening quote must come next."""
    return str(load_json((yield from _read_string(cursor, ('"',)))))


def read_python(cursor: Cursor) -> Read[Any]:
    """Reads one argument's value as a Python literal. JSON's `true`, `false` and `null` are accepted too."""
    quotes = ('"""', "'''", '"', "'")
    pieces = [(yield from cursor.span(_UNQUOTED))]
    while (char := (yield from cursor.peek())) not in (",", ")"):
        read = _read_string if char in quotes else _read_bracketed
        pieces.append((yield from read(cursor, quotes)))
        pieces.append((yield from cursor.span(_UNQUOTED)))
    return load_python("".join(pieces))


def load_python(text: str) -> Any:
    try:
        # Python warns about an unknown escape, and the warning would put the model's text in the log.
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(_JsonConstants().visit(ast.parse(text.strip(), mode="eval")))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise NotACallError from None


def load_json(text: str) -> Any:
    try:
        return json.loads(text, strict=False)  # Models do write raw line breaks inside strings.
    except (ValueError, RecursionError):
        raise NotACallError from None


def dump_arguments(arguments: object) -> str:
    """Returns the arguments as JSON text. Raises `NotACallError` unless they make a valid JSON object."""
    if not isinstance(arguments, dict):
        raise NotACallError
    try:
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        text.encode()  # This raises for a lone surrogate, which an escape can produce.
    except (ValueError, TypeError, RecursionError):
        raise NotACallError from None
    return text


def _read_bracketed(cursor: Cursor, quotes: tuple[str, ...]) -> Read[str]:
    """Reads from an opening bracket to the bracket that closes it.

    An invalid character raises `NotACallError` and is not consumed, because it may begin the next call.
    """
    pieces: list[str] = []
    depth = 0
    while True:
        char = yield from cursor.peek()
        if char in quotes:
            pieces.append((yield from _read_string(cursor, quotes)))
        elif char in ("{", "[", "(") or (depth and char in ("}", "]", ")", ",")):
            if char in "{[(":
                depth += 1
            elif char in "}])":
                depth -= 1
            pieces.append((yield from cursor.take()))
        else:
            raise NotACallError
        if not depth:
            return "".join(pieces)
        pieces.append((yield from cursor.span(_UNQUOTED)))


def _read_string(cursor: Cursor, quotes: tuple[str, ...]) -> Read[str]:
    for quote in quotes:
        if (yield from cursor.accept(quote)):
            break
    pieces = [quote, (yield from cursor.span(_IN_STRING))]
    while not (yield from cursor.accept(quote)):
        if not (char := (yield from cursor.take())):
            raise NotACallError
        escaped = (yield from cursor.take()) if char == "\\" else ""
        pieces += (char, escaped, (yield from cursor.span(_IN_STRING)))
    return "".join(pieces) + quote


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node
