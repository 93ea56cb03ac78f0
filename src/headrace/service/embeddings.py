"""Embeddings and cross-encoder scores, which HTTP, gRPC and the Python API share."""

import math
from collections.abc import Sequence
from typing import Any, Final

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.core.config import Int64
from headrace.core.errors import InvalidRequestError
from headrace.core.info import EmbeddingInfo
from headrace.service import limits
from headrace.service.call import AdapterChoice, Call, PerPrompt, Placement, Prompt
from headrace.service.generate_reply import Reply, meta_info
from headrace.service.generation import Generation
from headrace.service.limits import check_limit
from headrace.service.parsing import text_or_input_ids
from headrace.service.service import Service

Floats = NDArray[np.float32]

_NO_OUTPUT: Final = {"max_new_tokens": 0, "n": 1}


class Routing(Placement, kw_only=True):
    """What every request here may say of its place in the queue, and of its adapter."""

    rid: str | list[str] | None = None
    priority: Int64 | None = None
    lora_path: PerPrompt = None

    def call(self, prompts: list[Prompt], batch: bool, embed: bool) -> Call:
        return Call(
            prompts=prompts,
            batch=batch,
            rid=self.rid,
            priority=self.priority,
            adapter=self._adapter(),
            placement=self,
            embed=embed,
        )

    def _adapter(self) -> AdapterChoice:
        return AdapterChoice(lora_path=self.lora_path)


class ModelRouting(Routing, kw_only=True):
    model: str = ""

    def _adapter(self) -> AdapterChoice:
        return AdapterChoice(model=self.model, lora_path=self.lora_path)


class EncodeRequest(Routing, kw_only=True):
    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    dimensions: int | None = None


class Embedded(Struct):
    generation: Generation
    vectors: list[Floats]  # for each of its choices

    @property
    def prompt_tokens(self) -> int:
        return sum(len(choice.prompt_ids) for choice in self.generation.choices)

    def meta_info(self, index: int) -> Reply:
        return meta_info(self.generation, self.generation.choices[index], {})


def embedding_prompt(source: str | list[int], query: str = "", token_types: Sequence[int] = ()) -> Prompt:
    return Prompt(source=source, sampling=_NO_OUTPUT, query=query, token_types=tuple(token_types))


def embedding_model(service: Service) -> EmbeddingInfo:
    if service.info.model.embedding is None:
        raise InvalidRequestError("This model generates text. To get embeddings from it, launch with --is-embedding.")
    return service.info.model.embedding


async def embed(
    service: Service, prompts: list[Prompt], batch: bool, routing: Routing, dimensions: int | None = None
) -> Embedded:
    """A classifier's vector holds the logit of each label."""
    model = embedding_model(service)
    if dimensions is not None and model.labels:
        raise InvalidRequestError("`dimensions` does not apply to a classifier.", "dimensions")
    if dimensions is not None and not 1 <= dimensions <= model.width:
        raise InvalidRequestError(f"`dimensions` must be from 1 to the model's {model.width}.", "dimensions")
    check_limit("text", len(prompts) * model.width, limits.MAX_CALL_DIMENSIONS, "dimensions over all inputs")
    with await service.submit(routing.call(prompts, batch, embed=True)) as generation:
        await generation.completion()

    def vectors() -> list[Floats]:
        cut = (np.frombuffer(choice.embedding, np.float32)[:dimensions] for choice in generation.choices)
        return list(map(_unit, cut) if model.normalize else cut)

    return Embedded(generation, await service.workers.run(vectors, len(prompts) * model.width // 16))


async def embed_sources(
    service: Service, sources: Sequence[str | list[int]], batch: bool, routing: Routing, dimensions: int | None
) -> Embedded:
    check_limit("text", len(sources), limits.MAX_SAMPLES, "inputs")
    prompts = await service.workers.run(lambda: list(map(embedding_prompt, sources)), len(sources))
    return await embed(service, prompts, batch, routing, dimensions)


async def encode(service: Service, request: EncodeRequest) -> Reply | list[Reply]:
    text, ids = request.text, request.input_ids
    sources, batch = await service.workers.run(lambda: text_or_input_ids(text, ids), len(ids or ()) // 16)
    embedded = await embed_sources(service, sources, batch, request, request.dimensions)

    def word() -> list[Reply]:
        vectors = enumerate(embedded.vectors)
        return [{"embedding": vector.tolist(), "meta_info": embedded.meta_info(index)} for index, vector in vectors]

    replies = await service.workers.run(word, wording_effort(embedded))
    return replies if batch else replies[0]


async def score_pairs(
    service: Service, pairs: Sequence[tuple[str, str]], routing: Routing
) -> list[tuple[float, dict[str, Any]]]:
    """How well each document answers its query, with its `meta_info`."""
    model = cross_encoder(service)
    check_limit("text", len(pairs), limits.MAX_SAMPLES, "pairs")
    check_limit("query", sum(len(query) for query, _ in pairs), limits.MAX_CALL_TOKENS, "characters over all pairs")
    if not all(query for query, _ in pairs):
        raise InvalidRequestError("`query` is empty.", "query")
    prompts = await service.workers.run(lambda: [embedding_prompt(text, query) for query, text in pairs], len(pairs))
    embedded = await embed(service, prompts, True, routing)

    def word() -> list[tuple[float, dict[str, Any]]]:
        return [(relevance(model, logit), embedded.meta_info(index)) for index, logit in enumerate(embedded.vectors)]

    return await service.workers.run(word, wording_effort(embedded))


def cross_encoder(service: Service) -> EmbeddingInfo:
    model = service.info.model.embedding
    if model is None or len(model.labels) != 1:
        raise InvalidRequestError("This model cannot rerank. That takes a cross-encoder with one label.")
    return model


def relevance(model: EmbeddingInfo, logit: Floats) -> float:
    value = float(logit[0])
    if not model.sigmoid:
        return value
    small = math.exp(-abs(value))
    return (1 if value >= 0 else small) / (1 + small)


def wording_effort(embedded: Embedded) -> int:
    return len(embedded.vectors) * (10 + len(embedded.vectors[0]) // 32)


def _unit(vector: Floats) -> Floats:
    # NumPy's own norm may sum in an order that depends on the array's address.
    return (vector / np.float64(math.hypot(*vector.tolist()) or 1)).astype(np.float32)
