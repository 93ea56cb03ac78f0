"""Decodes a large JSON body in pieces, because one long C call would hold the GIL and stall every stream.

Inside an array or an object, a regular expression finds the next "run": as many consecutive, complete items as fit in
`_SLICE_BYTES`. The run is wrapped in brackets and decoded by msgspec. An item that is too long or too deeply nested to
be part of a run is parsed by the Python code here, which again looks for runs inside the item.
"""

import codecs
import re
from typing import Any, Final

from msgspec.json import decode

from headrace.core.errors import RequestError
from headrace.utils.cancellation import check_cancelled

# Strings, floats and containers are limited in number, because one can take 4 bytes in the body and 80 in Python.
MAX_BODY_NON_INTEGERS: Final = 1 << 20
# Arrays have a lower limit, because Python's garbage collector visits every list in one pass that holds the GIL.
MAX_BODY_ARRAYS: Final = 1 << 17

_SLICE_BYTES: Final = 1 << 14
_RUN_DEPTH: Final = 8
_MAX_SHARED_INTEGERS: Final = 1 << 18  # the most integers to intern, which is the size of a large vocabulary


def _any_number_of(*choices: bytes) -> bytes:
    """Returns a pattern that repeats the alternatives. The atomic group never backtracks, so matching is linear."""
    return b"(?>(?:%b)*)" % b"|".join(choices)


def _run_pattern() -> bytes:
    """Returns a pattern for a run of complete items, each with its trailing comma.

    A regular expression cannot recurse, so the nesting is unrolled `_RUN_DEPTH` times. The pattern only finds where
    items end, and msgspec validates them.
    """
    string = rb'"%b"' % _any_number_of(rb'[^"\\]++', rb"\\.")
    # Build the pattern for a nested array or object from the inside out. The innermost pattern never matches, so an
    # item that nests deeper than `_RUN_DEPTH` ends the run.
    nested = rb"(?!)"
    for _ in range(_RUN_DEPTH):
        nested = rb"[\[{]%b[\]}]" % _any_number_of(rb'[^"\[\]{}]++', string, nested)
    item = _any_number_of(rb'[^"\[\]{},]++', string, nested)
    return _any_number_of(rb'[^"\[\]{}]*,', item + b",")


_RUN: Final = re.compile(_run_pattern())  # matches complete items, each with its trailing comma
_TEXT: Final = re.compile(  # matches a string's content, and never stops inside an escape or a surrogate pair
    _any_number_of(rb'[^"\\]++', rb"\\[^u]", rb"\\u[dD][89abAB]..\\u....", rb"\\u(?![dD][89abAB])....")
)
_SCALAR: Final = re.compile(rb"[\w.+-]*")
_WHITESPACE: Final = re.compile(rb"[ \t\r\n]*")


def decode_in_pieces(body: bytes | bytearray) -> object:
    """Returns what `msgspec.json.decode` would, and raises `ValueError` where it would."""
    return _Decoder(body).document()


def check_count(count: int, limit: int, name: str) -> None:
    if count > limit:
        raise RequestError(f"The request body is over the limit of {limit} {name}. Split it into several.", 413)


class _Decoder:
    """A recursive-descent JSON parser that hands every run of small items to msgspec."""

    def __init__(self, body: bytes | bytearray) -> None:
        self._body = body
        self._offset = len(codecs.BOM_UTF8) if body.startswith(codecs.BOM_UTF8) else 0
        self._interned_integers: dict[int, int] = {}
        self._non_integers = self._arrays = 0

    def document(self) -> object:
        value = self._value()
        if self._peek():
            raise self._error("trailing characters")
        return value

    def _value(self) -> object:
        first = self._peek()
        if first in (b"[", b"{"):
            return self._container(first)
        return self._string() if first == b'"' else self._decode(b"", self._end_of(_SCALAR), b"")

    def _container(self, opening: bytes) -> object:
        """Decodes an array or an object: a run of items at a time where it can, and otherwise one item."""
        closing = b"]" if opening == b"[" else b"}"
        items: Any = [] if opening == b"[" else {}
        add_all = items.extend if opening == b"[" else items.update
        self._count(non_integers=1, arrays=int(opening == b"["))
        self._offset += 1
        if self._consume_if(closing):
            return items
        while True:
            if (end := self._end_of(_RUN)) > self._offset:
                if not (run := self._decode(opening, end - 1, closing)):
                    raise self._error("expected a value")
                add_all(self._compact(run))
                self._offset = end
                continue
            if opening == b"[":
                items.append(self._value())
            else:
                key = self._string()
                self._expect(b":")
                items[key] = self._value()
            if self._consume_if(closing):
                return items
            self._expect(b",")

    def _string(self) -> str:
        self._expect(b'"')
        text = ""
        while not self._body.startswith(b'"', self._offset):
            end = self._end_of(_TEXT)
            # A piece must not end inside a UTF-8 character, so back up over as many as three continuation bytes.
            for _ in range(3):
                if end < len(self._body) and self._body[end] & 0xC0 == 0x80:
                    end -= 1
            if end <= self._offset:
                raise self._error("invalid or unfinished string")
            # CPython extends the string in place. Joining a list of pieces would need twice the memory.
            text += self._decode(b'"', end, b'"')
        self._offset += 1
        return text

    def _compact(self, values: Any) -> Any:
        """Reduces the memory of a decoded list or dict, counts its values against the limits, and returns it.

        In a list that holds only integers, such as token ids, equal values are made to share one int object. That cuts
        the list's memory to a fifth.
        """
        items: Any = values.values() if type(values) is dict else values
        kinds = list(map(type, items))
        if (integers := kinds.count(int)) == len(kinds):
            if items is values:
                share = (
                    self._interned_integers.setdefault
                    if len(self._interned_integers) < _MAX_SHARED_INTEGERS
                    else self._interned_integers.get
                )
                values[:] = map(share, values, values)
            return values
        self._count(len(kinds) - integers, kinds.count(list))
        for item in items:
            if type(item) in (list, dict):
                self._compact(item)
        return values

    def _count(self, non_integers: int, arrays: int) -> None:
        self._non_integers += non_integers
        self._arrays += arrays
        check_count(self._non_integers, MAX_BODY_NON_INTEGERS, "values other than integers")
        check_count(self._arrays, MAX_BODY_ARRAYS, "arrays")

    def _decode(self, opening: bytes, end: int, closing: bytes) -> Any:
        """Decodes the bytes up to `end`, wrapped in `opening` and `closing`, and moves the offset to `end`."""
        start, self._offset = self._offset, end
        try:
            return decode(opening + self._body[start:end] + closing)
        except ValueError as error:
            # The error gives a position within the piece. Convert that to a position within the body.
            offset = start - len(opening)
            raise ValueError(re.sub(r"(?<=\(byte )\d+", lambda at: str(int(at[0]) + offset), str(error))) from None

    def _end_of(self, pattern: re.Pattern[bytes]) -> int:
        """Returns the offset at which a match of `pattern` from the current offset ends, at most one slice ahead."""
        check_cancelled()
        match = pattern.match(self._body, self._offset, self._offset + _SLICE_BYTES)
        assert match, "every pattern matches the empty string"
        return match.end()

    def _peek(self) -> bytes:
        """Skips whitespace, and returns the next byte without consuming it. Returns b"" at the end of the body."""
        while (end := self._end_of(_WHITESPACE)) > self._offset:
            self._offset = end
        return bytes(self._body[end : end + 1])

    def _consume_if(self, mark: bytes) -> bool:
        found = self._peek() == mark
        self._offset += found
        return found

    def _expect(self, mark: bytes) -> None:
        if not self._consume_if(mark):
            raise self._error(f"expected '{mark.decode()}'")

    def _error(self, problem: str) -> ValueError:
        return ValueError(f"JSON is malformed: {problem} (byte {self._offset})")
