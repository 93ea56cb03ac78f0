"""Converts the input items of a Responses request to the messages that chat templates read."""

from typing import Any, Final, TypeVar
from uuid import uuid4

import msgspec
from msgspec import Struct

from headrace.api.http.routes.conversation import (
    Message,
    MessageBuilder,
    Part,
    image_part,
    merge_texts,
    unsupported_part,
)
from headrace.api.http.routes.openai.custom_tools import custom_arguments
from headrace.api.http.routes.openai.responses.opaque import unpack
from headrace.api.http.routes.openai.responses.tools import Tool, flat_name, flat_names
from headrace.core.errors import InvalidRequestError
from headrace.service.protocol.call import ReasoningEffort
from headrace.service.protocol.unimplemented_fields import unsupported
from headrace.utils.cancellation import check_cancelled

Item = dict[str, Any]
T = TypeVar("T")

_ID_PREFIXES: Final = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
    "tool_search_call": "tsc",
    "local_shell_call": "lsh",
    "shell_call": "sh",
    "apply_patch_call": "apc",
    "compaction": "cmp",
}
# The calls of built-in tools whose output is another item, and the field that has their arguments.
_BUILT_IN_CALLS: Final = {
    "tool_search_call": "arguments",
    "local_shell_call": "action",
    "shell_call": "action",
    "apply_patch_call": "operation",
}
# The calls that another provider ran itself. Each has the fields of its arguments, and then those of its result.
_HOSTED_CALLS: Final = {
    "web_search_call": (("action",), ("status", "results")),
    "file_search_call": (("queries",), ("status", "results")),
    "code_interpreter_call": (("code",), ("status", "outputs")),
    "image_generation_call": (("revised_prompt",), ("status",)),
    "mcp_call": (("server_label", "name", "arguments"), ("status", "output", "error")),
}
# A summary shares its turn with the user messages around it, so both of its ends are marked.
_SUMMARY: Final = "The earlier part of this conversation was replaced by this summary:\n\n{}\n\n(End of the summary.)"
_SUPPORTED: Final = "messages, reasoning, tool calls and their outputs, additional_tools, compaction and item_reference"


class ReasoningOptions(Struct):
    effort: ReasoningEffort | None = None


class _LoadedTools(Struct):
    tools: list[Tool]


class _ConfigurationUpdate(Struct):
    reasoning: ReasoningOptions | None = None
    text: object = None
    tools: object = None


class ParsedItems:
    """The messages that a list of items stands for, and the tools and settings that the items add to the request.

    The first `num_earlier` items come from an earlier response. Errors count positions from the request's own input.
    """

    def __init__(self, items: list[Item], num_earlier: int = 0) -> None:
        self.loaded_tools: list[tuple[str, list[Tool]]] = []  # each list with its place in the request
        self.reasoning_effort: str | None = None
        self._builder = MessageBuilder()
        for index, item in enumerate(items, -num_earlier):
            check_cancelled()
            self._add(item, f"input[{index}]")
        self.messages: list[Message] = self._builder.messages()

    def _add(self, item: Item, where: str) -> None:
        builder = self._builder
        match item_type(item), item:
            case "message", {"role": "user", "content": content}:
                builder.add_content("user", *_parts(content, f"{where}.content"))
            case "message", {"role": "assistant" | "system" | "developer" as role, "content": content}:
                builder.add_content("system" if role == "developer" else role, _text(content, f"{where}.content"))
            case "agent_message", {"author": str(author), "content": list(content)}:  # from another of Codex's agents
                text = _text(list(map(_agent_part, content)), f"{where}.content")
                builder.add_content("user", f"Message from the agent {author}:\n{text}")
            case "reasoning", _:
                content = item.get("content") or unpack(item.get("encrypted_content")) or item.get("summary") or ""
                if text := _text(content, f"{where}.content"):
                    builder.add_reasoning(text)
            case "compaction", {"encrypted_content": content}:
                builder.add_content("user", _SUMMARY.format(_summary(content, where)))
            case "additional_tools", _:
                self._load_tools(item, where)
            case "configuration_update", _:
                self._configure(_convert(item, _ConfigurationUpdate, where), where)
            case "mcp_list_tools", _:
                pass  # These hosted tools are left out, like those in `tools`.
            case _:
                self._add_tool_item(item, where)

    def _add_tool_item(self, item: Item, where: str) -> None:
        builder, call_id = self._builder, item.get("call_id") or item.get("id") or ""
        if not isinstance(call_id, str):
            raise unsupported_part(where, item, _SUPPORTED)
        match item_type(item), item:
            case "function_call", {"call_id": str(), "name": str(name), "arguments": str(arguments)}:
                builder.add_tool_call(call_id, flat_name(item.get("namespace"), name), arguments)
            case "custom_tool_call", {"call_id": str(), "name": str(name), "input": str(text)}:
                builder.add_tool_call(call_id, flat_name(item.get("namespace"), name), custom_arguments(text))
            case "function_call_output" | "custom_tool_call_output" | "local_shell_call_output", {"output": output}:
                builder.add_tool_result(call_id, *_parts(output, f"{where}.output"))
            case "shell_call_output" | "apply_patch_call_output", _:
                builder.add_tool_result(call_id, _as_json(_fields(item, ("status", "output"))))
            case "tool_search_output", _:
                builder.add_tool_result(call_id, _as_json({"loaded_tools": self._load_tools(item, where)}))
            case kind, _ if kind in _BUILT_IN_CALLS and isinstance(given := item.get(_BUILT_IN_CALLS[kind]), dict):
                builder.add_tool_call(call_id, kind.removesuffix("_call"), _fields(given, tuple(given)))
            case kind, _ if kind in _HOSTED_CALLS:
                argument_fields, result_fields = _HOSTED_CALLS[kind]
                builder.add_tool_call(call_id or kind, kind.removesuffix("_call"), _fields(item, argument_fields))
                builder.add_tool_result(call_id or kind, _as_json(_fields(item, result_fields)))
            case "compaction_trigger", _:
                raise InvalidRequestError(f"{where} is a compaction_trigger, which must be the last item.", where)
            case _:
                raise unsupported_part(where, item, _SUPPORTED)

    def _load_tools(self, item: Item, where: str) -> list[str]:
        """Adds the item's tools, and returns the names under which the model can call them."""
        tools = _convert(item, _LoadedTools, where).tools
        self.loaded_tools.append((f"{where}.tools", tools))
        return flat_names(tools, f"{where}.tools")

    def _configure(self, update: _ConfigurationUpdate, where: str) -> None:
        if update.text or update.tools:
            raise unsupported(f"{where}.text" if update.text else f"{where}.tools")
        if update.reasoning and update.reasoning.effort:
            self.reasoning_effort = update.reasoning.effort


def item_type(item: Item) -> str:
    """Returns an item's type, which a message or a reference may leave out."""
    return str(item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message"))


def new_item_id(kind: str) -> str:
    """Returns an id that cannot be guessed, because anyone who knows a stored item's id can use the item."""
    return f"{_ID_PREFIXES.get(kind, 'item')}_{uuid4().hex}"


def _convert(item: Item, shape: type[T], where: str) -> T:
    try:
        return msgspec.convert(item, shape)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"{where} is invalid: {error}.", where) from None


def _summary(content: object, where: str) -> str:
    if (summary := unpack(content)) is None:
        message = f"{where} is a compaction item that is damaged, or that another provider wrote."
        raise InvalidRequestError(message, where)
    return summary


def _agent_part(part: object) -> object:
    """Codex labels one agent's words to another as encrypted. They are plain text, because this server wrote them."""
    match part:
        case {"type": "encrypted_content", "encrypted_content": text}:
            return {"type": "input_text", "text": text}
    return part


def _fields(item: Item, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: item[name] for name in names if item.get(name) is not None}


def _as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _text(content: object, where: str) -> str:
    return "".join(map(str, _parts(content, where, images=False)))


def _parts(content: object, where: str, images: bool = True) -> list[Part]:
    if isinstance(content, str):
        return [content]
    parts: list[Part] = []
    for index, part in enumerate(content if isinstance(content, list) else [content]):
        match part:
            case {"type": "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text", "text": str(text)}:
                parts.append(text)
            case {"type": "refusal", "refusal": str(text)}:
                parts.append(text)
            case {"type": "input_image", "image_url": str(url)} if images:
                parts.append(image_part(url))
            case _:
                raise unsupported_part(
                    f"{where}[{index}]", part, "text, and images by `image_url`" if images else "text"
                )
    return merge_texts(parts, "\n") or [""]
