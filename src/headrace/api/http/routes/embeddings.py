"""The pooling routes: OpenAI's `/v1/embeddings`, and SGLang's `/encode` and `/v1/score`."""

from base64 import b64encode
from collections.abc import Sequence
from typing import Any, Final, Literal

from msgspec import Raw, json
from starlette.types import ASGIApp

from headrace.api.http.http_request import HttpRequest
from headrace.api.http.operation import (
    JSON,
    JSON_OBJECT,
    POST,
    POST_OR_PUT,
    Contract,
    Routes,
)
from headrace.api.http.reply.json_responses import json_response
from headrace.api.http.routes.openai import errors as openai_errors
from headrace.api.http.routes.sglang import errors as sglang_errors
from headrace.core.errors import InvalidRequestError
from headrace.service.pooling import embeddings, scores
from headrace.service.pooling.embeddings import EmbeddingOptions, EncodeRequest, Floats
from headrace.service.pooling.fields import BatchFields
from headrace.service.protocol.generate_response import WeightVersions
from headrace.service.protocol.limits import MAX_SAMPLES, check_limit
from headrace.service.protocol.parsing import texts_or_token_lists
from headrace.service.service import Service

routes: Final = Routes(openai_errors.error_body)

_FIELD_NAMES: Final = {"text": "input", "input_ids": "input"}
_WRONG_TOKENIZER_HINT: Final = (
    "These ids seem to come from another tokenizer. Send text: with LangChain's OpenAIEmbeddings, set "
    "check_embedding_ctx_length=False."
)


class EmbeddingsRequest(EmbeddingOptions, kw_only=True):
    input: str | list[str | int | list[int]]
    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] = "float"


@routes.add(
    POST_OR_PUT,
    "/encode",
    error_body=sglang_errors.error_body,
    contract=Contract("Embed or classify texts", EncodeRequest, {JSON: dict[str, Any] | list[dict[str, Any]]}),
)
async def encode(raw_request: HttpRequest) -> ASGIApp:
    request = await raw_request.json(EncodeRequest)
    return json_response(await embeddings.encode(raw_request.service, request, _floats))


@routes.add(
    POST, "/v1/embeddings", contract=Contract("Embed texts, as OpenAI's Embeddings", EmbeddingsRequest, JSON_OBJECT)
)
async def openai_embeddings(raw_request: HttpRequest) -> ASGIApp:
    request, service = await raw_request.json(EmbeddingsRequest), raw_request.service
    if embeddings.embedding_model(service).labels:
        raise InvalidRequestError("This model is a classifier, and gives no embeddings. Use /v1/rerank or /encode.")
    sources, batch = await raw_request.run_by_size(lambda: texts_or_token_lists("input", request.input))
    check_limit("input", len(sources), MAX_SAMPLES, "inputs")
    if request.add_special_tokens:
        await _check_special_tokens(service, sources)
    try:
        embedded = await embeddings.embed_sources(service, sources, batch, request, request.dimensions)
    except InvalidRequestError as error:
        if "holds token id" in error.message:
            error = InvalidRequestError((*error.parts, f" {_WRONG_TOKENIZER_HINT}"), error.field)
        raise error.with_field_names(_FIELD_NAMES) from None
    serialize = _base64 if request.encoding_format == "base64" else _floats

    def format_items() -> list[dict[str, Any]]:
        vectors = enumerate(embedded.vectors)
        return [{"object": "embedding", "index": index, "embedding": serialize(vector)} for index, vector in vectors]

    data = await service.workers.run(format_items, embedded.size)
    common = _common_fields(raw_request, request, embedded.prompt_tokens, embedded.metadata)
    return json_response({"object": "list", "data": data, **common})


@routes.add(
    POST,
    "/v1/score",
    contract=Contract("Give the probabilities of label tokens after each item", scores.ScoreRequest, JSON_OBJECT),
)
async def score(raw_request: HttpRequest) -> ASGIApp:
    request = await raw_request.json(scores.ScoreRequest)
    result = await scores.score(raw_request.service, request, _encoded)
    common = _common_fields(raw_request, request, result.prompt_tokens, result.metadata)
    return json_response({"object": "scoring", "scores": result.scores, **common})


async def _check_special_tokens(service: Service, sources: Sequence[str | list[int]]) -> None:
    """Rejects token ids that lack the special token, such as `[CLS]`, which this model's tokenizer adds.

    This catches LangChain, which sends tiktoken's ids.
    """
    if not sources or isinstance(sources[0], str) or service.args.skip_tokenizer_init:
        return
    (with_special,), (without_special,) = [
        await service.tokenize(["a"], add_special_tokens) for add_special_tokens in (True, False)
    ]
    # The tokenizer puts its special token at the start of a text, or else at the end.
    position, verb = (0, "begin") if with_special[:1] != without_special[:1] else (-1, "end")
    if with_special != without_special and any(ids and ids[position] != with_special[position] for ids in sources):
        problem = f"`input` holds token ids that do not {verb} with this model's marker, {with_special[position]}."
        advice = "To embed the ids as they are, send add_special_tokens: false."
        raise InvalidRequestError(f"{problem} {_WRONG_TOKENIZER_HINT} {advice}", "input")


def _encoded(values: list[float]) -> Raw:
    """Encodes one vector as JSON right away, so that its Python floats can be freed.

    If the floats were kept until the reply was sent, freeing millions of them at once would stall every stream.
    """
    return Raw(json.encode(values))


def _floats(vector: Floats) -> object:
    return _encoded(vector.tolist())


def _base64(vector: Floats) -> object:
    return b64encode(vector.astype("<f4").tobytes()).decode()


def _common_fields(
    raw_request: HttpRequest, request: BatchFields, tokens: int, metadata: WeightVersions | None
) -> dict[str, Any]:
    model = request.model or raw_request.service.reports.model_name
    return {"model": model, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}, "metadata": metadata}
