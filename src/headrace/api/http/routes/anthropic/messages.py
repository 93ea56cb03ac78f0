"""`/v1/messages` and `/v1/messages/count_tokens`."""

from collections.abc import Iterator
from typing import Final
from uuid import uuid4

from msgspec import Raw, Struct
from msgspec.structs import replace
from starlette.types import ASGIApp

from headrace.api.http.http_request import HttpRequest
from headrace.api.http.operation import (
    JSON,
    POST,
    Contract,
    Routes,
)
from headrace.api.http.reply.json_responses import JsonResponse
from headrace.api.http.routes.anthropic.errors import error_body
from headrace.api.http.routes.anthropic.reply_types import (
    AssistantMessage,
    BlockDelta,
    ContentBlock,
    MessageEvent,
    MessageStop,
    MessageUsage,
    StopReason,
)
from headrace.api.http.routes.anthropic.request import CountRequest, MessagesRequest
from headrace.api.http.routes.content_blocks import respond_in_blocks
from headrace.core.errors import RequestError
from headrace.core.messages import Stopped
from headrace.core.sampling import StopMatch
from headrace.service.outputs.answer_reader import Block, CallArguments, CallStart, Reasoning, Text, ToolCall
from headrace.service.outputs.generate_reply import weight_versions
from headrace.service.outputs.sample import Sample
from headrace.service.protocol.call import AdapterSelector

routes: Final = Routes(error_body)

# The service's errors use the field names of `/generate`. These fields have another name in this API.
_FIELD_NAMES: Final = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop": "stop_sequences",
    "json_schema": "output_config.format",
}
# Anthropic has no stop reason for an abort. The closest is `pause_turn`, which tells the client that it can send the
# partial answer back to have it continued.
_STOP_REASONS: Final[dict[str, StopReason]] = {
    "stop": "end_turn",
    "tool_calls": "tool_use",
    "length": "max_tokens",
    "abort": "pause_turn",
}
# Anthropic signs each `thinking` block, and some clients drop a block whose signature is empty. This is a placeholder.
_SIGNATURE: Final = "unsigned"


class TokenCount(Struct):
    input_tokens: int


@routes.add(
    POST,
    "/v1/messages",
    contract=Contract(
        "Answer a conversation, as Anthropic's Messages", MessagesRequest, {JSON: AssistantMessage}, events=MessageEvent
    ),
)
async def messages(raw_request: HttpRequest) -> ASGIApp:
    request = await raw_request.json(MessagesRequest)
    service, rid = raw_request.service, f"msg_{uuid4().hex}"
    call = await raw_request.run_by_size(
        lambda: request.call(rid, can_reason=service.chat.reasoning_parser is not None)
    )
    model = request.model if service.adapters.names_adapter(request.model) else ""
    call = replace(call, adapter=AdapterSelector(model=model, lora_path=request.lora_path))
    writer = _MessageWriter(rid, request.model or service.reports.model_name, request.max_tokens)
    return await respond_in_blocks(service, call, writer, _FIELD_NAMES)


@routes.add(
    POST,
    "/v1/messages/count_tokens",
    contract=Contract("Count a conversation's tokens", CountRequest, {JSON: TokenCount}),
)
async def count_tokens(raw_request: HttpRequest) -> ASGIApp:
    request = await raw_request.json(CountRequest)
    (ids,) = await raw_request.service.tokenize(
        [await raw_request.run_by_size(request.conversation)], add_special_tokens=False
    )
    return JsonResponse(TokenCount(len(ids)))


class _MessageWriter:
    """The `BlockWriter` (see content_blocks.py) of the Messages API.

    Its methods yield the stream's events, and also build up the complete message that `full` returns.

    A broken call is the last block of a stream. Anthropic's SDK may run a call as soon as another block starts, and
    clients disagree on the index of a block that follows an incomplete one.
    """

    def __init__(self, rid: str, model: str, max_tokens: int) -> None:
        self._rid = rid
        self._model = model
        self._max_tokens = max_tokens
        self._content: list[ContentBlock] = []
        self._tool_call_id = ""
        self._has_broken_call = False
        self._finished: AssistantMessage | None = None

    def start(self, sample: Sample) -> Iterator[MessageEvent]:
        message = self._message([], {"stop_reason": None, "stop_sequence": None}, _usage(sample, output_tokens=0))
        yield {"type": "message_start", "message": message}

    def open(self, first: Reasoning | Text | CallStart) -> Iterator[MessageEvent]:
        if self._has_broken_call:
            return
        self._tool_call_id = f"toolu_{uuid4().hex[:24]}"
        empty = ToolCall(first.name, "{}") if isinstance(first, CallStart) else type(first)("")
        yield {"type": "content_block_start", "index": len(self._content), "content_block": self._block(empty)}

    def append(self, piece: Reasoning | Text | CallArguments) -> Iterator[MessageEvent]:
        if self._has_broken_call:
            return
        delta: BlockDelta
        match piece:
            case Reasoning():
                delta = {"type": "thinking_delta", "thinking": piece.text}
            case Text():
                delta = {"type": "text_delta", "text": piece.text}
            case CallArguments():
                delta = {"type": "input_json_delta", "partial_json": piece.text}
        yield {"type": "content_block_delta", "index": len(self._content), "delta": delta}

    def close(self, block: Block, incomplete: bool) -> Iterator[MessageEvent]:
        if self._has_broken_call:
            return
        if incomplete and isinstance(block, ToolCall):
            if not block.arguments:  # Clients read no input at all as a valid, empty one.
                yield from self.append(CallArguments("{"))
            self._has_broken_call = True
            yield {"type": "content_block_stop", "index": len(self._content), "incomplete": True}
            return
        if isinstance(block, Reasoning):
            signature: BlockDelta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": len(self._content), "delta": signature}
        yield {"type": "content_block_stop", "index": len(self._content)}
        self._content.append(self._block(block))

    def finish(self, sample: Sample) -> Iterator[MessageEvent]:
        stop, usage = self._stop(sample), _usage(sample, sample.completion_tokens)
        usage["output_tokens_details"] = {"thinking_tokens": sample.reasoning_tokens}
        metadata = weight_versions(sample)
        self._finished = self._message(self._content, stop, usage)
        self._finished["metadata"] = metadata
        yield {"type": "message_delta", "delta": stop, "usage": usage, "metadata": metadata}
        yield {"type": "message_stop"}

    def fail(self, error: RequestError) -> Iterator[MessageEvent]:
        yield error_body(error)

    def full(self) -> AssistantMessage:
        assert self._finished, "a failed sample raises before its reply is written"
        return self._finished

    def _message(self, content: list[ContentBlock], stop: MessageStop, usage: MessageUsage) -> AssistantMessage:
        return {
            "id": self._rid,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": content,
            "stop_reason": stop["stop_reason"],
            "stop_sequence": stop["stop_sequence"],
            "usage": usage,
        }

    def _block(self, block: Block) -> ContentBlock:
        match block:
            case Reasoning():
                return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.text else ""}
            case Text():
                return {"type": "text", "text": block.text}
            case ToolCall():
                return {"type": "tool_use", "id": self._tool_call_id, "name": block.name, "input": Raw(block.arguments)}

    def _stop(self, sample: Sample) -> MessageStop:
        assert sample.finish_info and sample.outcome
        match sample.outcome, sample.finish_info.reason:
            case "stop", Stopped(matched=StopMatch(pattern=sequence)):
                return {"stop_reason": "stop_sequence", "stop_sequence": sequence}
            case "length", _ if not 0 <= self._max_tokens <= sample.completion_tokens:
                return {"stop_reason": "model_context_window_exceeded", "stop_sequence": None}
        return {"stop_reason": _STOP_REASONS[sample.outcome], "stop_sequence": None}


def _usage(sample: Sample, output_tokens: int) -> MessageUsage:
    return {
        "input_tokens": len(sample.prompt_ids) - sample.cached_tokens,
        "cache_read_input_tokens": sample.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": output_tokens,
    }
