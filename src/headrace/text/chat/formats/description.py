"""Describes how a model marks reasoning, text and tool calls in its output.

A description is plain data. The streaming parser, the writer of calls and the tool-call grammar are all derived from
it, so no other code knows a format by name. `builtin.py` has examples.

Whitespace at either edge of a literal is written as given, and read leniently: any amount is accepted, or none. The
exception is whitespace that touches `Slot.VALUE`, of which at most the given characters are removed from the value.
"""

from collections.abc import Iterator
from enum import IntEnum, auto

from msgspec import Struct

from headrace.core.constraint import Thinking


class Slot(IntEnum):
    """A place for text that differs from call to call. It is an `IntEnum` so that JSON can tell it from a literal."""

    NAME = auto()  # the function's name; if it comes twice, both must agree
    ID = auto()  # the call's id, which the parser drops
    INDEX = auto()  # the call's number, which the parser drops
    KEY = auto()  # an argument's name; it comes twice if the closing tag repeats it
    TYPE = auto()  # an argument's type, as `TagArguments` spells it
    VALUE = auto()  # an argument's value: a string as it is, and anything else as JSON


class OneOf(Struct, frozen=True, tag=True):
    """A literal with several spellings, which may include "". The first is the one that is written."""

    spellings: tuple[str, ...]


class JsonArguments(Struct, frozen=True, tag=True):
    """Arguments as a JSON object: `{"x": 1}`."""


class PythonArguments(Struct, frozen=True, tag=True):
    """Arguments as Python keywords, with their parentheses: `(x=1, y="a")`."""


class GemmaArguments(Struct, frozen=True, tag=True):
    """Arguments like JSON, but with bare, sorted keys, and strings that have no escapes: `{x:1,y:<|"|>a<|"|>}`."""

    quote: str = '<|"|>'


class TagArguments(Struct, frozen=True, tag=True):
    """Arguments as a series of tags: `<parameter=x>1</parameter>`. The parser also reads a JSON object in their place.

    Strings have no quotes, so unless there is a `Slot.TYPE`, only the function's schema tells 1 from "1".
    """

    parts: tuple[str | Slot, ...]  # one argument; it starts with a literal, and a literal follows each slot
    separator: str = ""  # whitespace between two arguments
    string_type: str = "string"  # what `Slot.TYPE` says for a string
    other_type: str | None = None  # what it says for any other value, or None for the name of the value's JSON type
    # If this is set, an object is written as nested tags, and an array as nested tags that all have this key.
    item_key: str | None = None
    cdata: bool = False  # whether a string with `<`, `&` or a line break is wrapped in `<![CDATA[` and `]]>`


class JsonCall(Struct, frozen=True, tag=True):
    """A JSON object that holds both the name and the arguments: `{"name": "f", "arguments": {"x": 1}}`.

    The parser takes the keys in any order. Without a `name_key`, the name is the only key: `{"f": {"x": 1}}`.
    """

    name_key: str | None = "name"
    arguments_key: str = "arguments"
    id_key: str | None = None  # the key of the call's id, a string that the model may leave out
    id_first: bool = False  # whether the id is written before the name, and not after the arguments


Arguments = JsonArguments | PythonArguments | GemmaArguments | TagArguments
Part = str | Slot | OneOf | JsonCall | Arguments


class CallForm(Struct, frozen=True):
    """One way to write a run of tool calls: `start`, then the calls with `separator` between them, then `end`."""

    # One call. It has either a `JsonCall`, or a `Slot.NAME` and later one kind of `Arguments`.
    parts: tuple[Part, ...]
    start: str = ""
    separator: str | None = ""  # None if an answer has at most one call
    end: str = ""
    first_index: int = 0  # the `Slot.INDEX` of the first call

    def literals(self) -> Iterator[str]:
        yield from (self.start, self.separator or "", self.end)
        for part in self.parts:
            match part:
                case str():
                    yield part
                case OneOf():
                    yield from part.spellings
                case GemmaArguments():
                    yield part.quote
                case TagArguments():
                    yield from (each for each in part.parts if isinstance(each, str))


class ReasoningFormat(Struct, frozen=True):
    """The markers around a model's reasoning. They have no whitespace at their edges."""

    start: str = "<think>"
    end: str = "</think>"
    always: bool = False  # whether the model reasons even if nothing writes the start marker
    unasked: bool = False  # whether the model may write the markers even with reasoning turned off
    variants: tuple[tuple[str, str], ...] = ()  # other pairs of markers, which count only if the prompt opens them

    @property
    def every_marker(self) -> tuple[str, ...]:
        return *self.markers, *(marker for pair in self.variants for marker in pair)

    @property
    def markers(self) -> tuple[str, str]:
        return self.start, self.end

    def after(self, prompt: str, wanted: bool) -> Thinking | None:
        """Returns the reasoning settings for the output that follows `prompt`, or None if the output has no reasoning.

        `wanted` says whether the request asks for reasoning. It is ignored if the chat template ended the prompt with a
        marker: after the start marker the model is already reasoning, and after the end marker it will not reason.
        """
        tail = prompt.rstrip()
        for start, end in (self.markers, *self.variants):
            if tail.endswith(start):
                return Thinking(start, end, begun=True)
        if tail.endswith(self.end) or not (wanted or self.always or self.unasked):
            return None
        return Thinking(self.start, self.end, begun=wanted and self.always)

    def continuing(self, text: str) -> Thinking | None:
        """Returns the reasoning settings for continuing the assistant message `text`.

        The result is None unless `text` opens a reasoning block and does not close it.
        """
        unclosed = text.lstrip().startswith(self.start) and self.end not in text
        return Thinking(self.start, self.end, begun=True) if unclosed else None


class ChatFormat(Struct, frozen=True, kw_only=True):
    """How one model family marks reasoning, text and tool calls."""

    reasoning: ReasoningFormat | None = None
    calls: tuple[CallForm, ...] = ()  # The parser reads every form. The first is the one that is written.
    # The markers that may come before and after the answer's text, such as `<response>` and `</response>`. The parser
    # drops them there, and keeps one that the text only quotes. The first of each is the one that is written.
    text_starts: tuple[str, ...] = ()
    text_ends: tuple[str, ...] = ()
    # If this is set, the output is a series of messages that each begin with it, and the prompt may have written the
    # first one. It is followed by the reasoning's start marker, one of `text_starts`, or a call. A call is recognized
    # only there, so its form may begin with the bare name.
    message_start: str = ""

    @property
    def marks_text(self) -> bool:
        """Whether even a plain answer has markers, which the parser must drop."""
        return bool(self.text_starts or self.text_ends or self.message_start)

    def answer_markers(self) -> tuple[str, ...]:
        """Returns every literal but the reasoning's. The parser must see the special tokens that occur in them."""
        literals = [each for form in self.calls for each in form.literals()]
        literals += (*self.text_starts, *self.text_ends, self.message_start)
        return tuple(dict.fromkeys(filter(None, map(str.strip, literals))))
