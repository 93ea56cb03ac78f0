"""The envelope of chat and completion replies, whole or streamed."""

import time
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from starlette.types import ASGIApp

from headrace.api.http.json_responses import json_of_any_size
from headrace.api.http.openai.errors import error_body
from headrace.api.http.openai.request import OpenAIRequest, StreamOptions
from headrace.api.http.streams import Events, event_stream
from headrace.core.errors import InvalidRequestError
from headrace.core.messages import Stopped
from headrace.service.outputs.generate_reply import encoded_replies, matched_stop, weight_versions
from headrace.service.outputs.generation import Generation
from headrace.service.outputs.sample import Delta, Sample
from headrace.service.protocol.call import Call
from headrace.service.protocol.parsing import renamed
from headrace.service.service import Service

Fields = dict[str, Any]


class ChoiceWriter(Protocol):
    """What sets one route's choices apart from the other's."""

    whole_object: str
    chunk_object: str

    def whole(self, generation: Generation, delta: Delta) -> Fields: ...

    def chunk(self, generation: Generation, delta: Delta) -> tuple[Fields, bool]:
        """Also says whether the chunk shows any new output."""


async def respond(
    service: Service, request: OpenAIRequest, call: Call, writer: ChoiceWriter, field_names: Mapping[str, str]
) -> ASGIApp:
    async def submit() -> _Reply:
        try:
            generation = await service.submit(call)
        except InvalidRequestError as error:
            raise renamed(error, {**request.field_names(), **field_names}) from None
        return _Reply(request, generation, writer, request.model or service.reports.model_name)

    async def open_stream() -> Events:
        reply = await submit()
        return Events(reply.generation, reply.chunks)

    if call.stream:
        return await event_stream(open_stream(), lambda error: [error_body(error)])
    return json_of_any_size(await (await submit()).whole())


class _Reply:
    def __init__(self, request: OpenAIRequest, generation: Generation, writer: ChoiceWriter, model: str) -> None:
        self.generation = generation
        self._writer = writer
        self._with_token_ids = request.return_token_ids or not generation.has_text
        self._options = request.stream_options or StreamOptions()
        self._ended = False
        self._head = {
            # An id that `/abort_request` knows.
            "id": generation.names[1 if isinstance(request.rid, list) else 0],
            "object": writer.chunk_object if request.stream else writer.whole_object,
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self) -> Fields:
        with self.generation:
            return await self.generation.word_result(self._whole)

    def _whole(self, deltas: Iterable[Delta]) -> Fields:
        generation = self.generation
        return self._head | {
            "choices": encoded_replies(
                deltas, lambda delta: self._choice(delta, self._writer.whole(generation, delta))
            ),
            "usage": _usage(generation.choices),
            "metadata": weight_versions(generation.choices[0]),
        }

    async def chunks(self) -> list[Fields] | None:
        if self._ended:
            return None
        deltas = await self.generation.read()
        if not deltas:
            self._ended = True
            usage = self._head | {"choices": [], "usage": _usage(self.generation.choices)}
            return [usage] if self._options.include_usage else None
        return await self.generation.word(deltas, self._chunks)

    def _chunks(self, deltas: list[Delta]) -> list[Fields]:
        chunks: list[Fields] = []
        for delta in deltas:
            choice = delta.choice
            content, shows_output = self._writer.chunk(self.generation, delta)
            if shows_output or delta.logprobs or delta.first or choice.ending or self._with_token_ids:
                chunks.append(self._chunk(delta, content))
            if choice.ending and (failure := choice.failure):
                self._ended = True
                return [*chunks, dict(error_body(failure))]
        return chunks

    def _chunk(self, delta: Delta, content: Fields) -> Fields:
        chunk = self._head | {"choices": [self._choice(delta, content)]}
        if delta.choice.ending:
            chunk["metadata"] = weight_versions(delta.choice)
        if self._options.continuous_usage_stats:
            chunk["usage"] = _usage([delta.choice])
        elif self._options.include_usage:
            chunk["usage"] = None
        return chunk

    def _choice(self, delta: Delta, content: Fields) -> Fields:
        choice = delta.choice
        fields = {"index": choice.index, **content, "finish_reason": choice.outcome, "matched_stop": None}
        if choice.ending is not None:
            reason, fields["timings"] = choice.ending.reason, choice.ending.timings
            if isinstance(reason, Stopped):
                fields["matched_stop"] = matched_stop(reason)
            if choice.windows is not None:
                fields["windows"] = choice.windows
        if self._with_token_ids:
            fields["token_ids"] = delta.tokens
            if delta.first:
                fields["prompt_token_ids"] = choice.prompt_ids
        return fields


def _usage(choices: Iterable[Sample]) -> Fields:
    """A prompt counts once, however many samples it has."""
    prompt_tokens = cached_tokens = completion_tokens = reasoning_tokens = 0
    prompt_index = None
    for choice in choices:
        if choice.prompt_index != prompt_index:
            prompt_index = choice.prompt_index
            prompt_tokens += choice.prompt_tokens
            cached_tokens += choice.cached_tokens
        completion_tokens += choice.completion_tokens
        reasoning_tokens += choice.reasoning_tokens
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
        "reasoning_tokens": reasoning_tokens,
    }
