"""Parses harmony, gpt-oss's chat format, in which the output is a series of messages that each name a channel.

A message looks like `<|start|>assistant<|channel|>final<|message|>Hello<|end|>`. Everything before `<|message|>` is its
header. The header of a tool call also names a recipient, as in ` to=functions.get_weather`.
"""

import re
from collections.abc import Collection
from typing import Final

from headrace.text.chat.parsers.cursor import SPACE, Markers, Read
from headrace.text.chat.parsers.incremental import IncrementalParser
from headrace.text.chat.parsers.pieces import Reasoning, Text, ToolCall, call_pieces
from headrace.text.chat.parsers.values import NotACallError, dump_arguments, read_json

PARSER: Final = "gpt-oss"  # the format's name in `--tool-call-parser` and `--reasoning-parser`

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
MARKERS: Final = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)

ASSISTANT: Final = f"{START}assistant"
ANALYSIS, COMMENTARY, FINAL = (f"{CHANNEL}{name}" for name in ("analysis", "commentary", "final"))
TO_FUNCTION: Final = " to=functions."

_HEADER_STARTS: Final = (START, CHANNEL, CONSTRAIN, MESSAGE, " to=")
_HEADER_ENDS: Final = Markers(MESSAGE, END, CALL, RETURN)
_BODY_ENDS: Final = Markers(END, CALL, RETURN)
_CHANNEL: Final = re.compile(r"<\|channel\|>\s*(\w*)")
_RECIPIENT: Final = re.compile(r" to=([^\s<]*)")
_HEADER_FIELD: Final = re.compile(r"<\|(start|channel|constrain)\|>\w*| to=[^\s<]*")


def is_harmony(template: str) -> bool:
    return CHANNEL in template and MESSAGE in template


class HarmonyParser(IncrementalParser):
    """Parses harmony output, in which each message is a header, `<|message|>`, a body and an end marker.

    The body is reasoning if the header names the `analysis` channel, and otherwise text. It is a tool call if the
    header addresses one of the functions in `names`, and the body is a JSON object.

    `header` is the header of a message that the prompt left open, if there is one.
    """

    def __init__(self, header: str, names: Collection[str], separate_reasoning: bool) -> None:
        super().__init__(self._read())
        self._cursor.add(header)
        self._names = names
        self._reasoning_kind: type[Reasoning] | type[Text] = Reasoning if separate_reasoning else Text
        # The text to put before the next piece of each kind, `Reasoning` or `Text`. A kind gets an entry when its first
        # piece is emitted. The entry is a blank line if the next piece starts a new message, and is otherwise empty.
        self._separators: dict[type, str] = {}

    def _read(self) -> Read[None]:
        while (yield from self._cursor.peek()):
            header = yield from self._read_header()
            channel, recipient = _CHANNEL.search(header), _RECIPIENT.search(header)
            kind = self._reasoning_kind if channel and channel[1] == "analysis" else Text
            # If the message has a recipient but is not a valid tool call, emit the recipient and whatever was consumed.
            if recipient and not (yield from self._read_call(recipient[1])):
                self._add(kind, f"to={recipient[1]} {self._cursor.release()}")
            yield from self._read_body(kind)
            # The message has ended. Only the kinds that already have output need a blank line before their next piece.
            self._separators = dict.fromkeys(self._separators, "\n\n")

    def _read_header(self) -> Read[str]:
        """Returns the next message header, or "" if there is none.

        If a header is not closed by `<|message|>`, any words in it besides its markers and their values are emitted as
        text.
        """
        cursor = self._cursor
        while not (yield from self._at_header()):
            if not (yield from cursor.peek()).isspace():
                self._add(Text, cursor.release())
                return ""
            yield from cursor.take()
        cursor.release()  # This discards the whitespace before the header.
        parts: list[str] = []
        yield from cursor.emit_until(_HEADER_ENDS, parts.append)
        header = "".join(parts)
        if (yield from cursor.accept(MESSAGE)):
            cursor.release()  # This discards the marker.
            return header
        words = _HEADER_FIELD.sub("", header).strip()
        # A single word at the end of output that was cut short may be half of a header field, so it is dropped.
        if " " in words or (yield from cursor.peek()) or not cursor.cut_short:
            self._add(Text, words)
        return ""

    def _read_call(self, recipient: str) -> Read[bool]:
        cursor, name = self._cursor, recipient.removeprefix("functions.")
        if name not in self._names:
            return False
        yield from cursor.span(SPACE)
        try:
            arguments = dump_arguments((yield from read_json(cursor)))
        except NotACallError:
            return False
        yield from cursor.span(SPACE)
        cursor.release()  # This discards the call's text, which the `ToolCall` replaces.
        self._pieces += call_pieces(ToolCall(name, arguments))
        return True

    def _read_body(self, kind: type[Reasoning] | type[Text]) -> Read[None]:
        """Reads a message body and its end marker.

        The text may quote an end marker, so a marker ends the body only before a header or at the end of the output.
        """
        cursor = self._cursor
        while (yield from cursor.emit_until(_BODY_ENDS, lambda text: self._add(kind, text))):
            for marker in _BODY_ENDS.all:
                if (yield from cursor.accept(marker)):
                    break
            if (yield from self._at_header()) or not (yield from cursor.peek()):
                cursor.release()  # This discards the end marker.
                return
            self._add(kind, cursor.release())

    def _at_header(self) -> Read[bool]:
        for start in _HEADER_STARTS:
            if (yield from self._cursor.starts_with(start)):
                return True
        return False

    def _add(self, kind: type[Reasoning] | type[Text], text: str) -> None:
        if text:
            self._pieces.append(kind(self._separators.get(kind, "") + text))
            self._separators[kind] = ""
