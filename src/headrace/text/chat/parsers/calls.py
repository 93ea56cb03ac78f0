"""Reads tool calls in any `CallForm`, and emits their arguments as they arrive.

In this file a *call* is always a tool call. The readers are generators that wait for text, as `cursor.py` explains.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Final

from headrace.text.chat.formats.description import (
    CallForm,
    GemmaArguments,
    JsonArguments,
    JsonCall,
    OneOf,
    Part,
    PythonArguments,
    Slot,
    TagArguments,
)
from headrace.text.chat.parsers.argument_types import ValueSchema
from headrace.text.chat.parsers.cursor import SPACE, Cursor, Read
from headrace.text.chat.parsers.layout import Layout, layout_of, markers_in
from headrace.text.chat.parsers.pieces import BrokenCall, CallArguments, CallEnd, CallStart
from headrace.text.chat.parsers.tag_arguments import TagReader
from headrace.text.chat.parsers.values import NAME, NotACallError, ValueReader, expect, to_json
from headrace.text.schemas import Schema

Functions = Mapping[str, Schema]  # the parameter schema of each function that the request offers
CallPiece = CallStart | CallArguments | CallEnd | BrokenCall

_NAMESPACE: Final = "functions."  # Models that have seen OpenAI's prompts put this before a function's name.
_ARGUMENTS_KEYS: Final = ("arguments", "parameters")
_ID: Final = re.compile(r"[\w.:-]*")
_DIGITS: Final = re.compile(r"\d*")


class _Call:
    """The call that is being read. It starts, for the client, once its name is known and its arguments have begun."""

    def __init__(self, emit: Callable[[CallPiece], None], name: str, is_held: bool) -> None:
        self.name = name
        self.is_held = is_held  # whether nothing is emitted until the call is complete
        self.has_started = False
        self.has_arguments = False
        self.ends_in_object = False  # whether the last argument so far is an object
        self._emit = emit
        self._fragments: list[str] = []

    def add(self, fragment: str) -> None:
        if fragment:
            self._fragments.append(fragment)
            self.has_arguments, self.ends_in_object = True, fragment.endswith("}")
        if self.name and not self.is_held and self._fragments:
            if not self.has_started:
                self.has_started = True
                self._emit(CallStart(self.name))
            self._emit(CallArguments("".join(self._fragments)))
            self._fragments.clear()

    def finish(self) -> None:
        self.is_held = False
        self.add("}" if self.has_arguments else "{}")
        self._emit(CallEnd())


class CallReader:
    """Reads the calls that begin at the cursor, in any of the given forms.

    Models leave out markers, so after the first marker each is optional as long as the meaning is clear. The first may
    be missing too. Such a call could be prose that mentions the syntax, so it is held back, and counts only if it is
    properly closed.

    `followers` are the format's other markers that may come right after a call. With `looks_ahead`, a call in tags
    that is followed by text ends only once that text shows that the last value was not just quoting the call's end.
    """

    def __init__(
        self,
        cursor: Cursor,
        forms: Iterable[CallForm],
        functions: Functions,
        followers: tuple[str, ...],
        looks_ahead: bool,
    ) -> None:
        self._cursor, self._functions, self._followers = cursor, functions, followers
        self._looks_ahead = looks_ahead
        self._layouts = [layout_of(form) for form in forms] if functions else []
        self._name_limit = max(map(len, functions), default=0) + 2 * len(_NAMESPACE)
        self.openers = tuple(dict.fromkeys(x for each in self._layouts for x in each.openers + each.inner_openers))
        self.bare_openers = tuple(each.bare_opener for each in self._layouts if each.bare_opener)

    def read(self, emit: Callable[[CallPiece], None], recipient: str = "") -> Read[bool]:
        """Reads a run of calls, and returns whether it emitted anything. Releases nothing.

        If it emitted nothing, the text that it consumed is ordinary text. `recipient` is the function to call if the
        form has no name of its own.
        """
        cursor, mark, longest = self._cursor, self._cursor.mark(), ""
        for layout in self._layouts:
            is_opened = not layout.openers or (yield from cursor.sees(*layout.openers))
            if is_opened or (yield from cursor.sees(*layout.inner_openers, *filter(None, [layout.bare_opener]))):
                name = "" if Slot.NAME in layout.body else self._offered(recipient)
                if (yield from self._read_run(layout, _Call(emit, name, is_held=not is_opened), emit)):
                    return True
                longest = max(longest, cursor.since(mark), key=len)
                cursor.rewind(mark)
        # Passing over all that any form consumed keeps the time linear.
        yield from cursor.accept(longest)
        return False

    def _read_run(self, layout: Layout, call: _Call, emit: Callable[[CallPiece], None]) -> Read[bool]:
        cursor, mark, count = self._cursor, self._cursor.mark(), 0
        has_opener = bool((yield from cursor.accept_each(layout.opening)))
        while True:
            try:
                yield from self._read_call(layout, call, has_opener)
            except NotACallError:
                if call.has_started:
                    emit(BrokenCall(cursor.since(mark)))
                    return True
                if not count:
                    return False
                cursor.rewind(mark)
                break
            call.finish()
            count += 1
            closers = yield from cursor.accept_each(layout.call_closing)
            mark, call = cursor.mark(), _Call(emit, "", is_held=False)
            if not (yield from self._accept_next(layout, is_closed=bool(closers))):
                cursor.rewind(mark)
                break
        yield from cursor.accept_each(layout.separator + layout.section_closing if self._is_open(layout) else ())
        yield from cursor.skip_cut_marker(layout.closing)
        return True

    @staticmethod
    def _is_open(layout: Layout) -> bool:
        """Returns whether anything may be left of a run after its last call is closed."""
        return bool(layout.section_closing) or not layout.call_closing

    def _accept_next(self, layout: Layout, is_closed: bool) -> Read[bool]:
        """Consumes what lies between two calls of a run, and returns whether another call may follow."""
        cursor = self._cursor
        if not layout.opening:
            return False
        has_separator = bool((yield from cursor.accept_each(layout.separator)))
        if found := (yield from cursor.accept_each(layout.call_opening)):
            return found != ["["]
        if layout.is_json:
            return not is_closed and bool(layout.closing)
        return (has_separator or layout.has_bare_calls) and not layout.call_opening

    def _read_call(self, layout: Layout, call: _Call, has_opener: bool) -> Read[None]:
        """Reads a call's body, and checks that the call ends there."""
        cursor = self._cursor
        for at, part in enumerate(layout.body):
            if isinstance(part, str) and part.strip() == '">' and (yield from cursor.accept('"/>')):
                break  # DeepSeek-V4 writes a call without arguments as an empty tag.
            yield from self._read_part(part, layout.body[at + 1 :], layout, call)
        if not call.name:
            raise NotACallError
        if call.is_held:
            is_complete = yield from cursor.look_ahead(self._accept_full_closing(layout, has_opener))
        elif layout.closing or isinstance(layout.body[-1], TagArguments):
            is_complete = yield from self._sees_call_end(layout)
        else:
            # Nothing marks the end, so look for signs that a stray bracket ended the arguments early.
            is_complete = (yield from cursor.peek()) not in (",", '"', "}", "]")
        if not is_complete:
            raise NotACallError

    def _read_part(self, part: Part, following: tuple[Part, ...], layout: Layout, call: _Call) -> Read[None]:
        cursor = self._cursor
        match part:
            case str():
                yield from cursor.accept_each(markers_in(part))
            case OneOf():
                yield from cursor.accept_spaced(*sorted(filter(None, map(str.strip, part.spellings)), key=len)[::-1])
            case Slot.NAME:
                yield from self._read_name(following, call)
            case Slot():
                yield from cursor.span(SPACE)
                yield from cursor.span(_DIGITS if part is Slot.INDEX else _ID, self._name_limit + 64)
            case JsonCall():
                yield from self._read_json_call(part, layout, call)
            case _ if not call.name:
                raise NotACallError
            case JsonArguments():
                reader = ValueReader(cursor, call.add)
                yield from reader.unclosed_object()
                yield from self._skip_stray_brace(layout, call, reader)
            case PythonArguments():
                yield from ValueReader(cursor, call.add, python=True).unclosed_keywords()
            case GemmaArguments():
                yield from ValueReader(cursor, call.add, quote=part.quote).unclosed_object()
            case TagArguments() if (yield from cursor.sees("{")):
                yield from ValueReader(cursor, call.add).unclosed_object()
            case TagArguments():
                schema = self._functions[call.name]
                closing = markers_in(str(following[0])) if following else layout.closing or self._followers
                tags = TagReader(cursor, call.add, part, layout, self._followers, self._looks_ahead and not following)
                yield from tags.unclosed_object(ValueSchema(schema, schema), closing)

    def _read_name(self, following: tuple[Part, ...], call: _Call) -> Read[None]:
        cursor = self._cursor
        yield from cursor.span(SPACE)
        word = yield from cursor.look_ahead(cursor.span(NAME, self._name_limit))
        # The next literal may begin with a character that names can have too, as in Kimi's `functions.f:0`.
        if following and isinstance(following[0], str) and following[0]:
            shorter = word.rpartition(following[0][0])[0]
            word = shorter if self._offered(shorter) else word
        if word or not any(isinstance(part, JsonCall) for part in following):
            self._set_name(call, word)
            yield from cursor.accept(word)

    def _set_name(self, call: _Call, written: str | None) -> None:
        name = self._offered(written or "")
        if not name or call.name not in ("", name):
            raise NotACallError
        call.name = name

    def _offered(self, name: str) -> str:
        """Returns the offered function that `name` stands for, or ""."""
        return next((each for each in (name, name.removeprefix(_NAMESPACE)) if each in self._functions), "")

    def _read_json_call(self, keys: JsonCall, layout: Layout, call: _Call) -> Read[None]:
        cursor = self._cursor
        reader, arguments = ValueReader(cursor, lambda _: None), ValueReader(cursor, call.add)
        yield from expect(cursor, "{")
        is_first = True
        while (yield from reader.has_item("}", is_first)):
            key, is_first = (yield from reader.key()), False
            if key == keys.name_key:
                self._set_name(call, (yield from reader.whole_string()))
            elif keys.name_key and key in (keys.id_key, "id", "type"):
                yield from reader.value()
            elif call.has_arguments or (keys.name_key and key not in (keys.arguments_key, *_ARGUMENTS_KEYS)):
                raise NotACallError
            else:
                if keys.name_key is None:
                    self._set_name(call, key)
                yield from self._read_json_arguments(call, arguments)
                if (yield from cursor.accept_spaced("}")):
                    yield from self._skip_stray_brace(layout, call, arguments)
                    return
                # The last brace is missing. If the last argument is an object, it may be that object's brace instead.
                if not call.ends_in_object and not (yield from cursor.sees(",")):
                    if (yield from self._sees_call_end(layout)):
                        return
                    raise NotACallError

    def _read_json_arguments(self, call: _Call, reader: ValueReader) -> Read[None]:
        """Reads the arguments of a JSON call: an object, that object's JSON in a string, or null."""
        if (text := (yield from reader.whole_string())) is not None:
            if not (arguments := to_json(text)).startswith("{"):
                raise NotACallError
            call.add(arguments[:-1])
        elif (yield from self._cursor.accept_spaced("null")):
            call.add("{")
        else:
            yield from reader.unclosed_object()

    def _skip_stray_brace(self, layout: Layout, call: _Call, arguments: ValueReader) -> Read[None]:
        """Consumes one brace too many, if the call ends right after it.

        If the arguments have a nested object, the extra brace may instead be one that closed that object early.
        """
        cursor, mark = self._cursor, self._cursor.mark()
        if call.is_held or arguments.has_nested_object or any(marker.startswith("}") for marker in layout.closing):
            return
        if (yield from cursor.accept("}")) and not (yield from self._sees_call_end(layout)):
            cursor.rewind(mark)

    def _sees_call_end(self, layout: Layout) -> Read[bool]:
        """Returns whether a closing marker, the next call or the end of the output comes next.

        The model may stop just before a closing marker, or the request may use that marker as a stop string.
        """
        cursor = self._cursor
        if "," in layout.separator and (yield from cursor.sees(",")):
            return not (yield from cursor.look_ahead(self._accept_argument_after_comma()))
        markers = (*layout.closing, *layout.separator, *self.openers, *self._followers)
        if (yield from cursor.sees(*markers, *(["{"] if layout.is_json else []))):
            return True
        return (layout.has_bare_calls and (yield from cursor.sees(*self._functions))) or (yield from cursor.sees_stop())

    def _accept_argument_after_comma(self) -> Read[bool]:
        """Returns whether an argument follows the comma, which means that a stray bracket ended the call early."""
        cursor = self._cursor
        yield from cursor.accept_spaced(",")
        yield from cursor.span(SPACE)
        yield from cursor.span(NAME, self._name_limit)
        return bool((yield from cursor.accept_spaced('"', "'", "=", ":")))

    def _accept_full_closing(self, layout: Layout, has_opener: bool) -> Read[bool]:
        """Returns whether a call whose first marker is missing is closed well enough to count."""
        cursor = self._cursor
        found = yield from cursor.accept_each(layout.closing)
        if not found or found[-1] == layout.closing[-1]:
            return bool(found)
        return has_opener and ((yield from cursor.sees_stop()) or (yield from cursor.sees(*self.openers)))
