"""`/v1/responses` and `/v1/responses/{id}`."""

import time
from collections.abc import Iterator
from itertools import count
from typing import Any, Final
from uuid import uuid4

from msgspec import Raw
from msgspec.json import decode, encode
from starlette.types import ASGIApp

from headrace.api.http.http_request import HttpRequest
from headrace.api.http.operation import (
    JSON,
    POST,
    Contract,
    Routes,
)
from headrace.api.http.reply.json_responses import JsonResponse
from headrace.api.http.routes.content_blocks import respond_in_blocks
from headrace.api.http.routes.conversation import Message
from headrace.api.http.routes.openai.errors import error_body
from headrace.api.http.routes.openai.responses_request import Item, ResponsesRequest, as_messages
from headrace.api.http.routes.openai.responses_tools import namespaced_names
from headrace.api.http.routes.openai.responses_types import (
    DeletedResponse,
    OutputTextPart,
    ReasoningTextPart,
    ResponseEvent,
    ResponseObject,
    ResponseUsage,
)
from headrace.core.errors import InvalidRequestError, RequestError
from headrace.service.outputs.answer_reader import Block, CallArguments, CallStart, Reasoning, Text, ToolCall
from headrace.service.outputs.generate_reply import weight_versions
from headrace.service.outputs.response_store import ResponseStore, StoredResponse
from headrace.service.outputs.sample import Sample

routes: Final = Routes(error_body)

Event = dict[str, Any]  # a `ResponseEvent`, or a `ResponseObject` that is being built

_STATUSES: Final = {"stop": "completed", "tool_calls": "completed", "length": "incomplete", "abort": "cancelled"}


@routes.add(
    POST,
    "/v1/responses",
    contract=Contract(
        "Answer a conversation, as OpenAI's Responses", ResponsesRequest, {JSON: ResponseObject}, events=ResponseEvent
    ),
)
async def create_response(raw_request: HttpRequest) -> ASGIApp:
    request = await raw_request.json(ResponsesRequest)
    service, rid, previous = raw_request.service, f"resp_{uuid4().hex}", request.previous_response_id
    head = {"id": rid, "object": "response", "model": request.model or service.reports.model_name}
    history = decode(_find(service.responses, previous, "previous_response_id").messages) if previous else []
    names = request.field_names()
    try:
        messages = await raw_request.run_by_size(lambda: request.messages(history))
        call = await raw_request.run_by_size(lambda: request.call(rid, messages))
    except InvalidRequestError as error:
        raise error.with_field_names(names) from None
    tool_names = await raw_request.run_by_size(lambda: namespaced_names(request.tools))
    writer = _ResponseWriter(head | request.echo(), messages, tool_names, service.responses)
    try:
        return await respond_in_blocks(service, call, writer, names)
    except InvalidRequestError as error:
        if request.truncation == "auto" and error.message.startswith("This model's maximum context length"):
            raise InvalidRequestError(f"{error.message} `truncation` is not supported.", error.field) from None
        raise


@routes.add(
    ("GET", "DELETE"),
    "/v1/responses/{id}",
    contract=Contract("Read or delete a stored response", reply={JSON: ResponseObject | DeletedResponse}),
)
async def stored_response(raw_request: HttpRequest) -> ASGIApp:
    store, rid = raw_request.service.responses, raw_request.starlette.path_params["id"]
    stored = _find(store, rid, "id")
    if raw_request.starlette.method == "DELETE":
        store.remove(rid)
        return JsonResponse(DeletedResponse(id=rid, object="response", deleted=True))
    if raw_request.starlette.query_params.get("stream") == "true":
        raise InvalidRequestError("A stored response cannot be replayed as a `stream`.", "stream")
    return JsonResponse(Raw(stored.reply))


def _find(store: ResponseStore, rid: str, field: str) -> StoredResponse:
    if (stored := store.get(rid)) is None:
        message = f"There is no response {rid[:80]!r}. A server keeps only its own most recent ones, in memory."
        raise RequestError(message, 404, field)
    return stored


class _ResponseWriter:
    """The `BlockWriter` (see content_blocks.py) of the Responses API, where a content block is an "output item".

    Its methods yield the stream's events, and also build up the response object that `full` returns. `finish` stores
    the response too, unless the request turned `store` off.
    """

    def __init__(
        self, head: Event, messages: list[Message], tool_names: dict[str, dict[str, str]], store: ResponseStore
    ) -> None:
        self._response: Event = head | {"created_at": int(time.time()), "status": "in_progress", "output": []}
        self._response |= dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        self._messages = messages
        self._tool_names = tool_names
        self._store = store
        self._output: list[Item] = []
        self._item: Item = {}  # the open item, as `output_item.added` sent it
        self._sequence_numbers = count()

    def start(self, sample: Sample) -> Iterator[Event]:
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)

    def open(self, first: Reasoning | Text | CallStart) -> Iterator[Event]:
        self._item = _empty_item(first) | {"status": "in_progress"}
        if isinstance(first, CallStart):
            self._item |= self._tool_names.get(first.name, {})
        yield self._event("output_item.added", output_index=len(self._output), item=self._item)
        if not isinstance(first, CallStart):
            yield self._item_event("content_part.added", content_index=0, part=_part(type(first)("")))

    def append(self, piece: Reasoning | Text | CallArguments) -> Iterator[Event]:
        if isinstance(piece, CallArguments):
            yield self._item_event("function_call_arguments.delta", delta=piece.text)
        else:
            yield self._text_event(piece, "delta", delta=piece.text)

    def close(self, block: Block, incomplete: bool) -> Iterator[Event]:
        item = self._item | {"status": "incomplete" if incomplete else "completed"}
        if isinstance(block, ToolCall):
            item["arguments"] = block.arguments
            if not incomplete:
                yield self._item_event("function_call_arguments.done", name=item["name"], arguments=block.arguments)
        else:
            item["content"] = [_part(block)]
            yield self._text_event(block, "done", text=block.text)
            yield self._item_event("content_part.done", content_index=0, part=_part(block))
        yield self._event("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def finish(self, sample: Sample) -> Iterator[Event]:
        assert sample.outcome
        status = _STATUSES[sample.outcome]
        self._response = self._response | {
            "status": status,
            "completed_at": int(time.time()) if status == "completed" else None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": self._output,
            "usage": _usage(sample),
            **weight_versions(sample),  # at the top level, because `metadata` belongs to the caller in this API
        }
        if self._response["store"]:
            messages = self._messages + (as_messages(self._output) or [{"role": "assistant", "content": ""}])
            stored = StoredResponse(encode(self._response), encode(messages))
            self._response["store"] = self._store.add(self._response["id"], stored)
        yield self._event("completed" if status == "completed" else "incomplete", response=self._response)

    def fail(self, error: RequestError) -> Iterator[Event]:
        cause = {"code": "invalid_prompt" if error.status < 500 else "server_error", "message": error.message}
        failed = {"status": "failed", "error": cause, "output": self._output, "store": False}
        yield self._event("failed", response=self._response | failed)

    def full(self) -> Event:
        return self._response

    def _event(self, kind: str, **fields: object) -> Event:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **fields}

    def _item_event(self, kind: str, **fields: object) -> Event:
        return self._event(kind, item_id=self._item["id"], output_index=len(self._output), **fields)

    def _text_event(self, piece: Reasoning | Text, stage: str, **fields: object) -> Event:
        if isinstance(piece, Reasoning):
            return self._item_event(f"reasoning_text.{stage}", content_index=0, **fields)
        return self._item_event(f"output_text.{stage}", content_index=0, logprobs=[], **fields)


def _empty_item(first: Reasoning | Text | CallStart) -> Item:
    key = uuid4().hex
    match first:
        case Reasoning():
            return {"id": f"rs_{key}", "type": "reasoning", "summary": [], "content": []}
        case Text():
            return {"id": f"msg_{key}", "type": "message", "role": "assistant", "content": []}
        case CallStart():
            call = {"call_id": f"call_{key[:24]}", "name": first.name, "arguments": ""}
            return {"id": f"fc_{key}", "type": "function_call", **call}


def _part(piece: Reasoning | Text) -> ReasoningTextPart | OutputTextPart:
    if isinstance(piece, Reasoning):
        return {"type": "reasoning_text", "text": piece.text}
    return {"type": "output_text", "text": piece.text, "annotations": [], "logprobs": []}


def _usage(sample: Sample) -> ResponseUsage:
    return {
        "input_tokens": len(sample.prompt_ids),
        "input_tokens_details": {"cached_tokens": sample.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": sample.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": sample.reasoning_tokens},
        "total_tokens": len(sample.prompt_ids) + sample.completion_tokens,
    }
