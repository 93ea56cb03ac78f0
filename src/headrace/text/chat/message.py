"""Validates chat messages, and normalizes them to the one form that chat templates expect."""

import json
from contextlib import suppress
from itertools import groupby
from typing import Any, Final

import msgspec

from headrace.core.content_parts import TEXT_PART_TYPES, part_reasoning, part_text
from headrace.core.errors import InvalidRequestError
from headrace.utils.cancellation import check_cancelled

Message = dict[str, Any]

ROLES: Final = ("system", "developer", "user", "assistant", "tool")
INSTRUCTION_ROLES: Final = ("system", "developer")
# Marks an image's position in a message's text. No request can contain a lone surrogate, so no text can forge it.
IMAGE_MARK: Final = "\ud800"
REASONING_KEYS: Final = ("reasoning_content", "thinking", "reasoning")
_LEGACY_CALL_ID: Final = "call00000"
_MAX_JSON_ENCODINGS: Final = 4
_MISSING_NAME: Final = "unnamed"
# Templates need the arguments of a call to be an object. Any other arguments become the text of this one argument.
_DAMAGED_ARGUMENTS_KEY: Final = "invalid_arguments"


def normalize_messages(messages: list[Message]) -> list[Message]:
    return [_normalize_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def leading_instructions(normalized: list[Message]) -> int:
    """Returns how many system and developer messages open the conversation."""
    return next((at for at, each in enumerate(normalized) if each["role"] not in INSTRUCTION_ROLES), len(normalized))


def _normalize_message(message: Any, where: str) -> Message:
    """Returns a copy with string content, no nulls, and tool-call arguments as objects."""
    check_cancelled()
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise _invalid(f"{where} must be an object with a role")
    normalized = {key: value for key, value in message.items() if value is not None}
    # Without this check, a misspelt `content` key would silently ask the model an empty question.
    if normalized["role"] == "user" and "content" not in normalized:
        raise _invalid(f"{where} is a user's message with no content")
    content = normalized.get("content", "")
    normalized["content"] = _normalize_content(content, f"{where}.content")
    if isinstance(content, list) and (reasoning := "\n".join(filter(None, map(part_reasoning, content)))):
        if normalized["role"] != "assistant":
            raise _invalid(f"{where}.content has a `thinking` part, which only an assistant's message may have")
        normalized["reasoning_content"] = reasoning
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
    if reasonings := [normalized[key] for key in REASONING_KEYS if isinstance(normalized.get(key), str)]:
        reasoning = next(filter(None, reasonings), "")
        return normalized | {"reasoning_content": reasoning, "thinking": reasoning}
    normalized.pop("reasoning_content", None)  # It is not text.
    return normalized


def _normalize_content(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise _invalid(f"{where} must be a string or a list of parts")
    texts = [_text_of(part, f"{where}[{index}]") for index, part in enumerate(content) if part_reasoning(part) is None]
    # Adjacent text parts are joined with a newline, but nothing is put next to an image.
    runs = groupby(texts, lambda text: text == IMAGE_MARK)
    return "".join(("" if are_images else "\n").join(run) for are_images, run in runs)


def _text_of(part: Any, where: str) -> str:
    if (text := part_text(part)) is not None:
        return text
    match part:
        case {"type": "text"}:
            raise _invalid(f"{where}.text must be a string")
        case {"type": kind} if kind in TEXT_PART_TYPES:
            raise _invalid(f"{where}, of type {kind!r}, is incomplete or holds something other than text")
        case {"type": kind}:
            raise _invalid(f"{where} has type {str(kind)[:80]!r}, but this model takes only text")
    raise _invalid(f"{where} must be an object with a type")


def _normalize_call(call: Any, where: str) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name)} as function}:
            arguments = function.get("arguments")
        case {"custom": {"name": str(name), "input": str(text)}}:
            call, function, arguments = {key: call[key] for key in call if key != "custom"}, {}, {"input": text}
        case {"name": str(name), "arguments": arguments}:  # the form without a wrapper that some templates document
            call, function = {key: call[key] for key in call if key not in ("name", "arguments")}, {}
        case _:
            raise _invalid(f"{where} must be an object with a function that has a name")
    function = dict(function, name=name or _MISSING_NAME, arguments=_normalize_arguments(arguments))
    return dict(call, type="function", function=function)


def _normalize_arguments(arguments: Any) -> dict[str, Any]:
    """Returns the arguments as an object, even if they are damaged, as those of a call that was cut short are."""
    # Some clients encode the arguments as JSON twice. They must be fully decoded before `ControlTokens` masks the
    # control tokens in the request, because decoding escapes later could produce control tokens that are not masked.
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        for _ in range(_MAX_JSON_ENCODINGS):
            if not isinstance(arguments, str):
                break
            decoded = msgspec.json.decode(arguments.strip() or "{}")
            if not isinstance(decoded, str | dict | None):
                break
            arguments = decoded
    if arguments is None or isinstance(arguments, dict):
        return arguments or {}
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {_DAMAGED_ARGUMENTS_KEY: text}


def _invalid(problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"{problem}.", "messages")
