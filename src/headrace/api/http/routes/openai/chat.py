"""`/v1/chat/completions`."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Final

from starlette.types import ASGIApp

from headrace.api.http.http_request import HttpRequest
from headrace.api.http.operation import (
    JSON,
    POST,
    Contract,
    Routes,
)
from headrace.api.http.routes.openai.chat_calls import CallStream, whole_calls
from headrace.api.http.routes.openai.chat_request import ChatRequest
from headrace.api.http.routes.openai.errors import OpenAIError, error_body
from headrace.api.http.routes.openai.legacy_functions import FunctionCallWriter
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
    ChatTopLogprob,
)
from headrace.core.sampling import TokenLogprob
from headrace.service.outputs.answer_reader import (
    BrokenCall,
    Piece,
    Reasoning,
    Text,
)
from headrace.service.outputs.content_logprobs import ContentLogprobs, separates_reasoning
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
    writer = _ChatWriter(request, await raw_request.run_by_size(request.custom_tool_names))
    field_names = {"top_logprobs_num": "top_logprobs", "return_logprob": "logprobs"}
    if request.functions:
        field_names |= {"tools": "functions", "tool_choice": "function_call"}
    return await respond(
        raw_request.service, request, call, FunctionCallWriter(writer) if request.functions else writer, field_names
    )


class _ChatWriter:
    """The `ChoiceWriter` of chat completions. It formats a choice's message or delta, and its logprobs."""

    full_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, request: ChatRequest, custom_names: set[str]) -> None:
        self._request = request
        self._custom_names = custom_names
        self._call_streams: defaultdict[int, CallStream] = defaultdict(lambda: CallStream(custom_names))  # by sample
        self._unsent_reasoning: defaultdict[int, list[Piece]] = defaultdict(list)
        self._content_logprobs: dict[int, ContentLogprobs] = {}  # by the index of each unfinished sample

    def full(self, generation: Generation, delta: Delta) -> ChatContent:
        tool_calls = whole_calls(delta.pieces, self._custom_names)
        message: ChatMessage = {
            "role": "assistant",
            "content": _content(delta.pieces) or (None if tool_calls else ""),
            "reasoning_content": _reasoning(delta.pieces) or None,
            "tool_calls": tool_calls or None,
        }
        fields: ChatContent = {"message": message, "logprobs": self._logprobs(generation, delta)}
        if self._request.return_meta_info:
            fields["meta_info"] = meta_info(generation, delta.sample, logprob_columns(delta))
        return fields

    def chunk(self, generation: Generation, delta: Delta) -> tuple[ChatChunkContent, bool]:
        index, pieces = delta.sample.index, self._pieces_to_send(delta)
        chat_delta: ChatDelta = {"role": "assistant"} if delta.first else {}
        if reasoning := _reasoning(pieces):
            chat_delta["reasoning_content"] = reasoning
        if calls := self._call_streams[index].deltas(pieces):
            chat_delta["tool_calls"] = calls
        if (text := _content(pieces)) or not pieces:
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
            for item in self._reported_logprobs(generation, delta)
        )
        return {"content": encoded_runs(content, delta.sample.logprobs_per_token)}

    def _reported_logprobs(self, generation: Generation, delta: Delta) -> list[TokenLogprob]:
        """Leaves out the tokens that are not in `content`, unless the client will pair the logprobs with token ids."""
        sample = delta.sample
        if self._request.return_token_ids or not separates_reasoning(sample):
            return delta.logprobs
        selector = self._content_logprobs.pop(sample.index, None) or ContentLogprobs(generation.tokenizer, sample)
        if sample.finish_info is None:
            self._content_logprobs[sample.index] = selector
        return selector.select(delta)


def _reasoning(pieces: list[Piece]) -> str:
    return "".join(piece.text for piece in pieces if isinstance(piece, Reasoning))


def _content(pieces: list[Piece]) -> str:
    return "".join(piece.text for piece in pieces if isinstance(piece, Text | BrokenCall))
