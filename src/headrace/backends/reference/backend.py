"""Runs a forward pass by calling it, once for each batch."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.backends.backend import Batch, Embedder, Forward, KvShape, PendingReadings, Program, Readings
from headrace.backends.ops import Context, EmbeddingOps
from headrace.backends.reference.kv import Int8Kv, Kv
from headrace.backends.reference.ops import ReferenceOps, Step, floats
from headrace.backends.reference.sampling import read
from headrace.core.info import Limits


class _Finished(Struct):
    readings: Readings

    def wait(self) -> Readings:
        return self.readings


class _ReferenceProgram:
    def __init__(self, forward: Forward, kv: KvShape, limits: Limits) -> None:
        self._forward = forward
        self.kv = (Int8Kv if kv.int8 else Kv)(kv, limits.max_total_tokens)

    # An overflow is an ordinary outcome here: it ends in a probability of zero, or in NO_TOKEN.
    @np.errstate(all="ignore")
    def launch(self, batch: Batch) -> PendingReadings:
        step = Step(batch, self.kv)
        logits = floats(self._forward(Context(step)))
        positions = [position for position, _ in step.tokens()]
        readings = Readings([], {})
        for index, (row, readout) in enumerate(zip(logits, batch.readouts, strict=True)):
            token, logprob = read(row, readout, positions[readout.index] + 1)
            readings.tokens.append(token)
            if logprob is not None:
                readings.logprobs[index] = logprob
        return _Finished(readings)

    @np.errstate(all="ignore")
    def embed(self, batch: Batch) -> NDArray[np.float32]:
        return floats(self._forward(Context(Step(batch, self.kv))))


class ReferenceBackend:
    ops: EmbeddingOps = ReferenceOps()
    description = "reference (NumPy)"

    def compile(self, forward: Forward, kv: KvShape, limits: Limits) -> Program:
        return _ReferenceProgram(forward, kv, limits)

    def compile_embedder(self, forward: Forward, kv: KvShape, limits: Limits) -> Embedder:
        return _ReferenceProgram(forward, kv, limits)
