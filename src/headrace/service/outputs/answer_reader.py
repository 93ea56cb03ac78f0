"""Detokenizes one sample, and parses its text into the reasoning, text and tool calls that the chat APIs format."""

from collections.abc import Iterable
from itertools import groupby

from headrace.core.messages import FinishReason, Stopped
from headrace.core.sampling import StopRule
from headrace.service.chat.chat_model import AnswerPlan
from headrace.service.outputs.output_text import OutputText
from headrace.text.chat.parsers.pieces import Piece, Reasoning, Text, ToolCall
from headrace.text.chat.parsers.reasoning_tracker import ReasoningTokenCounter
from headrace.text.tokenizer import Tokenizer

__all__ = ["AnswerReader", "Piece", "Reasoning", "Text", "ToolCall", "joined"]


class AnswerReader:
    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stop: StopRule, trim: bool, plan: AnswerPlan) -> None:
        self.has_calls = False
        self._text = OutputText(tokenizer, prompt, stop, trim)
        self._parser = plan.parser()
        self._reasoning_counter = ReasoningTokenCounter(tokenizer, plan.thinking) if plan.thinking else None

    @property
    def reasoning_tokens(self) -> int:
        return self._reasoning_counter.tokens if self._reasoning_counter else 0

    def read(self, tokens: list[int], reason: FinishReason | None) -> tuple[str, list[Piece]]:
        """Returns the new text and its parsed pieces. Pass the finish `reason` with the last tokens."""
        if self._reasoning_counter:
            self._reasoning_counter.add(tokens)
        text = self._text.advance(tokens) if reason is None else self._text.finish(tokens, reason)
        if self._parser is None:
            return text, [Text(text)] if text else []
        cut_short = not isinstance(reason, Stopped)
        pieces = self._parser.feed(text) if reason is None else self._parser.finish(text, cut_short)
        self.has_calls = self.has_calls or any(isinstance(piece, ToolCall) for piece in pieces)
        return text, joined(pieces)


def joined(pieces: Iterable[Piece]) -> list[Piece]:
    """Merges adjacent reasoning pieces, and adjacent text pieces."""
    result: list[Piece] = []
    for _, group in groupby(pieces, type):
        alike = list(group)
        if isinstance(first := alike[0], ToolCall):
            result += alike
        else:
            result.append(type(first)("".join(piece.text for piece in alike if not isinstance(piece, ToolCall))))
    return result
