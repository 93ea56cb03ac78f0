"""The token history of a session. Each turn is immutable, and stores only the tokens that it added."""

from array import array
from collections.abc import Sequence
from typing import Final

from msgspec import Struct

from headrace.core.multimodal import MultiModalItem


class SessionHistory(Struct, frozen=True):
    """The first `length` tokens of the session that ends at `turn`.

    The turns form a linked list: each points to the history before it.
    """

    turn: "SessionTurn | None"
    length: int

    def truncate(self, length: int) -> "SessionHistory":
        """Returns the first `length` tokens of this history. The turns that start after them are dropped."""
        turn = self.turn
        while turn is not None and length <= turn.before.length:
            turn = turn.before.turn
        return SessionHistory(turn, length)

    def tokens(self) -> list[int]:
        pieces, history = [], self
        while (turn := history.turn) is not None:
            pieces.append(turn.added[: history.length - turn.before.length])
            history = turn.before
        return [token for piece in reversed(pieces) for token in piece]

    def mm_items(self) -> tuple[MultiModalItem, ...]:
        """Returns the multimodal items that start inside this history."""
        found, history = list[MultiModalItem](), self
        while (turn := history.turn) is not None:
            found += (mm_item for mm_item in reversed(turn.mm_items) if mm_item.start < history.length)
            history = turn.before
        return tuple(reversed(found))

    def with_prompt(self, prompt: list[int], mm_items: Sequence[MultiModalItem] = ()) -> "SessionTurn":
        """Returns the turn that `prompt` adds to this history.

        `prompt` is the full prompt, which begins with this history's tokens. If it was truncated to fit the context, it
        may have only the first of those tokens.
        """
        before = self.truncate(min(self.length, len(prompt)))
        added = tuple(mm_item for mm_item in mm_items if mm_item.start >= before.length)
        return SessionTurn(before, array("I", prompt[before.length :]), len(prompt), added)


class SessionTurn(Struct, frozen=True):
    """The tokens that one prompt, or one output, added to a history. An exchange therefore makes two turns."""

    before: SessionHistory
    added: "array[int]"
    # The length of the full prompt of this exchange, including the history before it.
    prompt_length: int
    mm_items: tuple[MultiModalItem, ...]  # the multimodal items among the added tokens

    @property
    def length(self) -> int:
        return self.before.length + len(self.added)

    def with_output(self, output: list[int]) -> "SessionTurn":
        """Returns a turn that adds `output` to this one. The samples of a prompt thus share the prompt's turn."""
        # Truncating to the full length drops no token, but unlinks any turns at the end that added none.
        before = SessionHistory(self, self.length).truncate(self.length)
        return SessionTurn(before, array("I", output), self.length, ())


NO_HISTORY: Final = SessionHistory(None, 0)
