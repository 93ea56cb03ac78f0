"""Builds the messages that chat templates read, from the items or content blocks of Responses and Messages requests."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

from headrace.core.errors import InvalidRequestError

Message = dict[str, Any]
Part = str | dict[str, Any]  # a text, or an `image_part`

_TEXT_FIELDS = ("content", "reasoning_content")


class MessageBuilder:
    """Merges consecutive items of one role into one message, because many templates require roles to alternate."""

    def __init__(self) -> None:
        self._messages: list[Message] = []  # Until `messages` joins them, each text field holds a list of parts.

    def messages(self) -> list[Message]:
        return [each | {key: _content(each[key]) for key in _TEXT_FIELDS if key in each} for each in self._messages]

    def add_content(self, role: str, *parts: Part) -> None:
        self._message_for(role)["content"] += parts

    def add_reasoning(self, text: str) -> None:
        self._message_for("assistant").setdefault("reasoning_content", []).append(text)

    def add_tool_call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._message_for("assistant").setdefault("tool_calls", []).append(call)

    def add_tool_result(self, call_id: str, *parts: Part) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": [*parts]})

    def _message_for(self, role: str) -> Message:
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": []})
        return self._messages[-1]


def image_part(url: str) -> Part:
    return {"type": "image_url", "image_url": {"url": url}}


def merge_texts(parts: Iterable[Part], separator: str) -> list[Part]:
    """Joins each run of consecutive texts with `separator`."""
    merged: list[Part] = []
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        if is_text:
            merged.append(separator.join(map(str, run)))
        else:
            merged.extend(run)
    return merged


def _content(parts: list[Part]) -> str | list[Part]:
    merged = merge_texts(parts, "\n")
    if all(isinstance(part, str) for part in merged):
        return "".join(map(str, merged))
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in merged]


def function_tool(
    name: str, description: str | None, parameters: dict[str, Any] | None, strict: bool | None
) -> dict[str, Any]:
    """Returns a tool in OpenAI's format. Both optional fields get defaults, because templates read them unchecked."""
    function = {
        "name": name,
        "description": description or "",
        "parameters": {"type": "object", "properties": {}} if parameters is None else parameters,
    }
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def unsupported_part(where: str, part: object, supported: str) -> InvalidRequestError:
    kind = str(part.get("type"))[:80] if isinstance(part, dict) else type(part).__name__
    message = f"{where}, of type {kind!r}, is incomplete or not supported. Here this server takes {supported}."
    return InvalidRequestError(message, where)
