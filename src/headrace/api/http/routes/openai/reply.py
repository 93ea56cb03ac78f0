"""Builds the parts that chat and completion replies have in common, whether they are streamed or not.

These are the envelope (`id`, `object`, `created` and `model`), the usage and the finish reasons. Each of OpenAI's
"choices" is one of the service's samples.
"""

import time
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from starlette.types import ASGIApp

from headrace.api.http.reply.json_responses import json_response
from headrace.api.http.reply.sse import EventSource, event_stream
from headrace.api.http.routes.openai.errors import error_body
from headrace.api.http.routes.openai.reply_types import (
    CompletionUsage,
)
from headrace.api.http.routes.openai.request import OpenAIRequest, StreamOptions
from headrace.core.errors import InvalidRequestError
from headrace.core.messages import Stopped
from headrace.service.outputs.generate_reply import encoded_replies, matched_stop, weight_versions
from headrace.service.outputs.generation import Generation
from headrace.service.outputs.sample import Delta, Sample
from headrace.service.protocol.call import Call
from headrace.service.service import Service

Fields = dict[str, Any]  # a reply, a chunk or a choice, in one of the forms in `reply_types`
ChoiceContent = Mapping[str, object]


class ChoiceWriter(Protocol):
    """Formats the part of a choice that differs between chat and completions, which may include `finish_reason`."""

    full_object: str
    chunk_object: str

    def full(self, generation: Generation, delta: Delta) -> ChoiceContent: ...

    def chunk(self, generation: Generation, delta: Delta) -> tuple[ChoiceContent, bool]:
        """Returns the chunk's content, and whether it has any new output."""


async def respond(
    service: Service, request: OpenAIRequest, call: Call, writer: ChoiceWriter, field_names: Mapping[str, str]
) -> ASGIApp:
    """Submits `call`, and returns its streamed or full response.

    `field_names` maps `/generate`'s field names to this API's, for error messages.
    """

    async def submit() -> _ReplyBuilder:
        try:
            generation = await service.submit(call)
        except InvalidRequestError as error:
            raise error.with_field_names({**request.field_names(), **field_names}) from None
        return _ReplyBuilder(request, generation, writer, request.model or service.reports.model_name)

    async def open_stream() -> EventSource:
        reply = await submit()
        return EventSource(reply.generation, reply.chunks)

    if call.stream:
        return await event_stream(open_stream(), lambda error: [error_body(error)])
    return json_response(await (await submit()).full())


class _ReplyBuilder:
    """Reads a generation, and builds the full reply or the chunks of a stream.

    The `ChoiceWriter` supplies each choice's content. This class adds the envelope, the finish reason and the usage.
    """

    def __init__(self, request: OpenAIRequest, generation: Generation, writer: ChoiceWriter, model: str) -> None:
        self.generation = generation
        self._writer = writer
        self._with_token_ids = request.return_token_ids or not generation.has_text
        self._options = request.stream_options or StreamOptions()
        self._finished = False
        self._envelope = {
            # A client can pass the reply's id to `/abort_request`. Normally that is the first of `all_ids`, which
            # matches every sample. If the client gave a list of `rid`s, the first is an internal id that the client
            # does not know, so the reply shows the first prompt's id instead.
            "id": generation.all_ids[1 if isinstance(request.rid, list) else 0],
            "object": writer.chunk_object if request.stream else writer.full_object,
            "created": int(time.time()),
            "model": model,
        }

    async def full(self) -> Fields:
        with self.generation:
            return await self.generation.format_result(self._full)

    def _full(self, deltas: Iterable[Delta]) -> Fields:
        generation = self.generation
        return self._envelope | {
            "choices": encoded_replies(deltas, lambda delta: self._choice(delta, self._writer.full(generation, delta))),
            "usage": _usage(generation.samples),
            "metadata": weight_versions(generation.samples[0]),
        }

    async def chunks(self) -> list[Fields] | None:
        """Waits for new output, and returns its chunks. Returns None once the stream has ended."""
        if self._finished:
            return None
        deltas = await self.generation.read()
        if not deltas:
            self._finished = True
            usage = self._envelope | {"choices": [], "usage": _usage(self.generation.samples)}
            return [usage] if self._options.include_usage else None
        return await self.generation.format_deltas(deltas, self._chunks)

    def _chunks(self, deltas: list[Delta]) -> list[Fields]:
        chunks: list[Fields] = []
        for delta in deltas:
            sample = delta.sample
            content, has_output = self._writer.chunk(self.generation, delta)
            if has_output or delta.logprobs or delta.first or sample.finish_info or self._with_token_ids:
                chunks.append(self._chunk(delta, content))
            if sample.finish_info and (failure := sample.failure):
                self._finished = True
                return [*chunks, dict(error_body(failure))]
        return chunks

    def _chunk(self, delta: Delta, content: ChoiceContent) -> Fields:
        chunk: Fields = self._envelope | {"choices": [self._choice(delta, content)]}
        if delta.sample.finish_info:
            chunk["metadata"] = weight_versions(delta.sample)
        if self._options.continuous_usage_stats:
            chunk["usage"] = _usage([delta.sample])
        elif self._options.include_usage:
            chunk["usage"] = None
        return chunk

    def _choice(self, delta: Delta, content: ChoiceContent) -> Fields:
        sample = delta.sample
        finish_reason = content.get("finish_reason", sample.outcome)
        fields = {"index": sample.index, **content, "finish_reason": finish_reason, "matched_stop": None}
        if sample.finish_info is not None:
            reason, fields["timings"] = sample.finish_info.reason, sample.finish_info.timings
            if isinstance(reason, Stopped):
                fields["matched_stop"] = matched_stop(reason)
            if violation := sample.violation:
                fields["error"] = error_body(violation)["error"]
            if sample.page_groups is not None:
                fields["windows"] = sample.page_groups
        if self._with_token_ids:
            fields["token_ids"] = delta.tokens
            if delta.first:
                fields["prompt_token_ids"] = sample.prompt_ids
        return fields


def _usage(samples: Iterable[Sample]) -> CompletionUsage:
    """Sums the token counts. A prompt counts once, however many samples it has."""
    prompt_tokens = cached_tokens = completion_tokens = reasoning_tokens = 0
    prompt_index = None
    for sample in samples:
        if sample.prompt_index != prompt_index:
            prompt_index = sample.prompt_index
            prompt_tokens += sample.prompt_tokens
            cached_tokens += sample.cached_tokens
        completion_tokens += sample.completion_tokens
        reasoning_tokens += sample.reasoning_tokens
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
        "reasoning_tokens": reasoning_tokens,
    }
