"""`/v1/chat/completions`."""

from collections import Counter, defaultdict
from uuid import uuid4

from starlette.types import ASGIApp

from headrace.api.http.http_request import HttpRequest
from headrace.api.http.openai.chat_request import ChatRequest
from headrace.api.http.openai.reply import Fields, respond
from headrace.service.outputs.answer_reader import Piece, Reasoning, Text, ToolCall
from headrace.service.outputs.generate_reply import logprob_columns, meta_info
from headrace.service.outputs.generation import Generation
from headrace.service.outputs.json_runs import encoded_runs
from headrace.service.outputs.sample import Delta


async def chat_completions(incoming: HttpRequest) -> ASGIApp:
    request = await incoming.json(ChatRequest)
    call = await incoming.work(request.call)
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

        content = (
            entry(score.token, score.logprob) | {"top_logprobs": [entry(*pair) for pair in score.top]}
            for score in delta.logprobs
        )
        return {"content": encoded_runs(content, delta.choice.scores_per_token)}


def _text(pieces: list[Piece], kind: type[Reasoning] | type[Text]) -> str:
    return "".join(piece.text for piece in pieces if isinstance(piece, kind))


def _calls(pieces: list[Piece]) -> list[Fields]:
    functions = ({"name": each.name, "arguments": each.arguments} for each in pieces if isinstance(each, ToolCall))
    return [{"id": f"call_{uuid4().hex[:24]}", "type": "function", "function": function} for function in functions]
