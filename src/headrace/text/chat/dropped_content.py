"""Finds the parts of a conversation that a chat template silently drops or moves."""

import re
from itertools import groupby
from typing import Any, Final, Literal, NamedTuple

from headrace.core.errors import InvalidRequestError
from headrace.text.chat.message import IMAGE_MARK, Message, leading_instructions

_TAG: Final = re.compile(r"headrace(\d{1,9})tag")


class DroppedContentError(InvalidRequestError):
    pass


class _Item(NamedTuple):
    kind: Literal["text", "call", "tool"]
    position: int  # the index of the message or the tool
    # The item must come after the content of the messages before `span`, and before that of the messages after it.
    # None means that the template may put it anywhere.
    span: range | None


class Outline:
    """A copy of a conversation in which each text, call, tool description and parameter name is a unique tag.

    The caller renders `messages` and `tools` with the chat template, and `check` looks for the tags in the result.
    A template may put the tools and the opening system messages anywhere. It may also sort the results of one message's
    calls, and write each call next to its result. Everything else must keep its order.
    """

    def __init__(self, normalized: list[Message], tools: list[dict[str, Any]] | None) -> None:
        self._items: list[_Item] = []
        runs = _result_runs(normalized)
        opening = leading_instructions(normalized)
        self.messages: list[Message] = []
        for index, message in enumerate(normalized):
            alone = range(index, index + 1)
            tagged = self._with_text(index, message, None if index < opening else runs.get(index, alone))
            if "tool_calls" in message:
                with_results = range(index, runs.get(index + 1, alone).stop)
                tagged["tool_calls"] = [self._call(index, call, with_results) for call in message["tool_calls"]]
            self.messages.append(tagged)
        self.tools = tools and [self._tool(index, tool) for index, tool in enumerate(tools)]

    def check(self, prompt: str) -> None:
        """Raises `DroppedContentError` unless `prompt`, the rendering of this copy, has every tag in its place."""
        shown = dict.fromkeys(map(int, _TAG.findall(prompt)))
        for number, item in enumerate(self._items):
            if number not in shown:
                raise self._error("drop", item)
        reached = 0
        for number in shown:
            if number < len(self._items) and (span := self._items[number].span):
                if span.stop <= reached:
                    raise self._error("reorder", self._items[number])
                reached = max(reached, span.start)

    def _error(self, verb: str, item: _Item) -> DroppedContentError:
        if item.kind == "tool":
            return DroppedContentError(f"The chat template would {verb} tools[{item.position}].", "tools")
        role = self.messages[item.position]["role"][:80].encode(errors="replace").decode()
        problem = (
            f"The chat template would {verb} the {item.kind} of messages[{item.position}], whose role is {role!r}."
        )
        return DroppedContentError(problem, "messages")

    def _tag(self, item: _Item) -> str:
        self._items.append(item)
        return f"headrace{len(self._items) - 1}tag"

    def _with_text(self, index: int, message: Message, span: range | None) -> Message:
        text = message["content"]
        has_text = bool(text) and not text.isspace() and bool(text.strip(IMAGE_MARK))
        return message | {"content": self._tag(_Item("text", index, span)) if has_text else text}

    def _call(self, index: int, call: dict[str, Any], span: range) -> dict[str, Any]:
        return call | {"function": call["function"] | {"arguments": {"key": self._tag(_Item("call", index, span))}}}

    def _tool(self, index: int, tool: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(function := tool.get("function"), dict):
            return tool
        item = _Item("tool", index, None)
        tagged: dict[str, Any] = function | {"description": self._tag(item)}
        match function:
            case {"parameters": {"properties": dict(properties)} as parameters}:
                tags = {name: self._tag(item) for name in properties}
                tagged["parameters"] = parameters | {"properties": {tags[name]: properties[name] for name in tags}}
                if isinstance(required := parameters.get("required"), list):
                    tagged["parameters"]["required"] = [tags.get(str(name), name) for name in required]
        return tool | {"function": tagged}


def _result_runs(messages: list[Message]) -> dict[int, range]:
    """Maps the index of each tool result to the indices of the run of results that it belongs to."""
    runs: dict[int, range] = {}
    for are_results, group in groupby(range(len(messages)), lambda index: messages[index]["role"] == "tool"):
        if are_results:
            indices = list(group)
            runs |= dict.fromkeys(indices, range(indices[0], indices[-1] + 1))
    return runs
