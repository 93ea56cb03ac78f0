"""`/v1/chat/completions`."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Final
from uuid import uuid4

from starlette.types import ASGIApp

from headrace.api.http.http_request import HttpRequest
from headrace.api.http.operation import (
    JSON,
    POST,
    Contract,
    Routes,
)
from headrace.api.http.routes.openai.chat_request import ChatRequest
from headrace.api.http.routes.openai.errors import OpenAIError, error_body
from headrace.api.http.routes.openai.reply import respond
from headrace.api.http.routes.openai.reply_types import (
    ChatChunkContent,
    ChatCompletion,
    ChatCompletionChunk,
    ChatContent,
    ChatDelta,
    ChatLogprobs,
    ChatMessage,
    ChatTokenLogprob,
    ChatToolCall,
    ChatTopLogprob,
)
from headrace.service.outputs.answer_reader import Piece, Reasoning, Text, ToolCall
from headrace.service.outputs.generate_reply import logprob_columns, meta_info
from headrace.service.outputs.generation import Generation
from headrace.service.outputs.json_runs import encoded_runs
from headrace.service.outputs.sample import Delta

routes: Final = Routes(error_body)


@routes.add(
    POST,
    "/v1/chat/completions",
    contract=Contract(
        "Answer a conversation, as OpenAI's Chat Completions",
        ChatRequest,
        {JSON: ChatCompletion},
        events=ChatCompletionChunk | OpenAIError,
    ),
)
async def chat_completions(raw_request: HttpRequest) -> ASGIApp:
    request = await raw_request.json(ChatRequest)
    call = await raw_request.run_by_size(request.call)
    field_names = {"top_logprobs_num": "top_logprobs", "return_logprob": "logprobs"}
    return await respond(raw_request.service, request, call, _ChatWriter(request), field_names)


class _ChatWriter:
    """The `ChoiceWriter` of chat completions. It formats a choice's message or delta, and its logprobs."""

    full_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, request: ChatRequest) -> None:
        self._request = request
        self._num_tool_calls: Counter[int] = Counter()  # the tool calls streamed so far, by sample index
        self._unsent_reasoning: defaultdict[int, list[Piece]] = defaultdict(list)

    def full(self, generation: Generation, delta: Delta) -> ChatContent:
        tool_calls = _tool_calls(delta.pieces)
        message: ChatMessage = {
            "role": "assistant",
            "content": _text(delta.pieces, Text) or (None if tool_calls else ""),
            "reasoning_content": _text(delta.pieces, Reasoning) or None,
            "tool_calls": tool_calls or None,
        }
        fields: ChatContent = {"message": message, "logprobs": self._logprobs(generation, delta)}
        if self._request.return_meta_info:
            fields["meta_info"] = meta_info(generation, delta.sample, logprob_columns(delta))
        return fields

    def chunk(self, generation: Generation, delta: Delta) -> tuple[ChatChunkContent, bool]:
        index, pieces = delta.sample.index, self._pieces_to_send(delta)
        chat_delta: ChatDelta = {"role": "assistant"} if delta.first else {}
        if reasoning := _text(pieces, Reasoning):
            chat_delta["reasoning_content"] = reasoning
        if calls := _tool_calls(pieces):
            chat_delta["tool_calls"] = [
                {"index": at, **call} for at, call in enumerate(calls, self._num_tool_calls[index])
            ]
            self._num_tool_calls[index] += len(calls)
        if (text := _text(pieces, Text)) or not pieces:
            chat_delta["content"] = text
        return {"delta": chat_delta, "logprobs": self._logprobs(generation, delta)}, bool(pieces)

    def _pieces_to_send(self, delta: Delta) -> list[Piece]:
        """Without `stream_reasoning`, holds the reasoning back until it is complete."""
        if self._request.stream_reasoning:
            return delta.pieces
        self._unsent_reasoning[delta.sample.index] += delta.pieces
        if delta.sample.finish_info is None and all(isinstance(piece, Reasoning) for piece in delta.pieces):
            return []
        return self._unsent_reasoning.pop(delta.sample.index)

    def _logprobs(self, generation: Generation, delta: Delta) -> ChatLogprobs | None:
        if not self._request.logprobs:
            return None
        tokenizer = generation.tokenizer

        def entry(token: int, logprob: float) -> ChatTopLogprob:
            return {"token": tokenizer.token_text(token), "logprob": logprob, "bytes": [*tokenizer.token_bytes(token)]}

        content: Iterator[ChatTokenLogprob] = (
            {**entry(item.token, item.logprob), "top_logprobs": [entry(*pair) for pair in item.top]}
            for item in delta.logprobs
        )
        return {"content": encoded_runs(content, delta.sample.logprobs_per_token)}


def _text(pieces: list[Piece], kind: type[Reasoning] | type[Text]) -> str:
    return "".join(piece.text for piece in pieces if isinstance(piece, kind))


def _tool_calls(pieces: list[Piece]) -> list[ChatToolCall]:
    return [
        {
            "id": f"call_{uuid4().hex[:24]}",
            "type": "function",
            "function": {"name": piece.name, "arguments": piece.arguments},
        }
        for piece in pieces
        if isinstance(piece, ToolCall)
    ]
