"""Adapts a conversation with tools to a chat template, which may not support tools at all."""

import hashlib
import json
import re
from collections import deque
from enum import Flag, auto
from itertools import chain, groupby
from typing import Any, Final

from headrace.core.errors import InvalidRequestError
from headrace.text.chat.message import Message, normalize_messages
from headrace.text.chat.parsers.pieces import ToolCall
from headrace.text.chat.parsers.tool_formats import ToolFormat
from headrace.text.chat.roles import RoleAdapter
from headrace.text.chat.template import ChatTemplate

_INSTRUCTIONS: Final = """\
You can call these functions:

{functions}

To call one, write exactly this form:

{example}

Its result then comes back to you{wrapping}. If no function is needed, just answer."""
RESULT_OPEN, RESULT_CLOSE = "<tool_response>", "</tool_response>"
_EXAMPLE: Final = ToolCall("function_name", '{"parameter": "value"}')
_MISTRAL_ID: Final = re.compile(r"[a-zA-Z0-9]{9}")


# A sample conversation with a tool call and its result. Rendering it shows which of those parts a template writes.
_PROBE_CALL: Final = {"name": "probe_name", "arguments": {"key": "probe_argument"}}
_PROBE: Final[list[Message]] = [
    {"role": "user", "content": "a"},
    {"role": "assistant", "tool_calls": [{"id": "123456789", "type": "function", "function": _PROBE_CALL}]},
    {"role": "tool", "tool_call_id": "123456789", "name": "probe_name", "content": "probe_result"},
]


class TemplateRepair(Flag):
    """Workarounds for a template that drops part of a conversation, the least invasive first."""

    ONE_SYSTEM = auto()  # Keep a system message only at the start.
    NO_SYSTEM = auto()  # Turn system messages into user text.
    ONE_CALL_EACH = auto()  # Give each tool call a turn of its own.
    TEXT_AT_CALLS = auto()  # Insert a message's text into the prompt, as `text_at_calls` does.
    TEXT_BEFORE_CALLS = auto()  # Give the text beside a tool call a message of its own.
    TOOLS_AS_TEXT = auto()  # Describe the tools in the first message.
    CALLS_AS_TEXT = auto()  # Write earlier calls and their results as message text.


_NO_REPAIR: Final = TemplateRepair(0)


class ToolMessageAdapter:
    """Probes a template once for its tool support, and rewrites conversations to suit it.

    If the template does not list tools, the adapter describes them in the first message. If it does not write earlier
    tool calls, the adapter writes them as text in `tool_format`, and turns their results into user messages. The caller
    passes `repairs` when it finds that the template still drops something.
    """

    def __init__(self, template: ChatTemplate, tool_format: ToolFormat) -> None:
        self._tool_format = tool_format
        self.lists_tools = "probe_description" in template.probe(_PROBE[:1])
        self._writes_calls = "probe_argument" in template.probe(_PROBE)
        # DeepSeek's templates can write an earlier tool call only if its arguments are a JSON string, and not an
        # object. They write the call in DeepSeek's format, so they are allowed to only if `tool_format`, in which the
        # model is asked to make new calls, is DeepSeek's too.
        self.arguments_as_text = tool_format.name.startswith("deepseek") and not self._writes_calls
        if self.arguments_as_text:
            self._writes_calls = "probe_argument" in template.probe(_PROBE, arguments_as_text=True)
        # Granite 3's and some of LFM2's templates expect calls as text, but results in messages with the role "tool".
        self._keeps_results = tool_format.name in ("granite", "lfm2") and self.lists_tools
        # Whether the text beside a call would come after the call's result, as in Gemma 4's template.
        with_text = template.probe([_PROBE[0], _PROBE[1] | {"content": "probe_text"}, _PROBE[2]])
        self.misplaces_text = "probe_text" in with_text.partition("probe_result")[2] and "<|tool_call>" in with_text
        self._roles = RoleAdapter(template)

    def fit(
        self, messages: list[Message], tools: list[dict[str, Any]] | None, repairs: TemplateRepair = _NO_REPAIR
    ) -> list[Message]:
        """Returns normalized messages, with whatever the template would omit written into their text."""
        fitted = normalize_messages(messages)
        if self._tool_format.name == "mistral":
            for message in fitted:
                _shorten_ids(message)
        writes_calls = self._writes_calls and TemplateRepair.CALLS_AS_TEXT not in repairs
        if not writes_calls:
            fitted = self._calls_as_text(fitted)
        fitted = self._roles.fit(fitted, TemplateRepair.ONE_SYSTEM in repairs, TemplateRepair.NO_SYSTEM in repairs)
        if tools and fitted and (not self.lists_tools or TemplateRepair.TOOLS_AS_TEXT in repairs):
            self._describe(tools, fitted[0], writes_calls)
        if self._tool_format.name == "llama3" or TemplateRepair.ONE_CALL_EACH in repairs:
            return one_call_each(fitted)
        return fitted

    def _calls_as_text(self, messages: list[Message]) -> list[Message]:
        fitted: list[Message] = []
        for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
            if are_results and not self._keeps_results:
                results = (f"{RESULT_OPEN}\n{message['content']}\n{RESULT_CLOSE}" for message in run)
                fitted.append({"role": "user", "content": "\n".join(results)})
                continue
            for message in run:
                if "tool_calls" in message:
                    calls = self._tool_format.write([_call(call) for call in message.pop("tool_calls")])
                    message["content"] = f"{message['content']}\n{calls}" if message["content"] else calls
                fitted.append(message)
        return fitted

    def _describe(self, tools: list[dict[str, Any]], first: Message, writes_calls: bool) -> None:
        """Adds the tools' descriptions to the first message.

        The descriptions do not get a system message of their own. Such a message would displace the template's default
        system prompt, and some templates accept no system message at all.
        """
        functions = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
        wrapping = "" if writes_calls else " inside <tool_response> tags"
        text = _INSTRUCTIONS.format(functions=functions, example=self._tool_format.write([_EXAMPLE]), wrapping=wrapping)
        first["content"] = "\n\n".join(
            (first["content"], text) if first["role"] == "system" else (text, first["content"])
        )


def one_call_each(messages: list[Message]) -> list[Message]:
    """Gives each tool call its own turn, followed by its result, for templates without parallel calls."""
    split: list[Message] = []
    waiting: dict[str, deque[Message]] = {}  # the turns of the calls that have no result yet, by call id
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
    """Hashes tool-call ids to nine letters and digits, since Mistral's templates reject any other id."""

    def short(call_id: object) -> str:
        text = str(call_id)
        if _MISTRAL_ID.fullmatch(text):
            return text
        return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:9]

    if "tool_call_id" in message:
        message["tool_call_id"] = short(message["tool_call_id"])
    if "tool_calls" in message:
        message["tool_calls"] = [call | {"id": short(call.get("id"))} for call in message["tool_calls"]]
