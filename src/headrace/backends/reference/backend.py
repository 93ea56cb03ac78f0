"""Runs a forward pass by calling it, once for each batch."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from headrace.backends.backend import (
    Batch,
    CompiledEmbedder,
    CompiledEncoder,
    CompiledModel,
    Forward,
    KvShape,
    PendingSamplerOutput,
    ReadySamplerOutput,
    SamplerOutput,
)
from headrace.backends.ops import Context, EmbeddingOps
from headrace.backends.reference.attention import Step
from headrace.backends.reference.kv import Int8Kv, Kv
from headrace.backends.reference.ops import ReferenceOps, floats
from headrace.backends.reference.recurrent import StatePool
from headrace.backends.reference.sampling import sample
from headrace.backends.reference.sparse import SparseKv
from headrace.backends.token_major_kv import SparsePools
from headrace.core.cache_group import CacheKind
from headrace.core.info import Limits
from headrace.core.kv_store import KvStore


class _ReferenceModel:
    def __init__(self, passes: Sequence[Forward], kv: KvShape, limits: Limits) -> None:
        self._passes = passes
        self._shape = kv
        sparse_pools = SparsePools.of(kv, limits)
        self._sparse = SparseKv(kv, sparse_pools) if sparse_pools else None
        stores: dict[int, KvStore] = dict(self._sparse.stores) if self._sparse else {}
        self._states: StatePool | None = None
        if (recurrent := kv.find(CacheKind.RECURRENT)) is not None:
            self._states = StatePool(recurrent, kv.groups[recurrent], limits.pools[recurrent])
            stores[recurrent] = self._states.store
        self._pools = {
            index: (Int8Kv if kv.int8 else Kv)(group, spec.tokens)
            for index, (group, spec) in enumerate(zip(kv.groups, limits.pools, strict=True))
            if index not in stores
        }
        self.pools = [stores.get(index) or self._pools[index] for index in range(len(kv.groups))]

    # An overflow is an ordinary outcome here: it ends in a probability of zero, or in NO_TOKEN.
    @np.errstate(all="ignore")
    def launch(self, batch: Batch) -> PendingSamplerOutput:
        step = Step(batch, self._shape, self._pools, self._sparse, self._states)
        logits = floats(self._passes[0](Context(step)))
        positions = step.positions()
        sampler_output = SamplerOutput([], {}, self._sparse.take_group_outputs() if self._sparse else {})
        for index, (row, logits_request) in enumerate(zip(logits, batch.logits_requests, strict=True)):
            token, logprob = sample(row, logits_request, positions[logits_request.index] + 1)
            sampler_output.tokens.append(token)
            if logprob is not None:
                sampler_output.logprobs[index] = logprob
        return ReadySamplerOutput(sampler_output)

    @np.errstate(all="ignore")
    def run(self, stage: int, batch: Batch) -> NDArray[np.float32]:
        step = Step(batch, self._shape, self._pools, self._sparse, self._states)
        return floats(self._passes[stage](Context(step)))

    def embed(self, batch: Batch) -> NDArray[np.float32]:
        return self.run(0, batch)


class ReferenceBackend:
    ops: EmbeddingOps = ReferenceOps()
    description = "reference (NumPy)"

    def compile(self, forward: Forward, kv: KvShape, limits: Limits) -> CompiledModel:
        return _ReferenceModel([forward], kv, limits)

    def compile_embedder(self, forward: Forward, kv: KvShape, limits: Limits) -> CompiledEmbedder:
        return _ReferenceModel([forward], kv, limits)

    def compile_encoder(self, stages: Sequence[Forward], kv: KvShape, limits: Limits) -> CompiledEncoder:
        return _ReferenceModel(stages, kv, limits)
