"""Fits a conversation with tools to a chat template, which may know of no tools at all."""

import hashlib
import json
import re
from collections import deque
from itertools import chain
from typing import Any, Final

from headrace.core.errors import InvalidRequestError
from headrace.text.chat import ChatTemplate, plain_messages
from headrace.text.parsers.pieces import ToolCall
from headrace.text.parsers.tool_formats import ToolFormat

Message = dict[str, Any]

_INSTRUCTIONS: Final = """\
You can call these functions:

{functions}

To call one, write exactly this form:

{example}

Its result then comes back to you inside <tool_response> tags. If no function is needed, just answer."""
_EXAMPLE: Final = ToolCall("function_name", '{"parameter": "value"}')
_MISTRAL_ID: Final = re.compile(r"[a-zA-Z0-9]{9}")


# A conversation that shows what a template does with tools.
_PROBE_TOOL: Final = {
    "name": "probe_name",
    "description": "probe_description",
    "parameters": {"type": "object", "properties": {}},
}
_PROBE_CALL: Final = {"name": "probe_name", "arguments": {"key": "probe_argument"}}
_PROBE: Final[list[Message]] = [
    {"role": "user", "content": "a"},
    {"role": "assistant", "tool_calls": [{"id": "123456789", "type": "function", "function": _PROBE_CALL}]},
    {"role": "tool", "tool_call_id": "123456789", "name": "probe_name", "content": "b"},
]
_LATE_SYSTEM_PROBE: Final[list[Message]] = [
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": "b"},
    {"role": "system", "content": "probe_instruction"},
    {"role": "user", "content": "c"},
]


class ToolTurns:
    def __init__(self, template: ChatTemplate, form: ToolFormat) -> None:
        self._form = form
        self.lists_tools = "probe_description" in _rendered(template, _PROBE[:1])
        self._writes_calls = "probe_argument" in _rendered(template, _PROBE)
        self._writes_late_system = "probe_instruction" in _rendered(template, _LATE_SYSTEM_PROBE)
        self._refuses_system = _refuses_before_user(template, "system")
        self._must_alternate = _refuses_before_user(template, "user")
        self._knows_developer = bool(re.search(r"""["']developer["']""", template.source))

    def fit(self, messages: list[Message], tools: list[dict[str, Any]] | None) -> list[Message]:
        """What the template would leave out is written into the messages' text."""
        fitted: list[Message] = []
        after_result = False
        for message in plain_messages(messages):
            if self._form.name == "mistral":
                _shorten_ids(message)
            if message["role"] == "developer" and not self._knows_developer:
                message["role"] = "system"
            if "tool_calls" in message and not self._writes_calls:
                calls = self._form.write([_call(call) for call in message.pop("tool_calls")])
                message["content"] = f"{message['content']}\n{calls}" if message["content"] else calls
            is_result = message["role"] == "tool" and not self._writes_calls
            if is_result:
                earlier = fitted.pop()["content"] + "\n" if after_result else ""
                message = {
                    "role": "user",
                    "content": f"{earlier}<tool_response>\n{message['content']}\n</tool_response>",
                }
            fitted.append(message)
            after_result = is_result
        if not self._writes_late_system:
            fitted = _without_late_system(fitted)
        if self._refuses_system:
            fitted = [each | {"role": "user"} if each["role"] == "system" else each for each in fitted]
        if self._refuses_system or self._must_alternate:
            fitted = _alternating(fitted)
        if tools and fitted and not self.lists_tools:
            self._describe(tools, fitted[0])
        return one_call_each(fitted) if self._form.name == "llama3" else fitted

    def _describe(self, tools: list[dict[str, Any]], first: Message) -> None:
        """A system message of its own would displace the template's default one, and some templates take none."""
        functions = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
        text = _INSTRUCTIONS.format(functions=functions, example=self._form.write([_EXAMPLE]))
        first["content"] = "\n\n".join(
            (first["content"], text) if first["role"] == "system" else (text, first["content"])
        )


def _rendered(template: ChatTemplate, messages: list[Message]) -> str:
    try:
        return template.render(messages, tools=[{"type": "function", "function": _PROBE_TOOL}])
    except InvalidRequestError:
        return ""


def _refuses_before_user(template: ChatTemplate, role: str) -> bool:
    question = _PROBE[0]
    return bool(_rendered(template, [question])) and not _rendered(template, [question | {"role": role}, question])


def _alternating(messages: list[Message]) -> list[Message]:
    """Neighbours of one role become one message, which has the calls of the last."""
    joined: list[Message] = []
    for message in messages:
        last = joined[-1] if joined else None
        if last and last["role"] == message["role"] != "tool" and "tool_calls" not in last:
            joined[-1] = message | {"content": "\n\n".join(filter(None, (last["content"], message["content"])))}
        else:
            joined.append(message)
    return joined


def _without_late_system(messages: list[Message]) -> list[Message]:
    """Agents send instructions midway. Each joins its neighbour, so that roles still alternate."""
    turns: list[list[Message]] = []
    for message in messages:
        after_assistant = not turns or turns[-1][0]["role"] == "assistant"
        after_late_system = len(turns) > 1 and turns[-1][0]["role"] == turns[-1][-1]["role"] == "system"
        if (message["role"] == "system" and not after_assistant) or (message["role"] == "user" and after_late_system):
            turns[-1].append(message)
        else:
            turns.append([message])
    joined = [turn[0] | {"content": "\n\n".join(each["content"] for each in turn)} for turn in turns]
    return joined[:1] + [each | {"role": "user"} if each["role"] == "system" else each for each in joined[1:]]


def one_call_each(messages: list[Message]) -> list[Message]:
    """For templates that take no parallel calls: each becomes a turn of its own, followed by its result."""
    split: list[Message] = []
    waiting: dict[str, deque[Message]] = {}  # calls whose result has not come yet, by id
    for message in messages:
        if message["role"] == "tool" and (turns := waiting.get(str(message.get("tool_call_id")))):
            split.append(turns.popleft())
        else:
            split += chain.from_iterable(waiting.values())
            waiting = {}
        for index, call in enumerate(message.get("tool_calls", ())):
            turn = {"role": message["role"], "content": ""} if index else message
            waiting.setdefault(str(call.get("id")), deque()).append(turn | {"tool_calls": [call]})
        if "tool_calls" not in message:
            split.append(message)
    return [*split, *chain.from_iterable(waiting.values())]


def _call(call: dict[str, Any]) -> ToolCall:
    match call:
        case {"function": {"name": str(name)} as function} if isinstance(function.get("arguments") or {}, dict):
            return ToolCall(name, json.dumps(function.get("arguments") or {}, ensure_ascii=False))
    raise InvalidRequestError(
        "Each of `tool_calls` needs a function with a name and an object of arguments.", "messages"
    )


def _shorten_ids(message: Message) -> None:
    """Mistral's templates refuse any id but nine letters and digits."""

    def short(call_id: object) -> str:
        text = str(call_id)
        return text if _MISTRAL_ID.fullmatch(text) else hashlib.sha256(text.encode()).hexdigest()[:9]

    if "tool_call_id" in message:
        message["tool_call_id"] = short(message["tool_call_id"])
    if "tool_calls" in message:
        message["tool_calls"] = [call | {"id": short(call.get("id"))} for call in message["tool_calls"]]
