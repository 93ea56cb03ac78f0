"""Parses a Responses request, and converts it to a conversation."""

from typing import Any, ClassVar, Final, Literal

from msgspec import Struct, field, to_builtins
from msgspec.json import encode
from msgspec.structs import replace

from headrace.api.http.routes.conversation import Message
from headrace.api.http.routes.openai.request import OpenAIRequest
from headrace.api.http.routes.openai.response_format import grammar_field
from headrace.api.http.routes.openai.responses.items import Item, ParsedItems, ReasoningOptions, item_type
from headrace.api.http.routes.openai.responses.stored import InputItems
from headrace.api.http.routes.openai.responses.tools import Tool, ToolSet
from headrace.api.http.routes.openai.tool_choice import ToolChoice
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

_MAX_METADATA_BYTES: Final = 1 << 16
_ECHOED_FIELDS: Final = (
    "instructions",
    "previous_response_id",
    "store",
    "max_output_tokens",
    "temperature",
    "top_p",
    "tool_choice",
    "parallel_tool_calls",
    "reasoning",
    "metadata",
    "background",
    "truncation",
)


class _Text(Struct):
    format: dict[str, Any] | None = None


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
    reasoning: ReasoningOptions = field(default_factory=ReasoningOptions)
    metadata: dict[str, Any] = field(default_factory=dict)
    include: list[str] = field(default_factory=list)
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    reasoning_effort: ReasoningEffort | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    background: bool = False

    @property
    def triggers_compaction(self) -> bool:
        """Whether the request asks for a summary of its input, in place of an answer."""
        return isinstance(self.input, list) and bool(self.input) and item_type(self.input[-1]) == "compaction_trigger"

    def items(self) -> list[Item]:
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        return self.input[:-1] if self.triggers_compaction else self.input

    def conversation(self, given: InputItems) -> tuple[Conversation, ToolSet]:
        """Validates the request. Returns what the chat template renders, and the tools that the model may call."""
        self._reject_unsupported()
        check_limit("metadata", len(encode(self.metadata)), _MAX_METADATA_BYTES, "bytes")
        parsed = ParsedItems(given.items, given.num_earlier)
        tools = ToolSet(self.tools, parsed.loaded_tools)
        effort = parsed.reasoning_effort or self.reasoning.effort or self.reasoning_effort
        conversation = Conversation(
            messages=_with_instructions(parsed.messages, self.instructions),
            tools=tools.functions() if self.tool_choice != "none" else None,
            input_grammars=tools.grammars(),
            tool_use=tools.use(self.tool_choice, self.parallel_tool_calls),
            think=effort != "none" if effort else None,
            template_kwargs=({"reasoning_effort": effort} if effort else {}) | self.chat_template_kwargs,
        )
        return conversation, tools

    def call(self, response_id: str, conversation: Conversation) -> Call:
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
        names = super().field_names() | {"max_new_tokens": "max_output_tokens", "messages": "input", "prompt": "input"}
        if self.text.format not in (None, {"type": "text"}):
            names |= dict.fromkeys(("response_format", "json_schema", "structural_tag"), "text.format")
        return names

    def echo(self) -> Item:
        """Returns the request settings that a response echoes. Its `tools` show that hosted tools were left out."""
        settings = {name: to_builtins(getattr(self, name)) for name in _ECHOED_FIELDS}
        return settings | {
            "tools": [to_builtins(tool) for tool in self.tools if not tool.is_hosted],
            "text": {"format": self.text.format or {"type": "text"}},
        }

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


def _with_instructions(messages: list[Message], instructions: str | None) -> list[Message]:
    if not messages:
        raise InvalidRequestError("`input` is empty.", "input")
    if not instructions:
        return messages
    if messages[0]["role"] == "system":
        return [{"role": "system", "content": f"{instructions}\n{messages[0]['content']}"}, *messages[1:]]
    return [{"role": "system", "content": instructions}, *messages]
