"""Lets a parser read streamed text as if the text were complete.

Every read is a generator that yields until enough text has arrived to decide its result. A parser built from such reads
cannot tell where the text was split, and rescans a character only if it rewinds.
"""

import re
import sys
from collections.abc import Callable, Generator, Iterable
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

    def mark(self) -> int:
        """Returns the current position, for `since` and `rewind`. A mark is valid until the next `release`."""
        return len(self._consumed)

    def since(self, mark: int) -> str:
        return "".join(self._consumed[mark:])

    def rewind(self, mark: int) -> None:
        """Puts back the text that has been consumed since `mark`."""
        text = self.since(mark)
        del self._consumed[mark:]
        if len(text) <= self._position:
            self._position -= len(text)
        else:
            self._text, self._position = text + self._text[self._position :], 0

    def look_ahead(self, read: Read[T]) -> Read[T]:
        """Returns the result of `read`, and puts back what it consumed."""
        mark = self.mark()
        result = yield from read
        self.rewind(mark)
        return result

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

    def accept_any(self, literals: Iterable[str]) -> Read[str]:
        """Consumes and returns the first of `literals` that comes next, or else returns ""."""
        for literal in literals:
            if (yield from self.accept(literal)):
                return literal
        return ""

    def accept_spaced(self, *literals: str) -> Read[str]:
        """Like `accept_any`, but whitespace may come first. That whitespace is consumed only along with a literal."""
        mark = self.mark()
        if literals:
            yield from self.span(SPACE)
        if not (found := (yield from self.accept_any(literals))):
            self.rewind(mark)
        return found

    def accept_each(self, literals: Iterable[str]) -> Read[list[str]]:
        """Consumes `literals` in their order, passing over those that are missing, and returns those that it found."""
        found = []
        for literal in literals:
            if (yield from self.accept_spaced(literal)):
                found.append(literal)
        return found

    def sees(self, *literals: str) -> Read[bool]:
        """Returns whether one of `literals` comes next, after any whitespace. Consumes nothing."""
        return bool((yield from self.look_ahead(self.accept_spaced(*literals))))

    def sees_end(self) -> Read[bool]:
        """Returns whether only whitespace is left of the output. Consumes nothing."""
        mark = self.mark()
        yield from self.span(SPACE)
        more = yield from self.peek()
        self.rewind(mark)
        return not more

    def sees_stop(self) -> Read[bool]:
        """Like `sees_end`, but only if the output was not cut short."""
        return (yield from self.sees_end()) and not self.cut_short

    def skip_cut_marker(self, markers: Iterable[str]) -> Read[None]:
        """Consumes the rest of the output if it was cut short in the middle of one of `markers`."""
        for marker in markers:
            mark = self.mark()
            yield from self.span(SPACE)
            if not (yield from self.starts_with(marker)) and self.cut_short:
                rest = self._text[self._position : self._position + len(marker)]
                if marker.startswith(rest):
                    self._consume(len(rest))
                    return
            self.rewind(mark)

    def span(self, characters: re.Pattern[str], limit: int = sys.maxsize // 2) -> Read[str]:
        """Consumes and returns the longest run that matches `characters`, a pattern of the form `[...]*`."""
        pieces = [self._consume_run(characters, limit)]
        while (limit := limit - len(pieces[-1])) and self._position == len(self._text) and (yield from self.peek()):
            pieces.append(self._consume_run(characters, limit))
        return "".join(pieces)

    def scan_until(self, markers: Markers, emit: Callable[[str], None]) -> Read[bool]:
        """Passes the text before the next marker to `emit` as it arrives. Returns False if the output ends first."""
        while (yield from self.peek()):
            if not (text := self._consume_run(markers.other_text, len(self._text))):
                for marker in markers.all:
                    if (yield from self.starts_with(marker)):
                        return True
                text = self._consume(1)
            emit(text)
        return False

    def emit_until(self, markers: Markers, emit: Callable[[str], None]) -> Read[bool]:
        """Like `scan_until`, but releases the text that it emits."""
        return self.scan_until(markers, lambda _: emit(self.release()))

    def _consume_run(self, characters: re.Pattern[str], limit: int) -> str:
        run = characters.match(self._text, self._position, self._position + limit)
        return self._consume(run.end() - self._position if run else 0)

    def _consume(self, count: int) -> str:
        piece = self._text[self._position : self._position + count]
        self._position += count
        if piece:
            self._consumed.append(piece)
        return piece
