"""The tokens of a session's turns. A turn stores only what it added, and is never changed."""

from array import array
from collections.abc import Sequence
from typing import Final

from msgspec import Struct

from headrace.core.images import Picture


class History(Struct, frozen=True):
    """The first `length` tokens of a turn's prompt and output."""

    turn: "Turn | None"
    length: int

    def cut(self, length: int) -> "History":
        turn = self.turn
        while turn is not None and length <= turn.before.length:
            turn = turn.before.turn
        return History(turn, length)

    def tokens(self) -> list[int]:
        pieces, history = [], self
        while (turn := history.turn) is not None:
            pieces.append(turn.added[: history.length - turn.before.length])
            history = turn.before
        return [token for piece in reversed(pieces) for token in piece]

    def pictures(self) -> tuple[Picture, ...]:
        """Those that start in it."""
        found, history = list[Picture](), self
        while (turn := history.turn) is not None:
            found += (picture for picture in reversed(turn.pictures) if picture.start < history.length)
            history = turn.before
        return tuple(reversed(found))

    def with_prompt(self, prompt: list[int], pictures: Sequence[Picture] = ()) -> "Turn":
        """`prompt` begins with this history, or with as much of it as truncation left."""
        before = self.cut(min(self.length, len(prompt)))
        added = tuple(picture for picture in pictures if picture.start >= before.length)
        return Turn(before, array("I", prompt[before.length :]), len(prompt), added)


class Turn(Struct, frozen=True):
    before: History
    added: "array[int]"
    prompt_length: int
    pictures: tuple[Picture, ...]  # among the added tokens

    @property
    def length(self) -> int:
        return self.before.length + len(self.added)

    def with_output(self, output: list[int]) -> "Turn":
        """The samples of one prompt each add their output to the same turn, which holds that prompt."""
        return Turn(History(self, self.length).cut(self.length), array("I", output), self.length, ())


NO_HISTORY: Final = History(None, 0)
