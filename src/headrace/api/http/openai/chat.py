"""`/v1/chat/completions`."""

from typing import Any

from starlette.types import ASGIApp

from headrace.api.http.incoming import Incoming
from headrace.api.http.openai.reply import Fields, respond
from headrace.api.http.openai.request import OpenAIRequest
from headrace.service.call import Call, Conversation, LogprobRequest, Source
from headrace.service.choice import Delta
from headrace.service.generate_reply import logprob_columns, meta_info
from headrace.service.generation import Generation


class ChatRequest(OpenAIRequest, kw_only=True):
    messages: list[dict[str, Any]] = []  # noqa: RUF012 - msgspec copies the default
    input_ids: list[int] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str = "auto"
    logprobs: bool = False
    top_logprobs: int = 0
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    return_meta_info: bool = False

    def source(self) -> Source:
        if self.input_ids is not None:
            return self.input_ids
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        return Conversation(
            messages=self.messages,
            tools=self.tools if self.tools and self.tool_choice != "none" else None,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            template_kwargs=effort | (self.chat_template_kwargs or {}),
        )


async def chat_completions(incoming: Incoming) -> ASGIApp:
    request = await incoming.json(ChatRequest)
    call = Call(
        prompts=request.prompts([request.source()], LogprobRequest(enabled=request.logprobs, top=request.top_logprobs)),
        rid=request.rid,
        stream=request.stream,
        default_max_tokens=None,
        model_defaults=True,
        priority=request.priority,
        session=request.session_params,
    )
    names = {"top_logprobs_num": "top_logprobs", "return_logprob": "logprobs"}
    return await respond(incoming.service, request, call, _ChatWriter(request), names)


class _ChatWriter:
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, request: ChatRequest) -> None:
        self._request = request

    def whole(self, generation: Generation, delta: Delta) -> Fields:
        fields = {
            "message": {"role": "assistant", "content": delta.text, "reasoning_content": None, "tool_calls": None},
            "logprobs": self._logprobs(generation, delta),
        }
        if self._request.return_meta_info:
            fields["meta_info"] = meta_info(generation, delta.choice, logprob_columns(delta))
        return fields

    def chunk(self, generation: Generation, delta: Delta) -> Fields:
        content = {"role": "assistant", "content": delta.text} if delta.first else {"content": delta.text}
        return {"delta": content, "logprobs": self._logprobs(generation, delta)}

    def _logprobs(self, generation: Generation, delta: Delta) -> Fields | None:
        if not self._request.logprobs:
            return None
        tokenizer = generation.tokenizer

        def entry(token: int, logprob: float) -> Fields:
            return {"token": tokenizer.token_text(token), "logprob": logprob, "bytes": [*tokenizer.token_bytes(token)]}

        content = [
            entry(score.token, score.logprob) | {"top_logprobs": [entry(*pair) for pair in score.top]}
            for score in delta.logprobs
        ]
        return {"content": content}
