"""Reads the user's messages, from a terminal or a pipe."""

import sys
from contextlib import suppress
from io import TextIOWrapper

from headrace.core.errors import HeadraceError


class Keyboard:
    """Reads standard input, with line editing if it is a terminal."""

    def __init__(self) -> None:
        if sys.stdin is None:
            raise HeadraceError("The standard input is closed, so there is nothing to answer.")
        self.interactive = sys.stdin.isatty()
        if isinstance(sys.stdin, TextIOWrapper):
            sys.stdin.reconfigure(encoding=None if self.interactive else "utf-8-sig", errors="replace", newline=None)
        self._uses_readline = self.interactive and sys.stdout.isatty()
        if self._uses_readline:
            with suppress(ImportError):  # some builds of Python lack it
                import readline

                readline.parse_and_bind("set enable-bracketed-paste on")  # a paste of many lines is one message
                readline.parse_and_bind("set disable-completion on")  # a tab is text

    def message(self) -> str:
        """Reads one message. A trailing backslash continues the line. Raises `EOFError` at the end of the input."""
        lines = [self._line(">>> ")]
        while lines[-1].endswith("\\"):
            lines[-1] = lines[-1][:-1]
            try:
                lines.append(self._line("... "))
            except EOFError:
                break
        return "\n".join(lines)

    def read_all(self) -> str:
        return sys.stdin.read()

    def _line(self, prompt: str) -> str:
        if self._uses_readline:
            return input(prompt)
        if self.interactive:
            print(prompt, end="", file=sys.stderr, flush=True)
        return input()
