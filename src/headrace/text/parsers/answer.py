"""Splits an answer into reasoning, text and tool calls."""

import re
from typing import Final

from headrace.core.constraint import Thinking
from headrace.text.parsers.cursor import Markers, Read
from headrace.text.parsers.incremental import IncrementalParser
from headrace.text.parsers.pieces import Reasoning, Text, ToolCall
from headrace.text.parsers.tool_formats import Functions, ToolFormat
from headrace.text.parsers.values import NotACallError

_BLANKS: Final = re.compile(r"[ \t\r\n]*")  # as `ThoughtTracker` skips them
_NEWLINES: Final = re.compile(r"\n*")


class AnswerParser(IncrementalParser):
    def __init__(self, thinking: Thinking | None, form: ToolFormat | None, functions: Functions | None = None) -> None:
        super().__init__(self._read(thinking, form, functions or {}))
        self._gap: list[str] = []  # whitespace that may turn out to be only the layout around a marker
        self._has_text = False
        self._after_call = False

    def _read(self, thinking: Thinking | None, form: ToolFormat | None, functions: Functions) -> Read[None]:
        if thinking:
            yield from self._read_thought(thinking)
        if form:
            yield from self._read_calls(form, functions)
        else:
            self._add(Text, self._cursor.release())
            yield from self._cursor.pass_until(Markers(), lambda text: self._add(Text, text))

    def _read_thought(self, thinking: Thinking) -> Read[None]:
        cursor = self._cursor
        yield from cursor.span(_BLANKS)
        if not (yield from cursor.accept(thinking.start)) and not thinking.begun:
            return
        yield from cursor.span(_NEWLINES)
        cursor.release()
        yield from cursor.pass_until(Markers(thinking.end), self._add_reasoning)
        yield from cursor.accept(thinking.end)
        yield from cursor.span(_NEWLINES)
        cursor.release()
        self._gap.clear()

    def _read_calls(self, form: ToolFormat, functions: Functions) -> Read[None]:
        self._add_text(self._cursor.release())
        while (yield from self._cursor.pass_until(form.openers, self._add_text)):
            try:
                self._add_calls((yield from form.read(self._cursor, functions)))
            except NotACallError:
                self._add_text(self._cursor.release())
        if not self._after_call:
            self._add(Text, "".join(self._gap))

    def _add_reasoning(self, text: str) -> None:
        self._add(Reasoning, self._hold_gap(text, text.rstrip("\n")))

    def _add_text(self, text: str) -> None:
        if self._after_call and not self._has_text:
            self._gap.clear()
            text = text.lstrip()
        if words := self._hold_gap(text, text.rstrip()):
            self._has_text, self._after_call = True, False
            self._add(Text, words)

    def _add_calls(self, calls: list[ToolCall]) -> None:
        self._cursor.release()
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
