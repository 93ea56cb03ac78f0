"""Splits a model's streamed output into reasoning, text and tool calls, as its `ChatFormat` describes them."""

import re
from collections.abc import Callable
from typing import Final

from headrace.core.constraint import Thinking
from headrace.text.chat.formats.description import ChatFormat
from headrace.text.chat.parsers.calls import CallPiece, CallReader, Functions
from headrace.text.chat.parsers.cursor import Markers, Read
from headrace.text.chat.parsers.harmony import HarmonyParser, has_harmony_headers
from headrace.text.chat.parsers.incremental import IncrementalParser
from headrace.text.chat.parsers.messages import MessageParser
from headrace.text.chat.parsers.pieces import BrokenCall, CallEnd, Piece, Reasoning, Text

_BLANKS: Final = re.compile(r"[ \t\r\n]*")  # the same characters that `ReasoningTracker` skips
_NEWLINES: Final = re.compile(r"\n*")


def create_parser(
    chat_format: ChatFormat,
    thinking: Thinking | None,
    functions: Functions,
    *,
    separate_reasoning: bool = True,
    in_text: bool = False,
    constrained: bool = False,
) -> IncrementalParser:
    """Returns the parser for one output.

    `thinking` is the reasoning section that may open the output. Without `separate_reasoning`, reasoning is returned as
    text. With `in_text`, the output continues the text of an answer. `constrained` says that a grammar governs the
    calls. That grammar takes effect at a marker, so a call that has lost all its opening markers must then stay text.
    The grammar also decides where each value ends, whatever follows the call.
    """
    if not chat_format.message_start:
        return _AnswerParser(chat_format, thinking, functions, separate_reasoning, in_text, constrained)
    parser = HarmonyParser if has_harmony_headers(chat_format) else MessageParser
    in_reasoning = thinking is not None and thinking.begun
    return parser(chat_format, functions, separate_reasoning, in_reasoning, in_text, constrained)


class _AnswerParser(IncrementalParser):
    """Parses a format whose output is one message.

    The output may open with a reasoning block. After that, the parser emits text until it meets a marker that opens a
    tool call, and then tries to read a call. If that fails, what it consumed is emitted as text. Trailing whitespace is
    held back until more text follows, so that the padding around markers and calls can be dropped.

    Without `separate_reasoning`, the reasoning and its markers stay in the text. In either mode, a tool call inside a
    closed reasoning block is not a call.
    """

    def __init__(
        self,
        chat_format: ChatFormat,
        thinking: Thinking | None,
        functions: Functions,
        separate_reasoning: bool = True,
        in_text: bool = False,
        constrained: bool = False,
        looks_ahead: bool = True,
    ) -> None:
        super().__init__(self._read(thinking, in_text))
        self._format, self._functions, self._separate_reasoning = chat_format, functions, separate_reasoning
        self._text_starts = tuple(filter(None, map(str.strip, chat_format.text_starts)))
        self._text_ends = tuple(filter(None, map(str.strip, chat_format.text_ends)))
        followers = self._text_starts + self._text_ends
        self._calls = CallReader(self._cursor, chat_format.calls, functions, followers, looks_ahead and not constrained)
        self._bare_openers = () if constrained else self._calls.bare_openers
        self._whitespace: list[str] = []  # the trailing whitespace that has not been emitted yet
        self._has_text = False
        self._after_call = False
        self._at_line_start = not in_text
        self._quoted_starts = 0  # the start markers that the text has quoted, and not yet closed

    def _read(self, thinking: Thinking | None, in_text: bool) -> Read[None]:
        if not in_text:
            if thinking:
                yield from self._read_reasoning(thinking)
            yield from self._skip_text_start()
        yield from self._read_answer(thinking if self._calls.openers else None)

    def _read_reasoning(self, thinking: Thinking) -> Read[None]:
        cursor = self._cursor
        yield from cursor.span(_BLANKS)
        if not (yield from cursor.accept(thinking.start)) and not thinking.begun:
            cursor.rewind(0)
            return
        yield from cursor.span(_NEWLINES)
        self._drop_or_emit_marker()
        yield from self._read_reasoning_text(thinking.end)
        yield from cursor.accept(thinking.end)
        yield from cursor.span(_NEWLINES)
        self._drop_or_emit_marker()

    def _read_reasoning_text(self, end: str) -> Read[None]:
        """Reads the reasoning up to its end marker, `end`, or up to the end of the output.

        Some models make their tool calls and stop without ever writing the end marker. Tool calls at the very end of
        such reasoning count as real calls, unless the output was cut short by a length limit or an abort.
        """
        cursor, markers = self._cursor, Markers(end, *self._calls.openers)
        # A call that text follows does not count here, so looking ahead would only hold back the reasoning.
        trailing = _TrailingCalls(
            lambda: _AnswerParser(self._format, None, self._functions, looks_ahead=False), self._add_reasoning
        )
        while (yield from cursor.emit_until(markers, trailing.add)):
            if (yield from cursor.starts_with(end)):
                trailing.flush_as_text()
                return
            trailing.begin()
            yield from cursor.take()
            trailing.add(cursor.release())
        if not cursor.cut_short and (calls := trailing.finish()):
            self._pieces += calls
            self._after_call = True
        else:
            trailing.flush_as_text()

    def _drop_or_emit_marker(self) -> None:
        """Drops the reasoning marker that was just consumed, or emits it as text if reasoning is not separated."""
        marker = self._cursor.release()
        if self._separate_reasoning:
            self._whitespace.clear()
        else:
            self._add_text(marker)

    def _read_answer(self, thinking: Thinking | None) -> Read[None]:
        cursor, calls = self._cursor, self._calls
        text_markers = self._text_starts + self._text_ends
        markers = Markers(*([thinking.start] if thinking else []), *text_markers, *calls.openers, *self._bare_openers)
        while (yield from cursor.emit_until(markers, self._add_text)):
            if thinking and (yield from cursor.accept(thinking.start)):
                yield from self._read_later_reasoning(thinking.end)
            elif marker := (yield from cursor.accept_any(text_markers)):
                yield from self._read_after_text_marker(marker)
            elif (self._at_line_start or (yield from cursor.sees(*calls.openers))) and (
                yield from calls.read(self._add_call)
            ):
                cursor.release()
                if self._after_call:
                    yield from self._skip_text_start()
            else:
                self._add_text((yield from self._release_failed_call()))
        if not self._after_call:
            self._add(Text, "".join(self._whitespace))

    def _skip_text_start(self) -> Read[None]:
        yield from self._cursor.accept_spaced(*self._text_starts)
        self._cursor.release()

    def _read_after_text_marker(self, marker: str) -> Read[None]:
        """Drops the marker that was just consumed if it ends the text, and emits it if the text only quotes it."""
        cursor = self._cursor
        followers = (*self._text_starts, *self._text_ends, *self._calls.openers)
        if marker in self._text_starts:
            self._quoted_starts += 1
        elif self._quoted_starts:
            self._quoted_starts -= 1
        else:
            yield from cursor.skip_cut_marker(self._text_ends)
            if (yield from cursor.sees(*followers)) or (yield from cursor.sees_end()):
                yield from self._skip_text_start()
                return
        self._add_text(cursor.release())

    def _read_later_reasoning(self, end: str) -> Read[None]:
        """Reads a reasoning block that starts in the middle of the answer.

        The model may only be quoting the start marker, so the block is emitted as text. Tool calls inside it are held
        back, and count only if the model stops by itself without writing the end marker.
        """
        cursor, markers = self._cursor, Markers(end, *self._calls.openers)
        # Everything from the first tool call on is held back here. Each entry is the pieces of some tool calls, which
        # may be none, and the text that they were read from.
        held: list[tuple[list[CallPiece], str]] = []

        def add_text(text: str) -> None:
            if held:
                held.append(([], text))
            else:
                self._add_text(text)

        add_text(cursor.release())
        closed = False
        while not closed and (yield from cursor.emit_until(markers, add_text)):
            pieces: list[CallPiece] = []
            if not (yield from cursor.accept(end)):
                yield from self._calls.read(pieces.append)
            if pieces and isinstance(pieces[-1], CallEnd):
                held.append((pieces, cursor.release()))
            else:
                add_text(text := (yield from self._release_failed_call()))
                closed = end in text  # A malformed call can consume the end marker.
        for pieces, text in held:
            if closed or cursor.cut_short or not pieces:
                self._add_text(text)
            else:
                for piece in pieces:
                    self._add_call(piece)

    def _release_failed_call(self) -> Read[str]:
        """Returns what was consumed in vain, or else the next character, so that the parser always moves on."""
        if not self._cursor.mark():
            yield from self._cursor.take()
        return self._cursor.release()

    def _add_reasoning(self, text: str) -> None:
        if self._separate_reasoning:
            self._add(Reasoning, self._hold_whitespace(text, text.rstrip("\n")))
        else:
            self._add_text(text)

    def _add_text(self, text: str) -> None:
        self._add(Text, self._spaced(text))

    def _add_call(self, piece: CallPiece) -> None:
        if isinstance(piece, BrokenCall):
            piece = BrokenCall(self._spaced(piece.text))
        elif isinstance(piece, CallEnd):
            self._after_call = self._at_line_start = True
        self._pieces.append(piece)

    def _spaced(self, text: str) -> str:
        """Returns what can be emitted now of the answer's next `text`, with the whitespace that was held back."""
        if visible := text.rstrip(" "):
            self._at_line_start = visible.endswith("\n")
        if self._after_call and not self._has_text:
            self._whitespace.clear()
            text = text.lstrip()
        if stripped := self._hold_whitespace(text, text.rstrip()):
            self._has_text, self._after_call = True, False
        return stripped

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

    def __init__(self, create_parser: Callable[[], IncrementalParser], release: Callable[[str], None]) -> None:
        self._create_parser, self._release = create_parser, release
        self._parser: IncrementalParser | None = None
        self._held: list[str] = []
        self._pieces: list[Piece] = []

    def begin(self) -> None:
        self._parser = self._parser or self._create_parser()

    def add(self, text: str) -> None:
        self._held.append(text)
        pieces = self._parser.feed(text) if self._parser else []
        self._pieces += pieces
        if self._parser is None or _has_text(pieces):
            self.flush_as_text()

    def finish(self) -> list[Piece]:
        """Returns the pieces of the calls that were held back, or none if they are not all complete."""
        pieces = self._pieces + (self._parser.finish("", cut_short=False) if self._parser else [])
        return [] if _has_text(pieces) else pieces

    def flush_as_text(self) -> None:
        self._release("".join(self._held))
        self._parser, self._held, self._pieces = None, [], []


def _has_text(pieces: list[Piece]) -> bool:
    return any(isinstance(piece, Text | BrokenCall) for piece in pieces)
