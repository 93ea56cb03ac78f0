"""Embeddings and cross-encoder scores, which HTTP, gRPC and the Python API share."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, Final

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from headrace.core.errors import Field, InvalidRequestError
from headrace.core.info import EmbeddingInfo
from headrace.service.outputs.generate_reply import meta_info, weight_versions
from headrace.service.outputs.generation import Generation
from headrace.service.pooling.fields import BatchFields
from headrace.service.pooling.split import run_in_parts
from headrace.service.protocol import limits
from headrace.service.protocol.call import AdapterSelector, Prompt
from headrace.service.protocol.generate_response import MetaInfo, WeightVersions
from headrace.service.protocol.limits import check_limit
from headrace.service.protocol.parsing import text_or_input_ids
from headrace.service.resources.workers import InputSize
from headrace.service.service import Service

Floats = NDArray[np.float32]

_NO_OUTPUT: Final = {"max_new_tokens": 0, "n": 1}


class EmbeddingOptions(BatchFields, kw_only=True):
    """How a request's inputs are read, and its outputs scaled."""

    add_special_tokens: bool = True
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None  # -1 keeps as many tokens as fit.
    use_activation: bool | None = None  # False skips normalisation, or a cross-encoder's sigmoid

    def to_prompt(self, source: str | list[int], query: str = "", token_types: Sequence[int] = ()) -> Prompt:
        if self.truncate_prompt_tokens == 0:
            raise InvalidRequestError((Field("truncate_prompt_tokens"), " must be -1, or at least 1."))
        return Prompt(
            source=source,
            sampling=_NO_OUTPUT,
            query=query,
            token_types=tuple(token_types),
            add_special_tokens=self.add_special_tokens,
            truncate_to=self.truncate_prompt_tokens,
        )

    def activates(self, by_default: bool) -> bool:
        return by_default if self.use_activation is None else self.use_activation


class EncodeRequest(EmbeddingOptions, kw_only=True):
    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    dimensions: int | None = None

    def _adapter(self) -> AdapterSelector:
        """As on `/generate`, `model` is ignored."""
        return AdapterSelector(lora_path=self.lora_path)


class EmbeddingResult(Struct):
    vectors: list[Floats] = []
    meta_infos: list[MetaInfo] = []  # the `meta_info` of each vector
    prompt_tokens: int = 0
    metadata: WeightVersions | None = None  # the weight versions of the first vector

    @property
    def size(self) -> InputSize:
        return InputSize(items=len(self.vectors), cheap_values=len(self.vectors) * len(self.vectors[0]))


def embedding_model(service: Service) -> EmbeddingInfo:
    if service.info.model.embedding is None:
        raise InvalidRequestError("This model generates text. To get embeddings from it, launch with --is-embedding.")
    return service.info.model.embedding


async def embed(
    service: Service,
    options: EmbeddingOptions,
    sizes: list[int],
    prompt_at: Callable[[int], Prompt],
    batch: bool,
    dimensions: int | None = None,
) -> EmbeddingResult:
    """Embeds a batch of inputs. For a classifier, each vector holds the logits of its labels.

    `sizes` has each input's length in characters or token ids, and `prompt_at(index)` builds that input's prompt.
    """
    model, embedded = embedding_model(service), EmbeddingResult()
    if dimensions is not None and model.labels:
        raise InvalidRequestError((Field("dimensions"), " does not apply to a classifier."))
    if dimensions is not None and not 1 <= dimensions <= model.width:
        raise InvalidRequestError((Field("dimensions"), f" must be from 1 to the model's {model.width}."))
    check_limit("text", len(sizes) * model.width, limits.MAX_CALL_DIMENSIONS, "dimensions over all inputs")
    normalize = not model.labels and options.activates(model.normalize)

    def gather(generation: Generation) -> None:
        embedded.metadata = embedded.metadata or weight_versions(generation.samples[0])
        for sample in generation.samples:
            vector = np.frombuffer(sample.embedding, np.float32)[:dimensions]
            embedded.vectors.append(_unit(vector) if normalize else vector)
            embedded.meta_infos.append(meta_info(generation, sample, {}))
            embedded.prompt_tokens += sample.prompt_tokens

    async for generation in run_in_parts(service, options, sizes, prompt_at, batch, embed=True):
        count = len(generation.samples)
        await service.workers.run(partial(gather, generation), InputSize(items=count, cheap_values=count * model.width))
    return embedded


async def embed_sources(
    service: Service, sources: Sequence[str | list[int]], batch: bool, options: EmbeddingOptions, dimensions: int | None
) -> EmbeddingResult:
    check_limit("text", len(sources), limits.MAX_SAMPLES, "inputs")
    sizes = list(map(len, sources))
    return await embed(service, options, sizes, lambda index: options.to_prompt(sources[index]), batch, dimensions)


async def encode(
    service: Service, request: EncodeRequest, format_vector: Callable[[Floats], object] = np.ndarray.tolist
) -> dict[str, Any] | list[dict[str, Any]]:
    text, ids = request.text, request.input_ids
    sources, batch = await service.workers.run(
        lambda: text_or_input_ids(text, ids), InputSize(cheap_values=len(ids or ()))
    )
    embedded = await embed_sources(service, sources, batch, request, request.dimensions)

    def format_results() -> list[dict[str, Any]]:
        results = zip(embedded.vectors, embedded.meta_infos, strict=True)
        return [{"embedding": format_vector(vector), "meta_info": meta} for vector, meta in results]

    replies = await service.workers.run(format_results, embedded.size)
    return replies if batch else replies[0]


def cross_encoder(service: Service) -> EmbeddingInfo:
    model = service.info.model.embedding
    if model is None or len(model.labels) != 1:
        raise InvalidRequestError(
            "This model cannot rerank. That takes a cross-encoder with one label or, except over gRPC, a decoder "
            'whose chat template asks for "yes" or "no" (see --chat-template).'
        )
    return model


def relevance(logit: float, sigmoid: bool) -> float:
    if not sigmoid:
        return logit
    # This form of the sigmoid cannot overflow.
    exp_of_minus_abs = math.exp(-abs(logit))
    return (1 if logit >= 0 else exp_of_minus_abs) / (1 + exp_of_minus_abs)


def _unit(vector: Floats) -> Floats:
    """Returns `vector` scaled to a length of 1."""
    # `math.hypot` gives the same result every time. NumPy's norm does not, because the order in which it sums can
    # depend on the array's address.
    return (vector / np.float64(math.hypot(*vector.tolist()) or 1)).astype(np.float32)
