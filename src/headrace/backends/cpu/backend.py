"""Compiles a forward pass into a native program, and runs batches through it."""

from dataclasses import dataclass
from typing import Final, cast

import numpy as np
from numpy.typing import NDArray

from headrace import _native as native
from headrace.backends.backend import Batch, Embedder, Forward, KvShape, PendingReadings, Program, Readings
from headrace.backends.cpu.graph import lower, narrow
from headrace.backends.cpu.kv import CpuKv
from headrace.backends.cpu.ops import CpuOps, Tape, Traced
from headrace.backends.ops import Context, EmbeddingOps
from headrace.core.info import Limits, Pooling
from headrace.core.sampling import TokenLogprob

Indices = NDArray[np.int32]

_NO_ADAPTERS: Final = np.zeros(0, np.int32)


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
        tape = Tape(kv.heads)
        logits = cast(Traced, forward(Context(tape)))
        head = logits.projection
        if head is None or logits.node is not tape.nodes[-1] or logits.node.extent is not native.Extent.readouts:
            raise ValueError("a forward pass must end with a plain linear operation over the readout rows")
        body, hidden = lower(*narrow(tape.nodes[:-1], head.source), _token_limit(limits))
        store = CpuKv(kv, limits)
        return _CpuProgram(native.Program(self._workspace(store, limits), body, hidden, head.weight, head.bias), store)

    def compile_embedder(self, forward: Forward, kv: KvShape, limits: Limits) -> Embedder:
        tape = Tape(kv.heads)
        result = cast(Traced, forward(Context(tape)))
        if tape.pooling is None:
            raise ValueError("a pass that embeds must pool")
        body, rows = lower(*narrow(tape.nodes, result.node), _token_limit(limits))
        return _CpuEmbedder(native.Embedder(self._workspace(CpuKv(kv, limits), limits), body, rows), tape.pooling)

    def _workspace(self, kv: CpuKv, limits: Limits) -> native.Workspace:
        return native.Workspace(self._device, kv.pool, _token_limit(limits))


def _token_limit(limits: Limits) -> int:
    return limits.chunked_prefill_size + limits.max_running_requests


def _arrays(batch: Batch) -> tuple[Indices, Indices, Indices, Indices, Indices, Indices]:
    (page_tables,) = batch.page_tables
    adapters = _NO_ADAPTERS if batch.adapters is None else batch.adapters
    return batch.tokens, batch.bounds, batch.starts, batch.rows, page_tables, adapters


@dataclass(frozen=True, slots=True)
class _Finished:
    readings: Readings

    def wait(self) -> Readings:
        return self.readings


@dataclass(frozen=True, slots=True)
class _CpuProgram:
    program: native.Program
    kv: CpuKv

    def launch(self, batch: Batch) -> PendingReadings:
        """The calling thread is one of the workers, so the step is done when this returns."""
        tokens, scores = self.program.run(*_arrays(batch), batch.readouts)
        logprobs = {
            readout: TokenLogprob(tokens[readout], logprob, tuple(top), tuple(asked))
            for readout, logprob, top, asked in scores
        }
        return _Finished(Readings(tokens, logprobs))


@dataclass(frozen=True, slots=True)
class _CpuEmbedder:
    embedder: native.Embedder
    pooling: Pooling

    def embed(self, batch: Batch) -> NDArray[np.float32]:
        assert batch.token_types is not None
        readouts = batch.bounds[:-1] if self.pooling == "first" else batch.bounds[1:] - 1
        rows = self.embedder.run(*_arrays(batch), batch.token_types, readouts)
        return np.frombuffer(rows, np.float32).reshape(len(readouts), -1)
