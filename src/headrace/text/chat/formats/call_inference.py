"""Infers the form of tool calls from the way in which a chat template writes them.

The probes' names, ids and arguments are known. Each is replaced by one placeholder character, which leaves a skeleton
of literal text. With N for the name and A for the arguments, the skeleton of two calls might be

    <calls><call>N:A</call>, <call>N:A</call></calls>

The text between the calls is split in three. The part that also ends the skeleton closes a call, the part that also
begins it opens a call, and the rest separates calls. A series of tagged arguments is split in the same way.

The result is only a candidate. `round_trip.py` decides whether it is right.
"""

import json
import re
from contextlib import suppress
from itertools import pairwise
from typing import Any, Final, NamedTuple

from msgspec.structs import replace

from headrace.text.chat.formats.description import (
    CallForm,
    ChatFormat,
    GemmaArguments,
    JsonArguments,
    JsonCall,
    Part,
    PythonArguments,
    Slot,
    TagArguments,
)
from headrace.text.chat.formats.marker_text import common_prefix, common_suffix, without_leading
from headrace.text.chat.formats.probes import CALL_IDS, FIRST, NUMBER, Call, Probes, Turn
from headrace.text.chat.formats.round_trip import without_empty_reasoning

# The placeholders are private-use characters. `_BODY` stands for the arguments, or for a whole JSON call.
_MARKS: Final = {slot: chr(0xE000 + slot) for slot in Slot}
_BODY: Final = "\ue000"
_PLACEHOLDER: Final = re.compile("([\ue000-\ue00f])")
_KEY, _VALUE, _TYPE = _MARKS[Slot.KEY], _MARKS[Slot.VALUE], _MARKS[Slot.TYPE]
_MAX_JSON_STARTS: Final = 16


class _NoFormError(Exception):
    pass


class _Repetition(NamedTuple):
    """A series of like items: `start`, then each item as `opener`, its own text and `closer`, then `end`."""

    start: str
    opener: str
    closer: str
    separator: str
    end: str


def with_inferred_calls(chat_format: ChatFormat, probes: Probes) -> ChatFormat | None:
    """Returns the format with the template's form of calls, or None if a description cannot express that form.

    `chat_format` has the template's markers for reasoning and text, which may come before a call but are no part of it.
    """
    if (turn := probes.one_call) is None:
        return None
    try:
        form = _infer_form(chat_format, probes, turn)
    except _NoFormError:
        return None
    first = form.parts[0]
    if (
        chat_format.message_start
        or form.start.strip()
        or isinstance(first, JsonCall)
        or (isinstance(first, str) and first.strip())
    ):
        return replace(chat_format, calls=(form,))
    # A call that begins with its bare name can be recognized only at the start of a message.
    header = (form.separator or "").strip()
    if header and turn.prompt.rstrip().endswith(header):
        return replace(chat_format, calls=(form,), message_start=header)
    return None


def _infer_form(chat_format: ChatFormat, probes: Probes, one_call: Turn) -> CallForm:
    def skeleton(turn: Turn) -> tuple[str, Part]:
        text = without_empty_reasoning(turn, chat_format.reasoning)
        text = without_leading(
            text, (chat_format.message_start, *chat_format.text_starts, *chat_format.text_ends)
        ).strip()
        if _PLACEHOLDER.search(text):
            raise _NoFormError
        for call, call_id in zip(turn.calls, CALL_IDS, strict=False):
            text, body = _replace_body(text, call, probes)
            text = text.replace(call.name, _MARKS[Slot.NAME]).replace(call_id, _MARKS[Slot.ID])
        return text, body

    one, body = skeleton(one_call)
    if probes.two_calls is None:
        return CallForm(_call_parts(one, body), separator=None)
    two, _ = skeleton(probes.two_calls)
    first_index = 0
    for index in (0, 1):
        own, following = (re.compile(rf"(?<!\d){number}(?!\d)") for number in (index, index + 1))
        if len(own.findall(one)) == len(own.findall(two)) == len(following.findall(two)) == 1:
            one, two = (following.sub(_MARKS[Slot.INDEX], own.sub(_MARKS[Slot.INDEX], text)) for text in (one, two))
            first_index = index
    core = _core(one)
    if len(around := two.split(core)) != 3:
        raise _NoFormError
    calls = _split_repetition(*around)
    parts = _call_parts(calls.opener + core + calls.closer, body)
    return CallForm(parts, calls.start, calls.separator, calls.end, first_index)


def _core(skeleton: str) -> str:
    """Returns the text from the first placeholder to the last."""
    return "".join(_PLACEHOLDER.split(skeleton)[1:-1])


def _split_repetition(before: str, between: str, after: str) -> _Repetition:
    closer = common_prefix(between, after)
    opener = common_suffix(before, between.removeprefix(closer))
    separator = between.removeprefix(closer).removesuffix(opener)
    return _Repetition(before.removesuffix(opener), opener, closer, separator, after.removeprefix(closer))


def _parts(skeleton: str) -> list[str | Slot]:
    slots = {mark: slot for slot, mark in _MARKS.items()}
    return [slots.get(piece, piece) for piece in _PLACEHOLDER.split(skeleton) if piece]


def _call_parts(skeleton: str, body: Part) -> tuple[Part, ...]:
    before, _, after = skeleton.partition(_BODY)
    is_named = isinstance(body, JsonCall) or _MARKS[Slot.NAME] in before
    if not is_named or any(mark in before + after for mark in (_BODY, _KEY, _VALUE)):
        raise _NoFormError
    return *_parts(before), body, *_parts(after)


def _replace_body(text: str, call: Call, probes: Probes) -> tuple[str, Part]:
    """Replaces a call's arguments by `_BODY`, and returns the result and the part that describes their syntax."""
    (first_key, first_value), (second_key, second_value) = call.arguments.items()
    if (position := text.find(first_value)) < 0:
        raise _NoFormError
    if found := _find_json(text, position, call):
        start, end, body = found
        return text[:start] + _BODY + text[end:], body
    python = rf"""\(\s*{first_key} ?= ?(["']){first_value}\1,\s*{second_key} ?= ?\1{second_value}\1,?\s*\)"""
    if match := re.search(python, text):
        return text.replace(match[0], _BODY), PythonArguments()
    if match := re.search(rf"\{{{first_key}:(\S{{1,16}}){first_value}\1,{second_key}:\1{second_value}\1\}}", text):
        return text.replace(match[0], _BODY), GemmaArguments(match[1])
    return _replace_tags(text, call, probes)


def _find_json(text: str, position: int, call: Call) -> tuple[int, int, Part] | None:
    """Finds the JSON object around `position` that is the whole call, or else the one that is its arguments."""
    arguments: tuple[int, int, Part] | None = None
    starts = [index for index in range(position, -1, -1) if text[index] == "{"]
    for start in starts[:_MAX_JSON_STARTS]:
        with suppress(ValueError, RecursionError):
            value, end = json.JSONDecoder().raw_decode(text, start)
            if value == call.arguments:
                arguments = start, end, JsonArguments()
            elif end > position and (keys := _json_keys(value, call)):
                return start, end, keys
    return arguments


def _json_keys(members: dict[str, Any], call: Call) -> JsonCall | None:
    def key_of(*wanted: object) -> str | None:
        return next((key for key, value in members.items() if value in wanted), None)

    # The arguments may be a string that holds JSON, as in OpenAI's API.
    name_key, arguments_key = key_of(call.name), key_of(call.arguments, json.dumps(call.arguments))
    if arguments_key == call.name and len(members) == 1:
        return JsonCall(name_key=None)
    if name_key is None or arguments_key is None:
        return None
    id_key = key_of(*CALL_IDS, "0", "1", "2")
    return JsonCall(name_key, arguments_key, id_key, id_first=id_key == next(iter(members)))


def _replace_tags(text: str, call: Call, probes: Probes) -> tuple[str, Part]:
    # The calls are replaced in order, so this call's tags are the first, and they end before the next call's name.
    following = probes.two_calls.calls[1].name if probes.two_calls and call == FIRST else _BODY * 2
    own, name, rest = text.partition(following)
    for key, value in call.arguments.items():
        own = own.replace(key, _KEY).replace(value, _VALUE)
    own, string_type, other_type = _replace_type(own, probes)
    marks = [index for index, char in enumerate(own) if char in (_KEY, _VALUE, _TYPE)]
    core = own[marks[0] : marks[len(marks) // 2 - 1] + 1]
    if len(around := own.split(core)) != 3 or core.count(_VALUE) != 1 or _KEY not in core.partition(_VALUE)[0]:
        raise _NoFormError
    tags = _split_repetition(*around)
    parts = _parts(tags.opener + core + tags.closer)
    # A parser can find the start and the end of a tag only if they are more than whitespace.
    if not tags.opener.strip() or not tags.closer.strip() or tags.separator.strip():
        raise _NoFormError
    if any(isinstance(one, Slot) and isinstance(other, Slot) for one, other in pairwise(parts)):
        raise _NoFormError
    body = TagArguments(tuple(parts), tags.separator, string_type, other_type)
    return tags.start + _BODY + tags.end + name + rest, body


def _replace_type(skeleton: str, probes: Probes) -> tuple[str, str, str | None]:
    """Marks the place where a tag states its value's type. Also returns the words for a string and for other values."""
    key, value = next(iter(FIRST.arguments.items()))
    numeric = probes.call_turn([Call(FIRST.name, FIRST.arguments | {key: NUMBER})])
    if numeric is None or probes.one_call is None:
        raise _NoFormError
    with_string, with_number = probes.one_call.output, numeric.output.replace(str(NUMBER), value)
    if with_string == with_number:
        return skeleton, "string", None
    before = common_prefix(with_string, with_number)
    after = common_suffix(with_string.removeprefix(before), with_number.removeprefix(before))
    string_type, other_type = (text.removeprefix(before).removesuffix(after) for text in (with_string, with_number))
    if not (string_type.isidentifier() and other_type.isidentifier() and before and after):
        raise _NoFormError
    marked = skeleton.replace(before[-1] + string_type + after[0], before[-1] + _TYPE + after[0])
    return marked, string_type, None if other_type in ("number", "integer") else other_type
