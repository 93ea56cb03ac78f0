"""How the outputs for one prompt are constrained and parsed."""

from msgspec import Struct

from headrace.core.constraint import Grammar, Thinking
from headrace.text.chat.formats.description import ChatFormat
from headrace.text.chat.parsers.answer import create_parser
from headrace.text.chat.parsers.calls import Functions
from headrace.text.chat.parsers.incremental import IncrementalParser


class AnswerPlan(Struct, frozen=True, kw_only=True):
    """How the outputs for one prompt are constrained and parsed.

    A `Thinking` value describes the reasoning section that may open an output: its start and end markers, and whether
    the output begins inside it.
    """

    grammar: Grammar | None = None
    thinking: Thinking | None = None  # the reasoning section that the output is expected to open with
    separate_reasoning: bool = False  # whether the reasoning is returned apart from the answer's text
    # The reasoning section to look for when reasoning stays in the answer's text. It is set even if no reasoning is
    # expected, so that a tool call inside the reasoning is never parsed as a real one.
    inline_reasoning: Thinking | None = None
    chat_format: ChatFormat | None = None  # None if the output is not parsed
    functions: Functions = {}
    shown_tokens: frozenset[int] = frozenset()  # the special tokens that stay in the text, for the parser to see
    in_text: bool = False  # whether the output continues the text of an answer

    @property
    def splits_off_reasoning(self) -> bool:
        """Whether `parser` may return reasoning pieces."""
        if self.chat_format is None:
            return False
        # In a series of messages, reasoning always has a header, so it can be separated even if it was not expected.
        return self.separate_reasoning and bool(self.thinking or self.chat_format.message_start)

    def parser(self) -> IncrementalParser | None:
        if (chat_format := self.chat_format) is None:
            return None
        separate = self.splits_off_reasoning
        if not (separate or self.functions or chat_format.marks_text):
            return None
        return create_parser(
            chat_format,
            self.thinking if separate else self.inline_reasoning,
            self.functions,
            separate_reasoning=separate,
            in_text=self.in_text,
            constrained=self.grammar is not None and self.grammar.kind == "tools",
        )
