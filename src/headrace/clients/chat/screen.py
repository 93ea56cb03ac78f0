"""Answers go to the standard output, and all else to the standard error, so that a pipe gets the answers alone."""

import sys
from io import TextIOWrapper
from typing import Final, Literal

from rich.console import Console

# C0 and C1 begin every sequence that a terminal obeys. Emoji and many scripts need the other unprintable characters.
_DISARMED: Final = dict.fromkeys([*range(0x20), *range(0x7F, 0xA0)], "\N{REPLACEMENT CHARACTER}") | {
    ord("\n"): "\n",
    ord("\t"): "\t",
    ord("\r"): "",
}


class Screen:
    def __init__(self) -> None:
        if isinstance(sys.stdout, TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")
        self._aside = Console(stderr=True, highlight=False)
        self._open: Literal["reasoning", "answer"] | None = None
        self._mid_line = False

    def reasoning(self, text: str) -> None:
        if text := self._continue("reasoning", text):
            self._aside.out(text, style="dim italic", end="")

    def answer(self, text: str) -> None:
        if text := self._continue("answer", text):
            print(text, end="", flush=True)

    def end(self) -> None:
        """Close the line that an answer or its reasoning has left open."""
        if self._mid_line:
            print(file=sys.stdout if self._open == "answer" else sys.stderr, flush=True)
        self._open, self._mid_line = None, False

    def interrupted(self) -> None:
        """The terminal has echoed `^C`."""
        if not self._mid_line:
            self._aside.out("")
        self.end()

    def hint(self, text: str) -> None:
        """For a person who watches. It stays out of logs."""
        if self._aside.is_terminal:
            self.note(text)

    def note(self, text: str, style: str = "dim") -> None:
        self.end()
        self._aside.out(text.translate(_DISARMED), style=style)

    def problem(self, text: str) -> None:
        self.note(text, "red")

    def _continue(self, part: Literal["reasoning", "answer"], text: str) -> str:
        text = text.translate(_DISARMED)
        if part != self._open:
            if not (text := text.lstrip("\n")):
                return ""
            after_reasoning = self._open == "reasoning"
            self.end()
            if part == "reasoning" or after_reasoning:
                self._aside.out("" if after_reasoning else "Thinking:", style="dim")
            self._open = part
        if text:
            self._mid_line = not text.endswith("\n")
        return text
