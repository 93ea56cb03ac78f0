"""Finds the parts of a conversation that a chat template silently drops."""

import re
from typing import Any, Final, Literal, NamedTuple

from headrace.text.chat.message import IMAGE_MARK, Message

_TAG: Final = re.compile(r"headrace(\d+)tag")


class TaggedItem(NamedTuple):
    kind: Literal["text", "call", "tool"]
    position: int  # the index of the message or the tool


class TaggedConversation:
    """A copy of a conversation in which each text, tool call and tool is replaced with a unique tag.

    The caller renders `messages` and `tools` with the chat template. A tag that is missing from the result shows that
    the template drops that item.
    """

    def __init__(self, normalized: list[Message], tools: list[dict[str, Any]] | None) -> None:
        self._items: list[TaggedItem] = []
        self.messages = [self._message(index, message) for index, message in enumerate(normalized)]
        self.tools = tools and [self._tool(index, tool) for index, tool in enumerate(tools)]

    def missing_from(self, prompt: str) -> list[TaggedItem]:
        """Returns the items whose tags are absent from `prompt`, the rendering of this copy."""
        shown = set(map(int, _TAG.findall(prompt)))
        return [item for number, item in enumerate(self._items) if number not in shown]

    def _tag(self, item: TaggedItem) -> str:
        self._items.append(item)
        return f"headrace{len(self._items) - 1}tag"

    def _message(self, index: int, message: Message) -> Message:
        text = message["content"]
        has_text = bool(text) and not text.isspace() and bool(text.strip(IMAGE_MARK))
        tagged = message | {"content": self._tag(TaggedItem("text", index)) if has_text else text}
        if "tool_calls" in message:
            tagged["tool_calls"] = [self._call(index, call) for call in message["tool_calls"]]
        return tagged

    def _call(self, index: int, call: dict[str, Any]) -> dict[str, Any]:
        arguments = {"key": self._tag(TaggedItem("call", index))}
        if isinstance(function := call.get("function"), dict):
            return call | {"function": function | {"arguments": arguments}}
        # A call in an unknown format appears only if the template prints the whole call.
        return call | ({"arguments": arguments} if "arguments" in call else arguments)

    def _tool(self, index: int, tool: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(function := tool.get("function"), dict):
            return tool
        return tool | {"function": function | {"description": self._tag(TaggedItem("tool", index))}}
