"""Finds the format of tool calls for a template that lists tools, but leaves the writing of calls to its caller."""

import re
from typing import Final

from msgspec.structs import replace

from headrace.text.chat.formats.builtin import FORMATS
from headrace.text.chat.formats.description import CallForm, JsonCall
from headrace.text.chat.formats.marker_text import MARKER, closing_markers
from headrace.text.chat.formats.probes import FIRST

# These templates give no example of a call, so only their own words identify them.
_WORDS: Final = {
    "List of tools: <|tool_list_start|>": "lfm2",
    "List of tools: [": "lfm2",
    "<|python_tag|>": "llama3",
    "<|python_start|>": "pythonic",
    "[func_name1(": "pythonic",
    "python list of function calls": "pythonic",
    "python list of calls": "pythonic",
    "在调用上述函数时": "glm4",
}
# A marker, an optional list, and the start of a JSON object with a name and arguments.
_JSON_EXAMPLE: Final = re.compile(
    rf"""(?P<marker>{MARKER.pattern})(?P<gap>\s{{0,8}})(?P<list>\[\s{{0,8}})?"""
    rf"""\{{\s{{0,8}}"name":(?P<name>[^{{}}]{{1,80}}?)"(?P<key>arguments|parameters)":"""
)


def named_format(instructions: str) -> str | None:
    """Returns the name of the built-in format whose markers the instructions show. The one with the most wins."""

    def shown_markers(name: str) -> int:
        literals = replace(FORMATS[name].calls[0], separator="").literals()
        markers = {marker for literal in literals for marker in MARKER.findall(literal)}
        return len(markers) if all(marker in instructions for marker in markers) else 0

    best = max(FORMATS, key=shown_markers)
    if shown_markers(best):
        return best
    return next((name for words, name in _WORDS.items() if words.lower() in instructions.lower()), None)


def exemplified_form(instructions: str) -> CallForm | None:
    """Returns the form of an example in JSON that follows a marker, such as `<call>{"name": ..., "arguments": ...}`."""
    for example in _JSON_EXAMPLE.finditer(instructions):
        if FIRST.name in example["name"]:  # This is the list of tools, and not an example.
            continue
        opener, call = example["marker"] + example["gap"], JsonCall(arguments_key=example["key"])
        rest = instructions[example.end() :]
        closer = next((example["gap"] + each for each in closing_markers(example["marker"]) if each in rest), "")
        if example["list"]:
            return CallForm((call,), f"{opener}[", ", ", f"]{closer}")
        return CallForm((opener, call, closer) if closer else (opener, call), separator="\n")
    return None
