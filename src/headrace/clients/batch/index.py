"""Tracks the state of each input line during a run.

Each run rebuilds the index from the input and output files. The index is a temporary SQLite database, so that memory
stays bounded however many lines there are.
"""

import hashlib
import sqlite3
from collections.abc import Iterable
from typing import Final, NamedTuple

from headrace.clients.batch.source import Line

_SCHEMA: Final = """
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -16384;
CREATE TABLE lines (number INTEGER PRIMARY KEY, digest TEXT, answered INTEGER DEFAULT 0);
CREATE TABLE owners (name BLOB PRIMARY KEY, number INTEGER) WITHOUT ROWID;
"""


class LineState(NamedTuple):
    digest: str
    answered: bool  # whether an earlier run wrote its result


class LineIndex:
    """Records each input line's digest and whether it is answered, and which line owns each `custom_id`."""

    def __init__(self) -> None:
        # An empty name makes SQLite use a temporary file that disappears even if the process is killed.
        self._database = sqlite3.connect("")
        self._database.executescript(_SCHEMA)

    def add(self, lines: Iterable[Line]) -> int:
        rows = ((line.number, line.digest) for line in lines)
        return self._database.executemany("INSERT INTO lines (number, digest) VALUES (?, ?)", rows).rowcount

    def find(self, number: int) -> LineState | None:
        row = self._database.execute("SELECT digest, answered FROM lines WHERE number = ?", [number]).fetchone()
        return LineState(*row) if row else None

    def mark_answered(self, number: int) -> None:
        self._database.execute("UPDATE lines SET answered = 1 WHERE number = ?", [number])

    def claim(self, custom_id: str, number: int) -> int:
        """Claims `custom_id` for this line. Returns the number of the first line that claimed it."""
        name = hashlib.sha256(custom_id.encode()).digest()[:16]
        if self._database.execute("INSERT OR IGNORE INTO owners VALUES (?, ?)", [name, number]).rowcount:
            return number
        return int(self._database.execute("SELECT number FROM owners WHERE name = ?", [name]).fetchone()[0])

    def close(self) -> None:
        self._database.close()
