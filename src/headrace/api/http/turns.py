"""Builds a conversation, in the form that templates read, from a dialect's flat list of items."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

from headrace.core.errors import InvalidRequestError

Message = dict[str, Any]
Part = str | dict[str, Any]  # a text, or an `image_part`

_TEXTS = ("content", "reasoning_content")


class Turns:
    """Neighbours of one role become one message, since many templates insist that roles alternate."""

    def __init__(self) -> None:
        self._messages: list[Message] = []  # with each text as a list of its parts

    def messages(self) -> list[Message]:
        return [each | {key: _content(each[key]) for key in _TEXTS if key in each} for each in self._messages]

    def say(self, role: str, *parts: Part) -> None:
        self._turn(role)["content"] += parts

    def think(self, text: str) -> None:
        self._turn("assistant").setdefault("reasoning_content", []).append(text)

    def call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").setdefault("tool_calls", []).append(call)

    def result(self, call_id: str, *parts: Part) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": [*parts]})

    def _turn(self, role: str) -> Message:
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": []})
        return self._messages[-1]


def image_part(url: str) -> Part:
    return {"type": "image_url", "image_url": {"url": url}}


def runs(parts: Iterable[Part], separator: str) -> list[Part]:
    """Neighbouring texts become one."""
    grouped = groupby(parts, lambda part: isinstance(part, str))
    return [part for is_text, run in grouped for part in ([separator.join(map(str, run))] if is_text else run)]


def _content(parts: list[Part]) -> str | list[Part]:
    merged = runs(parts, "\n")
    if all(isinstance(part, str) for part in merged):
        return "".join(map(str, merged))
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in merged]


def function_tool(
    name: str, description: str | None, parameters: dict[str, Any] | None, strict: bool | None
) -> dict[str, Any]:
    """Templates read a description and parameters without asking whether there are any."""
    function = {
        "name": name,
        "description": description or "",
        "parameters": {"type": "object", "properties": {}} if parameters is None else parameters,
    }
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def refuse_part(where: str, part: object, supported: str) -> InvalidRequestError:
    kind = str(part.get("type"))[:80] if isinstance(part, dict) else type(part).__name__
    message = f"{where}, of type {kind!r}, is incomplete or not supported. Here this server takes {supported}."
    return InvalidRequestError(message, where)
