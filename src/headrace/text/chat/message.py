"""Validates chat messages, and normalizes them to the one form that chat templates expect."""

import json
from itertools import groupby
from typing import Any, Final

import msgspec

from headrace.core.errors import InvalidRequestError
from headrace.utils.cancellation import check_cancelled

Message = dict[str, Any]

ROLES: Final = ("system", "developer", "user", "assistant", "tool")
# Marks an image's position in a message's text. No request can contain a lone surrogate, so no text can forge it.
IMAGE_MARK: Final = "\ud800"

_REASONING_KEYS: Final = ("reasoning_content", "thinking", "reasoning")
_LEGACY_CALL_ID: Final = "call00000"


def normalize_messages(messages: list[Message]) -> list[Message]:
    return [_normalize_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def with_arguments_as_text(normalized: Message) -> Message:
    """Serializes tool-call arguments to JSON, for a template that concatenates them with `+`."""

    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(function := call.get("function"), dict):
            return call
        arguments = json.dumps(function.get("arguments") or {}, ensure_ascii=False)
        return call | {"type": "function", "function": function | {"arguments": arguments}}

    if "tool_calls" not in normalized:
        return normalized
    return normalized | {"tool_calls": list(map(as_text, normalized["tool_calls"]))}


def _normalize_message(message: Any, where: str) -> Message:
    """Returns a copy with string content, no nulls, and tool-call arguments as objects."""
    check_cancelled()
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise _invalid(f"{where} must be an object with a role")
    normalized = {key: value for key, value in message.items() if value is not None}
    # Without this check, a misspelt `content` key would silently ask the model an empty question.
    if normalized["role"] == "user" and "content" not in normalized:
        raise _invalid(f"{where} is a user's message with no content")
    normalized["content"] = _normalize_content(normalized.get("content", ""), f"{where}.content")
    if "audio" in normalized:
        raise _invalid(f"{where}.audio is given, but this server takes no audio")
    if refusal := normalized.pop("refusal", None):
        normalized["content"] = "\n".join(
            filter(None, (normalized["content"], _normalize_content(refusal, f"{where}.refusal")))
        )
    if function := normalized.pop("function_call", None):  # OpenAI's older form of a call
        match normalized.get("tool_calls") or None:
            case None:
                normalized["tool_calls"] = [{"id": _LEGACY_CALL_ID, "type": "function", "function": function}]
            case [{"function": first}, *_] if first == function:
                pass  # The client sends both forms of one call.
            case _:
                raise _invalid(f"{where} has a function_call that is not the first of its tool_calls")
    if normalized["role"] == "function":
        normalized |= {"role": "tool", "tool_call_id": _LEGACY_CALL_ID}
    if calls := normalized.pop("tool_calls", None):
        if not isinstance(calls, list):
            raise _invalid(f"{where}.tool_calls must be a list")
        normalized["tool_calls"] = [
            _normalize_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)
        ]
    # Templates look for earlier reasoning under different keys, so it is supplied under both common ones.
    if key := next((key for key in _REASONING_KEYS if key in normalized), None):
        normalized = {"reasoning_content": normalized[key], "thinking": normalized[key]} | normalized
    return normalized


def _normalize_content(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise _invalid(f"{where} must be a string or a list of parts")
    for index, part in enumerate(content):
        if not isinstance(part, dict):
            raise _invalid(f"{where}[{index}] must be an object with a type")
        if part.get("type") != "text":
            raise _invalid(f"{where}[{index}] has type {part.get('type')!r}, but this model takes only text")
        if not isinstance(part.get("text"), str):
            raise _invalid(f"{where}[{index}].text must be a string")
    # Adjacent text parts are joined with a newline, but nothing is put next to an image.
    runs = groupby((part["text"] for part in content), lambda text: text == IMAGE_MARK)
    return "".join(("" if are_images else "\n").join(run) for are_images, run in runs)


def _normalize_call(call: Any, where: str) -> dict[str, Any]:
    if not isinstance(call, dict):
        raise _invalid(f"{where} must be an object")
    function = call.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("arguments"), str):
        return call
    arguments = function["arguments"]
    try:
        # Some clients encode the arguments as JSON twice. They must be fully decoded before `ControlTokens` masks the
        # control tokens in the request, because decoding escapes later could produce control tokens that are not
        # masked.
        while isinstance(arguments, str):
            arguments = msgspec.json.decode(arguments.strip() or "{}")
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise _invalid(f"{where}.function.arguments is not JSON: {error}") from None
    return call | {"function": function | {"arguments": arguments}}


def _invalid(problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"{problem}.", "messages")
