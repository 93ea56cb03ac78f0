"""Lets a parser read streamed text as if the text were complete.

Every read is a generator that yields until enough text has arrived to decide its result. A parser built from such reads
cannot tell where the text was split, and never rescans a character that it has consumed.
"""

import re
from collections.abc import Callable, Generator
from typing import Final, TypeVar

T = TypeVar("T")

# The type of a read. `result = yield from read` suspends the parser until the result is known.
Read = Generator[None, None, T]

SPACE: Final = re.compile(r"\s*")


class Markers:
    """A set of literal strings to scan for. `other_text` matches a run of text in which none of them can begin."""

    def __init__(self, *markers: str) -> None:
        self.all = markers
        initials = re.escape("".join(marker[0] for marker in markers))
        self.other_text = re.compile(f"[^{initials}]*" if markers else "(?s:.*)")


class Cursor:
    """A read position in streamed text.

    The cursor keeps the text that a parser has consumed until `release` is called. A parser that fails halfway through
    a tool call can therefore still emit what it consumed as plain text. To discard consumed text, such as a marker, a
    parser calls `release` and ignores the result.
    """

    def __init__(self) -> None:
        self.cut_short = False  # whether the output ended at a length limit or an abort
        self._ended = False
        self._text = ""
        self._position = 0
        self._consumed: list[str] = []

    def add(self, text: str) -> None:
        self._text, self._position = self._text[self._position :] + text, 0

    def end(self, cut_short: bool) -> None:
        self._ended, self.cut_short = True, cut_short

    def release(self) -> str:
        """Returns the text that has been consumed since the previous `release`, and forgets that text."""
        text, self._consumed = "".join(self._consumed), []
        return text

    def peek(self) -> Read[str]:
        """Returns the next character without consuming it, or "" at the end of the output."""
        while self._position == len(self._text) and not self._ended:
            yield
        return self._text[self._position : self._position + 1]

    def starts_with(self, literal: str) -> Read[bool]:
        """Returns whether `literal` comes next, without consuming it."""
        while (ahead := self._text[self._position : self._position + len(literal)]) != literal:
            if self._ended or not literal.startswith(ahead):
                return False
            yield
        return True

    def take(self) -> Read[str]:
        """Consumes and returns the next character, or "" at the end of the output."""
        return self._consume(len((yield from self.peek())))

    def accept(self, literal: str) -> Read[bool]:
        """Consumes `literal` if it comes next, and returns whether it did."""
        return (yield from self.starts_with(literal)) and bool(self._consume(len(literal)))

    def span(self, characters: re.Pattern[str]) -> Read[str]:
        """Consumes and returns the longest run that matches `characters`, a pattern of the form `[...]*`."""
        pieces = [self._consume_run(characters)]
        while self._position == len(self._text) and (yield from self.peek()):
            pieces.append(self._consume_run(characters))
        return "".join(pieces)

    def emit_until(self, markers: Markers, emit: Callable[[str], None]) -> Read[bool]:
        """Passes the text before the next marker to `emit` as it arrives. Returns False if the output ends first."""
        while (yield from self.peek()):
            if not self._consume_run(markers.other_text):
                for marker in markers.all:
                    if (yield from self.starts_with(marker)):
                        return True
                self._consume(1)
            emit(self.release())
        return False

    def _consume_run(self, characters: re.Pattern[str]) -> str:
        run = characters.match(self._text, self._position)
        return self._consume(run.end() - self._position if run else 0)

    def _consume(self, count: int) -> str:
        piece = self._text[self._position : self._position + count]
        self._position += count
        self._consumed.append(piece)
        return piece
