"""Launches the sampling kernels on some rows of logits, and reads their results once the step has ended."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.backends.backend import NO_TOKEN, LogitsRequest, SamplerOutput
from headrace.backends.cuda.attention_planner import Integers
from headrace.backends.cuda.kernels import logit_edits, rowwise, sample_tokens, top_k_top_p
from headrace.backends.cuda.kernels.sampling_common import (
    BATCH_SLOT,
    LAST_RANK,
    TEMPERATURE,
    TOP_K,
    TOP_LOGPROBS,
    TOP_P,
    UNIFORM,
    summarize,
)
from headrace.backends.cuda.penalty_history import PenaltyHistories
from headrace.backends.cuda.staging import StagingBuffer
from headrace.backends.ops import HostArray
from headrace.core.sampling import LogprobOptions, Sampler, TokenLogprob
from headrace.utils.integers import ceil_div

_LOWEST: Final = float(np.finfo(np.float32).min)


@dataclass(frozen=True, slots=True)
class SampledBlock:
    """The sampling results of some rows of logits, in pinned arrays that are valid once the step has ended."""

    logits_requests: Sequence[LogitsRequest]
    results: HostArray
    top_logits: HostArray | None
    requested: HostArray | None  # the logits of every request's `token_ids`, concatenated
    vocabulary: int

    def add_to(self, sampler_output: SamplerOutput) -> None:
        first, num_requested = len(sampler_output.tokens), 0
        sampler_output.tokens += self.results[:, 0].astype(np.int32).tolist()
        for index, logits_request in enumerate(self.logits_requests):
            if (options := logits_request.logprobs) is not None:
                if sampler_output.tokens[first + index] != NO_TOKEN:
                    sampler_output.logprobs[first + index] = self._token_logprob(index, options, num_requested)
                num_requested += len(options.token_ids)

    def _token_logprob(self, index: int, options: LogprobOptions, first_requested: int) -> TokenLogprob:
        token, logit, max_logit, denominator = self.results[index].tolist()
        sampler = self.logits_requests[index].sampler_or_token
        temperature = (sampler.temperature if isinstance(sampler, Sampler) else 0) or 1
        log_denominator = math.log(denominator)

        def logprob(logit: float) -> float:
            return max((logit - max_logit) / temperature - log_denominator, _LOWEST)

        top, requested = [], []
        if self.top_logits is not None:
            top = self.top_logits[index, : min(options.top, self.vocabulary)].tolist()
            top.sort(key=lambda entry: (-entry[1], entry[0]))
        if self.requested is not None:
            requested = self.requested[first_requested : first_requested + len(options.token_ids)].tolist()
        possible = ((int(other), logprob(logit)) for other, logit in top if logit > -math.inf)
        return TokenLogprob.packed(int(token), logprob(logit), possible, map(logprob, requested))


def sample(
    logits: torch.Tensor,
    logits_requests: Sequence[LogitsRequest],
    tokens: Integers,
    ends_sequence: NDArray[np.bool_],
    last_tokens: torch.Tensor,
    history_cache: PenaltyHistories,
    staging: StagingBuffer,
) -> SampledBlock:
    """Queues sampling for `logits`, `[logits requests, vocabulary]`, which it edits in place.

    `tokens` holds each logits request's row of the step's token table.
    """
    vocabulary = logits.shape[1]
    batch_slots = tokens[:, rowwise.BATCH_SLOT.value]
    _edit(logits, logits_requests, batch_slots.tolist(), last_tokens, history_cache, staging)
    _mask(logits, logits_requests, staging)
    settings = _sampling_settings(logits_requests, tokens, vocabulary)
    # The kernel stores a sampled token in `last_tokens[batch slot]`, where the next step finds it in place of
    # `PENDING_TOKEN`. A sequence with draft tokens samples at several positions, and only its last position may store
    # there. The others get the batch slot -1.
    settings[:, BATCH_SLOT.value] = np.where(ends_sequence, batch_slots, -1)
    column_max = settings.max(axis=0)
    inputs = summarize(logits, staging.upload(settings))

    def cutoffs(*columns: int) -> torch.Tensor:
        ranks = logits.new_full((len(logits_requests),), LAST_RANK, dtype=torch.int64)
        for column in columns:
            if column_max[column]:
                top_k_top_p.apply_filter(inputs, ranks, column)
        return ranks

    results = sample_tokens.sample(
        inputs, cutoffs(TOP_K.value, TOP_P.value), last_tokens, all_greedy=not column_max[TEMPERATURE.value]
    )
    top_logits = requested = None
    if width := int(column_max[TOP_LOGPROBS.value]):
        top_logits = staging.download(sample_tokens.top_logits(inputs, cutoffs(TOP_LOGPROBS.value), width))
    if indexes := _requested_logit_indexes(logits_requests, vocabulary):
        requested = staging.download(logits.view(-1).index_select(0, staging.upload(np.array(indexes, np.int64))))
    return SampledBlock(logits_requests, staging.download(results), top_logits, requested, vocabulary)


def _sampling_settings(
    logits_requests: Sequence[LogitsRequest], tokens: Integers, vocabulary: int
) -> NDArray[np.float64]:
    """Returns the sampling kernels' settings, a row for each logits request, with its seeded uniform number."""
    values: list[float] = []
    seeds: list[int] = []
    for logits_request in logits_requests:
        sampler = logits_request.sampler_or_token
        num_top = min(logits_request.logprobs.top, vocabulary) if logits_request.logprobs else 0
        # A row has the columns that `kernels.sampling_common` lists. `UNIFORM` and `BATCH_SLOT` are filled in later.
        if isinstance(sampler, Sampler) and sampler.temperature:
            top_k = sampler.top_k if sampler.top_k < vocabulary else 0
            top_p = sampler.top_p if sampler.top_p < 1 else 0
            values += (sampler.temperature, top_k, top_p, sampler.min_p, 0, -1, 0, num_top)
            seeds += (sampler.seed, sampler.sample_index)
        else:
            values += (0, 0, 0, 0, 0, -1 if isinstance(sampler, Sampler) else sampler, 0, num_top)
    settings = np.array(values, np.float64).reshape(len(logits_requests), -1)
    if seeds:
        is_random = settings[:, TEMPERATURE.value] > 0
        seed, sample_index = np.array(seeds, np.uint64).reshape(-1, 2).T
        position = tokens[is_random, rowwise.POSITION.value].astype(np.uint64) + 1
        settings[is_random, UNIFORM.value] = (
            _splitmix64(_splitmix64(_splitmix64(seed) ^ sample_index) ^ position) >> 11
        ) * 2.0**-53
    return settings


def _splitmix64(z: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """One step of splitmix64."""
    z = z + np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return z ^ z >> np.uint64(31)


def _edit(
    logits: torch.Tensor,
    logits_requests: Sequence[LogitsRequest],
    batch_slots: list[int],
    last_tokens: torch.Tensor,
    history_cache: PenaltyHistories,
    staging: StagingBuffer,
) -> None:
    """Applies penalties, logit biases and banned tokens."""
    # `histories` and `biases` start with a dummy entry, because an empty tensor has no device address.
    histories = array("i", [0])
    biases: list[tuple[int, float]] = [(0, 0.0)]
    table = []
    for index, logits_request in enumerate(logits_requests):
        sampler, edits = logits_request.sampler_or_token, logits_request.edits
        if not isinstance(sampler, Sampler) or not (sampler.logit_bias or (edits and (edits.history or edits.banned))):
            continue
        history_start, bias_start, added = len(histories), len(biases), dict(sampler.logit_bias)
        if edits:
            histories += history_cache.as_array(batch_slots[index], edits.history)
            added |= dict.fromkeys(edits.banned, -math.inf)
        biases += added.items()
        penalties = sampler.repetition_penalty, sampler.frequency_penalty, sampler.presence_penalty
        table.append((index, batch_slots[index], history_start, len(histories), bias_start, len(biases), *penalties))
    if table:
        arrays = np.array(table, np.float64), np.frombuffer(histories, np.int32), np.array(biases, np.float32)
        logit_edits.edit(
            logits, staging.upload(arrays[0]), staging.upload(arrays[1]), staging.upload(arrays[2]), last_tokens
        )


def _mask(logits: torch.Tensor, logits_requests: Sequence[LogitsRequest], staging: StagingBuffer) -> None:
    """Applies the grammars' token bitmasks."""
    size = ceil_div(logits.shape[1], 8)
    masks = {
        index: logits_request.edits.allowed[:size].ljust(size, b"\0")
        for index, logits_request in enumerate(logits_requests)
        if logits_request.edits
        and logits_request.edits.allowed is not None
        and isinstance(logits_request.sampler_or_token, Sampler)
    }
    if masks:
        bits = np.frombuffer(bytearray().join(masks.values()), np.uint8)
        logit_edits.mask(logits, staging.upload(np.array(list(masks), np.int32)), staging.upload(bits))


def _requested_logit_indexes(logits_requests: Sequence[LogitsRequest], vocabulary: int) -> list[int]:
    return [
        index * vocabulary + token
        for index, logits_request in enumerate(logits_requests)
        if logits_request.logprobs
        for token in logits_request.logprobs.token_ids
    ]
