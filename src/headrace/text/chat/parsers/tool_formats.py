"""Parses and writes each model family's tool-call format. `text.grammar.tools` has the matching grammars.

In this file a *call* is always a tool call. This is how each format calls the function `f` with `x` set to 1, with line
breaks left out:

    hermes       <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>
    llama3       {"name": "f", "parameters": {"x": 1}}, optionally after <|python_tag|>
    mistral      [TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}], or [TOOL_CALLS]f[ARGS]{"x": 1}
    pythonic     [f(x=1)]
    qwen3_coder  <tool_call><function=f><parameter=x>1</parameter></function></tool_call>
    gemma4       <|tool_call>call:f{x:1}<tool_call|>
    glm          <tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>
    granite      <|tool_call|>[{"name": "f", "arguments": {"x": 1}}]
    lfm2         <|tool_call_start|>[f(x=1)]<|tool_call_end|>
    nemotron     <TOOLCALL>[{"name": "f", "arguments": {"x": 1}}]</TOOLCALL>
    deepseekv3   CALLS_BEGIN CALL_BEGIN function CALL_SEPARATOR f ```json{"x": 1}``` CALL_END CALLS_END
    deepseekv31  CALLS_BEGIN CALL_BEGIN f CALL_SEPARATOR {"x": 1} CALL_END CALLS_END

The `_read_*` functions are generators that wait for more of the streamed text, as `cursor.py` explains.
"""

import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Final, Literal

from msgspec import Struct

from headrace.text.chat.parsers import gemma_arguments as gemma
from headrace.text.chat.parsers import xml_arguments as xml
from headrace.text.chat.parsers.cursor import SPACE, Cursor, Markers, Read
from headrace.text.chat.parsers.pieces import ToolCall
from headrace.text.chat.parsers.values import NotACallError, dump_arguments, expect, load_json, read_json, read_python
from headrace.text.schemas import Schema

FormatName = Literal[
    "hermes", "llama3", "mistral", "pythonic", "qwen3_coder", "gemma4", "glm", "granite", "lfm2", "nemotron",
    "deepseekv3", "deepseekv31", "harmony",
]  # fmt: skip
Functions = Mapping[str, Schema]  # the parameter schema of each function that the request offers

NAME: Final = re.compile(r"[\w.:/$@-]*")  # the name of a function or of a keyword argument

HERMES_OPEN, HERMES_CLOSE = "<tool_call>", "</tool_call>"
LLAMA_TAG, LLAMA_NAMED, LLAMA_TYPED = "<|python_tag|>", '{"name"', '{"type": "function"'
MISTRAL_CALLS, MISTRAL_ID, MISTRAL_ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
PYTHON_OPEN, PYTHON_CLOSE = "<|python_start|>", "<|python_end|>"
GEMMA_OPEN, GEMMA_CALL, GEMMA_CLOSE = "<|tool_call>", "call:", "<tool_call|>"
GRANITE_CALLS = "<|tool_call|>"
LFM2_OPEN, LFM2_CLOSE = "<|tool_call_start|>", "<|tool_call_end|>"
NEMOTRON_OPEN, NEMOTRON_CLOSE = "<TOOLCALL>", "</TOOLCALL>"
CALLS_BEGIN, CALLS_END, CALL_BEGIN, CALL_END, CALL_SEPARATOR = _DEEPSEEK_MARKERS = tuple(
    f"<\N{FULLWIDTH VERTICAL LINE}tool▁{name}\N{FULLWIDTH VERTICAL LINE}>"
    for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
)
FENCE_OPEN, FENCE_CLOSE = "```json", "```"

_CALL_KEYS: Final = frozenset(("name", "arguments", "parameters", "id", "type"))


class ToolFormat(Struct, frozen=True):
    """How one model family writes tool calls."""

    name: FormatName
    openers: Markers  # the strings that can begin a call
    special: tuple[str, ...]  # the markers that a tokenizer may hold as special tokens
    # Reads the calls that begin at an opener. Raises `NotACallError` if the text is not a valid call.
    read: Callable[[Cursor, Functions], Read[list[ToolCall]]]
    write: Callable[[list[ToolCall]], str]  # Writes calls as the model would, for use in a prompt.


def _read_between(
    opener: str,
    read: Callable[[Cursor, Functions], Read[list[ToolCall]]],
    closer: str,
    cursor: Cursor,
    functions: Functions,
) -> Read[list[ToolCall]]:
    yield from expect(cursor, opener)
    yield from cursor.span(SPACE)
    calls = yield from read(cursor, functions)
    if not (yield from _accept_closer(cursor, closer)):
        raise NotACallError
    return calls


def _read_json_calls(cursor: Cursor, functions: Functions) -> Read[list[ToolCall]]:
    return _calls((yield from read_json(cursor)), functions)


def _read_qwen3_coder(cursor: Cursor, functions: Functions) -> Read[list[ToolCall]]:
    """Reads a call in XML, or in Hermes's JSON between the same outer markers.

    The grammar makes the model write JSON if a function's schema cannot be enforced in XML.
    """
    if not (yield from cursor.accept(xml.FUNCTION_OPEN)):
        return (yield from _read_json_calls(cursor, functions))
    name = yield from _read_name(cursor, functions)
    yield from expect(cursor, ">")
    return [ToolCall(name, dump_arguments((yield from xml.read_arguments(cursor, functions[name]))))]


def _read_glm(cursor: Cursor, functions: Functions) -> Read[list[ToolCall]]:
    """Reads a call in XML, or in Hermes's JSON, which is what the grammar makes the model write."""
    if (yield from cursor.starts_with("{")):
        return (yield from _read_json_calls(cursor, functions))
    name = yield from _read_name(cursor, functions)
    return [ToolCall(name, dump_arguments((yield from xml.read_glm_arguments(cursor, functions[name], HERMES_CLOSE))))]


def _read_granite(cursor: Cursor, functions: Functions) -> Read[list[ToolCall]]:
    yield from expect(cursor, GRANITE_CALLS)
    yield from cursor.span(SPACE)
    return (yield from _read_json_calls(cursor, functions))


def _read_gemma4(cursor: Cursor, functions: Functions) -> Read[list[ToolCall]]:
    yield from expect(cursor, GEMMA_CALL)
    name = yield from _read_name(cursor, functions)
    return [ToolCall(name, dump_arguments((yield from gemma.read_value(cursor))))]


def _read_deepseek(
    read_call: Callable[[Cursor, Functions], Read[ToolCall]], cursor: Cursor, functions: Functions
) -> Read[list[ToolCall]]:
    yield from expect(cursor, CALLS_BEGIN)
    calls: list[ToolCall] = []
    while not calls or not (yield from _accept_closer(cursor, CALLS_END)):
        yield from cursor.span(SPACE)
        yield from expect(cursor, CALL_BEGIN)
        calls.append((yield from read_call(cursor, functions)))
        yield from cursor.span(SPACE)
        yield from expect(cursor, CALL_END)
    return calls


def _read_v3_call(cursor: Cursor, functions: Functions) -> Read[ToolCall]:
    yield from expect(cursor, f"function{CALL_SEPARATOR}")
    name = yield from _read_name(cursor, functions)
    yield from cursor.span(SPACE)
    yield from expect(cursor, FENCE_OPEN)
    yield from cursor.span(SPACE)
    arguments = dump_arguments((yield from read_json(cursor)))
    yield from cursor.span(SPACE)
    yield from expect(cursor, FENCE_CLOSE)
    return ToolCall(name, arguments)


def _read_v31_call(cursor: Cursor, functions: Functions) -> Read[ToolCall]:
    name = yield from _read_name(cursor, functions)
    yield from expect(cursor, CALL_SEPARATOR)
    yield from cursor.span(SPACE)
    return ToolCall(name, dump_arguments((yield from read_json(cursor))))


def _read_llama3(cursor: Cursor, functions: Functions) -> Read[list[ToolCall]]:
    yield from cursor.accept(LLAMA_TAG)
    yield from cursor.span(SPACE)
    calls = _calls((yield from read_json(cursor)), functions)
    yield from cursor.accept(";")
    return calls


def _read_mistral(cursor: Cursor, functions: Functions) -> Read[list[ToolCall]]:
    yield from expect(cursor, MISTRAL_CALLS)
    yield from cursor.span(SPACE)
    if not (name := (yield from cursor.span(NAME))):
        return _calls((yield from read_json(cursor)), functions)
    if (yield from cursor.accept(MISTRAL_ID)):
        yield from cursor.span(NAME)
    yield from cursor.accept(MISTRAL_ARGS)
    yield from cursor.span(SPACE)
    return _calls({"name": name, "arguments": (yield from read_json(cursor))}, functions)


def _read_pythonic(cursor: Cursor, functions: Functions) -> Read[list[ToolCall]]:
    yield from cursor.accept(PYTHON_OPEN)
    calls = yield from _read_python_calls(cursor, functions)
    yield from cursor.accept(PYTHON_CLOSE)
    return calls


def _read_python_calls(cursor: Cursor, functions: Functions) -> Read[list[ToolCall]]:
    yield from expect(cursor, "[")
    calls: list[ToolCall] = []
    while not calls or not (yield from cursor.accept("]")):
        name = yield from _read_name(cursor, functions)
        calls.append(ToolCall(name, dump_arguments((yield from _read_keywords(cursor)))))
        yield from _skip_comma(cursor)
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


def _read_name(cursor: Cursor, functions: Functions) -> Read[str]:
    if (name := (yield from cursor.span(NAME))) not in functions:
        raise NotACallError
    return name


def _accept_closer(cursor: Cursor, marker: str) -> Read[bool]:
    """Consumes a closing marker, and returns whether the call is closed.

    The end of the output also closes a call, unless the output was cut short. The model may stop just before the
    marker, or the request may use the marker as a stop string.
    """
    yield from cursor.span(SPACE)
    return (yield from cursor.accept(marker)) or not ((yield from cursor.peek()) or cursor.cut_short)


def _skip_comma(cursor: Cursor) -> Read[None]:
    yield from cursor.span(SPACE)
    yield from cursor.accept(",")
    yield from cursor.span(SPACE)


def _calls(value: Any, functions: Functions) -> list[ToolCall]:
    items = value if value and isinstance(value, list) else [value]
    return [_call(each, functions) for each in items]


def _call(value: Any, functions: Functions) -> ToolCall:
    match value:
        case {"name": str(name)} if name in functions and value.keys() <= _CALL_KEYS:
            arguments = value.get("arguments", value.get("parameters", {}))
            return ToolCall(name, dump_arguments(load_json(arguments) if isinstance(arguments, str) else arguments))
    raise NotACallError


def _as_json(call: ToolCall, key: str) -> str:
    return f'{{"name": "{call.name}", "{key}": {call.arguments}}}'


def _as_json_list(calls: list[ToolCall]) -> str:
    return f"[{', '.join(_as_json(call, 'arguments') for call in calls)}]"


def _write_hermes(calls: list[ToolCall]) -> str:
    return "\n".join(f"{HERMES_OPEN}\n{_as_json(call, 'arguments')}\n{HERMES_CLOSE}" for call in calls)


def _write_llama3(calls: list[ToolCall]) -> str:
    return "; ".join(_as_json(call, "parameters") for call in calls)


def _write_mistral(calls: list[ToolCall]) -> str:
    return MISTRAL_CALLS + _as_json_list(calls)


def _write_granite(calls: list[ToolCall]) -> str:
    return GRANITE_CALLS + _as_json_list(calls)


def _write_nemotron(calls: list[ToolCall]) -> str:
    return NEMOTRON_OPEN + _as_json_list(calls) + NEMOTRON_CLOSE


def _write_pythonic(calls: list[ToolCall]) -> str:
    def keywords(call: ToolCall) -> str:
        pairs = json.loads(call.arguments).items()
        return ", ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in pairs)

    return f"[{', '.join(f'{call.name}({keywords(call)})' for call in calls)}]"


def _write_qwen3_coder(calls: list[ToolCall]) -> str:
    def function(call: ToolCall) -> str:
        return f"{xml.FUNCTION_OPEN}{call.name}>\n{xml.write_arguments(json.loads(call.arguments))}{xml.FUNCTION_CLOSE}"

    return "\n".join(f"{HERMES_OPEN}\n{function(call)}\n{HERMES_CLOSE}" for call in calls)


def _write_gemma4(calls: list[ToolCall]) -> str:
    bodies = (call.name + gemma.write_value(json.loads(call.arguments)) for call in calls)
    return "".join(GEMMA_OPEN + GEMMA_CALL + body + GEMMA_CLOSE for body in bodies)


def _write_glm(calls: list[ToolCall]) -> str:
    bodies = (f"{call.name}\n{xml.write_glm_arguments(json.loads(call.arguments))}" for call in calls)
    return "\n".join(HERMES_OPEN + body + HERMES_CLOSE for body in bodies)


def _write_lfm2(calls: list[ToolCall]) -> str:
    return LFM2_OPEN + _write_pythonic(calls) + LFM2_CLOSE


def _write_deepseek_v3(calls: list[ToolCall]) -> str:
    bodies = (f"function{CALL_SEPARATOR}{call.name}\n{FENCE_OPEN}\n{call.arguments}\n{FENCE_CLOSE}" for call in calls)
    return CALLS_BEGIN + "\n".join(CALL_BEGIN + body + CALL_END for body in bodies) + CALLS_END


def _write_deepseek_v31(calls: list[ToolCall]) -> str:
    each = (f"{CALL_BEGIN}{call.name}{CALL_SEPARATOR}{call.arguments}{CALL_END}" for call in calls)
    return CALLS_BEGIN + "".join(each) + CALLS_END


def _enclosed(
    name: FormatName,
    markers: tuple[str, ...],
    read: Callable[[Cursor, Functions], Read[list[ToolCall]]],
    write: Callable[[list[ToolCall]], str],
) -> ToolFormat:
    """Returns a format whose calls lie between the first and the last of `markers`. `read` reads what is in between."""
    return ToolFormat(name, Markers(markers[0]), markers, partial(_read_between, markers[0], read, markers[-1]), write)


_GLM_MARKERS: Final = (HERMES_OPEN, xml.KEY_OPEN, xml.KEY_CLOSE, xml.VALUE_OPEN, xml.VALUE_CLOSE, HERMES_CLOSE)

HERMES: Final = _enclosed("hermes", (HERMES_OPEN, HERMES_CLOSE), _read_json_calls, _write_hermes)

# Keyed by the values of `--tool-call-parser`.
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
    "qwen3_coder": _enclosed("qwen3_coder", HERMES.special, _read_qwen3_coder, _write_qwen3_coder),
    "gemma4": _enclosed("gemma4", (GEMMA_OPEN, gemma.QUOTE, GEMMA_CLOSE), _read_gemma4, _write_gemma4),
    **dict.fromkeys(("glm", "glm45", "glm47"), _enclosed("glm", _GLM_MARKERS, _read_glm, _write_glm)),
    "granite": ToolFormat("granite", Markers(GRANITE_CALLS), (GRANITE_CALLS,), _read_granite, _write_granite),
    "lfm2": _enclosed("lfm2", (LFM2_OPEN, LFM2_CLOSE), _read_python_calls, _write_lfm2),
    "nemotron": _enclosed("nemotron", (NEMOTRON_OPEN, NEMOTRON_CLOSE), _read_json_calls, _write_nemotron),
    "deepseekv3": ToolFormat(
        "deepseekv3",
        Markers(CALLS_BEGIN),
        _DEEPSEEK_MARKERS,
        partial(_read_deepseek, _read_v3_call),
        _write_deepseek_v3,
    ),
    "deepseekv31": ToolFormat(
        "deepseekv31",
        Markers(CALLS_BEGIN),
        _DEEPSEEK_MARKERS,
        partial(_read_deepseek, _read_v31_call),
        _write_deepseek_v31,
    ),
}

# The regexes that detect a tool-call format in a chat template's source. The first match wins. An entry with None
# recognizes a format that has no parser, and keeps a later pattern from mistaking it for another format.
_TEMPLATE_PATTERNS: Final = (
    ("qwen3_coder", r"(?s)<tool_call>(\\n|\s)*<function=.*<parameter="),
    ("glm", r"(?s)<tool_call>.*<arg_key>.*<arg_value>"),
    # These are other XML formats, which use the same outer markers as Hermes.
    (None, r"<function=|<arg_key>"),
    ("gemma4", r"<\|tool_call>call:"),
    # Some of LFM2's templates list the tools, but do not write calls.
    ("lfm2", r'<\|tool_call_start\|>\[|<\|tool_list_start\|>|"List of tools: \["'),
    ("granite", r"<\|tool_call\|> followed by a JSON list"),
    ("nemotron", NEMOTRON_OPEN),
    ("mistral", r"\[TOOL_CALLS\]"),
    ("qwen", r"<tool_call>"),
    ("pythonic", r"<\|python_start\|>|\[func_name1\(|(?i:python list of (function )?calls)"),
    ("llama3", r'<\|python_tag\|>|"parameters": '),
    # This is DeepSeek's original template, which its Qwen and Llama distillations also use.
    (None, r"'assistant' and message\['content'\] is none"),
    ("deepseekv3", f"(?s){CALL_SEPARATOR}.*{FENCE_OPEN}"),
    ("deepseekv31", CALL_SEPARATOR),
)


def detect_tool_parser(template: str) -> str | None:
    return next((name for name, pattern in _TEMPLATE_PATTERNS if re.search(pattern, template)), None)
