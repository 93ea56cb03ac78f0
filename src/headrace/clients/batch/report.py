"""Tells the user how far a batch is, on the standard error."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Final

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from headrace.clients.batch.attempt import Answered
from headrace.clients.batch.result import Result
from headrace.clients.remote import printable

_MOST_COMPLAINTS: Final = 10


@dataclass
class Tally:
    """Of the whole output, whichever run wrote it."""

    lines: int
    succeeded: int = 0
    failed: int = 0

    @property
    def finished(self) -> int:
        return self.succeeded + self.failed

    @property
    def left(self) -> int:
        return self.lines - self.finished

    def count(self, result: Result) -> None:
        self.succeeded += result.succeeded
        self.failed += not result.succeeded


class Report:
    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._earlier = tally.finished
        self._tokens_in = self._tokens_out = self._complaints = 0
        self._seconds = 0.0
        self._waiting = False
        self._console = console = Console(stderr=True, highlight=False)
        columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
        # Redrawn rarely, because the model may share these cores.
        self._bar = Progress(
            *columns, console=console, refresh_per_second=2, transient=True, disable=not console.is_terminal
        )
        self._task = self._bar.add_task("", total=tally.lines, completed=tally.finished)

    @contextmanager
    def progress(self) -> Iterator[None]:
        began = time.monotonic()
        try:
            with self._bar:
                yield
        finally:
            self._seconds = time.monotonic() - began

    def add(self, answered: Answered) -> None:
        tally = self._tally
        tally.count(answered.result)
        self._tokens_in += answered.tokens_in
        self._tokens_out += answered.tokens_out
        self._waiting = False
        if answered.complaint:
            self._complain(answered.complaint)
        self._bar.update(self._task, advance=1, description=f"{tally.failed:,} failed" if tally.failed else "")

    def set_aside(self, number: int, cause: str) -> None:
        self._complain(f"Line {number} is left for a later run: {cause}")

    def waiting(self, cause: str) -> None:
        if not self._waiting:
            self._waiting = True
            self.say(f"Retrying: {cause}")

    def summarise(self) -> None:
        tally = self._tally
        left = f", {tally.left:,} left; run the same command again to go on" if tally.left else ""
        self.say(f"Lines: {tally.lines:,}; {tally.succeeded:,} succeeded, {tally.failed:,} failed{left}.")
        if new := tally.finished - self._earlier:
            rate = f" ({self._tokens_out / self._seconds:,.0f} a second)" if self._tokens_out else ""
            tokens = f"{self._tokens_in:,} tokens in and {self._tokens_out:,} out{rate}"
            self.say(f"This run: {new:,} of them in {self._seconds:,.1f} s, with {tokens}.")

    def say(self, text: str) -> None:
        self._console.out(printable(text))

    def _complain(self, text: str) -> None:
        self._complaints += 1
        if self._complaints <= _MOST_COMPLAINTS:
            self.say(text)
        elif self._complaints == _MOST_COMPLAINTS + 1:
            self.say("Further errors are not shown.")
