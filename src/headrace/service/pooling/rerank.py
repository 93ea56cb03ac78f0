"""Scores (query, document) pairs, with a cross-encoder or with a decoder that answers "yes" or "no"."""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from headrace.core.errors import Field, InvalidRequestError
from headrace.service.inputs.rerank_inputs import RerankInputs
from headrace.service.outputs.generate_reply import meta_info
from headrace.service.outputs.generation import Generation
from headrace.service.outputs.sample import Delta
from headrace.service.pooling.embeddings import EmbeddingOptions, cross_encoder, embed, relevance
from headrace.service.pooling.scores import RAW_LOGITS_PARAMS
from headrace.service.pooling.split import run_in_parts
from headrace.service.protocol import limits
from headrace.service.protocol.call import LogprobRequest, Prompt
from headrace.service.protocol.generate_response import MetaInfo
from headrace.service.protocol.limits import check_limit
from headrace.service.service import Service

Pairs = Sequence[tuple[str, str]]
Scores = list[tuple[float, MetaInfo]]


class RerankOptions(EmbeddingOptions, kw_only=True):
    instruct: str | None = None  # what a decoder should judge, in place of its template's default instruction

    def pair_prompt(self, query: str, document: str) -> Prompt:
        return replace(self.to_prompt(document, query), instruct=self.instruct or "")


async def score_pairs(service: Service, pairs: Pairs, options: RerankOptions) -> Scores:
    """Returns the relevance score and the `meta_info` of each (query, document) pair."""
    decoder, instruct = service.rerank_inputs, options.instruct or ""
    if decoder is None:
        cross_encoder(service)
    if instruct and not (decoder and decoder.takes_instruction):
        raise InvalidRequestError((Field("instruct"), " is given, but this model takes no instruction."))
    check_limit("text", len(pairs), limits.MAX_SAMPLES, "pairs")
    repeated = sum(len(query) + len(instruct) for query, _ in pairs)
    check_limit("query", repeated, limits.MAX_CALL_TOKENS, "characters over all pairs")
    if not all(query for query, _ in pairs):
        raise InvalidRequestError((Field("query"), " is empty."))
    sizes = [len(instruct) + len(query) + len(document) for query, document in pairs]
    if decoder and not service.info.model.embedding:
        return await _score_with_decoder(service, decoder, pairs, sizes, options)
    return await _score_with_cross_encoder(service, pairs, sizes, options)


async def _score_with_cross_encoder(service: Service, pairs: Pairs, sizes: list[int], options: RerankOptions) -> Scores:
    embedded = await embed(service, options, sizes, lambda index: options.pair_prompt(*pairs[index]), batch=True)
    sigmoid = options.activates(cross_encoder(service).sigmoid)

    def format_results() -> Scores:
        results = zip(embedded.vectors, embedded.meta_infos, strict=True)
        return [(relevance(float(logits[0]), sigmoid), meta) for logits, meta in results]

    return await service.workers.run(format_results, embedded.size)


async def _score_with_decoder(
    service: Service, decoder: RerankInputs, pairs: Pairs, sizes: list[int], options: RerankOptions
) -> Scores:
    """A score is p(yes) / (p(yes) + p(no)), which is the sigmoid of the difference between the two logprobs."""
    logprobs, sigmoid = LogprobRequest(enabled=True, token_ids=decoder.answer_ids), options.activates(True)

    def prompt_at(index: int) -> Prompt:
        return replace(options.pair_prompt(*pairs[index]), sampling=RAW_LOGITS_PARAMS, logprobs=logprobs)

    def to_scores(generation: Generation, deltas: list[Delta]) -> Scores:
        answers = (delta.logprobs[0].asked for delta in deltas)
        return [
            (relevance(yes - no, sigmoid), meta_info(generation, sample, {}))
            for (yes, no), sample in zip(answers, generation.samples, strict=True)
        ]

    scores: Scores = []
    async for generation in run_in_parts(service, options, sizes, prompt_at, batch=True, embed=False):
        scores += await generation.format_deltas(await generation.result(), partial(to_scores, generation))
    return scores
