"""Translates arguments that are written as tags, such as `<parameter=x>1</parameter>`, to JSON as they arrive."""

import re
from contextlib import suppress
from functools import lru_cache
from typing import Final

from msgspec import Struct

from headrace.text.chat.formats.description import Slot, TagArguments
from headrace.text.chat.formats.writer import CDATA_END, CDATA_START
from headrace.text.chat.parsers.argument_types import CONTAINER_TYPES, MAX_SCALAR_LENGTH, ValueSchema
from headrace.text.chat.parsers.cursor import SPACE, Cursor, Markers, Read
from headrace.text.chat.parsers.layout import Layout, markers_in
from headrace.text.chat.parsers.values import MAX_DEPTH, Emit, NotACallError, ValueReader, escaped, member_start

_MAX_KEY_LENGTH: Final = 1024
_TAIL_LENGTH: Final = 80
_QUOTING: Final = ("'", '"', "`", "\\")  # what follows a marker that source code or Markdown quotes


class _OpeningTag(Struct, frozen=True):
    key: str
    is_string: bool | None  # what the tag says of the value's type, if it says anything

    def allows_string(self, schema: ValueSchema) -> bool:
        return "string" in schema.types if self.is_string is None else self.is_string


class _Object(Struct, frozen=True):
    """An object whose members are being read."""

    schema: ValueSchema
    closing: tuple[str, ...]  # the markers that can end the object
    is_call: bool  # whether the object is the call's arguments, and not a value nested in them
    texts: dict[str, str] = {}  # how the text of each member so far ends

    def expects(self, key: str) -> bool:
        return key not in self.texts and (self.schema.member(key, {}).is_declared or not self.schema.has_properties())


class _QuotedMarkup(Struct):
    """The markup that a value has contained so far."""

    has_any: bool = False
    has_call_end: bool = False
    has_similar_tag: bool = False  # such as XML's own `<parameter id="1">`, which has the same closing tag
    open_tags: int = 0  # the opening tags that a later closing tag must belong to
    mention_line: int | None = None  # the line of an opening tag that may be a mere mention, and never be closed


class _RawValue:
    """Collects the text of an unquoted value, and emits its JSON. A string is emitted as it arrives.

    Up to `held` characters of trailing whitespace are held back, because they may be the padding of the next tag.
    """

    def __init__(self, schema: ValueSchema, is_string: bool | None, emit: Emit, held: int) -> None:
        self.tail = ""  # the last characters of the text
        self.lines = 0
        self._schema, self._is_string, self._emit, self._held = schema, is_string, emit, held
        self._start = self._whitespace = ""
        self._pieces: list[str] = []
        self._is_streaming = False

    def add(self, text: str) -> None:
        self.tail = (self.tail + text)[-_TAIL_LENGTH:]
        self.lines += text.count("\n")
        text = self._whitespace + text
        end = max(len(text.rstrip()), len(text) - self._held)
        self._whitespace = text[end:]
        self._commit(text[:end])

    def finish(self, padding: str) -> str:
        """Ends the value, without any `padding` at its end. Returns how its text ends."""
        self._commit(self._whitespace.removesuffix(padding))
        if self._is_streaming:
            self._emit('"')
        else:
            self._emit(self._schema.to_json("".join(self._pieces), may_be_string=self._is_string is None))
        return self.tail.removesuffix(padding)

    def _commit(self, text: str) -> None:
        self._pieces.append(text)
        if not self._is_streaming and self._is_string is not False:
            self._start = (self._start + text)[: MAX_SCALAR_LENGTH + 1]
            if self._is_string or self._schema.is_string(self._start):
                self._is_streaming = True
                self._emit('"')
        if self._is_streaming:
            self._emit(escaped("".join(self._pieces)))
            self._pieces.clear()


@lru_cache(maxsize=256)
def _word_before(literal: str) -> re.Pattern[str]:
    """Returns the pattern of a key or a type, which ends at markup or where the literal after it begins."""
    return re.compile(f'[^<>"\\n{re.escape(literal[:1])}]*')


class TagReader:
    """Reads one call's arguments.

    A value has no escapes, so a tag inside it may be markup that the value quotes, or the sign of a missing closing
    tag. The reader tells them apart where it can, and otherwise gives up on the call rather than guess at a value.

    `followers` and `looks_ahead` are as in `CallReader`.
    """

    def __init__(
        self,
        cursor: Cursor,
        emit: Emit,
        tags: TagArguments,
        layout: Layout,
        followers: tuple[str, ...],
        looks_ahead: bool,
    ) -> None:
        self._cursor, self._emit, self._tags, self._layout = cursor, emit, tags, layout
        self._followers, self._looks_ahead = followers, looks_ahead
        value_at = tags.parts.index(Slot.VALUE)
        self._opening, self._closing = tags.parts[:value_at], tags.parts[value_at + 1 :]
        self._opener = markers_in(str(self._opening[0]))[0]
        self._tag_name = re.split("[ =]", self._opener)[0].removesuffix(">")  # such as `<parameter`
        before, after = str(self._opening[-1]), self._closer("")
        self._last_opening_tag = before[before.rindex("<") :].strip() if "<" in before else ""  # such as `<arg_value>`
        # The whitespace that the format writes before a value, after it, and after its closing tag.
        self._value_padding = before[len(before.rstrip()) :]
        self._closer_padding = after[: len(after) - len(after.lstrip())]
        self._gap = after[len(after.rstrip()) :] + tags.separator
        self._has_lines = "\n" in self._gap

    def unclosed_object(self, schema: ValueSchema, closing: tuple[str, ...]) -> Read[None]:
        """Reads the tags before any of the `closing` markers, and emits them as an object without its closing brace."""
        arguments = _Object(schema, closing, is_call=True)
        if not (yield from self._sees_next(arguments)):
            raise NotACallError
        self._emit("{")
        yield from self._read_members(arguments, depth=1)

    def _read_members(self, parent: _Object, depth: int, as_array: bool = False) -> Read[None]:
        cursor, count = self._cursor, 0
        while not (yield from cursor.sees(*parent.closing)):
            if not (tag := (yield from self._read_opening_tag())):
                # The model may stop without closing the call, but not before it has given every required argument.
                is_whole = all(isinstance(key, str) and key in parent.texts for key in parent.schema.required())
                if parent.is_call and is_whole and (yield from cursor.sees_stop()):
                    return
                raise NotACallError
            if as_array and tag.key != self._tags.item_key:
                raise NotACallError
            self._emit((", " if count else "") if as_array else member_start(tag.key, is_first=not count))
            schema = parent.schema.item(count) if as_array else parent.schema.member(tag.key, parent.texts)
            parent.texts[tag.key] = ""
            parent.texts[tag.key] = yield from self._read_value(tag, schema, parent, depth)
            count += 1

    def _read_opening_tag(self) -> Read[_OpeningTag | None]:
        """Reads up to a value. Returns None, and consumes nothing, if no opening tag comes next."""
        mark = self._cursor.mark()
        with suppress(NotACallError):
            return (yield from self._read_slots())
        self._cursor.rewind(mark)
        return None

    def _read_slots(self) -> Read[_OpeningTag]:
        cursor, slots = self._cursor, dict[Slot, str]()
        for part, following in zip(self._opening, (*self._opening[1:], Slot.VALUE), strict=True):
            if isinstance(part, Slot):
                slots[part] = (yield from cursor.span(_word_before(str(following)), _MAX_KEY_LENGTH)).strip()
                continue
            markers = markers_in(part)
            found = yield from cursor.accept_each(markers)
            if len(found) == len(markers) or (following is Slot.TYPE and slots):  # The type may be left out.
                continue
            # GLM leaves out `<arg_value>` now and then. If a tag comes in its place, it may be that one, misspelled.
            if following is not Slot.VALUE or found != list(markers[:-1]) or not found:
                raise NotACallError
            yield from cursor.span(SPACE)
            if (yield from cursor.sees(markers[-1][0], markers[-1][1:])):
                raise NotACallError
        if not slots[Slot.KEY] or (self._opener.endswith("<") and slots[Slot.KEY].startswith("/")):
            raise NotACallError
        label = slots.get(Slot.TYPE)
        return _OpeningTag(slots[Slot.KEY], label == self._tags.string_type if label else None)

    def _read_value(self, tag: _OpeningTag, schema: ValueSchema, parent: _Object, depth: int) -> Read[str]:
        """Reads a value and its closing tag. Returns how the value's text ends."""
        cursor, closer = self._cursor, self._closer(tag.key).strip()
        if self._tags.item_key is not None and (yield from self._read_nested(schema, closer, depth)):
            return ""
        brackets = [bracket for bracket, json_type in CONTAINER_TYPES.items() if json_type in schema.types]
        if not tag.allows_string(schema) and (yield from cursor.sees(*brackets)):
            # JSON shows by itself where it ends, so tags inside its strings mean nothing.
            yield from ValueReader(cursor, self._emit).value(depth)
            yield from cursor.accept_spaced(closer)
            return ""
        yield from cursor.accept(self._value_padding)
        if self._last_opening_tag and (yield from cursor.starts_with(self._last_opening_tag)):
            raise NotACallError  # The model may have written the tag twice.
        value = _RawValue(schema, tag.is_string, self._emit, max(len(self._closer_padding), len(self._gap)))
        if self._tags.cdata and (yield from cursor.accept(CDATA_START)):
            yield from self._read_cdata(value, closer)
            return value.finish(padding="")
        return value.finish((yield from self._read_text(value, closer, parent, tag.allows_string(schema))))

    def _read_nested(self, schema: ValueSchema, closer: str, depth: int) -> Read[bool]:
        """Reads an array or an object that is written as nested tags. Returns False if the value is neither."""
        cursor, types = self._cursor, schema.types
        if depth > MAX_DEPTH:
            raise NotACallError
        first = None if types == {"string"} else (yield from cursor.look_ahead(self._read_opening_tag()))
        if first:
            as_array = first.key == self._tags.item_key and "array" in types
        elif "string" not in types and types & {"array", "object"} and (yield from cursor.sees(closer)):
            as_array = "array" in types
        else:
            return False
        if not as_array and "object" not in types:
            raise NotACallError
        self._emit("[" if as_array else "{")
        yield from self._read_members(_Object(schema, (closer,), is_call=False), depth + 1, as_array)
        yield from cursor.accept_spaced(closer)
        self._emit("]" if as_array else "}")
        return True

    def _read_cdata(self, value: _RawValue, closer: str) -> Read[None]:
        cursor, has_closer = self._cursor, False
        markers = Markers(CDATA_END + closer, closer, CDATA_START)
        while (yield from cursor.scan_until(markers, value.add)):
            marker = yield from cursor.accept_any(markers.all)
            if marker == CDATA_END + closer:
                return
            if marker == CDATA_START and (has_closer or not value.tail):
                break  # The block was not closed and this is a later argument, or it was opened twice.
            has_closer |= marker == closer
            value.add(marker)
        raise NotACallError

    def _read_text(self, value: _RawValue, closer: str, parent: _Object, allows_string: bool) -> Read[str]:
        """Reads an unquoted value and its closing tag. Returns the padding to remove from the value's end.

        Where the closing tag is missing, the next argument or the end of the call ends the value, provided that the
        value has shown no sign of quoting markup.
        """
        cursor, quoted = self._cursor, _QuotedMarkup()
        markers = Markers(closer, self._tag_name, *self._layout.opening, *parent.closing)
        while (yield from cursor.scan_until(markers, value.add)):
            if (yield from cursor.accept(closer)):
                if (yield from self._closer_ends_value(value, closer, parent, quoted)):
                    return self._closer_padding
                if not allows_string:
                    break  # Only a string can quote a tag.
                value.add(closer)
            else:
                may_end = not quoted.has_any and self._may_lack_closer(value.tail, closer)
                if may_end and (yield from cursor.look_ahead(self._accept_what_follows_value(parent))):
                    return self._closer_padding or self._gap
                yield from self._note_markup(value, closer, parent, quoted)
                value.add((yield from cursor.take()))
            quoted.has_any = True
        raise NotACallError

    def _closer_ends_value(self, value: _RawValue, closer: str, parent: _Object, quoted: _QuotedMarkup) -> Read[bool]:
        """Returns whether the closing tag that was just read is the value's own.

        It is if it belongs to no quoted opening tag, and if the next argument or the end of the call follows.
        """
        cursor = self._cursor
        first_token = "".join(closer.partition(">")[:2])  # Kimi K3's closing tag is several tokens.
        if quoted.mention_line == value.lines:
            quoted.mention_line = None
        elif quoted.open_tags:
            quoted.open_tags -= 1
        elif first_token != closer and value.tail.endswith(first_token):
            raise NotACallError  # The model may have written the token twice.
        elif self._tags.cdata and value.tail.endswith(CDATA_END) and value.tail != CDATA_END:
            raise NotACallError  # The start of the CDATA block is missing or misspelled.
        elif (yield from self._sees_next(parent)):
            if not self._looks_ahead:
                return True
            tag = yield from cursor.look_ahead(self._read_opening_tag())
            is_odd = quoted.has_any or not (yield from self._is_final_closer(value.tail, closer))
            if tag and is_odd and parent.is_call and not parent.expects(tag.key):
                raise NotACallError  # The value may quote both tags, or the model may have made up an argument.
            return not (yield from cursor.look_ahead(self._is_quoted_end(closer, parent)))
        elif not quoted.has_similar_tag and (yield from self._is_final_closer(value.tail, closer)):
            raise NotACallError  # The value did end here, and what follows is malformed.
        return False

    def _is_quoted_end(self, closer: str, parent: _Object) -> Read[bool]:
        """Returns whether the end of the call comes next, but is only quoted by the value.

        After a real end the output usually stops, or the next call begins. If text follows, a later closing tag that
        could end the value shows that the text is still inside it. The search stops at the next call, which keeps the
        time linear and lets that call stream. There, and if the output is cut short, the end counts only if it has its
        last marker and shows no sign of quoting.
        """
        cursor, layout = self._cursor, self._layout
        if not parent.is_call or not (found := (yield from cursor.accept_each(layout.closing))):
            return False
        is_doubtful = found[-1] != layout.closing[-1] or (yield from cursor.peek()) in _QUOTING
        yield from cursor.accept_each(layout.separator)
        yield from cursor.skip_cut_marker(layout.closing + layout.opening)
        if (yield from cursor.sees(*layout.opening, *self._followers)) or (yield from cursor.sees_end()):
            return False
        if (yield from cursor.accept_spaced(closer)) and (yield from cursor.sees(*layout.closing)):
            raise NotACallError  # The model may have written the end twice.
        markers = Markers(closer, *layout.opening[-1:], *self._followers)
        while (yield from cursor.scan_until(markers, lambda _: None)):
            if not (yield from cursor.accept(closer)):
                return is_doubtful
            if (yield from cursor.sees(*layout.closing)) or (yield from self._read_opening_tag()):
                return True
        return is_doubtful and cursor.cut_short

    def _accept_what_follows_value(self, parent: _Object) -> Read[bool]:
        """Consumes the opening tag of an argument that is still to come, or else the whole end of the call."""
        cursor = self._cursor
        if (yield from cursor.accept_each(parent.closing)):
            return parent.is_call and (
                (yield from cursor.sees_stop()) or (yield from cursor.sees(*self._layout.opening))
            )
        tag = yield from self._read_opening_tag()
        return tag is not None and parent.expects(tag.key)

    def _note_markup(self, value: _RawValue, closer: str, parent: _Object, quoted: _QuotedMarkup) -> Read[None]:
        """Records the markup at the cursor, which is part of the value."""
        cursor = self._cursor
        if (yield from cursor.sees(*parent.closing)):
            quoted.has_call_end = True
        elif tag := (yield from cursor.look_ahead(self._read_opening_tag())):
            if self._closer(tag.key).strip() != closer:
                return
            is_inside_line = self._has_lines and value.tail.rpartition("\n")[2].strip()
            if is_inside_line and not quoted.has_call_end and not parent.expects(tag.key):
                quoted.mention_line = value.lines
            else:
                quoted.open_tags += 1
        elif (yield from cursor.starts_with(self._tag_name)):
            if self._tags.item_key is not None:
                raise NotACallError  # This closes a nested tag whose opening is missing.
            quoted.has_similar_tag = True

    def _may_lack_closer(self, tail: str, closer: str) -> bool:
        """Returns whether a value could end in `tail` without a closing tag. A misspelled one must not become text."""
        last_line = tail.rstrip().rpartition("\n")[2]
        if last_line.endswith(closer[-1]) or "<" in last_line[-len(closer) - 4 :]:
            return False
        return tail.endswith("\n") if self._has_lines else bool(tail)

    def _is_final_closer(self, tail: str, closer: str) -> Read[bool]:
        """Returns whether the closing tag that was just read is doubled, or is padded as the format writes it."""
        if not tail.endswith(self._closer_padding):
            return False
        return (yield from self._cursor.starts_with(self._gap)) or (yield from self._cursor.starts_with(closer))

    def _sees_next(self, parent: _Object) -> Read[bool]:
        """Returns whether the next argument, the end of `parent` or the end of the output comes next."""
        cursor = self._cursor
        return (
            (yield from cursor.sees(*parent.closing))
            or (yield from cursor.look_ahead(self._read_opening_tag())) is not None
            or (yield from cursor.sees_stop())
        )

    def _closer(self, key: str) -> str:
        return "".join(part if isinstance(part, str) else key for part in self._closing)
