"""Parses output that is a series of messages, each with a header that says whether it is reasoning, text or a call."""

from msgspec.structs import replace

from headrace.text.chat.formats.description import CallForm, ChatFormat
from headrace.text.chat.parsers.calls import CallPiece, CallReader, Functions
from headrace.text.chat.parsers.cursor import Markers, Read
from headrace.text.chat.parsers.incremental import IncrementalParser
from headrace.text.chat.parsers.pieces import BrokenCall, Reasoning, Text

Kind = type[Reasoning] | type[Text]


class MessageParser(IncrementalParser):
    """Parses a format that has a `message_start`.

    Several messages of one kind are joined with a blank line. A message without a header is text, or reasoning if it is
    the first and the output starts `in_reasoning`. With `in_text`, the output continues the text of a message.
    """

    def __init__(
        self,
        chat_format: ChatFormat,
        functions: Functions,
        separate_reasoning: bool,
        in_reasoning: bool,
        in_text: bool,
        constrained: bool,
    ) -> None:
        super().__init__(self._read(Reasoning if in_reasoning else Text, in_text))
        self._format, self._separate_reasoning = chat_format, separate_reasoning
        self._reasoning_ends = (chat_format.reasoning.end,) if chat_format.reasoning else ()
        self._ends = Markers(*chat_format.text_ends, *self._reasoning_ends)
        followers = (*self._ends.all, chat_format.message_start)
        self._calls = CallReader(self._cursor, self._call_forms(), functions, followers, looks_ahead=not constrained)
        # The text to put before the next piece of each kind. A kind gets an entry when its first piece is emitted. The
        # entry is a blank line if the next piece starts a new message, and is otherwise empty.
        self._separators: dict[Kind, str] = {}
        self._broken_call_prefix = ""

    def _call_forms(self) -> list[CallForm]:
        """Returns the forms of the calls within one message."""
        start = self._format.message_start
        return [replace(form, separator="") if start in (form.separator or "") else form for form in self._format.calls]

    def _read(self, default: Kind, in_text: bool) -> Read[None]:
        cursor = self._cursor
        if in_text:
            yield from self._read_body(Text)
            self._end_message()
        while (yield from cursor.peek()):
            kind = yield from self._read_header(default)
            # A call may end with its message's end marker.
            if not (yield from cursor.sees(self._format.message_start)):
                yield from self._read_body(kind)
            self._end_message()
            default = Text

    def _read_header(self, default: Kind) -> Read[Kind]:
        """Reads a message's header, and its calls if it has any. Returns the kind of the rest of the message."""
        cursor = self._cursor
        yield from cursor.accept_spaced(self._format.message_start)
        cursor.release()
        kind = yield from self._accept_header()
        if kind is None and default is Text and not (yield from self._calls.read(self._add_call)):
            self._add(Text, cursor.release())
        cursor.release()
        return kind or default

    def _accept_header(self) -> Read[Kind | None]:
        cursor, reasoning, starts = self._cursor, self._format.reasoning, self._format.text_starts
        if reasoning and (yield from cursor.accept_spaced(reasoning.start)):
            return Reasoning
        if (yield from cursor.accept_any(starts)) or (
            yield from cursor.accept_spaced(*filter(None, map(str.lstrip, starts)))
        ):
            return Text
        return None

    def _read_body(self, kind: Kind) -> Read[None]:
        """Reads the rest of a message, and its end marker."""
        if self._format.text_ends or kind is Reasoning:
            yield from self._read_to_end_marker(kind)
        else:
            yield from self._read_to_next_message()

    def _end_message(self) -> None:
        self._separators = dict.fromkeys(self._separators, "\n\n")

    def _read_to_end_marker(self, kind: Kind) -> Read[None]:
        """The text may quote an end marker, so one ends it only before a header or at the end of the output."""
        cursor = self._cursor
        while (yield from cursor.emit_until(self._ends, lambda text: self._add(kind, text))):
            marker = yield from cursor.accept_any(self._ends.all)
            while (yield from cursor.accept_any(self._ends.all)):
                pass
            yield from cursor.skip_cut_marker([self._format.message_start])
            if (yield from self._ends_message(kind, marker)) or (yield from cursor.sees_end()):
                cursor.release()
                return
            self._add(kind, cursor.release())

    def _ends_message(self, kind: Kind, marker: str) -> Read[bool]:
        if kind is Reasoning and marker in self._reasoning_ends:
            return True  # A grammar takes effect here, whatever follows.
        if (yield from self._cursor.sees(self._format.message_start)):
            return True
        return (yield from self._cursor.look_ahead(self._accept_header())) is not None

    def _read_to_next_message(self) -> Read[None]:
        """Reads text that has no end marker. It may quote `message_start`, as a Python prompt quotes Functionary's."""
        cursor, start = self._cursor, self._format.message_start
        while (yield from cursor.emit_until(Markers(start), lambda text: self._add(Text, text))):
            mark = cursor.mark()
            yield from cursor.accept(start)
            if not self._format.text_starts or (yield from self._accept_header()):
                cursor.rewind(mark)
                return
            self._broken_call_prefix = start
            if (yield from self._calls.read(self._add_call)):
                cursor.release()
            else:
                self._add(Text, cursor.release())

    def _add_call(self, piece: CallPiece) -> None:
        if isinstance(piece, BrokenCall):
            piece = BrokenCall(self._separators.get(Text, "") + self._broken_call_prefix + piece.text)
            self._separators[Text] = ""
        self._pieces.append(piece)

    def _add(self, kind: Kind, text: str) -> None:
        kind = kind if self._separate_reasoning else Text
        if text:
            self._pieces.append(kind(self._separators.get(kind, "") + text))
            self._separators[kind] = ""
