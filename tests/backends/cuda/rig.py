"""The CUDA backend on a GPU if there is one, or else on the stand-in, for use with the CPU backend's test helpers."""

from unittest.mock import patch

import ml_dtypes
import numpy as np
import torch
from msgspec import structs

from headrace.backends.cuda import CudaBackend, open_gpu
from headrace.backends.cuda.warmup import warmup_batches
from headrace.backends.quantized import Quantized
from tests.backends.cuda.counting import CountingDevice
from tests.backends.cuda.standin import StandIn

ON_GPU = torch.cuda.is_available()
# The interpreter does not compute in bfloat16 as a GPU does.
DTYPES = [np.float16, np.float32, *([ml_dtypes.bfloat16] if ON_GPU else [])]


def device():
    return CountingDevice(open_gpu(0) if ON_GPU else StandIn())


def one_warmup_batch(limits):
    """Yields only the smallest warm-up batch. In the interpreter a warm-up is slow and compiles nothing."""
    *_, smallest = warmup_batches(limits)
    yield structs.replace(smallest, logits_requests=[])


class ColdBackend(CudaBackend):
    """Skips the warm-up, and fills the pool with NaN. Its models take batches that list no new pages."""

    def __init__(self, deterministic=False, graph_sizes=()):
        super().__init__(device(), deterministic=deterministic, graph_limit=0)
        self._graph_sizes = list(graph_sizes)

    def compile(self, forward, kv, limits):
        compiled = self._build(forward, kv, limits)
        for keys, values in compiled._state.layer_kv.values():
            keys.fill_(np.nan)
            values.fill_(np.nan)
        if compiled._state.recurrent:
            compiled._state.recurrent.states.fill_(np.nan)
        compiled.capture(self._graph_sizes)
        return _AllPagesNew(compiled)

    def compile_encoder(self, stages, kv, limits):
        with patch("headrace.backends.cuda.backend.warmup_batches", one_warmup_batch):
            return super().compile_encoder(stages, kv, limits)


class _AllPagesNew:
    def __init__(self, compiled):
        self.inner, self.pools = compiled, compiled.pools

    def launch(self, batch):
        return self.inner.launch(structs.replace(batch, new_pages=list(range(batch.page_tables.size))))


def random_codes(rng, scheme, outputs, inputs):
    """Returns random quantized weights, scaled to preserve the size of activations. They start with every code."""
    known = [code for code in range(1 << scheme.bits) if scheme.code != "e4m3" or code & 127 != 127]
    codes = rng.choice(known, (outputs, inputs)).astype(np.uint8)
    codes.flat[: len(known)] = known[: codes.size]
    largest = {"integer": 1 << scheme.bits - 1, "e4m3": 448, "e2m1": 6}[scheme.code]
    scales = rng.uniform(1, 2, (outputs, inputs // scheme.block)) / largest / inputs**0.5
    offsets = (-scales * largest).astype(np.float16) if scheme.offsets else None
    return Quantized(scheme, codes, scales.astype(np.float32 if scheme.code == "e4m3" else np.float16), offsets)
