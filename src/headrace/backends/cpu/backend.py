"""Compiles a forward pass into a native program, and runs batches through it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import NDArray

from headrace import _native as native
from headrace.backends.backend import (
    Batch,
    Embedder,
    Encoder,
    Forward,
    KvShape,
    PendingSamplerOutput,
    Program,
    ReadySamplerOutput,
    SamplerOutput,
)
from headrace.backends.cpu.graph import FreeBuffers, lower, narrow
from headrace.backends.cpu.kv import Storage, storage_for
from headrace.backends.cpu.ops import CpuOps
from headrace.backends.cpu.tape import Tape, Traced
from headrace.backends.ops import Context, EmbeddingOps
from headrace.core.info import Limits, Pooling
from headrace.core.kv_store import KvStore
from headrace.core.sampling import TokenLogprob


class CpuBackend:
    """Native kernels on `threads` threads, the caller's included. `instruction_set` defaults to the best one here."""

    def __init__(self, threads: int, instruction_set: str | None = None) -> None:
        self.threads = threads
        self.instruction_set = instruction_set or native.instruction_sets()[0]
        self._device = native.Device(self.instruction_set, threads)
        self.ops: EmbeddingOps = CpuOps(self._device, bfloat16_dots=self.instruction_set.endswith("bf16"))

    @property
    def description(self) -> str:
        return f"cpu ({self.instruction_set}, {self.threads} thread{'s' if self.threads > 1 else ''})"

    def compile(self, forward: Forward, kv: KvShape, limits: Limits) -> Program:
        logits = _record(forward, kv)
        head, nodes = logits.projection, logits.tape.nodes
        if head is None or logits.node is not nodes[-1] or logits.node.extent is not native.Extent.logits_requests:
            raise ValueError("a forward pass must end with a plain linear operation over the readout rows")
        body, hidden = lower(*narrow(nodes[:-1], head.source), limits.step_tokens, defaultdict(list))
        storage = storage_for(kv, limits)
        program = native.Program(self._workspace(storage, limits), body, hidden, head.weight, head.bias, head.cap)
        return _CpuProgram(program, storage.sparse, storage.kv, storage.window_kv, storage.device_kv)

    def compile_embedder(self, forward: Forward, kv: KvShape, limits: Limits) -> Embedder:
        result = _record(forward, kv)
        if result.tape.pooling is None or result.node.extent is not native.Extent.logits_requests:
            raise ValueError("a pass that embeds must pool")
        body, rows = lower(*narrow(result.tape.nodes, result.node), limits.step_tokens, defaultdict(list))
        embedder = native.Embedder(self._workspace(storage_for(kv, limits), limits), body, rows)
        return _CpuEmbedder(embedder, result.tape.pooling)

    def compile_encoder(self, stages: Sequence[Forward], kv: KvShape, limits: Limits) -> Encoder:
        space = self._workspace(storage_for(kv, limits), limits)
        free: FreeBuffers = defaultdict(list)
        results = [_record(stage, kv) for stage in stages]
        passes = [lower(result.tape.nodes, result.node, limits.step_tokens, free) for result in results]
        return _CpuEncoder([native.Embedder(space, body, rows) for body, rows in passes])

    def _workspace(self, storage: Storage, limits: Limits) -> native.Workspace:
        return native.Workspace(self._device, storage.pools, limits.step_tokens, storage.sparse)


def _record(forward: Forward, kv: KvShape) -> Traced:
    return cast(Traced, forward(Context(Tape(kv))))


@dataclass(frozen=True, slots=True)
class _CpuProgram:
    program: native.Program
    sparse: native.SparseKv | None
    kv: KvStore
    window_kv: KvStore | None
    device_kv: KvStore | None

    def launch(self, batch: Batch) -> PendingSamplerOutput:
        """The calling thread is one of the workers, so the step is done when this returns."""
        tokens, scores = self.program.run(batch)
        logprobs = {
            logits_request: TokenLogprob.packed(tokens[logits_request], logprob, top, asked)
            for logits_request, logprob, top, asked in scores
        }
        return ReadySamplerOutput(SamplerOutput(tokens, logprobs, self.sparse.take_misses() if self.sparse else 0))


@dataclass(frozen=True, slots=True)
class _CpuEmbedder:
    embedder: native.Embedder
    pooling: Pooling

    def embed(self, batch: Batch) -> NDArray[np.float32]:
        logits_requests = batch.bounds[:-1] if self.pooling == "first" else batch.bounds[1:] - 1
        rows = np.empty((len(logits_requests), self.embedder.width), np.float32)
        self.embedder.run(batch, logits_requests, rows)
        return rows


@dataclass(frozen=True, slots=True)
class _CpuEncoder:
    stages: list[native.Embedder]

    def run(self, stage: int, batch: Batch) -> NDArray[np.float32]:
        rows = np.empty((len(batch.tokens), self.stages[stage].width), np.float32)
        self.stages[stage].run(batch, np.zeros(0, np.int32), rows)
        return rows
