"""The request of `/v1/chat/completions`."""

from typing import Any, ClassVar, Literal

from msgspec import Struct
from msgspec.structs import replace

from headrace.api.http.routes.openai.custom_tools import custom_function, input_grammar
from headrace.api.http.routes.openai.request import OpenAIRequest
from headrace.api.http.routes.openai.tool_choice import ToolChoice, tool_use
from headrace.core.constraint import InputGrammar
from headrace.core.errors import InvalidRequestError
from headrace.service.protocol.call import (
    Call,
    Conversation,
    DocumentOptions,
    ImagesConfig,
    LogprobRequest,
    ReasoningEffort,
)
from headrace.service.protocol.unimplemented_fields import CONVERSATION, INPUTS, OPENAI, SAMPLING


class _Reasoning(Struct, frozen=True):
    effort: ReasoningEffort | None = None
    reasoning_effort: ReasoningEffort | None = None
    enabled: bool | None = None
    enable: bool | None = None


class _Thinking(Struct, frozen=True):
    type: Literal["enabled", "adaptive", "disabled"] | None = None
    effort: ReasoningEffort | None = None


class _ForcedFunction(Struct, frozen=True):
    name: str


class ChatRequest(OpenAIRequest, kw_only=True):
    unimplemented_fields: ClassVar = INPUTS | SAMPLING | CONVERSATION | OPENAI

    messages: list[dict[str, Any]] = []  # noqa: RUF012 - msgspec copies the default
    input_ids: list[int] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    functions: list[dict[str, Any]] | None = None  # the older form of `tools`
    function_call: Literal["auto", "none"] | _ForcedFunction | None = None  # the older form of `tool_choice`
    separate_reasoning: bool = True
    stream_reasoning: bool = True
    logprobs: bool = False
    top_logprobs: int = 0
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: ReasoningEffort | None = None
    reasoning: _Reasoning | bool = _Reasoning()
    thinking: _Thinking | bool = _Thinking()
    reasoning_format: Literal["auto", "deepseek", "none"] = "auto"
    return_prompt_token_ids: bool = False
    return_meta_info: bool = False
    images_config: ImagesConfig = ImagesConfig()
    document: DocumentOptions | None = None

    def __post_init__(self) -> None:
        self.return_token_ids |= self.return_prompt_token_ids  # `return_token_ids` returns the prompt's ids too
        if self.functions:
            if self.tools:
                raise ValueError("`functions` cannot be combined with `tools`")
            self.tools = [{"type": "function", "function": function} for function in self.functions]
            self.parallel_tool_calls = False
        if isinstance(self.function_call, _ForcedFunction):
            if not self.functions:
                raise ValueError("`function_call` names a function, but there are no `functions`")
            self.tool_choice = {"type": "function", "function": {"name": self.function_call.name}}
        elif self.functions and self.function_call:
            self.tool_choice = self.function_call

    def conversation(self) -> Conversation:
        think, effort = self._reasoning_settings()
        # `prefix` is DeepSeek's name for `continue_final_message`.
        is_prefix = bool(self.messages) and self.messages[-1].get("prefix") is True
        functions, grammars = self._functions()
        return Conversation(
            messages=self.messages,
            tools=functions if functions and self.tool_choice != "none" else None,
            input_grammars=grammars,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message or is_prefix,
            template_kwargs=({"reasoning_effort": effort} if effort else {}) | (self.chat_template_kwargs or {}),
            ids=self.input_ids,
            tool_use=tool_use(self.tool_choice, self.parallel_tool_calls),
            think=think,
            separate_reasoning=self.separate_reasoning and self.reasoning_format != "none",
        )

    def call(self) -> Call:
        logprobs = LogprobRequest(enabled=self.logprobs, top=self.top_logprobs)
        prompts = self.prompts([self.conversation()], logprobs, self.images_config.image_mode)
        return replace(self.to_call(prompts, chat=True), document=self.document)

    def custom_tool_names(self) -> set[str]:
        """Call this after `conversation` has validated the tools."""
        return {tool["custom"]["name"] for tool in self.tools or () if tool.get("type") == "custom"}

    def _functions(self) -> tuple[list[dict[str, Any]], dict[str, InputGrammar]]:
        """Returns the tools with a function in place of each custom tool, and the grammars of those by name."""
        functions, grammars = [], {}
        for index, tool in enumerate(self.tools or ()):
            match tool:
                case {"type": "custom", "custom": {"name": str(name), **fields}}:
                    if grammar := input_grammar(fields.get("format"), f"tools[{index}]"):
                        grammars[name] = grammar
                    functions.append(custom_function(name, str(fields.get("description") or ""), grammar))
                case {"type": "custom"}:
                    raise InvalidRequestError(f"tools[{index}] needs a `custom` object with a name.", "tools")
                case _:
                    functions.append(tool)
        return functions, grammars

    def _reasoning_settings(self) -> tuple[bool | None, str | None]:
        """Returns whether to reason, and the reasoning effort.

        Three fields can set these. As in SGLang, `thinking` overrides `reasoning`, which overrides `reasoning_effort`.
        """
        reasoning, thinking = self.reasoning, self.thinking
        if isinstance(reasoning, bool):
            reasoning = _Reasoning(enabled=reasoning)
        if isinstance(thinking, bool):
            thinking = _Thinking("enabled" if thinking else "disabled")
        effort = thinking.effort or reasoning.effort or reasoning.reasoning_effort or self.reasoning_effort
        effort = "none" if effort == "off" else effort
        if thinking.type:
            return thinking.type != "disabled", effort
        if effort:
            return effort != "none", effort
        return reasoning.enable if reasoning.enabled is None else reasoning.enabled, None
