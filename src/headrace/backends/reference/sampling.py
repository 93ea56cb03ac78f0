"""Turns one row of logits into a token and its logprobs, in the order that `Sampler` specifies."""

from collections import Counter
from typing import Final

import numpy as np
from numpy.typing import NDArray

from headrace.backends.backend import NO_TOKEN, LogitsRequest
from headrace.core.sampling import LogprobOptions, Sampler, TokenLogprob
from headrace.core.step import LogitEdits

Scores = NDArray[np.float64]

_LOWEST: Final = float(np.finfo(np.float32).min)
_UINT64_MASK: Final = 2**64 - 1


def sample(
    logits: NDArray[np.float32], logits_request: LogitsRequest, position: int
) -> tuple[int, TokenLogprob | None]:
    """Samples the token at `position`, or takes the known one, and returns it with any requested logprobs."""
    sampler = logits_request.sampler_or_token
    if np.isnan(logits).any() or np.isposinf(logits).any():
        return NO_TOKEN, None
    scores = logits.astype(np.float64)
    if isinstance(sampler, Sampler):
        _process_logits(scores, sampler, logits_request.edits or LogitEdits([]))
    if not np.isfinite(scores.max()):
        return NO_TOKEN, None
    scores -= scores.max()
    if not isinstance(sampler, Sampler):
        token = sampler
    elif sampler.temperature == 0:
        token = int(scores.argmax())
    else:
        scores /= sampler.temperature
        token = _sample_token(scores, sampler, position)
    return token, None if logits_request.logprobs is None else _logprobs(scores, token, logits_request.logprobs)


def uniform(seed: int, sample_index: int, position: int) -> float:
    """Returns the random number in [0, 1) that selects a token. Every backend computes the same one."""
    return (_splitmix64(_splitmix64(_splitmix64(seed) ^ sample_index) ^ position) >> 11) * 2.0**-53


def _splitmix64(z: int) -> int:
    """One step of splitmix64."""
    z = (z + 0x9E3779B97F4A7C15) & _UINT64_MASK
    z = ((z ^ z >> 30) * 0xBF58476D1CE4E5B9) & _UINT64_MASK
    z = ((z ^ z >> 27) * 0x94D049BB133111EB) & _UINT64_MASK
    return z ^ z >> 31


def _process_logits(scores: Scores, sampler: Sampler, edits: LogitEdits) -> None:
    for token, count in Counter(edits.history).items():
        scores[token] *= 1 / sampler.repetition_penalty if scores[token] > 0 else sampler.repetition_penalty
        scores[token] -= sampler.frequency_penalty * count + sampler.presence_penalty
    for token, bias in sampler.logit_bias:
        scores[token] += bias
    scores[list(edits.banned)] = -np.inf
    if edits.allowed is not None:
        mask = np.frombuffer(edits.allowed.ljust(len(scores), b"\0"), np.uint8)
        scores[np.unpackbits(mask, count=len(scores), bitorder="little") == 0] = -np.inf


def _ranked(scores: Scores) -> NDArray[np.intp]:
    return np.argsort(-scores, kind="stable")


def _sample_token(scores: Scores, sampler: Sampler, position: int) -> int:
    weights = np.exp(scores)  # the likeliest token weighs 1
    kept = _ranked(scores)[: sampler.top_k or None]
    if sampler.top_p < 1:
        mass = weights[kept].cumsum()
        kept = kept[: np.searchsorted(mass, sampler.top_p * mass[-1]) + 1]
    kept = np.sort(kept[weights[kept] >= sampler.min_p])
    mass = weights[kept].cumsum()
    return int(kept[np.argmax(mass > uniform(sampler.seed, sampler.sample_index, position) * mass[-1])])


def _logprobs(scores: Scores, token: int, options: LogprobOptions) -> TokenLogprob:
    logprobs = np.maximum(scores - np.log(np.exp(scores).sum()), _LOWEST).astype(np.float32)
    likeliest = _ranked(scores)[: options.top] if options.top else ()
    return TokenLogprob.packed(
        token,
        float(logprobs[token]),
        ((int(other), float(logprobs[other])) for other in likeliest if scores[other] > -np.inf),
        (float(logprobs[other]) for other in options.token_ids),
    )
