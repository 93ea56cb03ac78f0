"""The cuda backend on whichever device there is, behind the helpers that test the cpu backend."""

import ml_dtypes
import numpy as np
import torch
from msgspec import structs

from headrace.backends.cuda import CudaBackend, open_gpu
from headrace.backends.cuda.warmup import rehearsals
from headrace.core.step import pages_for
from tests.backends.cuda.standin import StandIn

NATIVE = torch.cuda.is_available()
# The interpreter does not compute in bfloat16 as a GPU does.
DTYPES = [np.float16, np.float32, *([ml_dtypes.bfloat16] if NATIVE else [])]


def device():
    return open_gpu(0) if NATIVE else StandIn()


def one_rehearsal(limits):
    """In the interpreter a warm-up is slow and compiles nothing, so only one test goes through it all."""
    *_, least = rehearsals(limits)
    yield structs.replace(least, readouts=[])


class ColdBackend(CudaBackend):
    """Skips the warm-up, and fills the pool with NaN. Its programs take batches that list no new pages."""

    def __init__(self, deterministic=False, graph_sizes=()):
        super().__init__(device(), deterministic=deterministic, graph_limit=0)
        self._graph_sizes = list(graph_sizes)

    def compile(self, forward, kv, limits):
        program = self._program(forward, kv, limits, pages_for(limits.max_total_tokens))
        for keys, values in program._state.pool:
            keys.fill_(np.nan)
            values.fill_(np.nan)
        program.capture(self._graph_sizes)
        return _AllPagesNew(program)


class _AllPagesNew:
    def __init__(self, program):
        self.inner, self.kv = program, program.kv

    def launch(self, batch):
        return self.inner.launch(structs.replace(batch, new_pages=list(range(batch.page_tables.size))))
