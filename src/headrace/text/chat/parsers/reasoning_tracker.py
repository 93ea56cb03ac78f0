"""Tracks whether the output is inside its reasoning, token by token. `AnswerParser` does the same on text."""

from enum import Enum, auto
from typing import Final

from msgspec import Struct

from headrace.core.constraint import Thinking
from headrace.text.tokenizer import Tokenizer

BLANKS: Final = b" \t\r\n"


class ReasoningPhase(Enum):
    UNDECIDED = auto()  # The output so far could still become the start marker.
    THINKING = auto()
    ANSWERING = auto()


class ReasoningState(Struct, frozen=True, gc=False):
    phase: ReasoningPhase
    # The part of the next marker that the output already ends with, such as b"</th" while waiting for "</think>".
    matched: bytes = b""
    tokens: int = 0  # the number of reasoning tokens, excluding the start marker and including the end marker


class ReasoningTracker:
    """Matches the reasoning markers on bytes, so a marker is found however it is split into tokens."""

    def __init__(self, tokenizer: Tokenizer, thinking: Thinking) -> None:
        self._tokenizer = tokenizer
        self._start, self._end = thinking.start.encode(), thinking.end.encode()
        self.initial = ReasoningState(ReasoningPhase.THINKING if thinking.begun else ReasoningPhase.UNDECIDED)

    def step(self, state: ReasoningState, token: int) -> ReasoningState:
        if state.phase is ReasoningPhase.ANSWERING:
            return state
        piece = self._tokenizer.token_bytes(token)
        if token in self._tokenizer.special_ids and piece not in self._start and piece not in self._end:
            piece = b""  # The detokenizer skips this token too.
        text = state.matched + piece
        if state.phase is ReasoningPhase.THINKING:
            return self._while_reasoning(text, state.tokens + 1)
        text = text.lstrip(BLANKS)
        if text.startswith(self._start):
            return self._while_reasoning(text[len(self._start) :], 0)
        if self._start.startswith(text):
            return ReasoningState(ReasoningPhase.UNDECIDED, text)
        return ReasoningState(ReasoningPhase.ANSWERING)

    def _while_reasoning(self, text: bytes, tokens: int) -> ReasoningState:
        if self._end in text:
            return ReasoningState(ReasoningPhase.ANSWERING, tokens=tokens)
        # Find the longest end of the text that is the beginning of the end marker.
        at = text.find(self._end[0], max(0, len(text) - len(self._end)))
        while at >= 0 and not self._end.startswith(text[at:]):
            at = text.find(self._end[0], at + 1)
        return ReasoningState(ReasoningPhase.THINKING, text[at:] if at >= 0 else b"", tokens)


class ReasoningTokenCounter:
    """Counts the output's reasoning tokens, including those of the markers."""

    def __init__(self, tokenizer: Tokenizer, thinking: Thinking) -> None:
        self.tokens = 0
        self._tracker = ReasoningTracker(tokenizer, thinking)
        self._state = self._tracker.initial
        self._seen = 0

    def add(self, tokens: list[int]) -> None:
        for token in tokens:
            if self._state.phase is ReasoningPhase.ANSWERING:
                return
            before, self._state = self._state, self._tracker.step(self._state, token)
            self._seen += 1
            if ReasoningPhase.THINKING in (before.phase, self._state.phase):
                self.tokens = self._seen
