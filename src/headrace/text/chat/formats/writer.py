"""Writes tool calls as a model would, from the description of its format."""

import json
from collections.abc import Sequence
from typing import Any, Final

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
from headrace.text.chat.parsers.pieces import ToolCall
from headrace.text.schemas import type_of

CDATA_START: Final = "<![CDATA["
CDATA_END: Final = "]]>"


def write_calls(form: CallForm, calls: Sequence[ToolCall]) -> str:
    """Returns the calls in one form. The arguments of each must be a JSON object."""
    written = (
        "".join(_write_part(part, call, index) for part in form.parts)
        for index, call in enumerate(calls, form.first_index)
    )
    return form.start + (form.separator or "").join(written) + form.end


def sorted_keys(members: dict[str, Any]) -> dict[str, Any]:
    """Puts keys in the order in which Gemma's template lists them, and in which the model therefore writes them."""
    return {key: members[key] for key in sorted(members, key=str.lower)}


def _write_part(part: Part, call: ToolCall, index: int) -> str:
    match part:
        case str():
            return part
        case Slot():
            return {Slot.NAME: call.name, Slot.ID: f"call{index:05}", Slot.INDEX: str(index)}[part]
        case OneOf():
            return part.spellings[0]
        case JsonArguments():
            return call.arguments
        case JsonCall():
            return _write_json_call(part, call, index)
        case PythonArguments():
            return f"({', '.join(f'{key}={_json(value)}' for key, value in json.loads(call.arguments).items())})"
        case GemmaArguments():
            return _write_gemma(json.loads(call.arguments), part.quote)
        case TagArguments():
            return _write_tags(part, json.loads(call.arguments))


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _write_json_call(keys: JsonCall, call: ToolCall, index: int) -> str:
    if keys.name_key is None:
        return f"{{{_json(call.name)}: {call.arguments}}}"
    call_id = f'{_json(keys.id_key)}: "{index}", ' if keys.id_first else ""
    return f"{{{call_id}{_json(keys.name_key)}: {_json(call.name)}, {_json(keys.arguments_key)}: {call.arguments}}}"


def _write_gemma(value: object, quote: str) -> str:
    match value:
        case str():
            return quote + value + quote
        case list():
            return f"[{','.join(_write_gemma(each, quote) for each in value)}]"
        case dict():
            return (
                "{" + ",".join(f"{key}:{_write_gemma(each, quote)}" for key, each in sorted_keys(value).items()) + "}"
            )
    return _json(value)


def _write_tags(tags: TagArguments, members: dict[str, Any]) -> str:
    return tags.separator.join(_write_tag(tags, key, value) for key, value in members.items())


def _write_tag(tags: TagArguments, key: str, value: object) -> str:
    json_type = "number" if type_of(value) == "integer" else type_of(value)
    label = tags.string_type if isinstance(value, str) else tags.other_type or json_type
    slots = {Slot.KEY: key, Slot.TYPE: label, Slot.VALUE: _write_tag_value(tags, value)}
    return "".join(part if isinstance(part, str) else slots[part] for part in tags.parts)


def _write_tag_value(tags: TagArguments, value: object) -> str:
    match value:
        case str():
            return CDATA_START + value + CDATA_END if tags.cdata and any(char in value for char in "<&\n") else value
        case dict() if tags.item_key is not None:
            return _write_tags(tags, value)
        case list() if tags.item_key is not None:
            return tags.separator.join(_write_tag(tags, tags.item_key, each) for each in value)
    return _json(value)
