"""The request of `/v1/chat/completions`."""

from typing import Any

from msgspec.structs import replace

from headrace.api.http.openai.request import OpenAIRequest
from headrace.api.http.openai.tool_choice import ToolChoice, tool_use
from headrace.service.call import Call, Conversation, DocumentOptions, ImagesConfig, LogprobRequest


class ChatRequest(OpenAIRequest, kw_only=True):
    messages: list[dict[str, Any]] = []  # noqa: RUF012 - msgspec copies the default
    input_ids: list[int] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    separate_reasoning: bool = True
    stream_reasoning: bool = True
    logprobs: bool = False
    top_logprobs: int = 0
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    return_meta_info: bool = False
    images_config: ImagesConfig = ImagesConfig()
    document: DocumentOptions | None = None

    def conversation(self) -> Conversation:
        effort = self.reasoning_effort
        return Conversation(
            messages=self.messages,
            tools=self.tools if self.tools and self.tool_choice != "none" else None,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            template_kwargs=({"reasoning_effort": effort} if effort else {}) | (self.chat_template_kwargs or {}),
            ids=self.input_ids,
            tool_use=tool_use(self.tool_choice, self.parallel_tool_calls),
            think=effort != "none" if effort else None,
            separate_reasoning=self.separate_reasoning,
        )

    def call(self) -> Call:
        logprobs = LogprobRequest(enabled=self.logprobs, top=self.top_logprobs)
        prompts = self.prompts([self.conversation()], logprobs, self.images_config.image_mode)
        return replace(self.to_call(prompts, chat=True), document=self.document)
