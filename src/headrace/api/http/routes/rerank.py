"""The rerank routes, which take one kind of request and answer in SGLang's form or in Cohere's.

Jina, vLLM and llama-server use Cohere's form too. Both kinds of client post to `/v1/rerank`, often with the same body:
SGLang's own examples send `model` and `top_n`. That route therefore answers as SGLang does, unless the request could
only have come from a client of Cohere's API, or `--rerank-format` says otherwise.
"""

from typing import Annotated, Any, Final, NotRequired, TypedDict
from uuid import uuid4

from msgspec import Meta
from starlette.types import ASGIApp

from headrace.api.http.http_request import HttpRequest
from headrace.api.http.operation import JSON, POST, POST_OR_PUT, Contract, Routes
from headrace.api.http.reply.json_responses import json_response
from headrace.api.http.routes.openai.errors import error_body
from headrace.core.errors import InvalidRequestError
from headrace.service.pooling.rerank import RerankOptions, Scores, score_pairs
from headrace.service.protocol.call import Key
from headrace.service.protocol.limits import MAX_CHARS_PER_TOKEN, MAX_SAMPLES, check_limit
from headrace.service.service import Service

routes: Final = Routes(error_body)

_MAX_RANK_FIELDS: Final = 64
_FIELD_NAMES: Final = dict.fromkeys(("text", "prompt", "tokens"), "documents")

Document = str | dict[str, Any]


class RerankRequest(RerankOptions, kw_only=True):
    query: str
    documents: list[Document]
    top_n: Annotated[int, Meta(ge=0)] = 0  # 0 returns every document.
    return_documents: bool = True
    rank_fields: Annotated[list[Key], Meta(max_length=_MAX_RANK_FIELDS)] | None = None  # the keys of a document to read
    max_tokens_per_doc: Annotated[int, Meta(ge=0, lt=2**31)] = 0  # 0 truncates no document.

    def uses_cohere_fields(self) -> bool:
        return bool(self.max_tokens_per_doc) or dict in set(map(type, self.documents))

    def texts(self) -> list[str]:
        keys = list(dict.fromkeys(self.rank_fields or ["text"]))
        return [_text(document, keys, index) for index, document in enumerate(self.documents)]

    def ranking(self, scores: Scores) -> list[int]:
        """Returns the indexes of the documents to report, best first."""
        return sorted(range(len(scores)), key=lambda index: -scores[index][0])[: self.top_n or None]


class RerankResult(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[dict[str, Any]]


class RerankUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class CohereRerankReply(TypedDict):
    id: str
    model: str
    results: list[RerankResult]
    usage: RerankUsage


@routes.add(
    POST_OR_PUT,
    "/v1/rerank",
    contract=Contract(
        "Rank documents by how well they match a query", RerankRequest, {JSON: list[dict[str, Any]] | CohereRerankReply}
    ),
)
async def rerank(raw_request: HttpRequest) -> ASGIApp:
    request = await raw_request.json(RerankRequest)
    is_cohere_sdk = raw_request.starlette.headers.get("x-fern-sdk-name", "").startswith("cohere")
    if raw_request.service.args.server.rerank_format == "cohere" or is_cohere_sdk or request.uses_cohere_fields():
        return await _respond_as_cohere(raw_request, request)
    scores = await _score(raw_request, request)

    def entry(index: int) -> dict[str, Any]:
        document = request.documents[index] if request.return_documents else None
        return {"score": scores[index][0], "document": document, "index": index, "meta_info": scores[index][1]}

    return json_response(await raw_request.run_by_size(lambda: list(map(entry, request.ranking(scores)))))


@routes.add(
    POST,
    "/v2/rerank",
    "/rerank",
    contract=Contract("Rank documents, as Cohere's Rerank", RerankRequest, {JSON: CohereRerankReply}),
)
async def cohere_rerank(raw_request: HttpRequest) -> ASGIApp:
    return await _respond_as_cohere(raw_request, await raw_request.json(RerankRequest))


async def _respond_as_cohere(raw_request: HttpRequest, request: RerankRequest) -> ASGIApp:
    model = request.model or raw_request.service.reports.model_name
    if request.use_activation is None:
        request.use_activation = True  # Cohere's scores are from 0 to 1, and its clients apply thresholds to them.
    scores = await _score(raw_request, request)

    def entry(index: int) -> RerankResult:
        result: RerankResult = {"index": index, "relevance_score": scores[index][0]}
        if request.return_documents:
            document = request.documents[index]
            result["document"] = {"text": document} if isinstance(document, str) else document
        return result

    def reply() -> CohereRerankReply:
        tokens = sum(meta_info["prompt_tokens"] for _, meta_info in scores)
        return {
            "id": f"rerank_{uuid4().hex}",
            "model": model,
            "results": list(map(entry, request.ranking(scores))),
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    return json_response(await raw_request.run_by_size(reply))


async def _score(raw_request: HttpRequest, request: RerankRequest) -> Scores:
    service = raw_request.service
    # Rerank clients must send a model name, which is ignored unless it names an adapter.
    if not service.adapters.names_adapter(request.model):
        request.model = ""
    check_limit("documents", len(request.documents), MAX_SAMPLES, "texts")
    texts = await raw_request.run_by_size(request.texts)
    try:
        if request.max_tokens_per_doc:
            texts = await _truncated(service, texts, request.max_tokens_per_doc)
            # The caller has agreed to truncation, and its limit may be more than the model can take.
            if request.truncate_prompt_tokens is None:
                request.truncate_prompt_tokens = -1
        return await score_pairs(service, [(request.query, text) for text in texts], request)
    except InvalidRequestError as error:
        raise error.with_field_names(_FIELD_NAMES) from None


async def _truncated(service: Service, texts: list[str], max_tokens: int) -> list[str]:
    if max_tokens >= service.info.limits.max_request_tokens:
        return texts
    tokenized = await service.tokenize([text[: max_tokens * MAX_CHARS_PER_TOKEN] for text in texts], False)
    too_long = {index: list(ids[:max_tokens]) for index, ids in enumerate(tokenized) if len(ids) > max_tokens}
    cut = dict(zip(too_long, await service.detokenize(list(too_long.values()), skip_special_tokens=False), strict=True))
    return [cut.get(index, text) for index, text in enumerate(texts)]


def _text(document: Document, keys: list[str], index: int) -> str:
    if isinstance(document, str):
        return document
    for key in keys:
        if not isinstance(document.get(key), str):
            raise InvalidRequestError(f"`documents[{index}]` needs a string under {key[:80]!r}.", "documents")
    return document[keys[0]] if len(keys) == 1 else "\n".join(f"{key}: {document[key]}" for key in keys)
