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
    """Returns the name of the built-in format that the instructions show by its markers, or describe in words."""
    by_words = (name for words, name in _WORDS.items() if words.lower() in instructions.lower())
    return marked_format(instructions) or next(by_words, None)


def marked_format(text: str) -> str | None:
    """Returns the name of a built-in format whose markers are all in the text. The one with the most wins."""

    def shown_markers(name: str) -> int:
        form = replace(FORMATS[name].calls[0], separator="")
        markers = list(dict.fromkeys(marker for literal in form.literals() for marker in MARKER.findall(literal)))
        is_shown = all(marker in text for marker in markers) and not _shows_another_syntax(text, form, markers)
        return len(markers) if is_shown else 0

    best = max(FORMATS, key=shown_markers)
    return best if shown_markers(best) else None


def _shows_another_syntax(text: str, form: CallForm, markers: list[str]) -> bool:
    """Many formats share `<tool_call>`, so an example between a JSON format's two markers must have its keys."""
    keys = next((part for part in form.parts if isinstance(part, JsonCall)), None)
    if keys is None or keys.name_key is None or len(markers) != 2:
        return False
    enclosed = (piece.partition(markers[1]) for piece in text.split(markers[0])[1:])
    examples = [inside for inside, closer, _ in enclosed if closer and any(char in inside for char in "{(:=")]
    has_keys = (keys.name_key in each and (keys.arguments_key in each or "parameters" in each) for each in examples)
    return bool(examples) and not any(has_keys)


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
