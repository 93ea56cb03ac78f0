"""Adapts a conversation's roles to a chat template, which may reject or drop some sequences of roles."""

import re
from typing import Final

from headrace.text.chat.message import Message
from headrace.text.chat.template import ChatTemplate

_LATE_SYSTEM_PROBE: Final[list[Message]] = [
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": "b"},
    {"role": "system", "content": "probe_instruction"},
    {"role": "user", "content": "c"},
]


class RoleAdapter:
    """Probes a template once for the role sequences that it supports, and rewrites conversations to suit it."""

    def __init__(self, template: ChatTemplate) -> None:
        self._writes_late_system = "probe_instruction" in template.probe(_LATE_SYSTEM_PROBE)
        self._refuses_system = _refuses_before_user(template, "system")
        self._must_alternate = _refuses_before_user(template, "user")
        self._knows_developer = bool(re.search(r"""["']developer["']""", template.source))

    def fit(self, messages: list[Message], one_system: bool = False, no_system: bool = False) -> list[Message]:
        """Rewrites normalized messages into a sequence of roles that the template accepts.

        The options are for a template that was seen to drop a system message. `one_system` keeps a system message only
        at the start, and `no_system` turns that one into user text too.
        """
        if not self._knows_developer or one_system or no_system:
            messages = _replace_role(messages, "developer", "system")
        if not self._writes_late_system or one_system or no_system:
            messages = _without_late_system(messages)
        if self._refuses_system or no_system:
            return _merge_same_roles(_replace_role(messages, "system", "user"))
        return _merge_same_roles(messages) if self._must_alternate else messages


def _refuses_before_user(template: ChatTemplate, role: str) -> bool:
    """Returns whether the template rejects a conversation in which a `role` message precedes a user message."""
    question = {"role": "user", "content": "a"}
    return bool(template.probe([question])) and not template.probe([question | {"role": role}, question])


def _replace_role(messages: list[Message], old: str, new: str) -> list[Message]:
    return [each | {"role": new} if each["role"] == old else each for each in messages]


def _merge_same_roles(messages: list[Message]) -> list[Message]:
    """Merges adjacent messages of the same role into one, which keeps the tool calls of the last."""
    turns: list[list[Message]] = []
    for message in messages:
        last = turns[-1][-1] if turns else None
        if last and last["role"] == message["role"] != "tool" and "tool_calls" not in last:
            turns[-1].append(message)
        else:
            turns.append([message])
    return [turn[-1] | {"content": "\n\n".join(filter(None, (each["content"] for each in turn)))} for turn in turns]


def _without_late_system(messages: list[Message]) -> list[Message]:
    """Removes the system messages that come in the middle of a conversation, as coding agents send them.

    The text of such a message is appended to the message before it. After an assistant message, it starts a user
    message instead, which also takes in a user message that follows directly. Roles therefore keep alternating.
    """
    turns: list[list[Message]] = []
    for message in messages:
        after_assistant = not turns or turns[-1][0]["role"] == "assistant"
        after_late_system = len(turns) > 1 and turns[-1][0]["role"] == turns[-1][-1]["role"] == "system"
        if (message["role"] == "system" and not after_assistant) or (message["role"] == "user" and after_late_system):
            turns[-1].append(message)
        else:
            turns.append([message])
    joined = [turn[0] | {"content": "\n\n".join(each["content"] for each in turn)} for turn in turns]
    return joined[:1] + _replace_role(joined[1:], "system", "user")
