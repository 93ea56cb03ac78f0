"""Chat messages in the one form that templates expect."""

import json
from itertools import groupby
from typing import Any, Final

import msgspec

from headrace.core.errors import InvalidRequestError
from headrace.utils.cancellation import check_cancelled

Message = dict[str, Any]

ROLES: Final = ("system", "developer", "user", "assistant", "tool")
# Stands for an image in a message's text. No request can hold half a surrogate pair, so no text can pass for it.
IMAGE_MARK: Final = "\ud800"

_REASONING_KEYS: Final = ("reasoning_content", "thinking", "reasoning")
_OLDER_CALL_ID: Final = "call00000"


def plain_messages(messages: list[Message]) -> list[Message]:
    return [_plain_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def with_arguments_as_text(plain: Message) -> Message:
    """For a template that joins each call's type and arguments to its markers with `+`."""

    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(function := call.get("function"), dict):
            return call
        arguments = json.dumps(function.get("arguments") or {}, ensure_ascii=False)
        return call | {"type": "function", "function": function | {"arguments": arguments}}

    return plain | {"tool_calls": list(map(as_text, plain["tool_calls"]))} if "tool_calls" in plain else plain


def _plain_message(message: Any, where: str) -> Message:
    """A copy with text content, no nulls, and tool arguments as objects."""
    check_cancelled()
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise _refuse(f"{where} must be an object with a role")
    plain = {key: value for key, value in message.items() if value is not None}
    if plain["role"] == "user" and "content" not in plain:  # a misspelt key must not ask an empty question
        raise _refuse(f"{where} is a user's message with no content")
    plain["content"] = _plain_content(plain.get("content", ""), f"{where}.content")
    if "audio" in plain:
        raise _refuse(f"{where}.audio is given, but this server takes no audio")
    if refusal := plain.pop("refusal", None):
        plain["content"] = "\n".join(filter(None, (plain["content"], _plain_content(refusal, f"{where}.refusal"))))
    if function := plain.pop("function_call", None):  # OpenAI's older form of a call
        match plain.get("tool_calls") or None:
            case None:
                plain["tool_calls"] = [{"id": _OLDER_CALL_ID, "type": "function", "function": function}]
            case [{"function": first}, *_] if first == function:
                pass  # The client sends both forms of one call.
            case _:
                raise _refuse(f"{where} has a function_call that is not the first of its tool_calls")
    if plain["role"] == "function":
        plain |= {"role": "tool", "tool_call_id": _OLDER_CALL_ID}
    if calls := plain.pop("tool_calls", None):
        if not isinstance(calls, list):
            raise _refuse(f"{where}.tool_calls must be a list")
        plain["tool_calls"] = [_plain_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)]
    if key := next((key for key in _REASONING_KEYS if key in plain), None):
        plain = {"reasoning_content": plain[key], "thinking": plain[key]} | plain
    return plain


def _plain_content(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise _refuse(f"{where} must be a string or a list of parts")
    for index, part in enumerate(content):
        if not isinstance(part, dict):
            raise _refuse(f"{where}[{index}] must be an object with a type")
        if part.get("type") != "text":
            raise _refuse(f"{where}[{index}] has type {part.get('type')!r}, but this model takes only text")
        if not isinstance(part.get("text"), str):
            raise _refuse(f"{where}[{index}].text must be a string")
    runs = groupby((part["text"] for part in content), lambda text: text == IMAGE_MARK)
    return "".join(("" if are_images else "\n").join(run) for are_images, run in runs)


def _plain_call(call: Any, where: str) -> dict[str, Any]:
    if not isinstance(call, dict):
        raise _refuse(f"{where} must be an object")
    function = call.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("arguments"), str):
        return call
    arguments = function["arguments"]
    try:
        while isinstance(arguments, str):  # Some clients encode twice. Nothing may be left to decode after masking.
            arguments = msgspec.json.decode(arguments.strip() or "{}")
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise _refuse(f"{where}.function.arguments is not JSON: {error}") from None
    return call | {"function": function | {"arguments": arguments}}


def _refuse(problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"{problem}.", "messages")
