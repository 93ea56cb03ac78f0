"""Splits a model's streamed output into reasoning, text and tool calls."""

import re
from collections.abc import Callable
from typing import Final

from headrace.core.constraint import Thinking
from headrace.text.chat.parsers.cursor import Markers, Read
from headrace.text.chat.parsers.incremental import IncrementalParser
from headrace.text.chat.parsers.pieces import Piece, Reasoning, Text, ToolCall, blocks, call_pieces
from headrace.text.chat.parsers.tool_formats import Functions, ToolFormat
from headrace.text.chat.parsers.values import NotACallError

_BLANKS: Final = re.compile(r"[ \t\r\n]*")  # the same characters that `ReasoningTracker` skips
_NEWLINES: Final = re.compile(r"\n*")


class AnswerParser(IncrementalParser):
    """Parses every chat format except harmony.

    The output may open with a reasoning block. After that, the parser emits text until it meets a marker that opens a
    tool call, and then tries to read a call. If that fails, what it consumed is emitted as text. Trailing whitespace is
    held back until more text follows, so that the padding around markers and calls can be dropped.

    Without `separate_reasoning`, the reasoning and its markers stay in the text. In either mode, a tool call inside a
    closed reasoning block is not a call.
    """

    def __init__(
        self,
        thinking: Thinking | None,
        tool_format: ToolFormat | None,
        functions: Functions | None = None,
        separate_reasoning: bool = True,
    ) -> None:
        super().__init__(self._read(thinking, tool_format, functions or {}))
        self._separate_reasoning = separate_reasoning
        # This is the trailing whitespace that has not been emitted yet.
        self._whitespace: list[str] = []
        self._has_text = False
        self._after_call = False

    def _read(self, thinking: Thinking | None, tool_format: ToolFormat | None, functions: Functions) -> Read[None]:
        if thinking:
            yield from self._read_reasoning(thinking, tool_format, functions)
        if tool_format:
            yield from self._read_calls(thinking, tool_format, functions)
        else:
            self._add(Text, "".join(self._whitespace) + self._cursor.release())
            yield from self._cursor.emit_until(Markers(), lambda text: self._add(Text, text))

    def _read_reasoning(self, thinking: Thinking, tool_format: ToolFormat | None, functions: Functions) -> Read[None]:
        cursor = self._cursor
        yield from cursor.span(_BLANKS)
        if not (yield from cursor.accept(thinking.start)) and not thinking.begun:
            return
        yield from cursor.span(_NEWLINES)
        self._drop_or_emit_marker()
        if tool_format:
            yield from self._read_reasoning_with_calls(thinking.end, tool_format, functions)
        else:
            yield from cursor.emit_until(Markers(thinking.end), self._add_reasoning)
        yield from cursor.accept(thinking.end)
        yield from cursor.span(_NEWLINES)
        self._drop_or_emit_marker()

    def _read_reasoning_with_calls(self, end: str, tool_format: ToolFormat, functions: Functions) -> Read[None]:
        """Reads the reasoning up to its end marker, `end`, or up to the end of the output.

        Some models make their tool calls and stop without ever writing the end marker. Tool calls at the very end of
        such reasoning count as real calls, unless the output was cut short by a length limit or an abort.
        """
        cursor, markers = self._cursor, Markers(end, *tool_format.openers.all)
        trailing = _TrailingCalls(tool_format, functions, self._add_reasoning)
        while (yield from cursor.emit_until(markers, trailing.add)):
            if (yield from cursor.starts_with(end)):
                trailing.flush_as_text()
                return
            trailing.begin()
            yield from cursor.take()
            trailing.add(cursor.release())
        if not cursor.cut_short and (calls := trailing.finish()):
            self._add_calls(calls)
        else:
            trailing.flush_as_text()

    def _drop_or_emit_marker(self) -> None:
        """Drops the reasoning marker that was just consumed, or emits it as text if reasoning is not separated."""
        marker = self._cursor.release()
        if self._separate_reasoning:
            self._whitespace.clear()
        else:
            self._add_text(marker)

    def _read_calls(self, thinking: Thinking | None, tool_format: ToolFormat, functions: Functions) -> Read[None]:
        cursor = self._cursor
        markers = Markers(thinking.start, *tool_format.openers.all) if thinking else tool_format.openers
        self._add_text(cursor.release())
        while (yield from cursor.emit_until(markers, self._add_text)):
            if thinking and (yield from cursor.accept(thinking.start)):
                yield from self._read_later_reasoning(thinking.end, tool_format, functions)
            else:
                self._add_calls_or_text(*(yield from self._try_calls(tool_format, functions)))
        if not self._after_call:
            self._add(Text, "".join(self._whitespace))

    def _read_later_reasoning(self, end: str, tool_format: ToolFormat, functions: Functions) -> Read[None]:
        """Reads a reasoning block that starts in the middle of the answer.

        The model may only be quoting the start marker, so the block is emitted as text. Tool calls inside it are held
        back, and count only if the model stops by itself without writing the end marker.
        """
        cursor, markers = self._cursor, Markers(end, *tool_format.openers.all)
        # Everything from the first tool call on is held back here. Each entry is some tool calls, which may be none,
        # and the text that they were read from.
        held: list[tuple[list[ToolCall], str]] = []

        def add_text(text: str) -> None:
            if held:
                held.append(([], text))
            else:
                self._add_text(text)

        add_text(cursor.release())
        closed = False
        while not closed and (yield from cursor.emit_until(markers, add_text)):
            if (yield from cursor.accept(end)):
                calls, text = list[ToolCall](), cursor.release()
            else:
                calls, text = yield from self._try_calls(tool_format, functions)
            if calls:
                held.append((calls, text))
            else:
                add_text(text)
            closed = not calls and end in text  # A malformed call can consume the end marker.
        for calls, text in held:
            self._add_calls_or_text([] if closed or cursor.cut_short else calls, text)

    def _try_calls(self, tool_format: ToolFormat, functions: Functions) -> Read[tuple[list[ToolCall], str]]:
        """Returns the tool calls at the cursor, if there are any, and the text that was consumed."""
        try:
            calls = yield from tool_format.read(self._cursor, functions)
        except NotACallError:
            calls = []
        return calls, self._cursor.release()

    def _add_calls_or_text(self, calls: list[ToolCall], text: str) -> None:
        if calls:
            self._add_calls(calls)
        else:
            self._add_text(text)

    def _add_reasoning(self, text: str) -> None:
        if self._separate_reasoning:
            self._add(Reasoning, self._hold_whitespace(text, text.rstrip("\n")))
        else:
            self._add_text(text)

    def _add_text(self, text: str) -> None:
        if not text:
            return
        if self._after_call and not self._has_text:
            self._whitespace.clear()
            text = text.lstrip()
        if stripped := self._hold_whitespace(text, text.rstrip()):
            self._has_text, self._after_call = True, False
            self._add(Text, stripped)

    def _add_calls(self, calls: list[ToolCall]) -> None:
        self._pieces += [piece for call in calls for piece in call_pieces(call)]
        self._after_call = True

    def _hold_whitespace(self, text: str, stripped: str) -> str:
        """Holds back the trailing whitespace of `text`, and returns what can be emitted now.

        `stripped` is `text` without that whitespace. Whitespace that was held back earlier is emitted in front of it.
        """
        if not stripped:
            self._whitespace.append(text)
            return ""
        before, self._whitespace = "".join(self._whitespace), [text[len(stripped) :]]
        return before + stripped

    def _add(self, kind: type[Reasoning] | type[Text], text: str) -> None:
        if text:
            self._pieces.append(kind(text))


class _TrailingCalls:
    """Holds back the end of the reasoning for as long as it consists only of tool calls.

    The caller calls `begin` at a marker that may open a tool call, which starts a nested parser, and passes all
    reasoning text to `add`. As soon as the nested parser finds anything but tool calls, the text that was held back is
    passed to the `release` callback as ordinary reasoning.
    """

    def __init__(self, tool_format: ToolFormat, functions: Functions, release: Callable[[str], None]) -> None:
        self._tool_format, self._functions, self._release = tool_format, functions, release
        self._parser: AnswerParser | None = None
        self._held: list[str] = []
        self._pieces: list[Piece] = []

    def begin(self) -> None:
        self._parser = self._parser or AnswerParser(None, self._tool_format, self._functions)

    def add(self, text: str) -> None:
        self._held.append(text)
        pieces = self._parser.feed(text) if self._parser else []
        self._pieces += pieces
        if self._parser is None or any(isinstance(piece, Text) for piece in pieces):
            self.flush_as_text()

    def finish(self) -> list[ToolCall]:
        pieces = blocks(self._pieces + (self._parser.finish("", cut_short=False) if self._parser else []))
        calls = [piece for piece in pieces if isinstance(piece, ToolCall)]
        return calls if len(calls) == len(pieces) else []

    def flush_as_text(self) -> None:
        self._release("".join(self._held))
        self._parser, self._held, self._pieces = None, [], []
