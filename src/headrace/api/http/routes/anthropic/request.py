"""Parses a Messages request, and converts it to a conversation."""

import re
from typing import Annotated, Any, ClassVar, Final, Literal

from msgspec import Meta, Struct, field

from headrace.api.http.routes.anthropic.tools import OfferedTools, Tool, describe_available, describe_hosted_result
from headrace.api.http.routes.conversation import (
    Message,
    MessageBuilder,
    Part,
    image_part,
    merge_texts,
    unsupported_part,
)
from headrace.config.field_types import Int64
from headrace.core.content_parts import part_text
from headrace.core.errors import InvalidRequestError
from headrace.service.protocol.call import (
    Call,
    Conversation,
    Key,
    ModelName,
    Prompt,
    ReasoningEffort,
    RoutingFields,
    ToolUse,
)
from headrace.service.protocol.unimplemented_fields import CONVERSATION, INPUTS, MESSAGES, SAMPLING

Content = str | list[dict[str, Any]]

# Claude Code starts its system prompt with this line, which differs between requests. The line is removed, because
# otherwise the rest of the prompt would never hit the prefix cache.
_BILLING_LINE: Final = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class _EffortChange(Struct, forbid_unknown_fields=True):
    effort: ReasoningEffort | None = None


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: Content | None = None  # A system message may have only an `output_config`.
    clear_at: Literal["never", "next_user_message"] | None = None
    output_config: _EffortChange | None = None

    def blocks(self, where: str) -> list[dict[str, Any]]:
        """Checks the message, which is at `where` in the request, and returns its content blocks."""
        for name in ("clear_at", "output_config"):
            if getattr(self, name) and self.role != "system":
                raise InvalidRequestError(f"`{where}.{name}` applies only to a system message.", "messages")
        if self.content is None and not self.output_config:
            raise InvalidRequestError(f"`{where}.content` is required.", "messages")
        return [{"type": "text", "text": self.content}] if isinstance(self.content, str) else self.content or []


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Meta(ge=0, lt=2**62)] | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _OutputConfig(Struct):
    format: _Format | None = None
    effort: ReasoningEffort | None = None


class CountRequest(RoutingFields, kw_only=True):
    unimplemented_fields: ClassVar = INPUTS | CONVERSATION | MESSAGES

    messages: list[_Message]
    system: Content = ""
    tools: list[Tool] = field(default_factory=list)
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    def conversation(self) -> Conversation:
        if not self.messages:
            raise InvalidRequestError("`messages` must hold at least one message.")
        choice = self.tool_choice or _ToolChoice("auto")
        offered = OfferedTools(self.tools)
        messages = self._messages(offered)
        tools = offered.functions(forced_name=choice.name)
        configs = [self.output_config, *(message.output_config for message in self.messages)]
        effort = next((config.effort for config in reversed(configs) if config and config.effort), None)
        return Conversation(
            messages=messages,
            tools=tools if tools and choice.type != "none" else None,
            tool_use=_tool_use(choice),
            continue_final_message=self.messages[-1].role == "assistant" and _ends_with_assistant_text(messages),
            think=self.thinking is not None and self.thinking.type != "disabled",
            template_kwargs=({"reasoning_effort": effort} if effort else {}) | self.chat_template_kwargs,
        )

    def _messages(self, offered: OfferedTools) -> list[Message]:
        """Returns the messages in OpenAI's format, and applies their changes of tools to `offered`."""
        builder = MessageBuilder()
        if system := _BILLING_LINE.sub("", _text(self.system, "system")):
            builder.add_content("system", system)
        last_user = max((index for index, message in enumerate(self.messages) if message.role == "user"), default=-1)
        for index, message in enumerate(self.messages):
            is_cleared = message.clear_at == "next_user_message" and index < last_user
            for position, block in enumerate(message.blocks(f"messages[{index}]")):
                where = f"messages[{index}].content[{position}]"
                if message.role == "system" and block.get("type") in ("tool_addition", "tool_removal"):
                    block = {"type": "text", "text": offered.change(block, where)}
                if not is_cleared:
                    _add_block(builder, message.role, block, where)
        return builder.messages()


class MessagesRequest(CountRequest, kw_only=True):
    unimplemented_fields: ClassVar = CountRequest.unimplemented_fields | SAMPLING

    max_tokens: int
    min_tokens: int | None = None
    model: ModelName = ""
    lora_path: Key | None = None
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: list[str] | None = None
    output_format: _Format | None = None  # the older name of `output_config.format`
    priority: Int64 | None = None
    cache_salt: Key = ""

    def call(self, rid: str, can_reason: bool) -> Call:
        """Converts the request to the `Call` that the service runs.

        Agents always send a reasoning budget and a large `max_tokens`, whatever the model. To avoid rejecting them, the
        budget is ignored for a model that cannot reason, and `max_tokens` is lowered to what fits in the context.
        """
        output_format = (self.output_config and self.output_config.format) or self.output_format
        budget = self.thinking.budget_tokens if self.thinking and can_reason else None
        sampling = {
            "max_new_tokens": None if self.max_tokens == -1 else self.max_tokens,
            "min_new_tokens": self.min_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k,
            "stop": self.stop_sequences,
            "json_schema": output_format and output_format.schema,
            "custom_params": None if budget is None else {"thinking_budget": budget},
            "n": 1,
        }
        return Call(
            prompts=[Prompt(source=self.conversation(), sampling=sampling, cache_salt=self.cache_salt)],
            rid=rid,
            stream=self.stream,
            clip_length=True,
            model_defaults=True,
            priority=self.priority,
            routing=self,
        )


def _tool_use(choice: _ToolChoice) -> ToolUse:
    if choice.type == "tool":
        return ToolUse.forcing(choice.name or "")
    return ToolUse(required=choice.type == "any", parallel=not choice.disable_parallel_tool_use)


def _ends_with_assistant_text(messages: list[Message]) -> bool:
    return bool(messages) and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]


def _add_block(builder: MessageBuilder, role: str, block: dict[str, Any], where: str) -> None:
    match role, block:
        case _ if (text := part_text(block)) is not None:
            builder.add_content(role, text)
        case "user", {"type": "image"}:
            builder.add_content(role, _image(block, where))
        case "assistant", {"type": "thinking", "thinking": str(text)}:
            builder.add_reasoning(text)
        case "assistant", {"type": "redacted_thinking"}:
            pass  # Only Anthropic can decrypt it.
        case "assistant", {
            "type": "tool_use" | "server_tool_use",
            "id": str(call_id),
            "name": str(name),
            "input": dict(arguments),
        }:
            builder.add_tool_call(call_id, name, arguments)
        # A conversation that began on Anthropic's servers has its hosted tools' results in the assistant's turn.
        case "assistant", {"type": str(kind), "tool_use_id": str(call_id)} if kind.endswith("_tool_result"):
            builder.add_tool_result(call_id, describe_hosted_result(block.get("content")))
        case "user", {"type": "tool_result", "tool_use_id": str(call_id)}:
            parts = _parts(block.get("content") or "", f"{where}.content")
            builder.add_tool_result(
                call_id, *(merge_texts(["Error: ", *parts], "") if block.get("is_error") else parts)
            )
        case _:
            supported = "text, image, thinking, tool_use, tool_result and search_result blocks, each in its own role"
            raise unsupported_part(where, block, f"{supported}, and documents of plain text")


def _image(block: object, where: str) -> Part:
    match block:
        case {"source": {"type": "base64", "data": str(source)} | {"type": "url", "url": str(source)}}:
            return image_part(source)
    raise unsupported_part(where, block, "images whose source is base64 or a URL")


def _text(content: object, where: str) -> str:
    return "".join(map(str, _parts(content, where, images=False)))


def _parts(content: object, where: str, images: bool = True) -> list[Part]:
    if isinstance(content, str):
        return [content]
    parts: list[Part] = []
    for index, block in enumerate(content if isinstance(content, list) else [content]):
        match block:
            case _ if (text := part_text(block)) is not None:
                parts.append(text)
            case {"type": "tool_reference", "tool_name": str(name)}:
                parts.append(describe_available(name))
            case {"type": "image"} if images:
                parts.append(_image(block, f"{where}[{index}]"))
            case _:
                raise unsupported_part(f"{where}[{index}]", block, "text and images" if images else "text")
    return merge_texts(parts, "\n")
