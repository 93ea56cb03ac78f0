"""Qwen3-Coder's arguments: a tag for each, in which a string has no quotes. So only the schema tells `1` from "1"."""

import json
import re
from contextlib import suppress
from typing import Any, Final

from headrace.text.chat.parsers.cursor import SPACE, Cursor, Read
from headrace.text.chat.parsers.values import NotACallError, dump_arguments, expect, load_json, load_python
from headrace.text.schemas import Schema, possible_types, resolve, type_of

FUNCTION_OPEN, FUNCTION_CLOSE = "<function=", "</function>"
PARAMETER_OPEN, PARAMETER_CLOSE = "<parameter=", "</parameter>"
TAG_NAME: Final = re.compile(r"[^<>\n]*")

_NO_TAG: Final = re.compile(r"[^<]*")


def read_arguments(cursor: Cursor, parameters: Schema) -> Read[dict[str, Any]]:
    """From after a function's opening tag to after its closing one."""
    arguments: dict[str, Any] = {}
    yield from cursor.span(SPACE)
    while not (yield from cursor.accept(FUNCTION_CLOSE)):
        yield from expect(cursor, PARAMETER_OPEN)
        name = yield from cursor.span(TAG_NAME)
        yield from expect(cursor, ">")
        text = (yield from _read_value(cursor)).removeprefix("\n").removesuffix("\n")
        arguments[name] = typed(text, possible_types(_schema_of(name, parameters), parameters))
    return arguments


def write_arguments(arguments: dict[str, Any]) -> str:
    return "".join(
        f"{PARAMETER_OPEN}{name}>\n{spelled(value)}\n{PARAMETER_CLOSE}\n" for name, value in arguments.items()
    )


def spelled(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def typed(text: str, types: set[str]) -> Any:
    """The text itself, unless it spells a value of another of the `types`. The template writes `True` and `None`."""
    loose = "string" not in types
    for load in (load_json, load_python) if loose or text in ("True", "False", "None") else (load_json,):
        with suppress(NotACallError):
            value = load(text)
            dump_arguments({"": value})
            if loose or type_of(value) in types - {"string"}:
                return value
    return text


def _read_value(cursor: Cursor) -> Read[str]:
    """Code may spell the closing tag, so that counts only before the next parameter or the function's end."""
    pieces: list[str] = []
    while True:
        pieces.append((yield from cursor.span(_NO_TAG)))
        if (yield from cursor.accept(PARAMETER_CLOSE)):
            gap = yield from cursor.span(SPACE)
            if (yield from cursor.sees(PARAMETER_OPEN)) or (yield from cursor.sees(FUNCTION_CLOSE)):
                return "".join(pieces)
            pieces += PARAMETER_CLOSE, gap
        elif letter := (yield from cursor.take()):
            pieces.append(letter)
        else:
            raise NotACallError


def _schema_of(name: str, parameters: Schema) -> object:
    match resolve(parameters, parameters):
        case {"properties": dict(listed)} if name in listed:
            return listed[name]
        case {"additionalProperties": others}:
            return others
    return True
