"""Reports a batch's progress and errors on stderr."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Final

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from headrace.clients.batch.attempt import CompletedLine
from headrace.clients.batch.result import BatchResult
from headrace.clients.remote import printable

_MAX_ERRORS_SHOWN: Final = 10


@dataclass
class LineCounts:
    """Line counts for the whole output file, including the results of earlier runs."""

    lines: int
    succeeded: int = 0
    failed: int = 0

    @property
    def finished(self) -> int:
        return self.succeeded + self.failed

    @property
    def left(self) -> int:
        return self.lines - self.finished

    def count(self, result: BatchResult) -> None:
        self.succeeded += result.succeeded
        self.failed += not result.succeeded


class ProgressReport:
    """Shows a progress bar and the first few errors during a run, and a summary after it."""

    def __init__(self, counts: LineCounts) -> None:
        self._counts = counts
        self._earlier = counts.finished
        self._tokens_in = self._tokens_out = self._num_errors = 0
        self._seconds = 0.0
        self._waiting = False
        self._console = console = Console(stderr=True, highlight=False)
        columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
        # The bar is redrawn rarely, because the model may be running on the same cores.
        self._bar = Progress(
            *columns, console=console, refresh_per_second=2, transient=True, disable=not console.is_terminal
        )
        self._task = self._bar.add_task("", total=counts.lines, completed=counts.finished)

    @contextmanager
    def progress(self) -> Iterator[None]:
        began = time.monotonic()
        try:
            with self._bar:
                yield
        finally:
            self._seconds = time.monotonic() - began

    def add(self, completed_line: CompletedLine) -> None:
        counts = self._counts
        counts.count(completed_line.result)
        self._tokens_in += completed_line.tokens_in
        self._tokens_out += completed_line.tokens_out
        self._waiting = False
        if completed_line.error_message:
            self._show_error(completed_line.error_message)
        self._bar.update(self._task, advance=1, description=f"{counts.failed:,} failed" if counts.failed else "")

    def skipped(self, number: int, cause: str) -> None:
        self._show_error(f"Line {number} is left for a later run: {cause}")

    def waiting(self, cause: str) -> None:
        if not self._waiting:
            self._waiting = True
            self.say(f"Retrying: {cause}")

    def summarize(self) -> None:
        counts = self._counts
        left = f", {counts.left:,} left; run the same command again to go on" if counts.left else ""
        self.say(f"Lines: {counts.lines:,}; {counts.succeeded:,} succeeded, {counts.failed:,} failed{left}.")
        if new := counts.finished - self._earlier:
            rate = f" ({self._tokens_out / self._seconds:,.0f} a second)" if self._tokens_out else ""
            tokens = f"{self._tokens_in:,} tokens in and {self._tokens_out:,} out{rate}"
            self.say(f"This run: {new:,} of them in {self._seconds:,.1f} s, with {tokens}.")

    def say(self, text: str) -> None:
        self._console.out(printable(text))

    def _show_error(self, text: str) -> None:
        self._num_errors += 1
        if self._num_errors <= _MAX_ERRORS_SHOWN:
            self.say(text)
        elif self._num_errors == _MAX_ERRORS_SHOWN + 1:
            self.say("Further errors are not shown.")
