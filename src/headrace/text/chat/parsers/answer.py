"""Splits an answer into reasoning, text and tool calls."""

import re
from collections.abc import Callable
from typing import Final

from headrace.core.constraint import Thinking
from headrace.text.chat.parsers.cursor import Markers, Read
from headrace.text.chat.parsers.incremental import IncrementalParser
from headrace.text.chat.parsers.pieces import Piece, Reasoning, Text, ToolCall
from headrace.text.chat.parsers.tool_formats import Functions, ToolFormat
from headrace.text.chat.parsers.values import NotACallError

_BLANKS: Final = re.compile(r"[ \t\r\n]*")  # as `ThoughtTracker` skips them
_NEWLINES: Final = re.compile(r"\n*")


class AnswerParser(IncrementalParser):
    """Without `separate_reasoning` a thought stays in the text, with its markers. It holds no call either way."""

    def __init__(
        self,
        thinking: Thinking | None,
        form: ToolFormat | None,
        functions: Functions | None = None,
        separate_reasoning: bool = True,
    ) -> None:
        super().__init__(self._read(thinking, form, functions or {}))
        self._separate = separate_reasoning
        self._gap: list[str] = []  # whitespace that may turn out to be only the layout around a marker
        self._has_text = False
        self._after_call = False

    def _read(self, thinking: Thinking | None, form: ToolFormat | None, functions: Functions) -> Read[None]:
        if thinking:
            yield from self._read_thought(thinking, form, functions)
        if form:
            yield from self._read_calls(thinking, form, functions)
        else:
            self._add(Text, "".join(self._gap) + self._cursor.release())
            yield from self._cursor.pass_until(Markers(), lambda text: self._add(Text, text))

    def _read_thought(self, thinking: Thinking, form: ToolFormat | None, functions: Functions) -> Read[None]:
        cursor = self._cursor
        yield from cursor.span(_BLANKS)
        if not (yield from cursor.accept(thinking.start)) and not thinking.begun:
            return
        yield from cursor.span(_NEWLINES)
        self._pass_marker()
        if form:
            yield from self._read_thought_with_calls(thinking.end, form, functions)
        else:
            yield from cursor.pass_until(Markers(thinking.end), self._add_reasoning)
        yield from cursor.accept(thinking.end)
        yield from cursor.span(_NEWLINES)
        self._pass_marker()

    def _read_thought_with_calls(self, end: str, form: ToolFormat, functions: Functions) -> Read[None]:
        """Some models make their calls and stop, without closing the thought. Only such calls count."""
        cursor, markers = self._cursor, Markers(end, *form.openers.all)
        trailing = _TrailingCalls(form, functions, self._add_reasoning)
        while (yield from cursor.pass_until(markers, trailing.add)):
            if (yield from cursor.sees(end)):
                trailing.give_up()
                return
            trailing.begin()
            yield from cursor.take()
            trailing.add(cursor.release())
        if not cursor.cut_short and (calls := trailing.finish()):
            self._add_calls(calls)
        else:
            trailing.give_up()

    def _pass_marker(self) -> None:
        marker = self._cursor.release()
        if self._separate:
            self._gap.clear()
        else:
            self._add_text(marker)

    def _read_calls(self, thinking: Thinking | None, form: ToolFormat, functions: Functions) -> Read[None]:
        cursor = self._cursor
        markers = Markers(thinking.start, *form.openers.all) if thinking else form.openers
        self._add_text(cursor.release())
        while (yield from cursor.pass_until(markers, self._add_text)):
            if thinking and (yield from cursor.accept(thinking.start)):
                yield from self._read_later_thought(thinking.end, form, functions)
            else:
                self._add_calls_or_text(*(yield from self._try_calls(form, functions)))
        if not self._after_call:
            self._add(Text, "".join(self._gap))

    def _read_later_thought(self, end: str, form: ToolFormat, functions: Functions) -> Read[None]:
        """A start marker within an answer may be a mere quotation, so what follows it stays in the text.

        Its calls are held back, and count only if the answer ends by itself before any end marker.
        """
        cursor, markers = self._cursor, Markers(end, *form.openers.all)
        held: list[tuple[list[ToolCall], str]] = []

        def add_text(text: str) -> None:
            if held:
                held.append(([], text))
            else:
                self._add_text(text)

        add_text(cursor.release())
        closed = False
        while not closed and (yield from cursor.pass_until(markers, add_text)):
            if (yield from cursor.accept(end)):
                calls, text = list[ToolCall](), cursor.release()
            else:
                calls, text = yield from self._try_calls(form, functions)
            if calls:
                held.append((calls, text))
            else:
                add_text(text)
            closed = not calls and end in text  # A malformed call can take the end marker with it.
        for calls, text in held:
            self._add_calls_or_text([] if closed or cursor.cut_short else calls, text)

    def _try_calls(self, form: ToolFormat, functions: Functions) -> Read[tuple[list[ToolCall], str]]:
        """The calls at the cursor, if there are any, and the text that was read."""
        try:
            calls = yield from form.read(self._cursor, functions)
        except NotACallError:
            calls = []
        return calls, self._cursor.release()

    def _add_calls_or_text(self, calls: list[ToolCall], text: str) -> None:
        if calls:
            self._add_calls(calls)
        else:
            self._add_text(text)

    def _add_reasoning(self, text: str) -> None:
        if self._separate:
            self._add(Reasoning, self._hold_gap(text, text.rstrip("\n")))
        else:
            self._add_text(text)

    def _add_text(self, text: str) -> None:
        if not text:
            return
        if self._after_call and not self._has_text:
            self._gap.clear()
            text = text.lstrip()
        if words := self._hold_gap(text, text.rstrip()):
            self._has_text, self._after_call = True, False
            self._add(Text, words)

    def _add_calls(self, calls: list[ToolCall]) -> None:
        self._pieces += calls
        self._after_call = True

    def _hold_gap(self, text: str, words: str) -> str:
        """`words` is `text` without the whitespace at its end. Return what can go out now."""
        if not words:
            self._gap.append(text)
            return ""
        before, self._gap = "".join(self._gap), [text[len(words) :]]
        return before + words

    def _add(self, kind: type[Reasoning] | type[Text], text: str) -> None:
        if text:
            self._pieces.append(kind(text))


class _TrailingCalls:
    """Holds back the end of a thought for as long as it is nothing but calls."""

    def __init__(self, form: ToolFormat, functions: Functions, release: Callable[[str], None]) -> None:
        self._form, self._functions, self._release = form, functions, release
        self._parser: AnswerParser | None = None
        self._held: list[str] = []
        self._pieces: list[Piece] = []

    def begin(self) -> None:
        self._parser = self._parser or AnswerParser(None, self._form, self._functions)

    def add(self, text: str) -> None:
        self._held.append(text)
        pieces = self._parser.feed(text) if self._parser else []
        self._pieces += pieces
        if self._parser is None or not all(isinstance(piece, ToolCall) for piece in pieces):
            self.give_up()

    def finish(self) -> list[ToolCall]:
        pieces = self._pieces + (self._parser.finish("", cut_short=False) if self._parser else [])
        calls = [piece for piece in pieces if isinstance(piece, ToolCall)]
        return calls if len(calls) == len(pieces) else []

    def give_up(self) -> None:
        self._release("".join(self._held))
        self._parser, self._held, self._pieces = None, [], []
