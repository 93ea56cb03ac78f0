"""`/generate`."""

from typing import Final

from starlette.types import ASGIApp

from headrace.api.http.http_request import HttpRequest
from headrace.api.http.operation import JSON, POST_OR_PUT, Contract, Routes
from headrace.api.http.reply.json_responses import json_response
from headrace.api.http.reply.sse import EventSource, event_stream
from headrace.api.http.routes.sglang.errors import error_body
from headrace.service.outputs.generate_reply import GenerateReplies, failed_frame
from headrace.service.protocol.generate_request import GenerateRequest
from headrace.service.protocol.generate_response import GenerateResponse, RejectionFrame

routes: Final = Routes(error_body)


@routes.add(
    POST_OR_PUT,
    "/generate",
    contract=Contract(
        "Continue text or token ids",
        GenerateRequest,
        {JSON: GenerateResponse | list[GenerateResponse]},
        events=GenerateResponse | RejectionFrame,
    ),
)
async def generate(raw_request: HttpRequest) -> ASGIApp:
    request = await raw_request.json(GenerateRequest)
    call = await raw_request.run_by_size(request.to_call)

    async def submit() -> GenerateReplies:
        generation = await raw_request.service.submit(call)
        return GenerateReplies(request, call, generation, raw_request.service.args.incremental_streaming_output)

    async def open_stream() -> EventSource:
        replies = await submit()

        async def read() -> list[GenerateResponse] | None:
            return await replies.frames() or None

        return EventSource(replies.generation, read)

    if call.stream:
        return await event_stream(open_stream(), lambda error: [failed_frame(error)])
    return json_response(await (await submit()).whole())
