"""Made-up batches that between them launch every kernel in every form, and reach a step's peak of memory."""

from collections.abc import Iterator
from typing import Final

import numpy as np

from headrace.backends.backend import Batch, LogitsRequest
from headrace.backends.cuda.program import READOUT_BLOCK
from headrace.core.info import Limits
from headrace.core.sampling import LogprobOptions, Sampler
from headrace.core.step import LogitEdits, pages_for

_LONG_ENOUGH_TO_SPLIT: Final = 4096


def rehearsals(limits: Limits) -> Iterator[Batch]:
    """The largest step, then each power of two below it. All write to page 0, and list no page as new."""
    most = min(limits.step_tokens, limits.max_running_requests * limits.max_request_tokens)
    yield _batch(limits, most)
    for power in reversed(range((most - 1).bit_length())):
        yield _batch(limits, 1 << power)


def _batch(limits: Limits, count: int) -> Batch:
    longest = limits.max_request_tokens
    bounds = np.array([*range(0, count, longest), count], np.int32)
    starts = np.minimum(longest - np.diff(bounds), _LONG_ENOUGH_TO_SPLIT).astype(np.int32)
    page_tables = np.zeros((2, len(starts), pages_for(longest)), np.int32)
    everything = Sampler(temperature=1, top_k=1, top_p=0.5), LogprobOptions(1, (0,)), LogitEdits([0], allowed=b"\1")
    logits_requests = [LogitsRequest(0, *everything)]
    logits_requests += [
        LogitsRequest(index, Sampler(), None, LogitEdits([0])) for index in range(1, min(count, READOUT_BLOCK))
    ]
    if count > READOUT_BLOCK:
        logits_requests += [LogitsRequest(index, 0) for index in range(READOUT_BLOCK, count)]
    rows = np.arange(len(starts), dtype=np.int32)
    adapters = np.zeros_like(rows) if limits.max_adapters else None  # the kernels are launched, and find no work
    return Batch(np.zeros(count, np.int32), bounds, starts, rows, page_tables, logits_requests, adapters=adapters)
