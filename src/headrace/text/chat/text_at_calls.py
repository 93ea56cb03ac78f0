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

from headrace.text.chat.conventions import PROBE_ANSWER, PROBE_CALLING, PROBE_QUESTION, PROBE_RESULT
from headrace.text.chat.formats.description import ChatFormat
from headrace.text.chat.message import Message

_TAG: Final = secrets.token_hex(8)


class TextAtCalls:
    """`probe` renders messages, or returns "". It is used to learn what the template writes before a call's name."""

    def __init__(self, probe: Callable[[list[Message]], str], chat_format: ChatFormat) -> None:
        self._before_text = self._after_text = opening = ""
        before_name, found, _ = probe([PROBE_QUESTION, _tagged(PROBE_CALLING, 0), PROBE_RESULT]).partition(_TAG)
        if found and chat_format.message_start and chat_format.text_starts and chat_format.text_ends:
            # The text becomes a message of its own within the turn, as on harmony's commentary channel.
            opening = before_name.rpartition(chat_format.message_start)[2]
            self._before_text = chat_format.text_starts[-1]
            self._after_text = chat_format.text_ends[0] + chat_format.message_start
        elif found:
            before_text = probe([PROBE_QUESTION, PROBE_ANSWER]).partition(PROBE_ANSWER["content"])[0]
            # Text cannot come before a call that is bare JSON, because nothing would mark where the call starts.
            if before_name.startswith(before_text) and not before_name.startswith(("{", "[{"), len(before_text)):
                opening = before_name[len(before_text) :]
        # Group 1 is the opening of the calls, if the tag directly follows it. Group 2 is the message's index.
        self._tagged_call = re.compile(rf"({re.escape(opening) or '(?!)'})?{_TAG}(\d+)_")

    def render(self, messages: list[Message], render: Callable[[list[Message]], str]) -> str:
        """Renders the messages with their first calls tagged, then removes each tag and puts the text before its call.

        The text is lost if the calls do not open as they did in the probe, so the caller has to check the result.
        """

        def restore(found: re.Match[str]) -> str:
            text = messages[int(found[2])]["content"]
            return f"{self._before_text}{text}{self._after_text}{found[1]}" if found[1] else ""

        tagged = list(messages)
        for index, message in enumerate(messages):
            if "tool_calls" in message:  # Even whitespace must go, because a template takes it for text.
                tagged[index] = _tagged(message, index) if message["content"].strip() else message | {"content": ""}
        return self._tagged_call.sub(restore, render(tagged))


def _tagged(message: Message, index: int) -> Message:
    first, *others = message["tool_calls"]
    function = first["function"] | {"name": f"{_TAG}{index}_{first['function']['name']}"}
    return message | {"content": "", "tool_calls": [first | {"function": function}, *others]}
