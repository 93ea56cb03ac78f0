"""Drives a parser that is written as one read of a `Cursor`."""

from headrace.text.chat.parsers.cursor import Cursor, Read
from headrace.text.chat.parsers.pieces import Piece


class IncrementalParser:
    """Joined, its pieces are the same however the text arrives.

    A call is held until it is whole, because a stream cannot take back one that turns out malformed or is cut short.
    Such a call comes out as the text that it is.
    """

    def __init__(self, reading: Read[None]) -> None:
        """`reading` has not begun. It takes from `_cursor`, and adds to `_pieces`."""
        self._cursor = Cursor()
        self._pieces: list[Piece] = []
        self._reading = reading

    def feed(self, text: str) -> list[Piece]:
        self._cursor.add(text)
        next(self._reading, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def finish(self, text: str, cut_short: bool) -> list[Piece]:
        self._cursor.end(cut_short)
        return self.feed(text)
