"""`/tokenize` and `/detokenize`."""

from collections.abc import Sequence
from typing import ClassVar, Final, TypedDict

from msgspec import Struct
from starlette.types import ASGIApp

from headrace.api.http.http_request import HttpRequest
from headrace.api.http.operation import JSON, POST, Contract, Routes
from headrace.api.http.reply.json_responses import json_response
from headrace.api.http.routes.openai.chat_request import ChatRequest
from headrace.api.http.routes.sglang.errors import error_body
from headrace.core.errors import InvalidRequestError
from headrace.service.outputs.json_runs import encoded_runs
from headrace.service.protocol.parsing import token_lists
from headrace.service.protocol.unimplemented_fields import CONVERSATION, INPUTS, TOKENIZE, unsupported
from headrace.service.resources.workers import InputSize

routes: Final = Routes(error_body)


class TokenizeRequest(ChatRequest, kw_only=True):
    """Either a prompt, or a chat request, which is tokenized as `/v1/chat/completions` would tokenize it."""

    unimplemented_fields: ClassVar = INPUTS | CONVERSATION | TOKENIZE

    prompt: str | list[str] | None = None
    add_special_tokens: bool | None = None
    # This is llama-server's name for `prompt`. With `content`, special tokens are added only if `add_special` is set.
    content: str | None = None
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


@routes.add(
    POST,
    "/tokenize",
    "/v1/tokenize",
    contract=Contract("Turn text or messages into token ids", TokenizeRequest, {JSON: Tokenized}),
)
async def tokenize(raw_request: HttpRequest) -> ASGIApp:
    request = await raw_request.json(TokenizeRequest)
    sequences = await _token_ids(raw_request, request)
    batch = isinstance(request.prompt, list)
    size = InputSize(items=len(sequences), cheap_values=sum(map(len, sequences)))
    tokens = await raw_request.service.workers.run(lambda: list(map(encoded_runs, sequences)), size)
    return json_response(
        Tokenized(
            tokens=tokens if batch else tokens[0],
            count=[len(ids) for ids in sequences] if batch else len(sequences[0]),
            max_model_len=raw_request.service.info.limits.max_request_tokens,
        )
    )


async def _token_ids(raw_request: HttpRequest, request: TokenizeRequest) -> list[Sequence[int]]:
    service, is_chat = raw_request.service, bool(request.messages) or request.input_ids is not None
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


@routes.add(
    POST,
    "/detokenize",
    "/v1/detokenize",
    contract=Contract("Turn token ids into text", DetokenizeRequest, {JSON: Detokenized}),
)
async def detokenize(raw_request: HttpRequest) -> ASGIApp:
    request = await raw_request.json(DetokenizeRequest)
    sequences, batch = await raw_request.run_by_size(lambda: token_lists("tokens", request.tokens))
    texts = await raw_request.service.detokenize(sequences, request.skip_special_tokens)
    return json_response(Detokenized(text=texts if batch else texts[0]))
