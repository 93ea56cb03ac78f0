"""Parses a Responses request, and converts it to a conversation."""

from typing import Any, ClassVar, Final, Literal

from msgspec import Struct, field, to_builtins
from msgspec.json import encode
from msgspec.structs import replace

from headrace.api.http.routes.conversation import (
    Message,
    MessageBuilder,
    Part,
    image_part,
    merge_texts,
    unsupported_part,
)
from headrace.api.http.routes.openai.request import OpenAIRequest
from headrace.api.http.routes.openai.response_format import grammar_field
from headrace.api.http.routes.openai.responses_tools import Tool, flat_name, functions
from headrace.api.http.routes.openai.tool_choice import ToolChoice, tool_use
from headrace.core.errors import InvalidRequestError
from headrace.service.protocol.call import Call, Conversation, LogprobRequest, ReasoningEffort
from headrace.service.protocol.limits import check_limit
from headrace.service.protocol.unimplemented_fields import (
    CONVERSATION,
    INPUTS,
    OPENAI,
    RESPONSES,
    SAMPLING,
    unsupported,
)

Item = dict[str, Any]

_MAX_METADATA_BYTES: Final = 1 << 16
_ECHOED_FIELDS: Final = (
    "instructions",
    "previous_response_id",
    "store",
    "max_output_tokens",
    "temperature",
    "top_p",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "reasoning",
    "metadata",
    "background",
)


class _Text(Struct):
    format: dict[str, Any] | None = None


class _Reasoning(Struct):
    effort: ReasoningEffort | None = None


class ResponsesRequest(OpenAIRequest, kw_only=True):
    unimplemented_fields: ClassVar = INPUTS | SAMPLING | CONVERSATION | OPENAI | RESPONSES

    input: str | list[Item] = field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = None
    tools: list[Tool] = field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: _Text = field(default_factory=_Text)
    reasoning: _Reasoning = field(default_factory=_Reasoning)
    metadata: dict[str, Any] = field(default_factory=dict)
    include: list[str] = field(default_factory=list)
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    reasoning_effort: ReasoningEffort | None = None
    # This server never truncates. It still accepts `auto`, and rejects the request only if the input does not fit.
    truncation: Literal["auto", "disabled"] = "disabled"
    background: bool = False

    def messages(self, history: list[Message]) -> list[Message]:
        """Returns the history and the new input.

        The instructions are left out, because they do not carry over to a request that names this response as its
        `previous_response_id`.
        """
        return history + as_messages(
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        )

    def call(self, response_id: str, messages: list[Message]) -> Call:
        self._reject_unsupported()
        check_limit("metadata", len(encode(self.metadata)), _MAX_METADATA_BYTES, "bytes")
        effort = self.reasoning.effort or self.reasoning_effort
        conversation = Conversation(
            messages=_with_instructions(messages, self.instructions),
            tools=functions(self.tools) if self.tool_choice != "none" else None,
            tool_use=tool_use(self.tool_choice, self.parallel_tool_calls),
            think=effort != "none" if effort else None,
            template_kwargs=({"reasoning_effort": effort} if effort else {}) | self.chat_template_kwargs,
        )
        as_chat = replace(
            self,
            max_tokens=self.max_tokens if self.max_output_tokens is None else self.max_output_tokens,
            response_format=self._response_format(),
            n=1,
        )
        # Anyone who knows the response's id can read the stored response, so `/requests` must not show that id.
        secret_id = None if self.rid else response_id
        return self.to_call(as_chat.prompts([conversation], LogprobRequest()), chat=True, secret_id=secret_id)

    def field_names(self) -> dict[str, str]:
        names = super().field_names() | {"max_new_tokens": "max_output_tokens", "messages": "input"}
        if self.text.format not in (None, {"type": "text"}):
            names |= dict.fromkeys(("response_format", "json_schema", "structural_tag"), "text.format")
        return names

    def echo(self) -> Item:
        """Returns the request settings that a response echoes."""
        settings = {name: to_builtins(getattr(self, name)) for name in _ECHOED_FIELDS}
        return settings | {"text": {"format": self.text.format or {"type": "text"}}, "truncation": "disabled"}

    def _response_format(self) -> dict[str, Any] | None:
        if not grammar_field(self.text.format):
            return self.response_format
        if grammar_field(self.response_format):
            raise InvalidRequestError("Give only one of `text.format` and response_format.", "text.format")
        return self.text.format

    def _reject_unsupported(self) -> None:
        requested = {
            "background": self.background,
            "include": "message.output_text.logprobs" in self.include,
            "n": self.n not in (None, 1),
            "n_cmpl": self.n_cmpl not in (None, 1),
            "return_token_ids": self.return_token_ids,
        }
        for name, is_requested in requested.items():
            if is_requested:
                raise unsupported(name)


def as_messages(items: list[Item]) -> list[Message]:
    builder = MessageBuilder()
    for index, item in enumerate(items):
        where = f"input[{index}]"
        match item.get("type") or "message", item:
            case "message", {"role": "user", "content": content}:
                builder.add_content("user", *_parts(content, f"{where}.content"))
            case "message", {"role": "assistant" | "system" | "developer" as role, "content": content}:
                builder.add_content("system" if role == "developer" else role, _text(content, f"{where}.content"))
            case "reasoning", _:
                if text := _text(item.get("content") or item.get("summary") or "", f"{where}.content"):
                    builder.add_reasoning(text)
            case "function_call", {"call_id": str(call_id), "name": str(name), "arguments": str(arguments)}:
                builder.add_tool_call(call_id, flat_name(item.get("namespace"), name), arguments)
            case "function_call_output", {"call_id": str(call_id), "output": output}:
                builder.add_tool_result(call_id, *_parts(output, f"{where}.output"))
            case _:
                raise unsupported_part(where, item, "message, reasoning, function_call and function_call_output items")
    return builder.messages()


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


def _with_instructions(messages: list[Message], instructions: str | None) -> list[Message]:
    if not messages:
        raise InvalidRequestError("`input` is empty.", "input")
    if not instructions:
        return messages
    if messages[0]["role"] == "system":
        return [{"role": "system", "content": f"{instructions}\n{messages[0]['content']}"}, *messages[1:]]
    return [{"role": "system", "content": instructions}, *messages]
