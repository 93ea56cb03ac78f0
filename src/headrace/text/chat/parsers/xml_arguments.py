"""Qwen3-Coder's and GLM's XML tool arguments. Strings have no quotes, so only the schema tells `1` from "1"."""

import json
import re
from contextlib import suppress
from typing import Any, Final

from headrace.text.chat.parsers.cursor import SPACE, Cursor, Read
from headrace.text.chat.parsers.values import NotACallError, dump_arguments, expect, load_json, load_python
from headrace.text.schemas import Schema, possible_types, resolve, type_of

FUNCTION_OPEN, FUNCTION_CLOSE = "<function=", "</function>"
PARAMETER_OPEN, PARAMETER_CLOSE = "<parameter=", "</parameter>"
KEY_OPEN, KEY_CLOSE, VALUE_OPEN, VALUE_CLOSE = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
TAG_NAME: Final = re.compile(r"[^<>\n]*")

_NO_TAG: Final = re.compile(r"[^<]*")


def read_arguments(cursor: Cursor, parameters: Schema) -> Read[dict[str, Any]]:
    """Reads from just after a function's opening tag to just after its closing tag."""
    arguments: dict[str, Any] = {}
    yield from cursor.span(SPACE)
    while not (yield from cursor.accept(FUNCTION_CLOSE)):
        yield from expect(cursor, PARAMETER_OPEN)
        name = yield from cursor.span(TAG_NAME)
        yield from expect(cursor, ">")
        text = yield from _read_value(cursor, PARAMETER_CLOSE, (PARAMETER_OPEN, FUNCTION_CLOSE))
        text = text.removeprefix("\n").removesuffix("\n")
        arguments[name] = parse_value(text, possible_types(_schema_of(name, parameters), parameters))
    return arguments


def write_arguments(arguments: dict[str, Any]) -> str:
    return "".join(
        f"{PARAMETER_OPEN}{name}>\n{format_value(value)}\n{PARAMETER_CLOSE}\n" for name, value in arguments.items()
    )


def read_glm_arguments(cursor: Cursor, parameters: Schema, call_close: str) -> Read[dict[str, Any]]:
    """Reads the pairs of keys and values that precede `call_close`, the marker that ends the call."""
    arguments: dict[str, Any] = {}
    yield from cursor.span(SPACE)
    while (yield from cursor.accept(KEY_OPEN)):
        name = yield from cursor.span(TAG_NAME)
        yield from expect(cursor, KEY_CLOSE)
        yield from cursor.span(SPACE)
        yield from expect(cursor, VALUE_OPEN)
        text = yield from _read_value(cursor, VALUE_CLOSE, (KEY_OPEN, call_close))
        arguments[name] = parse_value(text, possible_types(_schema_of(name, parameters), parameters))
    return arguments


def write_glm_arguments(arguments: dict[str, Any]) -> str:
    return "".join(
        f"{KEY_OPEN}{name}{KEY_CLOSE}\n{VALUE_OPEN}{format_value(value)}{VALUE_CLOSE}\n"
        for name, value in arguments.items()
    )


def format_value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def parse_value(text: str, types: set[str]) -> Any:
    """Returns the value of a non-string type in `types` that `text` denotes, or else `text` itself.

    Python's `True`, `False` and `None` are accepted, because the chat template writes them.
    """
    cannot_be_string = "string" not in types
    may_be_python = cannot_be_string or text in ("True", "False", "None")
    loaders = (load_json, load_python) if may_be_python else (load_json,)
    for load in loaders:
        with suppress(NotACallError):
            value = load(text)
            dump_arguments({"": value})  # This raises if JSON cannot express the value.
            if cannot_be_string or type_of(value) in types - {"string"}:
                return value
    return text


def _read_value(cursor: Cursor, close: str, followers: tuple[str, ...]) -> Read[str]:
    """Reads a parameter's value and its closing tag, `close`.

    A value such as source code may itself contain that tag. So the tag ends the value only if one of `followers` comes
    next: the start of another parameter, or the end of the function.
    """
    pieces: list[str] = []
    while True:
        pieces.append((yield from cursor.span(_NO_TAG)))
        if (yield from cursor.accept(close)):
            gap = yield from cursor.span(SPACE)
            for follower in followers:
                if (yield from cursor.starts_with(follower)):
                    return "".join(pieces)
            pieces += close, gap
        elif char := (yield from cursor.take()):
            pieces.append(char)
        else:
            raise NotACallError


def _schema_of(name: str, parameters: Schema) -> object:
    match resolve(parameters, parameters):
        case {"properties": dict(listed)} if name in listed:
            return listed[name]
        case {"additionalProperties": others}:
            return others
    return True
