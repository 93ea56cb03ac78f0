"""Parses the message headers of harmony, gpt-oss's chat format, which Muse has adopted too.

A message looks like `<|start|>assistant<|channel|>final<|message|>Hello<|end|>`. Everything before `<|message|>` is its
header. The header of a tool call also names a recipient, as in ` to=functions.get_weather`.
"""

import re
from typing import Final

from headrace.text.chat.formats.description import CallForm, ChatFormat
from headrace.text.chat.parsers.cursor import SPACE, Markers, Read
from headrace.text.chat.parsers.messages import Kind, MessageParser
from headrace.text.chat.parsers.pieces import Reasoning, Text

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"

ASSISTANT: Final = f"{START}assistant"
ANALYSIS: Final = f"{CHANNEL}analysis"

_HEADER_STARTS: Final = (START, CHANNEL, CONSTRAIN, MESSAGE, " to=", "to=self")
_CHANNEL: Final = re.compile(r"<\|channel\|>\s*\w*")
_RECIPIENT: Final = re.compile(r"(?:^| )to=([^\s<]*)")
_HEADER_FIELD: Final = re.compile(r"<\|(start|channel|constrain)\|>\w*| to=[^\s<]*")


def has_harmony_headers(chat_format: ChatFormat) -> bool:
    return chat_format.message_start == ASSISTANT and any(each.endswith(MESSAGE) for each in chat_format.text_starts)


class HarmonyParser(MessageParser):
    """A `MessageParser` for headers whose fields come in any order, and may name any channel or recipient.

    A message to a recipient that is not an offered function is kept as reasoning or text that starts with `to=NAME`.
    """

    def _call_forms(self) -> list[CallForm]:
        """Returns the part of a call that follows its header."""
        for form in self._format.calls:
            for at, part in enumerate(form.parts):
                if isinstance(part, str) and MESSAGE in part:
                    return [CallForm((part.partition(MESSAGE)[2], *form.parts[at + 1 :]))]
        return []

    def _read_header(self, default: Kind) -> Read[Kind]:
        cursor = self._cursor
        if (header := (yield from self._read_fields())) is None:
            return default
        channel, recipient = _CHANNEL.search(header), _RECIPIENT.search(header)
        fields = ["".join(field[0].split()) + MESSAGE for field in (channel, recipient) if field]
        reasoning = self._format.reasoning
        kind: Kind = Reasoning if reasoning and reasoning.start in fields else Text
        known = (*self._format.text_starts, *(reasoning.markers if reasoning else ()))
        if recipient and fields[-1] not in map(str.strip, known):
            self._broken_call_prefix = f"to={recipient[1]} "
            if (yield from self._calls.read(self._add_call, recipient[1])):
                yield from cursor.span(SPACE)
            else:
                self._add(kind, self._broken_call_prefix + cursor.release())
            cursor.release()
        return kind

    def _read_fields(self) -> Read[str | None]:
        """Reads and returns a header, or returns None if there is none.

        If a header is not closed by `<|message|>`, any words in it besides its markers and their values are emitted as
        text.
        """
        cursor = self._cursor
        while not (yield from self._sees_header()):
            if not (yield from cursor.peek()).isspace():
                cursor.rewind(0)
                return None
            yield from cursor.take()
        cursor.release()  # This discards the whitespace before the header.
        parts: list[str] = []
        yield from cursor.emit_until(Markers(MESSAGE, *self._ends.all), parts.append)
        header = "".join(parts)
        if (yield from cursor.accept(MESSAGE)):
            cursor.release()  # This discards the marker.
            return header
        words = _HEADER_FIELD.sub("", header).strip()
        # A single word at the end of output that was cut short may be half of a header field, so it is dropped.
        if " " in words or (yield from cursor.peek()) or not cursor.cut_short:
            self._add(Text, words)
        return ""

    def _ends_message(self, kind: Kind, marker: str) -> Read[bool]:
        return self._sees_header()

    def _sees_header(self) -> Read[bool]:
        return bool((yield from self._cursor.look_ahead(self._cursor.accept_any(_HEADER_STARTS))))
