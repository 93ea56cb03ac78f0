"""Detokenizes one sample, and parses its text into the reasoning, text and tool calls that the chat APIs format."""

from headrace.core.messages import FinishReason, Stopped
from headrace.core.sampling import StopRule
from headrace.service.chat.answer_plan import AnswerPlan
from headrace.service.outputs.output_text import OutputText
from headrace.text.chat.parsers.pieces import (
    Block,
    BrokenCall,
    CallArguments,
    CallEnd,
    CallStart,
    Piece,
    Reasoning,
    Text,
    ToolCall,
    blocks,
    joined,
)
from headrace.text.chat.parsers.reasoning_tracker import ReasoningTokenCounter
from headrace.text.tokenizer import Tokenizer

__all__ = [
    "AnswerReader",
    "Block",
    "BrokenCall",
    "CallArguments",
    "CallEnd",
    "CallStart",
    "Piece",
    "Reasoning",
    "Text",
    "ToolCall",
    "blocks",
    "joined",
]


class AnswerReader:
    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stop: StopRule, trim: bool, plan: AnswerPlan) -> None:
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
        return text, joined(pieces)
