"""Dummy batches that together launch every specialization of every kernel, and reach a step's peak memory."""

from collections.abc import Iterator
from typing import Final

import numpy as np

from headrace.backends.backend import Batch, LogitsRequest
from headrace.backends.cuda.compiled_model import LOGITS_BLOCK
from headrace.backends.recurrent import NO_STATE, RecurrentInputs
from headrace.core.cache_group import CacheKind
from headrace.core.info import Limits
from headrace.core.sampling import LogprobOptions, Sampler
from headrace.core.step import LogitEdits, pages_for

_LONG_ENOUGH_TO_SPLIT: Final = 4096


def warmup_batches(limits: Limits) -> Iterator[Batch]:
    """Yields the largest batch, then one for each smaller power of two.

    Every batch writes its KV to page 0, and none changes the page tables on the device or a state slot.
    """
    max_tokens = min(limits.step_tokens, limits.max_running_requests * limits.max_request_tokens)
    yield _batch(limits, max_tokens)
    for power in reversed(range((max_tokens - 1).bit_length())):
        yield _batch(limits, 1 << power)


def _batch(limits: Limits, count: int) -> Batch:
    longest = limits.max_request_tokens
    bounds = np.array([*range(0, count, longest), count], np.int32)
    starts = np.minimum(longest - np.diff(bounds), _LONG_ENOUGH_TO_SPLIT).astype(np.int32)
    page_tables = np.zeros((len(limits.pools), len(starts), pages_for(longest)), np.int32)
    everything = Sampler(temperature=1, top_k=1, top_p=0.5), LogprobOptions(1, (0,)), LogitEdits([0], allowed=b"\1")
    logits_requests = [LogitsRequest(0, *everything)]
    logits_requests += [
        LogitsRequest(index, Sampler(), None, LogitEdits([0])) for index in range(1, min(count, LOGITS_BLOCK))
    ]
    if count > LOGITS_BLOCK:
        logits_requests += [LogitsRequest(index, 0) for index in range(LOGITS_BLOCK, count)]
    batch_slots = np.arange(len(starts), dtype=np.int32)
    adapters = np.zeros_like(batch_slots) if limits.max_adapters else None  # the kernels are launched, and find no work
    batch = Batch(
        np.zeros(count, np.int32), bounds, starts, batch_slots, page_tables, logits_requests, adapters=adapters
    )
    for group, pool in enumerate(limits.pools):
        if pool.kind is CacheKind.RECURRENT:
            batch.group_inputs[group] = RecurrentInputs.of([NO_STATE] * len(starts), [NO_STATE] * len(starts))
    return batch
