"""Rewrites sequences of roles that a chat template would reject, drop or reorder.

Each function takes normalized messages, changes none of them in place, and keeps all their text in order.
"""

import secrets
from typing import Final

from headrace.text.chat.message import INSTRUCTION_ROLES, REASONING_KEYS, Message, leading_instructions

# Text that satisfies a template's checks, and that is removed from the prompt after rendering. `BLANK` stands for
# empty text, and `FILLER` is the text of an assistant message that exists only to make roles alternate.
BLANK: Final = f"0{secrets.token_hex(8)}"  # With the 0, a name that ends in it sorts alike on every server.
FILLER: Final = secrets.token_hex(8)


def replace_role(messages: list[Message], old: str, new: str) -> list[Message]:
    return [each | {"role": new} if each["role"] == old else each for each in messages]


def merge_adjacent(messages: list[Message], role: str) -> list[Message]:
    """Merges adjacent messages of this role. A message with tool calls is the last of those that are merged."""
    turns: list[list[Message]] = []
    for message in messages:
        last = turns[-1][-1] if turns else None
        if last and last["role"] == message["role"] == role and "tool_calls" not in last:
            turns[-1].append(message)
        else:
            turns.append([message])
    return [_merged(turn, turn[-1]) for turn in turns]


def without_late_system(messages: list[Message]) -> list[Message]:
    """Removes the system and developer messages after the first message, as coding agents send them.

    The text of such a message is appended to the message before it. After an assistant message, it starts a user
    message instead, which also takes in a user message that follows directly. Roles therefore keep alternating.
    """
    turns: list[list[Message]] = []
    was_instruction = False  # whether the last turn is so far only late instructions
    for message in messages:
        is_instruction = message["role"] in INSTRUCTION_ROLES
        if is_instruction and turns and turns[-1][0]["role"] == "assistant":
            turns.append([message | {"role": "user"}])
            was_instruction = True
        elif is_instruction and turns:
            turns[-1].append(message)
        elif was_instruction and message["role"] == "user":
            turns[-1].append(message)
            was_instruction = False
        else:
            turns.append([message])
            was_instruction = False
    return [_merged(turn, turn[0]) for turn in turns]


def with_user_first(messages: list[Message]) -> list[Message]:
    """Inserts an empty user message unless a user is the first to speak after the system."""
    start = leading_instructions(messages)
    if start < len(messages) and messages[start]["role"] == "user":
        return messages
    return [*messages[:start], {"role": "user", "content": ""}, *messages[start:]]


def with_answer_before_user(messages: list[Message]) -> list[Message]:
    """Inserts a `FILLER` message wherever a user speaks right after a tool call or its result."""
    filled = messages[:1]
    for message in messages[1:]:
        if message["role"] == "user" and (filled[-1]["role"] == "tool" or "tool_calls" in filled[-1]):
            filled.append({"role": "assistant", "content": FILLER})
        filled.append(message)
    return filled


def with_blanks(messages: list[Message]) -> list[Message]:
    """Puts `BLANK` in each message that has neither text nor calls."""
    return [
        each if each["content"].strip() or "tool_calls" in each else each | {"content": each["content"] + BLANK}
        for each in messages
    ]


def _merged(turn: list[Message], kept: Message) -> Message:
    """Returns `kept` with the text and the reasoning of the whole turn."""

    def joined(key: str) -> str:
        return "\n\n".join(filter(None, (each.get(key) for each in turn)))

    if len(turn) == 1:
        return kept
    reasoning = joined("reasoning_content")
    return kept | {"content": joined("content")} | (dict.fromkeys(REASONING_KEYS, reasoning) if reasoning else {})
