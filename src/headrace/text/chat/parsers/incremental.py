"""The base class of the streaming parsers, each of which is one generator that reads from a `Cursor`."""

from headrace.text.chat.parsers.cursor import Cursor, Read
from headrace.text.chat.parsers.pieces import Piece


class IncrementalParser:
    """Turns streamed text into pieces whose concatenation does not depend on how the text was split."""

    def __init__(self, reader: Read[None]) -> None:
        """`reader` is a generator that has not started. It consumes from `_cursor`, and appends to `_pieces`."""
        self._cursor = Cursor()
        self._pieces: list[Piece] = []
        self._reader = reader

    def feed(self, text: str) -> list[Piece]:
        """Adds text, runs the parser until it needs more, and returns the pieces that it produced meanwhile."""
        self._cursor.add(text)
        next(self._reader, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def finish(self, text: str, cut_short: bool) -> list[Piece]:
        """Adds the last text, and returns the remaining pieces. `cut_short` means a length limit or an abort."""
        self._cursor.end(cut_short)
        return self.feed(text)
