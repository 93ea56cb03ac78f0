"""Compiles a forward pass into a native model, and runs batches through it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import NDArray

from headrace import _native as native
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
from headrace.backends.cpu.graph import FreeBuffers, lower, prune_rows
from headrace.backends.cpu.kv import KvStorage
from headrace.backends.cpu.ops import CpuOps
from headrace.backends.cpu.trace import Trace, TracedTensor
from headrace.backends.ops import Context, EmbeddingOps
from headrace.core.info import Limits, Pooling
from headrace.core.kv_store import KvStore
from headrace.core.sampling import TokenLogprob


class CpuBackend:
    """Runs native kernels on `threads` threads, including the caller's. `instruction_set` defaults to the best one.

    Compiling calls the forward pass once, and `CpuOps` records each operation as a node. `prune_rows` and `lower` turn
    the nodes into native operations over fixed buffers. A step is then a single call into C++.
    """

    def __init__(self, threads: int, instruction_set: str | None = None) -> None:
        self.threads = threads
        self.instruction_set = instruction_set or native.instruction_sets()[0]
        self._device = native.Device(self.instruction_set, threads)
        self.ops: EmbeddingOps = CpuOps(self._device, bfloat16_dots=self.instruction_set.endswith("bf16"))

    @property
    def description(self) -> str:
        return f"cpu ({self.instruction_set}, {self.threads} thread{'s' if self.threads > 1 else ''})"

    def compile(self, forward: Forward, kv: KvShape, limits: Limits) -> CompiledModel:
        logits = _trace(forward, kv)
        head, nodes = logits.projection, logits.trace.nodes
        if head is None or logits.node is not nodes[-1] or logits.node.row_kind is not native.RowKind.logits:
            raise ValueError("a forward pass must end with a plain linear operation over the logits rows")
        body, hidden = lower(*prune_rows(nodes[:-1], head.source), limits.step_tokens, defaultdict(list))
        storage = KvStorage(kv, limits)
        model = native.CompiledModel(self._workspace(storage, limits), body, hidden, head.weight, head.bias, head.cap)
        return _CpuModel(model, storage)

    def compile_embedder(self, forward: Forward, kv: KvShape, limits: Limits) -> CompiledEmbedder:
        result = _trace(forward, kv)
        if result.trace.pooling is None or result.node.row_kind is not native.RowKind.logits:
            raise ValueError("an embedding model's forward pass must pool")
        body, rows = lower(*prune_rows(result.trace.nodes, result.node), limits.step_tokens, defaultdict(list))
        embedder = native.CompiledEmbedder(self._workspace(KvStorage(kv, limits), limits), body, rows)
        return _CpuEmbedder(embedder, result.trace.pooling)

    def compile_encoder(self, stages: Sequence[Forward], kv: KvShape, limits: Limits) -> CompiledEncoder:
        workspace = self._workspace(KvStorage(kv, limits), limits)
        free: FreeBuffers = defaultdict(list)
        results = [_trace(stage, kv) for stage in stages]
        passes = [lower(result.trace.nodes, result.node, limits.step_tokens, free) for result in results]
        return _CpuEncoder([native.CompiledEmbedder(workspace, body, rows) for body, rows in passes])

    def _workspace(self, storage: KvStorage, limits: Limits) -> native.Workspace:
        return native.Workspace(self._device, storage.pools, limits.step_tokens, storage.sparse, storage.recurrent)


def _trace(forward: Forward, kv: KvShape) -> TracedTensor:
    return cast(TracedTensor, forward(Context(Trace(kv))))


@dataclass(frozen=True, slots=True)
class _CpuModel:
    model: native.CompiledModel
    storage: KvStorage

    @property
    def pools(self) -> Sequence[KvStore]:
        return self.storage.stores

    def launch(self, batch: Batch) -> PendingSamplerOutput:
        """Runs the step to its end before returning, because the calling thread is one of the compute threads."""
        tokens, entries = self.model.run(batch)
        logprobs = {
            index: TokenLogprob.packed(tokens[index], logprob, top, requested)
            for index, logprob, top, requested in entries
        }
        output = SamplerOutput(tokens, logprobs)
        if self.storage.sparse:
            output.group_outputs = self.storage.take_group_outputs()
        return ReadySamplerOutput(output)


@dataclass(frozen=True, slots=True)
class _CpuEmbedder:
    embedder: native.CompiledEmbedder
    pooling: Pooling

    def embed(self, batch: Batch) -> NDArray[np.float32]:
        pooled_indices = batch.query_start_loc[:-1] if self.pooling == "first" else batch.query_start_loc[1:] - 1
        rows = np.empty((len(pooled_indices), self.embedder.width), np.float32)
        self.embedder.run(batch, pooled_indices, rows)
        return rows


@dataclass(frozen=True, slots=True)
class _CpuEncoder:
    stages: list[native.CompiledEmbedder]

    def run(self, stage: int, batch: Batch) -> NDArray[np.float32]:
        rows = np.empty((len(batch.tokens), self.stages[stage].width), np.float32)
        self.stages[stage].run(batch, np.zeros(0, np.int32), rows)
        return rows
