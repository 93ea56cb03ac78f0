"""Translates the values inside tool calls to JSON as they arrive, from JSON, Python's literals or Gemma's syntax."""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from headrace.text.chat.parsers.cursor import SPACE, Cursor, Markers, Read

Emit = Callable[[str], None]

NAME: Final = re.compile(r"[\w.:/$@-]*")  # the name of a function or of a keyword argument
MAX_DEPTH: Final = 100  # how deeply arrays and objects may be nested

_WORD: Final = re.compile(r"[\w.+-]*")
_GEMMA_KEY: Final = re.compile(r'[^:,{}<"]*')
_JSON_NUMBER: Final = re.compile(r"-?(0|[1-9][0-9]*+)(\.[0-9]++)?([eE][+-]?[0-9]++)?")
_CONSTANTS: Final = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_HEX: Final = re.compile(r"[0-9a-fA-F]*")
_OCTAL: Final = re.compile(r"[0-7]*")
_JSON_ESCAPES: Final = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_PYTHON_ESCAPES: Final = _JSON_ESCAPES | {"a": "\a", "v": "\v", "\n": "", "/": "\\/"}
_STRING_ENDS: Final = {quote: Markers(quote, "\\") for quote in ('"""', "'''", '"', "'")}


class NotACallError(Exception):
    """Text that began like a tool call is not a valid one."""


def expect(cursor: Cursor, literal: str) -> Read[None]:
    """Consumes `literal` and any whitespace before it."""
    if not (yield from cursor.accept_spaced(literal)):
        raise NotACallError


def escaped(text: str) -> str:
    """Returns `text` as it appears inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def member_start(key: str, is_first: bool) -> str:
    return f'{"" if is_first else ", "}"{escaped(key)}": '


def to_json(text: str) -> str:
    """Returns the JSON for the one value that is all of `text`. Raises `NotACallError` if there is none."""
    cursor, fragments = Cursor(), list[str]()
    cursor.add(text)
    cursor.end(cut_short=False)

    def read() -> Read[None]:
        yield from ValueReader(cursor, fragments.append).value()
        if not (yield from cursor.sees_end()):
            raise NotACallError

    next(read(), None)
    return "".join(fragments)


class ValueReader:
    """Reads values at the cursor, and passes their JSON to `emit` in fragments.

    One reader serves all three syntaxes, because models mix them. Each may have Python's `True`, `False` and `None`,
    tuples, strings in single quotes, line breaks inside strings, bare keys and trailing commas. `python` adds the rest
    of Python's strings, and `quote` is the token around Gemma's strings. Anything whose meaning is in doubt raises
    `NotACallError`, and the character that caused it is not consumed, because it may begin the next call.
    """

    def __init__(self, cursor: Cursor, emit: Emit, python: bool = False, quote: str = "") -> None:
        self.has_nested_object = False
        self._cursor, self._emit, self._python, self._quote = cursor, emit, python, quote

    def value(self, depth: int = 1) -> Read[None]:
        cursor, emit = self._cursor, self._emit
        if depth > MAX_DEPTH:
            raise NotACallError
        yield from cursor.span(SPACE)
        if (yield from cursor.starts_with("{")):
            self.has_nested_object = True
            yield from self.unclosed_object(depth)
            emit("}")
        elif bracket := (yield from cursor.accept_any("[(")):
            yield from self._array("]" if bracket == "[" else ")", depth)
        elif opener := (yield from self._accept_quote()):
            emit('"')
            while opener:
                yield from self._string(opener, lambda text: emit(escaped(text)))
                # Python joins adjacent strings. Inside a list, a comma is just as likely to be missing between them.
                opener = (yield from self._accept_quote()) if self._python and depth == 1 else ""
            emit('"')
        else:
            emit(_constant((yield from cursor.span(_WORD))))

    def unclosed_object(self, depth: int = 0) -> Read[None]:
        """Reads an object, and emits all of it but the closing brace."""
        yield from expect(self._cursor, "{")
        self._emit("{")
        is_first = True
        while (yield from self.has_item("}", is_first)):
            self._emit(member_start((yield from self.key()), is_first))
            yield from self.value(depth + 1)
            is_first = False

    def unclosed_keywords(self) -> Read[None]:
        """Reads `(x=1, y=2)` or `({"x": 1, "y": 2})`, and emits it as an object without the closing brace."""
        cursor = self._cursor
        yield from expect(cursor, "(")
        if (yield from cursor.sees("{")):
            yield from self.unclosed_object()
            yield from expect(cursor, ")")
            return
        is_first = True
        while (yield from self.has_item(")", is_first)):
            if not (keyword := (yield from cursor.span(NAME))):
                raise NotACallError
            yield from expect(cursor, "=")
            self._emit(("{" if is_first else "") + member_start(keyword, is_first))
            yield from self.value()
            is_first = False
        if is_first:
            self._emit("{")

    def has_item(self, closer: str, is_first: bool) -> Read[bool]:
        """Consumes either the closing bracket, or what precedes the next item. Returns whether an item follows."""
        cursor = self._cursor
        if not is_first and not (yield from cursor.accept_spaced(",")):
            yield from expect(cursor, closer)
            return False
        yield from cursor.span(SPACE)
        return not (yield from cursor.accept(closer))

    def key(self) -> Read[str]:
        """Reads an object's key and the colon after it. Emits nothing."""
        if (key := (yield from self.whole_string())) is None:
            key = (yield from self._cursor.span(_GEMMA_KEY if self._quote else _WORD)).rstrip()
            if not key:
                raise NotACallError
        yield from expect(self._cursor, ":")
        return key

    def whole_string(self) -> Read[str | None]:
        """Reads and returns a string, or returns None if none comes next. Emits nothing."""
        if not (opener := (yield from self._accept_quote())):
            return None
        pieces: list[str] = []
        yield from self._string(opener, pieces.append)
        return "".join(pieces)

    def _array(self, closer: str, depth: int) -> Read[None]:
        self._emit("[")
        count = 0
        while (yield from self.has_item(closer, is_first=not count)):
            if count:
                self._emit(", ")
            yield from self.value(depth + 1)
            count += 1
            if count == 1 and closer == ")" and (yield from self._cursor.sees(")")):
                raise NotACallError  # `(1)` is not a tuple.
        self._emit("]")

    def _accept_quote(self) -> Read[str]:
        if self._python:
            quotes = (*_STRING_ENDS, *(f"r{quote}" for quote in _STRING_ENDS))
            return self._cursor.accept_spaced(*quotes)
        return self._cursor.accept_spaced(*filter(None, (self._quote, '"', "'")))

    def _string(self, opener: str, add: Emit) -> Read[None]:
        """Reads the rest of a string, and passes its text to `add`."""
        cursor, quote = self._cursor, opener if opener == self._quote else opener.removeprefix("r")
        ends = _STRING_ENDS.get(quote) or Markers(quote)
        while (yield from cursor.scan_until(ends, add)):
            if (yield from cursor.accept(quote)):
                return
            backslash = yield from cursor.take()
            if opener != quote:
                add(backslash + (yield from cursor.take()))
            else:
                add((yield from self._escape(python=self._python or quote == "'")))
        raise NotACallError

    def _escape(self, python: bool) -> Read[str]:
        """Reads what follows a backslash.

        Python keeps an unknown escape as it is. In JSON it shows that the model is not escaping its backslashes, as in
        `"C:\\dir\\new"`, so the known escapes cannot be trusted either.
        """
        cursor = self._cursor
        if python and (digits := (yield from cursor.span(_OCTAL, 3))):
            return chr(int(digits, 8))
        char = yield from cursor.take()
        if char == "u" or (python and char in ("x", "U")):
            code = yield from self._hex({"x": 2, "u": 4, "U": 8}[char])
            if 0xD800 <= code < 0xDC00 and (yield from cursor.accept("\\u")):
                low = yield from self._hex(4)
                code = 0x10000 + ((code - 0xD800) << 10) + low - 0xDC00 if 0xDC00 <= low < 0xE000 else code
            if 0xD800 <= code < 0xE000 or code > 0x10FFFF:
                raise NotACallError
            return chr(code)
        if char in (escapes := _PYTHON_ESCAPES if python else _JSON_ESCAPES):
            return escapes[char]
        if not python or char == "N":
            raise NotACallError
        return "\\" + char

    def _hex(self, length: int) -> Read[int]:
        if len(digits := (yield from self._cursor.span(_HEX, length))) < length:
            raise NotACallError
        return int(digits, 16)


def _constant(word: str) -> str:
    """Returns the JSON for a number or a named constant. A number that is valid JSON keeps all its digits."""
    if word in _CONSTANTS:
        return _CONSTANTS[word]
    with suppress(ValueError):  # `int` also refuses thousands of digits, as a client's JSON parser might.
        is_float = "x" not in word and any(char in word for char in ".eE")
        number = float(word) if is_float else int(word, 0)
        if not is_float or math.isfinite(number):
            return word if _JSON_NUMBER.fullmatch(word) else json.dumps(number)
    raise NotACallError
