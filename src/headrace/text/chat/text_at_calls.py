"""Puts the text that a model wrote before its tool calls back there, for templates that would not.

Mistral's older templates drop that text. Gemma 4's writes it after the calls' results and then ends the turn, which
leaves the model no turn to answer in. Neither template lets the text have an assistant message of its own. Instead, a
random tag is put in front of the function name in the message's first tool call. After rendering, the tag shows where
in the prompt the text belongs.
"""

import re
import secrets
from collections.abc import Callable
from typing import Final

from headrace.text.chat.message import Message

_TAG: Final = secrets.token_hex(8)
# Group 1 is the opening of the calls, if the tag directly follows one. Group 2 is the message's index.
_TAGGED_CALL: Final = re.compile(rf'(\[TOOL_CALLS\] ?(?:\[\{{"name": ")?|<\|tool_call>call:)?{_TAG}(\d+)_')


def render_with_text_at_calls(messages: list[Message], render: Callable[[list[Message]], str]) -> str:
    """Renders the messages with their first calls tagged, then removes each tag and puts the text before its call."""

    def restore(found: re.Match[str]) -> str:
        return messages[int(found[2])]["content"] + found[1] if found[1] else ""

    return _TAGGED_CALL.sub(restore, render([_tagged(message, index) for index, message in enumerate(messages)]))


def _tagged(message: Message, index: int) -> Message:
    match message:
        case {"tool_calls": [{"function": {"name": str(name)} as function} as first, *others]} if message["content"]:
            tagged = first | {"function": function | {"name": f"{_TAG}{index}_{name}"}}
            return message | {"content": "", "tool_calls": [tagged, *others]}
    return message
