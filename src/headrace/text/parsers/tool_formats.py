"""The ways in which models write tool calls. `text.grammar.tools` holds the grammar of each."""

import json
import re
from collections.abc import Callable, Collection
from typing import Any, Final, Literal

from msgspec import Struct

from headrace.text.parsers.cursor import SPACE, Cursor, Markers, Read
from headrace.text.parsers.pieces import ToolCall
from headrace.text.parsers.values import NotACallError, dump_arguments, expect, load_json, read_json, read_python

FormatName = Literal["hermes", "llama3", "mistral", "pythonic", "harmony"]
Names = Collection[str]

NAME: Final = re.compile(r"[\w.:/$@-]*")  # of a function or of a keyword argument

HERMES_OPEN, HERMES_CLOSE = "<tool_call>", "</tool_call>"
LLAMA_TAG, LLAMA_NAMED, LLAMA_TYPED = "<|python_tag|>", '{"name"', '{"type": "function"'
MISTRAL_CALLS, MISTRAL_ID, MISTRAL_ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
PYTHON_OPEN, PYTHON_CLOSE = "<|python_start|>", "<|python_end|>"

_CALL_KEYS: Final = frozenset(("name", "arguments", "parameters", "id", "type"))


class ToolFormat(Struct, frozen=True):
    name: FormatName
    openers: Markers
    special: tuple[str, ...]  # the markers that a tokenizer may hold as special tokens
    read: Callable[[Cursor, Names], Read[list[ToolCall]]]  # from an opener on; raises `NotACallError`
    write: Callable[[list[ToolCall]], str]


def _read_hermes(cursor: Cursor, names: Names) -> Read[list[ToolCall]]:
    yield from expect(cursor, HERMES_OPEN)
    yield from cursor.span(SPACE)
    calls = _calls((yield from read_json(cursor)), names)
    yield from cursor.span(SPACE)
    # A model may end its turn in place of the marker, and a client may use the marker as a stop string.
    if (yield from cursor.peek()) or cursor.cut_short:
        yield from expect(cursor, HERMES_CLOSE)
    return calls


def _read_llama3(cursor: Cursor, names: Names) -> Read[list[ToolCall]]:
    yield from cursor.accept(LLAMA_TAG)
    yield from cursor.span(SPACE)
    calls = _calls((yield from read_json(cursor)), names)
    yield from cursor.accept(";")
    return calls


def _read_mistral(cursor: Cursor, names: Names) -> Read[list[ToolCall]]:
    yield from expect(cursor, MISTRAL_CALLS)
    yield from cursor.span(SPACE)
    if not (name := (yield from cursor.span(NAME))):
        return _calls((yield from read_json(cursor)), names)
    if (yield from cursor.accept(MISTRAL_ID)):
        yield from cursor.span(NAME)
    yield from cursor.accept(MISTRAL_ARGS)
    yield from cursor.span(SPACE)
    return _calls({"name": name, "arguments": (yield from read_json(cursor))}, names)


def _read_pythonic(cursor: Cursor, names: Names) -> Read[list[ToolCall]]:
    yield from cursor.accept(PYTHON_OPEN)
    yield from expect(cursor, "[")
    calls: list[ToolCall] = []
    while not calls or not (yield from cursor.accept("]")):
        if (name := (yield from cursor.span(NAME))) not in names:
            raise NotACallError
        calls.append(ToolCall(name, dump_arguments((yield from _read_keywords(cursor)))))
        yield from _skip_comma(cursor)
    yield from cursor.accept(PYTHON_CLOSE)
    return calls


def _read_keywords(cursor: Cursor) -> Read[dict[str, Any]]:
    arguments: dict[str, Any] = {}
    yield from expect(cursor, "(")
    yield from cursor.span(SPACE)
    while not (yield from cursor.accept(")")):
        keyword = yield from cursor.span(NAME)
        yield from cursor.span(SPACE)
        yield from expect(cursor, "=")
        arguments[keyword] = yield from read_python(cursor)
        yield from _skip_comma(cursor)
    return arguments


def _skip_comma(cursor: Cursor) -> Read[None]:
    yield from cursor.span(SPACE)
    yield from cursor.accept(",")
    yield from cursor.span(SPACE)


def _calls(value: Any, names: Names) -> list[ToolCall]:
    return [_call(each, names) for each in (value if value and isinstance(value, list) else [value])]


def _call(value: Any, names: Names) -> ToolCall:
    match value:
        case {"name": str(name)} if name in names and value.keys() <= _CALL_KEYS:
            arguments = value.get("arguments", value.get("parameters", {}))
            return ToolCall(name, dump_arguments(load_json(arguments) if isinstance(arguments, str) else arguments))
    raise NotACallError


def _as_json(call: ToolCall, key: str) -> str:
    return f'{{"name": "{call.name}", "{key}": {call.arguments}}}'


def _write_hermes(calls: list[ToolCall]) -> str:
    return "\n".join(f"{HERMES_OPEN}\n{_as_json(call, 'arguments')}\n{HERMES_CLOSE}" for call in calls)


def _write_llama3(calls: list[ToolCall]) -> str:
    return "; ".join(_as_json(call, "parameters") for call in calls)


def _write_mistral(calls: list[ToolCall]) -> str:
    return f"{MISTRAL_CALLS}[{', '.join(_as_json(call, 'arguments') for call in calls)}]"


def _write_pythonic(calls: list[ToolCall]) -> str:
    def keywords(call: ToolCall) -> str:
        pairs = json.loads(call.arguments).items()
        return ", ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in pairs)

    return f"[{', '.join(f'{call.name}({keywords(call)})' for call in calls)}]"


HERMES: Final = ToolFormat("hermes", Markers(HERMES_OPEN), (HERMES_OPEN, HERMES_CLOSE), _read_hermes, _write_hermes)

# By their names for `--tool-call-parser`.
TOOL_FORMATS: Final = {
    **dict.fromkeys(("hermes", "qwen", "qwen25"), HERMES),
    "llama3": ToolFormat(
        "llama3", Markers(LLAMA_TAG, LLAMA_NAMED, LLAMA_TYPED), (LLAMA_TAG,), _read_llama3, _write_llama3
    ),
    "mistral": ToolFormat(
        "mistral", Markers(MISTRAL_CALLS), (MISTRAL_CALLS, MISTRAL_ID, MISTRAL_ARGS), _read_mistral, _write_mistral
    ),
    "pythonic": ToolFormat(
        "pythonic", Markers(PYTHON_OPEN, "["), (PYTHON_OPEN, PYTHON_CLOSE), _read_pythonic, _write_pythonic
    ),
}

# What gives a chat template's format away. The first that matches counts.
_SIGNS: Final = (
    (None, r"<function=|<arg_key>"),  # XML, inside markers like Hermes's
    ("mistral", r"\[TOOL_CALLS\]"),
    ("qwen", r"<tool_call>"),
    ("pythonic", r"<\|python_start\|>|\[func_name1\(|(?i:python list of (function )?calls)"),
    ("llama3", r'<\|python_tag\|>|"parameters": '),
)


def detect_tool_parser(template: str) -> str | None:
    return next((name for name, sign in _SIGNS if re.search(sign, template)), None)
