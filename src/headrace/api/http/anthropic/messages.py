"""`/v1/messages` and `/v1/messages/count_tokens`."""

from collections.abc import Iterator
from typing import Final
from uuid import uuid4

from msgspec import Raw, Struct
from msgspec.structs import replace
from starlette.types import ASGIApp

from headrace.api.http.anthropic.errors import error_body
from headrace.api.http.anthropic.request import CountRequest, MessagesRequest
from headrace.api.http.blocks import Event, respond_in_blocks
from headrace.api.http.http_request import HttpRequest
from headrace.api.http.json_responses import Json
from headrace.core.errors import RequestError
from headrace.core.messages import Stopped
from headrace.core.sampling import StopMatch
from headrace.service.outputs.answer_reader import Piece, Reasoning, Text, ToolCall
from headrace.service.outputs.generate_reply import weight_versions
from headrace.service.outputs.sample import Sample
from headrace.service.protocol.call import AdapterChoice

_FIELD_NAMES: Final = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop": "stop_sequences",
    "json_schema": "output_config.format",
}
# An aborted turn can be sent back to be continued, which is what `pause_turn` says.
_STOP_REASONS: Final = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens", "abort": "pause_turn"}
_SIGNATURE: Final = "unsigned"  # some clients drop a thinking block whose signature is empty


class TokenCount(Struct):
    input_tokens: int


async def messages(incoming: HttpRequest) -> ASGIApp:
    request = await incoming.json(MessagesRequest)
    service, rid = incoming.service, f"msg_{uuid4().hex}"
    call = await incoming.work(lambda: request.call(rid, can_think=service.chat.reasoning_parser is not None))
    model = request.model if service.adapters.is_meant_by(request.model) else ""
    call = replace(call, adapter=AdapterChoice(model=model, lora_path=request.lora_path))
    writer = _MessageWriter(rid, request.model or service.reports.model_name, request.max_tokens)
    return await respond_in_blocks(service, call, writer, _FIELD_NAMES)


async def count_tokens(incoming: HttpRequest) -> ASGIApp:
    request = await incoming.json(CountRequest)
    (ids,) = await incoming.service.tokenize([await incoming.work(request.conversation)], add_special_tokens=False)
    return Json(TokenCount(len(ids)))


class _MessageWriter:
    def __init__(self, rid: str, model: str, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._message: Event = {"id": rid, "type": "message", "role": "assistant", "model": model}
        self._content: list[Event] = []
        self._call_id = ""

    def start(self, choice: Sample) -> Iterator[Event]:
        usage = _input_usage(choice) | {"output_tokens": 0}
        empty: Event = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": self._message | empty}

    def open(self, first: Piece) -> Iterator[Event]:
        self._call_id = f"toolu_{uuid4().hex[:24]}"
        empty = ToolCall(first.name, "{}") if isinstance(first, ToolCall) else type(first)("")
        yield self._event("content_block_start", content_block=self._block(empty))

    def grow(self, piece: Piece) -> Iterator[Event]:
        match piece:
            case Reasoning():
                delta = {"type": "thinking_delta", "thinking": piece.text}
            case Text():
                delta = {"type": "text_delta", "text": piece.text}
            case ToolCall():
                delta = {"type": "input_json_delta", "partial_json": piece.arguments}
        yield self._event("content_block_delta", delta=delta)

    def close(self, block: Piece, cut_short: bool) -> Iterator[Event]:
        if isinstance(block, Reasoning):
            yield self._event("content_block_delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        yield self._event("content_block_stop")
        self._content.append(self._block(block))

    def finish(self, choice: Sample) -> Iterator[Event]:
        stop = self._stop(choice)
        usage = _input_usage(choice) | {
            "output_tokens": choice.completion_tokens,
            "output_tokens_details": {"thinking_tokens": choice.reasoning_tokens},
        }
        totals = {"usage": usage, "metadata": weight_versions(choice)}
        self._message |= {"content": self._content, **stop, **totals}
        yield {"type": "message_delta", "delta": stop, **totals}
        yield {"type": "message_stop"}

    def fail(self, error: RequestError) -> Iterator[Event]:
        yield dict(error_body(error))

    def whole(self) -> Event:
        return self._message

    def _event(self, kind: str, **fields: object) -> Event:
        return {"type": kind, "index": len(self._content), **fields}

    def _block(self, block: Piece) -> Event:
        match block:
            case Reasoning():
                return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.text else ""}
            case Text():
                return {"type": "text", "text": block.text}
            case ToolCall():
                return {"type": "tool_use", "id": self._call_id, "name": block.name, "input": Raw(block.arguments)}

    def _stop(self, choice: Sample) -> Event:
        assert choice.ending and choice.outcome
        match choice.outcome, choice.ending.reason:
            case "stop", Stopped(matched=StopMatch(pattern=sequence)):
                return {"stop_reason": "stop_sequence", "stop_sequence": sequence}
            case "length", _ if choice.completion_tokens < self._max_tokens:
                return {"stop_reason": "model_context_window_exceeded", "stop_sequence": None}
        return {"stop_reason": _STOP_REASONS[choice.outcome], "stop_sequence": None}


def _input_usage(choice: Sample) -> Event:
    """In this dialect the three add up to the prompt."""
    return {
        "input_tokens": len(choice.prompt_ids) - choice.cached_tokens,
        "cache_read_input_tokens": choice.cached_tokens,
        "cache_creation_input_tokens": 0,
    }
