"""Lets a parser read growing text as if it were whole.

Every read is a generator that waits until its result is certain. A parser made of such reads cannot tell where the
text was split, and never looks at a character again once it has passed it.
"""

import re
from collections.abc import Callable, Generator
from typing import Final, TypeVar

T = TypeVar("T")

Read = Generator[None, None, T]

SPACE: Final = re.compile(r"\s*")


class Markers:
    def __init__(self, *markers: str) -> None:
        self.all = markers
        initials = re.escape("".join(marker[0] for marker in markers))
        self.other_text = re.compile(f"[^{initials}]*" if markers else "(?s:.*)")


class Cursor:
    def __init__(self) -> None:
        self.cut_short = False  # by a length limit or an abort
        self._ended = False
        self._text = ""
        self._at = 0
        self._taken: list[str] = []

    def add(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def end(self, cut_short: bool) -> None:
        self._ended, self.cut_short = True, cut_short

    def release(self) -> str:
        """All that has been taken since the last release."""
        text, self._taken = "".join(self._taken), []
        return text

    def peek(self) -> Read[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def sees(self, literal: str) -> Read[bool]:
        while (ahead := self._text[self._at : self._at + len(literal)]) != literal:
            if self._ended or not literal.startswith(ahead):
                return False
            yield
        return True

    def take(self) -> Read[str]:
        return self._take(len((yield from self.peek())))

    def accept(self, literal: str) -> Read[bool]:
        """Take `literal` if it comes next."""
        return (yield from self.sees(literal)) and bool(self._take(len(literal)))

    def span(self, characters: re.Pattern[str]) -> Read[str]:
        """Take the longest run. The pattern has the form `[...]*`."""
        pieces = [self._take_run(characters)]
        while self._at == len(self._text) and (yield from self.peek()):
            pieces.append(self._take_run(characters))
        return "".join(pieces)

    def pass_until(self, markers: Markers, emit: Callable[[str], None]) -> Read[bool]:
        """Hand on the text before the next marker as it comes, and say whether there is a marker."""
        while (yield from self.peek()):
            if not self._take_run(markers.other_text):
                for marker in markers.all:
                    if (yield from self.sees(marker)):
                        return True
                self._take(1)
            emit(self.release())
        return False

    def _take_run(self, characters: re.Pattern[str]) -> str:
        run = characters.match(self._text, self._at)
        return self._take(run.end() - self._at if run else 0)

    def _take(self, count: int) -> str:
        piece = self._text[self._at : self._at + count]
        self._at += count
        self._taken.append(piece)
        return piece
