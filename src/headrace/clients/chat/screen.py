"""Prints answers to stdout and everything else to stderr, so that a pipe receives only the answers."""

import sys
from io import TextIOWrapper
from typing import Final, Literal

from rich.console import Console

# Control characters are replaced, so that a model's output cannot send escape sequences to the terminal. Every such
# sequence starts with a C0 or C1 control character. Other unprintable characters are kept, because emoji and many
# writing systems need them.
_CONTROL_REPLACEMENTS: Final = dict.fromkeys([*range(0x20), *range(0x7F, 0xA0)], "\N{REPLACEMENT CHARACTER}") | {
    ord("\n"): "\n",
    ord("\t"): "\t",
    ord("\r"): "",
}


class Screen:
    """Prints streamed reasoning and answers, and notes between them.

    It tracks whether a line is unfinished, so that each kind of output starts on a new line.
    """

    def __init__(self) -> None:
        if isinstance(sys.stdout, TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")
        self._stderr = Console(stderr=True, highlight=False)
        self._current_part: Literal["reasoning", "answer"] | None = None
        self._mid_line = False

    def reasoning(self, text: str) -> None:
        if text := self._continue("reasoning", text):
            self._stderr.out(text, style="dim italic", end="")

    def answer(self, text: str) -> None:
        if text := self._continue("answer", text):
            print(text, end="", flush=True)

    def end(self) -> None:
        """Ends the line that an answer or its reasoning has left open."""
        if self._mid_line:
            print(file=sys.stdout if self._current_part == "answer" else sys.stderr, flush=True)
        self._current_part, self._mid_line = None, False

    def interrupted(self) -> None:
        """Starts a new line after the terminal has echoed `^C`."""
        if not self._mid_line:
            self._stderr.out("")
        self.end()

    def hint(self, text: str) -> None:
        """Prints a note only if stderr is a terminal, so that it stays out of logs."""
        if self._stderr.is_terminal:
            self.note(text)

    def note(self, text: str, style: str = "dim") -> None:
        self.end()
        self._stderr.out(text.translate(_CONTROL_REPLACEMENTS), style=style)

    def problem(self, text: str) -> None:
        self.note(text, "red")

    def _continue(self, part: Literal["reasoning", "answer"], text: str) -> str:
        """Switches to printing `part` if necessary, and returns `text` with its control characters replaced."""
        text = text.translate(_CONTROL_REPLACEMENTS)
        if part != self._current_part:
            if not (text := text.lstrip("\n")):
                return ""
            after_reasoning = self._current_part == "reasoning"
            self.end()
            if part == "reasoning" or after_reasoning:
                self._stderr.out("" if after_reasoning else "Thinking:", style="dim")
            self._current_part = part
        if text:
            self._mid_line = not text.endswith("\n")
        return text
