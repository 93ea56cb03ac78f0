"""The routes for embeddings and scores: OpenAI's `/v1/embeddings`, and SGLang's other three."""

from base64 import b64encode
from collections.abc import Sequence
from typing import Annotated, Any, Final, Literal

from msgspec import Meta, Raw, json
from starlette.types import ASGIApp

from headrace.api.http.http_request import HttpRequest
from headrace.api.http.json_responses import json_of_any_size
from headrace.core.errors import InvalidRequestError
from headrace.service.pooling import embeddings, scores
from headrace.service.pooling.batching import BatchFields
from headrace.service.pooling.embeddings import EmbeddingOptions, EncodeRequest, Floats
from headrace.service.protocol.limits import MAX_SAMPLES, check_limit
from headrace.service.protocol.parsing import renamed, texts_or_token_lists
from headrace.service.service import Service

_INPUT: Final = {"text": "input", "input_ids": "input"}
_FOREIGN_IDS: Final = (
    "These ids seem to come from another tokenizer. Send text: with LangChain's OpenAIEmbeddings, set "
    "check_embedding_ctx_length=False."
)


class EmbeddingsRequest(EmbeddingOptions, kw_only=True):
    input: str | list[str | int | list[int]]
    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] = "float"


class RerankRequest(EmbeddingOptions, kw_only=True):
    query: str
    documents: list[str]
    top_n: Annotated[int, Meta(ge=0)] = 0  # 0 for all
    return_documents: bool = True


async def encode(incoming: HttpRequest) -> ASGIApp:
    request = await incoming.json(EncodeRequest)
    return json_of_any_size(await embeddings.encode(incoming.service, request, _floats))


async def openai_embeddings(incoming: HttpRequest) -> ASGIApp:
    request, service = await incoming.json(EmbeddingsRequest), incoming.service
    if embeddings.embedding_model(service).labels:
        raise InvalidRequestError("This model is a classifier, and gives no embeddings. Use /v1/rerank or /encode.")
    sources, batch = await incoming.work(lambda: texts_or_token_lists("input", request.input))
    check_limit("input", len(sources), MAX_SAMPLES, "inputs")
    if request.add_special_tokens:
        await _check_markers(service, sources)
    try:
        embedded = await embeddings.embed_sources(service, sources, batch, request, request.dimensions)
    except InvalidRequestError as error:
        if "holds token id" in error.message:
            error = InvalidRequestError(f"{error.message} {_FOREIGN_IDS}", error.field)
        raise renamed(error, _INPUT) from None
    spell = _base64 if request.encoding_format == "base64" else _floats

    def word() -> list[dict[str, Any]]:
        vectors = enumerate(embedded.vectors)
        return [{"object": "embedding", "index": index, "embedding": spell(vector)} for index, vector in vectors]

    data = await service.workers.run(word, embeddings.wording_effort(embedded))
    about = _about(incoming, request, embedded.prompt_tokens, embedded.metadata)
    return json_of_any_size({"object": "list", "data": data, **about})


async def rerank(incoming: HttpRequest) -> ASGIApp:
    request = await incoming.json(RerankRequest)
    if not incoming.service.adapters.is_meant_by(request.model):  # rerank clients must name some model
        request.model = ""
    check_limit("documents", len(request.documents), MAX_SAMPLES, "texts")
    pairs = [(request.query, document) for document in request.documents]
    try:
        scored = await embeddings.score_pairs(incoming.service, pairs, request)
    except InvalidRequestError as error:
        raise renamed(error, {"text": "documents"}) from None

    def entry(index: int) -> dict[str, Any]:
        document = request.documents[index] if request.return_documents else None
        return {"score": scored[index][0], "document": document, "index": index, "meta_info": scored[index][1]}

    def word() -> list[dict[str, Any]]:
        ranking = sorted(range(len(scored)), key=lambda index: -scored[index][0])
        return list(map(entry, ranking[: request.top_n or None]))

    return json_of_any_size(await incoming.work(word))


async def score(incoming: HttpRequest) -> ASGIApp:
    request = await incoming.json(scores.ScoreRequest)
    result = await scores.score(incoming.service, request, _encoded)
    about = _about(incoming, request, result.prompt_tokens, result.metadata)
    return json_of_any_size({"object": "scoring", "scores": result.scores, **about})


async def _check_markers(service: Service, sources: Sequence[str | list[int]]) -> None:
    """Ids from this model's tokenizer have its marker, such as `[CLS]`. LangChain sends tiktoken's, which do not."""
    if not sources or isinstance(sources[0], str) or service.args.skip_tokenizer_init:
        return
    (marked,), (bare,) = [await service.tokenize(["a"], add_special_tokens) for add_special_tokens in (True, False)]
    end, verb = (0, "begin") if marked[:1] != bare[:1] else (-1, "end")
    if marked != bare and any(ids and ids[end] != marked[end] for ids in sources):
        problem = f"`input` holds token ids that do not {verb} with this model's marker, {marked[end]}."
        advice = "To embed the ids as they are, send add_special_tokens: false."
        raise InvalidRequestError(f"{problem} {_FOREIGN_IDS} {advice}", "input")


def _encoded(values: list[float]) -> Raw:
    """Freeing millions of Python floats at once would stall every stream."""
    return Raw(json.encode(values))


def _floats(vector: Floats) -> object:
    return _encoded(vector.tolist())


def _base64(vector: Floats) -> object:
    return b64encode(vector.astype("<f4").tobytes()).decode()


def _about(incoming: HttpRequest, request: BatchFields, tokens: int, metadata: dict[str, Any]) -> dict[str, Any]:
    model = request.model or incoming.service.reports.model_name
    return {"model": model, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}, "metadata": metadata}
