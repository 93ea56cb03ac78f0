"""Queues the kernels that turn a block of logits into tokens, and reads their results once the step has ended."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.backends.backend import NO_TOKEN, LogitsRequest, SamplerOutput
from headrace.backends.cuda.histories import Histories
from headrace.backends.cuda.kernels import logit_edits, token_choice, top_k_top_p
from headrace.backends.cuda.kernels.scores import (
    LAST_RANK,
    LISTED,
    ROW,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    UNIFORM,
    summarise,
)
from headrace.backends.cuda.staging import Staging
from headrace.backends.cuda.tiling import Integers
from headrace.backends.ops import HostArray
from headrace.core.sampling import LogprobOptions, Sampler, TokenLogprob

_LOWEST: Final = float(np.finfo(np.float32).min)


@dataclass(frozen=True, slots=True)
class Sampled:
    """A block's results, in arrays that the device fills."""

    logits_requests: Sequence[LogitsRequest]
    choices: HostArray
    likeliest: HostArray | None
    asked: HostArray | None  # the logits of every readout's `token_ids`, end to end
    vocabulary: int

    def add_to(self, sampler_output: SamplerOutput) -> None:
        first, asked_so_far = len(sampler_output.tokens), 0
        sampler_output.tokens += self.choices[:, 0].astype(np.int32).tolist()
        for index, logits_request in enumerate(self.logits_requests):
            if (options := logits_request.logprobs) is not None:
                if sampler_output.tokens[first + index] != NO_TOKEN:
                    sampler_output.logprobs[first + index] = self._report(index, options, asked_so_far)
                asked_so_far += len(options.token_ids)

    def _report(self, index: int, options: LogprobOptions, first_asked: int) -> TokenLogprob:
        token, logit, peak, mass = self.choices[index].tolist()
        choose = self.logits_requests[index].choose
        temperature = (choose.temperature if isinstance(choose, Sampler) else 0) or 1
        log_mass = math.log(mass)

        def logprob(logit: float) -> float:
            return max((logit - peak) / temperature - log_mass, _LOWEST)

        top, asked = [], []
        if self.likeliest is not None:
            top = self.likeliest[index, : min(options.top, self.vocabulary)].tolist()
            top.sort(key=lambda entry: (-entry[1], entry[0]))
        if self.asked is not None:
            asked = self.asked[first_asked : first_asked + len(options.token_ids)].tolist()
        possible = ((int(other), logprob(score)) for other, score in top if score > -math.inf)
        return TokenLogprob.packed(int(token), logprob(logit), possible, map(logprob, asked))


def sample(
    logits: torch.Tensor,
    logits_requests: Sequence[LogitsRequest],
    tokens: Integers,
    ends_segment: NDArray[np.bool_],
    drawn: torch.Tensor,
    known: Histories,
    staging: Staging,
) -> Sampled:
    """`tokens` holds each readout's row of the step's table of tokens. `logits` is edited in place."""
    vocabulary = logits.shape[1]
    _edit(logits, logits_requests, tokens[:, 3].tolist(), drawn, known, staging)
    _mask(logits, logits_requests, staging)
    settings = _settings(logits_requests, tokens, vocabulary)
    # A segment with a draft has several draws. Only the last is pending in the next step.
    settings[:, ROW.value] = np.where(ends_segment, tokens[:, 3], -1)
    most = settings.max(axis=0)
    scores = summarise(logits, staging.upload(settings))

    def cutoffs(*columns: int) -> torch.Tensor:
        ranks = logits.new_full((len(logits_requests),), LAST_RANK, dtype=torch.int64)
        for column in columns:
            if most[column]:
                top_k_top_p.tighten(scores, ranks, column)
        return ranks

    choices = token_choice.choose(
        scores, cutoffs(TOP_K.value, TOP_P.value), drawn, all_greedy=not most[TEMPERATURE.value]
    )
    likeliest = asked = None
    if width := int(most[LISTED.value]):
        likeliest = staging.download(token_choice.list_within(scores, cutoffs(LISTED.value), width))
    if places := _asked_places(logits_requests, vocabulary):
        asked = staging.download(logits.view(-1).index_select(0, staging.upload(np.array(places, np.int64))))
    return Sampled(logits_requests, staging.download(choices), likeliest, asked, vocabulary)


def _settings(logits_requests: Sequence[LogitsRequest], tokens: Integers, vocabulary: int) -> NDArray[np.float64]:
    values: list[float] = []
    seeds: list[int] = []
    for logits_request in logits_requests:
        how, listed = (
            logits_request.choose,
            min(logits_request.logprobs.top, vocabulary) if logits_request.logprobs else 0,
        )
        if isinstance(how, Sampler) and how.temperature:
            top_k, top_p = how.top_k if how.top_k < vocabulary else 0, how.top_p if how.top_p < 1 else 0
            values += (how.temperature, top_k, top_p, how.min_p, 0, -1, 0, listed)
            seeds += (how.seed, how.choice)
        else:
            values += (0, 0, 0, 0, 0, -1 if isinstance(how, Sampler) else how, 0, listed)
    settings = np.array(values, np.float64).reshape(len(logits_requests), -1)
    if seeds:
        drawing = settings[:, TEMPERATURE.value] > 0
        seed, nth = np.array(seeds, np.uint64).reshape(-1, 2).T
        position = tokens[drawing, 1].astype(np.uint64) + 1
        settings[drawing, UNIFORM.value] = (_mix(_mix(_mix(seed) ^ nth) ^ position) >> 11) * 2.0**-53
    return settings


def _mix(z: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """One step of splitmix64."""
    z = z + np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return z ^ z >> np.uint64(31)


def _edit(
    logits: torch.Tensor,
    logits_requests: Sequence[LogitsRequest],
    rows: list[int],
    drawn: torch.Tensor,
    known: Histories,
    staging: Staging,
) -> None:
    # Neither starts empty, so that each has an address on the device.
    histories = array("i", [0])
    biases: list[tuple[int, float]] = [(0, 0.0)]
    table = []
    for index, logits_request in enumerate(logits_requests):
        how, changes = logits_request.choose, logits_request.edits
        if not isinstance(how, Sampler) or not (how.logit_bias or (changes and (changes.history or changes.banned))):
            continue
        history_start, bias_start, added = len(histories), len(biases), dict(how.logit_bias)
        if changes:
            histories += known.packed(rows[index], changes.history)
            added |= dict.fromkeys(changes.banned, -math.inf)
        biases += added.items()
        penalties = how.repetition_penalty, how.frequency_penalty, how.presence_penalty
        table.append((index, rows[index], history_start, len(histories), bias_start, len(biases), *penalties))
    if table:
        arrays = np.array(table, np.float64), np.frombuffer(histories, np.int32), np.array(biases, np.float32)
        logit_edits.edit(logits, staging.upload(arrays[0]), staging.upload(arrays[1]), staging.upload(arrays[2]), drawn)


def _mask(logits: torch.Tensor, logits_requests: Sequence[LogitsRequest], staging: Staging) -> None:
    size = -(-logits.shape[1] // 8)
    masks = {
        index: logits_request.edits.allowed[:size].ljust(size, b"\0")
        for index, logits_request in enumerate(logits_requests)
        if logits_request.edits
        and logits_request.edits.allowed is not None
        and isinstance(logits_request.choose, Sampler)
    }
    if masks:
        bits = np.frombuffer(bytearray().join(masks.values()), np.uint8)
        logit_edits.mask(logits, staging.upload(np.array(list(masks), np.int32)), staging.upload(bits))


def _asked_places(logits_requests: Sequence[LogitsRequest], vocabulary: int) -> list[int]:
    return [
        index * vocabulary + token
        for index, logits_request in enumerate(logits_requests)
        if logits_request.logprobs
        for token in logits_request.logprobs.token_ids
    ]
