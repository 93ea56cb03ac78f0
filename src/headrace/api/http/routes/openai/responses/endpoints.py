"""`/v1/responses` and the routes under it."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Annotated, Final, Literal, TypeVar
from uuid import uuid4

from msgspec import Meta, Raw, Struct
from msgspec.structs import replace
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.api.body_budget import PARSED_BYTES_PER_BYTE
from headrace.api.http.http_request import HttpRequest
from headrace.api.http.operation import GET, JSON, POST, Contract, Routes
from headrace.api.http.reply.json_responses import JsonResponse
from headrace.api.http.reply.sse import EventSource, event_stream, failed_stream
from headrace.api.http.routes.content_blocks import respond_in_blocks
from headrace.api.http.routes.openai.errors import error_body
from headrace.api.http.routes.openai.responses.compaction import Compactor, Summary, kept_items, transcript
from headrace.api.http.routes.openai.responses.reply_types import (
    CompactedResponse,
    DeletedResponse,
    InputItemList,
    InputTokenCount,
    ResponseEvent,
    ResponseObject,
)
from headrace.api.http.routes.openai.responses.request import ResponsesRequest
from headrace.api.http.routes.openai.responses.stored import (
    InputItems,
    StoredInput,
    find_references,
    find_response,
    input_page,
)
from headrace.api.http.routes.openai.responses.tools import ToolSet
from headrace.api.http.routes.openai.responses.truncation import truncate
from headrace.api.http.routes.openai.responses.writer import Event, ResponseWriter, exceeds_context, usage
from headrace.core.errors import InvalidRequestError
from headrace.service.protocol.call import Call, Conversation
from headrace.service.protocol.unimplemented_fields import unsupported
from headrace.service.resources.workers import InputSize
from headrace.service.service import Service

routes: Final = Routes(error_body)

T = TypeVar("T")

_DEFAULT_PAGE_ITEMS: Final = 20
_MAX_PAGE_ITEMS: Final = 100


class _ParsedRequest(Struct, frozen=True):
    """A request together with the stored items that it refers to."""

    service: Service
    request: ResponsesRequest
    response_id: str
    given: InputItems
    conversation: Conversation
    tools: ToolSet
    call: Call
    size: InputSize
    stored_bytes: int  # the size of the stored items

    async def run(self, task: Callable[[], T]) -> T:
        """Runs a task whose cost grows with the conversation, on a worker thread if the conversation is large."""
        return await self.service.workers.run(task, self.size)

    def writer(self) -> ResponseWriter:
        request, service = self.request, self.service
        head = {"id": self.response_id, "object": "response", "model": request.model or service.reports.model_name}
        input_items = self.given.encoded() if request.store else b""
        packs_reasoning = "reasoning.encrypted_content" in request.include
        return ResponseWriter(
            head | request.echo(), self.tools.by_name, service.responses, input_items, packs_reasoning
        )

    async def truncated(self) -> Conversation:
        """Returns the conversation, cut to fit if the request asks for that. A session's history cannot be cut."""
        if self.request.truncation == "disabled" or self.call.session:
            return self.conversation
        max_output_tokens = self.call.prompts[0].sampling.get("max_new_tokens")
        return await truncate(self.service, self.conversation, max_output_tokens, self.size)

    async def summarize(self, compactor: Compactor) -> Summary:
        return await compactor.summarize(await self.run(lambda: transcript(self.conversation.messages)))


@routes.add(
    POST,
    "/v1/responses",
    contract=Contract(
        "Answer a conversation, as OpenAI's Responses", ResponsesRequest, {JSON: ResponseObject}, events=ResponseEvent
    ),
)
async def create_response(raw_request: HttpRequest) -> ASGIApp:
    async with _parse(raw_request) as parsed:
        writer = await parsed.run(parsed.writer)
        if parsed.request.triggers_compaction:
            response = await _respond_with_summary(parsed, writer)
        else:
            response = await _respond_with_answer(parsed, writer, raw_request.starlette.headers.get("originator", ""))
    budget, stored_bytes = parsed.service.budget, parsed.stored_bytes

    async def stream(scope: Scope, receive: Receive, send: Send) -> None:
        with budget.hold(stored_bytes):  # The writer has its own copy of the stored items until the stream ends.
            await response(scope, receive, send)

    return stream if parsed.request.stream else response


@routes.add(
    POST,
    "/v1/responses/input_tokens",
    contract=Contract("Count the tokens of a response's prompt", ResponsesRequest, {JSON: InputTokenCount}),
)
async def count_input_tokens(raw_request: HttpRequest) -> ASGIApp:
    async with _parse(raw_request) as parsed:
        if parsed.request.session_params:
            raise unsupported("session_params")
        (ids,) = await parsed.service.tokenize([await parsed.truncated()], add_special_tokens=False)
    return JsonResponse(InputTokenCount(object="response.input_tokens", input_tokens=len(ids)))


@routes.add(
    POST,
    "/v1/responses/compact",
    contract=Contract("Replace a conversation by its summary", ResponsesRequest, {JSON: CompactedResponse}),
)
async def compact(raw_request: HttpRequest) -> ASGIApp:
    async with _parse(raw_request) as parsed:
        if parsed.request.stream:
            raise unsupported("stream")
        compactor = Compactor(parsed.service, parsed.call)
        summary = await parsed.summarize(compactor)
        recent = await compactor.recent_user_messages(parsed.given.items, parsed.size)
        kept = await parsed.run(lambda: kept_items(parsed.given.items, recent))
    return JsonResponse(
        CompactedResponse(
            id=parsed.response_id,
            object="response.compaction",
            created_at=int(time.time()),
            output=[*kept, summary.item()],
            usage=usage(summary.samples),
        )
    )


@routes.add(
    ("GET", "DELETE"),
    "/v1/responses/{id}",
    contract=Contract("Read or delete a stored response", reply={JSON: ResponseObject | DeletedResponse}),
)
async def stored_response(raw_request: HttpRequest) -> ASGIApp:
    store, rid = raw_request.service.responses, raw_request.starlette.path_params["id"]
    stored = find_response(store, rid, "id")
    if raw_request.starlette.method == "DELETE":
        store.remove(rid)
        return JsonResponse(DeletedResponse(id=rid, object="response", deleted=True))
    if raw_request.starlette.query_params.get("stream") == "true":
        raise InvalidRequestError("A stored response cannot be replayed as a `stream`.", "stream")
    return JsonResponse(Raw(stored.reply))


@routes.add(
    GET,
    "/v1/responses/{id}/input_items",
    contract=Contract(
        "List the input of a stored response",
        reply={JSON: InputItemList},
        query={"after": str, "limit": Annotated[int, Meta(ge=1, le=_MAX_PAGE_ITEMS)], "order": Literal["asc", "desc"]},
    ),
)
async def list_input_items(raw_request: HttpRequest) -> ASGIApp:
    after, order = raw_request.query("after", str, ""), raw_request.query("order", str, "desc")
    limit = raw_request.query("limit", int, _DEFAULT_PAGE_ITEMS)
    if not 1 <= limit <= _MAX_PAGE_ITEMS:
        raise InvalidRequestError(f"`limit` must be from 1 to {_MAX_PAGE_ITEMS}.", "limit")
    if order not in ("asc", "desc"):
        raise InvalidRequestError("`order` must be asc or desc.", "order")
    service, rid = raw_request.service, raw_request.starlette.path_params["id"]
    stored = find_response(service.responses, rid, "id")
    with service.budget.reserve(PARSED_BYTES_PER_BYTE * stored.size):
        page, has_more = await service.workers.run(
            lambda: input_page(stored, after, limit, descending=order == "desc"), InputSize(cheap_values=stored.size)
        )
    service.responses.add_items(rid, page)
    ids = list(page) or [""]
    data = list(map(Raw, page.values()))
    return JsonResponse({"object": "list", "data": data, "first_id": ids[0], "last_id": ids[-1], "has_more": has_more})


@asynccontextmanager
async def _parse(raw_request: HttpRequest) -> AsyncIterator[_ParsedRequest]:
    """Reads a request and the stored items that it refers to.

    Inside the `with` block, those items are charged to the memory budget, and errors get this API's field names.
    """
    request = await raw_request.json(ResponsesRequest)
    service, response_id, field_names = raw_request.service, f"resp_{uuid4().hex}", request.field_names()
    references = await raw_request.run_by_size(lambda: find_references(request.items()))
    stored = StoredInput(service.responses, request.previous_response_id, references)
    size = InputSize(cheap_values=raw_request.size + stored.size)

    def parse() -> _ParsedRequest:
        given = stored.resolve(request.items())
        conversation, tools = request.conversation(given)
        call = request.call(response_id, conversation)
        return _ParsedRequest(service, request, response_id, given, conversation, tools, call, size, stored.size)

    with service.budget.hold(0) as reservation:
        reservation.reserve(PARSED_BYTES_PER_BYTE * stored.size)
        try:
            yield await service.workers.run(parse, size)
        except InvalidRequestError as error:
            raise error.with_field_names(field_names) from None


async def _respond_with_answer(parsed: _ParsedRequest, writer: ResponseWriter, originator: str) -> ASGIApp:
    """`originator` is the header in which Codex names itself."""
    request = parsed.request
    call = replace(parsed.call, prompts=[replace(parsed.call.prompts[0], source=await parsed.truncated())])
    try:
        return await respond_in_blocks(parsed.service, call, writer, request.field_names())
    except InvalidRequestError as error:
        # Codex shortens its history only if a stream reports this error. After a 400, every later turn fails too.
        if exceeds_context(error) and request.stream and originator.lower().startswith("codex"):
            return failed_stream(writer.fail(error))
        raise


async def _respond_with_summary(parsed: _ParsedRequest, writer: ResponseWriter) -> ASGIApp:
    """Answers a `compaction_trigger`. A stream has only keep-alive comments until the summary is complete."""
    compactor = Compactor(parsed.service, parsed.call)

    async def open_stream() -> EventSource:
        summary = await parsed.summarize(compactor)
        unsent = [list(writer.compacted(summary))]

        async def read() -> list[Event] | None:
            return unsent.pop() if unsent else None

        return EventSource(summary.generation, read)

    if parsed.request.stream:
        return await event_stream(open_stream(), writer.fail, named=True)
    await open_stream()
    return JsonResponse(writer.full())
