"""The slash commands that change a conversation. Each returns what to tell the user."""

import ast
import json
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Final

import msgspec

from headrace.clients.chat.conversation import ChatHistory
from headrace.core.errors import HeadraceError

HELP: Final = """\
/retry            ask the last question again
/undo             forget the last question and its answer
/trim             forget the older half of the conversation
/clear            forget all of it
/system [TEXT]    set the system prompt, or remove it
/set [NAME [X]]   list the request's fields, unset one, or set one: /set temperature 0.7
/exit             leave, as Ctrl-D does
Ctrl-C stops an answer. End a line with \\ to go on, and begin it with // to send a slash."""

_FIXED_FIELDS: Final = ("messages", "stream", "stream_options", "n")


class CommandError(HeadraceError):
    """A command was mistyped, or has nothing to work on."""


def _undo(conversation: ChatHistory, _: str) -> str:
    if conversation.pop_question() is None:
        raise CommandError("There is nothing to undo.")
    return "The last question is forgotten."


def _trim(conversation: ChatHistory, _: str) -> str:
    before = len(conversation.turns)
    del conversation.turns[: (before + 1) // 2]
    return f"Turns kept: {len(conversation.turns)} of {before}."


def _clear(conversation: ChatHistory, _: str) -> str:
    conversation.turns, conversation.unanswered = [], None
    return "The conversation is forgotten."


def _system(conversation: ChatHistory, text: str) -> str:
    conversation.system = text
    return "The system prompt is set." if text else "The system prompt is removed."


def _set(conversation: ChatHistory, text: str) -> str:
    name, value = re.split(r"\s*=|\s|$", text, maxsplit=1)
    name, fields = name.replace("-", "_"), conversation.fields
    if name and not name.isidentifier():
        raise CommandError("Give a name and then a value, as in: /set temperature 0.7")
    if name in _FIXED_FIELDS:
        raise CommandError(f"The chat sets `{name}` itself.")
    if value := value.strip():
        fields[name] = _value(value)
    else:
        fields.pop(name, None)
    listed = (f"{name} {msgspec.json.encode(value).decode()}" for name, value in fields.items())
    return "\n".join(listed) or "No field is set."


def _value(text: str) -> object:
    """Parses JSON, or a Python literal such as `.5` or `True`. Returns any other text unchanged."""
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        with warnings.catch_warnings(action="ignore"):  # an unknown escape would print a warning
            literal = ast.literal_eval(text)
        return msgspec.json.decode(json.dumps(literal))
    return text


COMMANDS: Final[dict[str, Callable[[ChatHistory, str], str]]] = {
    "/help": lambda *_: HELP,
    "/?": lambda *_: HELP,
    "/undo": _undo,
    "/trim": _trim,
    "/clear": _clear,
    "/system": _system,
    "/set": _set,
}
