"""Follows an answer's thinking token by token, as `AnswerParser` does character by character."""

from enum import Enum, auto
from typing import Final

from msgspec import Struct

from headrace.core.constraint import Thinking
from headrace.text.tokenizer import Tokenizer

BLANKS: Final = b" \t\r\n"


class Phase(Enum):
    UNDECIDED = auto()  # all so far could still become the start marker
    THINKING = auto()
    ANSWERING = auto()


class Place(Struct, frozen=True, gc=False):
    phase: Phase
    matched: bytes = b""  # the part of the phase's marker that the text ends with
    tokens: int = 0  # of thought, without the start marker and with the end marker


class ThoughtTracker:
    """Goes by bytes, so a marker counts however it is cut into tokens."""

    def __init__(self, tokenizer: Tokenizer, thinking: Thinking) -> None:
        self._tokenizer = tokenizer
        self._start, self._end = thinking.start.encode(), thinking.end.encode()
        self.first = Place(Phase.THINKING if thinking.begun else Phase.UNDECIDED)

    def step(self, place: Place, token: int) -> Place:
        if place.phase is Phase.ANSWERING:
            return place
        piece = self._tokenizer.token_bytes(token)
        if token in self._tokenizer.special_ids and piece not in self._start and piece not in self._end:
            piece = b""  # as in the text, which hides it
        text = place.matched + piece
        if place.phase is Phase.THINKING:
            return self._thinking(text, place.tokens + 1)
        text = text.lstrip(BLANKS)
        if text.startswith(self._start):
            return self._thinking(text[len(self._start) :], 0)
        return Place(Phase.UNDECIDED, text) if self._start.startswith(text) else Place(Phase.ANSWERING)

    def _thinking(self, text: bytes, tokens: int) -> Place:
        if self._end in text:
            return Place(Phase.ANSWERING, tokens=tokens)
        at = text.find(self._end[0], max(0, len(text) - len(self._end)))
        while at >= 0 and not self._end.startswith(text[at:]):
            at = text.find(self._end[0], at + 1)
        return Place(Phase.THINKING, text[at:] if at >= 0 else b"", tokens)


class ReasoningCount:
    """How many of an answer's tokens are reasoning, with its markers."""

    def __init__(self, tokenizer: Tokenizer, thinking: Thinking) -> None:
        self.tokens = 0
        self._tracker = ThoughtTracker(tokenizer, thinking)
        self._place = self._tracker.first
        self._seen = 0

    def add(self, tokens: list[int]) -> None:
        for token in tokens:
            if self._place.phase is Phase.ANSWERING:
                return
            before, self._place = self._place, self._tracker.step(self._place, token)
            self._seen += 1
            if Phase.THINKING in (before.phase, self._place.phase):
                self.tokens = self._seen
