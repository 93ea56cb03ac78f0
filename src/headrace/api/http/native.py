"""SGLang's routes for text, tokens and reports."""

import sys
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, TypedDict

from msgspec import Struct
from starlette.responses import Response
from starlette.types import ASGIApp

from headrace.api.http.http_request import HttpRequest
from headrace.api.http.json_responses import Json, json_of_any_size
from headrace.api.http.openai.chat_request import ChatRequest
from headrace.api.http.streams import Events, event_stream
from headrace.config.flags import public_command
from headrace.core.errors import InvalidRequestError, RequestError
from headrace.service.outputs.generate_reply import GenerateReplies, Reply, failed_frame
from headrace.service.outputs.json_runs import encoded_runs
from headrace.service.protocol.foreign_fields import CONVERSATION, INPUTS, TOKENIZE, unsupported
from headrace.service.protocol.generate_request import GenerateRequest
from headrace.service.protocol.parsing import MalformedRequestError, UnknownFieldError, token_lists
from headrace.service.reports import metrics
from headrace.service.reports.loads import loads_as_metrics
from headrace.service.reports.observer import DEFAULT_LIMIT


class TokenizeRequest(ChatRequest, kw_only=True):
    """A prompt, or the body of a chat, which then gets the tokens that it would get there."""

    foreign: ClassVar = INPUTS | CONVERSATION | TOKENIZE

    prompt: str | list[str] | None = None
    add_special_tokens: bool | None = None
    content: str | None = None  # llama-server's name for `prompt`, which adds no special tokens unless `add_special`
    add_special: bool = False


class DetokenizeRequest(Struct):
    tokens: list[int | list[int]]
    skip_special_tokens: bool = True


class Tokenized(TypedDict):
    tokens: Sequence[int | list[int]]
    count: int | list[int]
    max_model_len: int


class Detokenized(TypedDict):
    text: str | list[str]


class ErrorMessage(TypedDict):
    message: str


class BriefError(TypedDict):
    error: str | ErrorMessage


class FullError(TypedDict):
    object: Literal["error"]
    message: str
    type: str
    param: str | None
    code: int


def error_body(error: RequestError) -> BriefError | FullError:
    """SGLang has three shapes, and its clients know which to expect."""
    if isinstance(error, UnknownFieldError) or error.status in (401, 403):
        return {"error": error.message}
    if isinstance(error, InvalidRequestError) and not isinstance(error, MalformedRequestError):
        return {"error": {"message": error.message}}
    kind = "Bad Request" if error.status == 400 else str(error.status)
    return {"object": "error", "message": error.message, "type": kind, "param": error.field, "code": error.status}


async def generate(incoming: HttpRequest) -> ASGIApp:
    request = await incoming.json(GenerateRequest)
    call = await incoming.work(request.to_call)

    async def submit() -> GenerateReplies:
        generation = await incoming.service.submit(call)
        return GenerateReplies(request, call, generation, incoming.service.args.incremental_streaming_output)

    async def open_stream() -> Events:
        replies = await submit()

        async def read() -> list[Reply] | None:
            return await replies.frames() or None

        return Events(replies.generation, read)

    if call.stream:
        return await event_stream(open_stream(), lambda error: [failed_frame(error)])
    return json_of_any_size(await (await submit()).whole())


async def tokenize(incoming: HttpRequest) -> ASGIApp:
    request = await incoming.json(TokenizeRequest)
    sequences = await _token_ids(incoming, request)
    batch = isinstance(request.prompt, list)
    size = sum(map(len, sequences))
    tokens = await incoming.service.workers.run(lambda: list(map(encoded_runs, sequences)), size // 8 + len(sequences))
    return json_of_any_size(
        Tokenized(
            tokens=tokens if batch else tokens[0],
            count=[len(ids) for ids in sequences] if batch else len(sequences[0]),
            max_model_len=incoming.service.info.limits.max_request_tokens,
        )
    )


async def _token_ids(incoming: HttpRequest, request: TokenizeRequest) -> list[Sequence[int]]:
    service, is_chat = incoming.service, bool(request.messages) or request.input_ids is not None
    if is_chat + (request.prompt is not None) + (request.content is not None) != 1:
        raise InvalidRequestError("Give exactly one of `prompt`, `messages` and `content`.", "prompt")
    if request.content is not None:
        return await service.tokenize([request.content], request.add_special)
    if request.prompt is not None:
        texts = [request.prompt] if isinstance(request.prompt, str) else request.prompt
        return await service.tokenize(texts, request.add_special_tokens is not False)
    for name in ("add_special_tokens", "session_params", "document"):
        if getattr(request, name):
            raise unsupported(name)
    if request.input_ids is not None:
        return [request.input_ids]
    mode = request.images_config.image_mode
    return await service.tokenize([request.conversation()], add_special_tokens=False, image_mode=mode)


async def detokenize(incoming: HttpRequest) -> ASGIApp:
    request = await incoming.json(DetokenizeRequest)
    sequences, batch = await incoming.work(lambda: token_lists("tokens", request.tokens))
    texts = await incoming.service.detokenize(sequences, request.skip_special_tokens)
    return json_of_any_size(Detokenized(text=texts if batch else texts[0]))


async def model_info(incoming: HttpRequest) -> Response:
    return Json(incoming.service.reports.model_info())


async def server_info(incoming: HttpRequest) -> Response:
    return Json(incoming.service.reports.server_info() | {"launch_command": public_command(sys.argv)})


async def loads(incoming: HttpRequest) -> Response:
    include = [section.strip() for section in (incoming.query("include", str, "") or "all").split(",")]
    report = incoming.service.reports.loads(include, incoming.query("dp_rank", int, None))
    if incoming.query("format", str, "json") == "prometheus":
        return Response(loads_as_metrics(report), media_type=metrics.CONTENT_TYPE)
    return Json(report)


async def requests(incoming: HttpRequest) -> Response:
    rid, limit = incoming.query("rid", str, None), incoming.query("limit", int, DEFAULT_LIMIT)
    return Json(await incoming.service.observer.overview(rid, limit), headers={"cache-control": "no-store"})


async def get_load(incoming: HttpRequest) -> Response:
    return Json(list(map(_brief_load, incoming.service.reports.loads(["core"])["loads"])))


def _brief_load(load: dict[str, Any]) -> dict[str, Any]:
    return {
        "dp_rank": load["dp_rank"],
        "num_reqs": load["num_running_reqs"] + load["num_waiting_reqs"],
        "num_waiting_reqs": load["num_waiting_reqs"],
        "num_tokens": load["num_total_tokens"],
        "num_pending_tokens": load["num_total_tokens"] - load["num_used_tokens"],
        "ts_tic": load["timestamp"],
    }


async def scrape(incoming: HttpRequest) -> Response:
    return Response(incoming.service.reports.metrics(), media_type=metrics.CONTENT_TYPE)
