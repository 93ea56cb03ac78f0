"""`/v1/chat/completions`."""

from collections import Counter, defaultdict
from typing import Any
from uuid import uuid4

from msgspec.structs import replace
from starlette.types import ASGIApp

from headrace.api.http.incoming import Incoming
from headrace.api.http.openai.reply import Fields, respond
from headrace.api.http.openai.request import OpenAIRequest
from headrace.api.http.openai.tool_choice import ToolChoice, tool_use
from headrace.service.answer_reader import Piece, Reasoning, Text, ToolCall
from headrace.service.call import Conversation, DocumentOptions, ImagesConfig, LogprobRequest
from headrace.service.choice import Delta
from headrace.service.generate_reply import logprob_columns, meta_info
from headrace.service.generation import Generation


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


async def chat_completions(incoming: Incoming) -> ASGIApp:
    request = await incoming.json(ChatRequest)
    logprobs = LogprobRequest(enabled=request.logprobs, top=request.top_logprobs)
    prompts = request.prompts([request.conversation()], logprobs, request.images_config.image_mode)
    call = replace(request.to_call(prompts, chat=True), document=request.document)
    names = {"top_logprobs_num": "top_logprobs", "return_logprob": "logprobs"}
    return await respond(incoming.service, request, call, _ChatWriter(request), names)


class _ChatWriter:
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, request: ChatRequest) -> None:
        self._request = request
        self._calls: Counter[int] = Counter()  # streamed so far, by choice
        self._unsent_reasoning: defaultdict[int, list[Piece]] = defaultdict(list)

    def whole(self, generation: Generation, delta: Delta) -> Fields:
        calls = _calls(delta.pieces)
        message = {
            "role": "assistant",
            "content": _text(delta.pieces, Text) or (None if calls else ""),
            "reasoning_content": _text(delta.pieces, Reasoning) or None,
            "tool_calls": calls or None,
        }
        fields = {"message": message, "logprobs": self._logprobs(generation, delta)}
        if self._request.return_meta_info:
            fields["meta_info"] = meta_info(generation, delta.choice, logprob_columns(delta))
        return fields

    def chunk(self, generation: Generation, delta: Delta) -> tuple[Fields, bool]:
        index, pieces = delta.choice.index, self._due(delta)
        new: Fields = {"role": "assistant"} if delta.first else {}
        if reasoning := _text(pieces, Reasoning):
            new["reasoning_content"] = reasoning
        if calls := _calls(pieces):
            new["tool_calls"] = [{"index": at, **call} for at, call in enumerate(calls, self._calls[index])]
            self._calls[index] += len(calls)
        if (text := _text(pieces, Text)) or not pieces:
            new["content"] = text
        return {"delta": new, "logprobs": self._logprobs(generation, delta)}, bool(pieces)

    def _due(self, delta: Delta) -> list[Piece]:
        """Without `stream_reasoning`, the reasoning waits until it is whole."""
        if self._request.stream_reasoning:
            return delta.pieces
        self._unsent_reasoning[delta.choice.index] += delta.pieces
        if delta.choice.ending is None and all(isinstance(piece, Reasoning) for piece in delta.pieces):
            return []
        return self._unsent_reasoning.pop(delta.choice.index)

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


def _text(pieces: list[Piece], kind: type[Reasoning] | type[Text]) -> str:
    return "".join(piece.text for piece in pieces if isinstance(piece, kind))


def _calls(pieces: list[Piece]) -> list[Fields]:
    functions = ({"name": each.name, "arguments": each.arguments} for each in pieces if isinstance(each, ToolCall))
    return [{"id": f"call_{uuid4().hex[:24]}", "type": "function", "function": function} for function in functions]
