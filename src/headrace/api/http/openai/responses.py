"""`/v1/responses` and `/v1/responses/{id}`."""

import time
from collections.abc import Iterator
from itertools import count
from typing import Final
from uuid import uuid4

from msgspec import Raw
from msgspec.json import decode, encode
from starlette.types import ASGIApp

from headrace.api.http.blocks import Event, respond_in_blocks
from headrace.api.http.http_request import HttpRequest
from headrace.api.http.json_responses import Json
from headrace.api.http.openai.responses_request import Item, ResponsesRequest, as_messages
from headrace.api.http.openai.responses_tools import namespaced
from headrace.api.http.turns import Message
from headrace.core.errors import InvalidRequestError, RequestError
from headrace.service.outputs.answer_reader import Piece, Reasoning, Text, ToolCall
from headrace.service.outputs.generate_reply import weight_versions
from headrace.service.outputs.response_store import ResponseStore, StoredResponse
from headrace.service.outputs.sample import Sample
from headrace.service.protocol.parsing import renamed

_STATUSES: Final = {"stop": "completed", "tool_calls": "completed", "length": "incomplete", "abort": "cancelled"}


async def create_response(incoming: HttpRequest) -> ASGIApp:
    request = await incoming.json(ResponsesRequest)
    service, rid, previous = incoming.service, f"resp_{uuid4().hex}", request.previous_response_id
    head = {"id": rid, "object": "response", "model": request.model or service.reports.model_name}
    earlier = decode(_find(service.responses, previous, "previous_response_id").messages) if previous else []
    names = request.field_names()
    try:
        messages = await incoming.work(lambda: request.messages(earlier))
        call = await incoming.work(lambda: request.call(rid, messages))
    except InvalidRequestError as error:
        raise renamed(error, names) from None
    renames = await incoming.work(lambda: namespaced(request.tools))
    writer = _ResponseWriter(head | request.echo(), messages, renames, service.responses)
    try:
        return await respond_in_blocks(service, call, writer, names)
    except InvalidRequestError as error:
        if request.truncation == "auto" and error.message.startswith("This model's maximum context length"):
            raise InvalidRequestError(f"{error.message} `truncation` is not supported.", error.field) from None
        raise


async def stored_response(incoming: HttpRequest) -> ASGIApp:
    store, rid = incoming.service.responses, incoming.request.path_params["id"]
    stored = _find(store, rid, "id")
    if incoming.request.method == "DELETE":
        store.remove(rid)
        return Json({"id": rid, "object": "response", "deleted": True})
    if incoming.request.query_params.get("stream") == "true":
        raise InvalidRequestError("A stored response cannot be replayed as a `stream`.", "stream")
    return Json(Raw(stored.reply))


def _find(store: ResponseStore, rid: str, field: str) -> StoredResponse:
    if (stored := store.get(rid)) is None:
        message = f"There is no response {rid[:80]!r}. A server keeps only its own most recent ones, in memory."
        raise RequestError(message, 404, field)
    return stored


class _ResponseWriter:
    def __init__(
        self, head: Event, messages: list[Message], renames: dict[str, dict[str, str]], store: ResponseStore
    ) -> None:
        self._response: Event = head | {"created_at": int(time.time()), "status": "in_progress", "output": []}
        self._response |= dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        self._messages = messages
        self._renames = renames
        self._store = store
        self._output: list[Item] = []
        self._item: Item = {}  # the open one, as it was announced
        self._numbers = count()

    def start(self, choice: Sample) -> Iterator[Event]:
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)

    def open(self, first: Piece) -> Iterator[Event]:
        self._item = _empty_item(first) | {"status": "in_progress"}
        if isinstance(first, ToolCall):
            self._item |= self._renames.get(first.name, {})
        yield self._event("output_item.added", output_index=len(self._output), item=self._item)
        if not isinstance(first, ToolCall):
            yield self._in_item("content_part.added", content_index=0, part=_part(type(first)("")))

    def grow(self, piece: Piece) -> Iterator[Event]:
        if isinstance(piece, ToolCall):
            yield self._in_item("function_call_arguments.delta", delta=piece.arguments)
        else:
            yield self._of_text(piece, "delta", delta=piece.text)

    def close(self, block: Piece, cut_short: bool) -> Iterator[Event]:
        item = self._item | {"status": "incomplete" if cut_short else "completed"}
        if isinstance(block, ToolCall):
            item["arguments"] = block.arguments
            yield self._in_item("function_call_arguments.done", name=item["name"], arguments=block.arguments)
        else:
            item["content"] = [_part(block)]
            yield self._of_text(block, "done", text=block.text)
            yield self._in_item("content_part.done", content_index=0, part=_part(block))
        yield self._event("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def finish(self, choice: Sample) -> Iterator[Event]:
        assert choice.outcome
        status = _STATUSES[choice.outcome]
        self._response = self._response | {
            "status": status,
            "completed_at": int(time.time()) if status == "completed" else None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": self._output,
            "usage": _usage(choice),
            **weight_versions(choice),  # `metadata` is the caller's own here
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

    def whole(self) -> Event:
        return self._response

    def _event(self, kind: str, **fields: object) -> Event:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _in_item(self, kind: str, **fields: object) -> Event:
        return self._event(kind, item_id=self._item["id"], output_index=len(self._output), **fields)

    def _of_text(self, piece: Reasoning | Text, stage: str, **fields: object) -> Event:
        if isinstance(piece, Reasoning):
            return self._in_item(f"reasoning_text.{stage}", content_index=0, **fields)
        return self._in_item(f"output_text.{stage}", content_index=0, logprobs=[], **fields)


def _empty_item(first: Piece) -> Item:
    key = uuid4().hex
    match first:
        case Reasoning():
            return {"id": f"rs_{key}", "type": "reasoning", "summary": [], "content": []}
        case Text():
            return {"id": f"msg_{key}", "type": "message", "role": "assistant", "content": []}
        case ToolCall():
            call = {"call_id": f"call_{key[:24]}", "name": first.name, "arguments": ""}
            return {"id": f"fc_{key}", "type": "function_call", **call}


def _part(piece: Reasoning | Text) -> Item:
    if isinstance(piece, Reasoning):
        return {"type": "reasoning_text", "text": piece.text}
    return {"type": "output_text", "text": piece.text, "annotations": [], "logprobs": []}


def _usage(choice: Sample) -> Item:
    return {
        "input_tokens": len(choice.prompt_ids),
        "input_tokens_details": {"cached_tokens": choice.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": choice.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
        "total_tokens": len(choice.prompt_ids) + choice.completion_tokens,
    }
