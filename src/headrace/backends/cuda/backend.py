"""Prepares a forward pass for serving, so that no request waits for a compiler or a capture."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final

import numpy as np

from headrace.backends.backend import Batch, Encoder, Forward, KvShape, Program
from headrace.backends.cuda.device import Device, DeviceLost, memory_errors
from headrace.backends.cuda.encoder import CudaEncoder
from headrace.backends.cuda.layout import AdapterLimits, Pool
from headrace.backends.cuda.ops import CudaOps
from headrace.backends.cuda.program import CudaProgram
from headrace.backends.cuda.state import State
from headrace.backends.cuda.tiling import Tiling
from headrace.backends.cuda.warmup import rehearsals
from headrace.core.errors import LaunchError
from headrace.core.info import Limits

# Beyond a step's own tensors: the allocator's gaps, then graphs, cuBLAS's workspaces and kernels that load later.
_FRAGMENTATION: Final = 1.25
_MARGIN_BYTES: Final = 1 << 30
_MARGIN_BYTES_WHILE_SERVING: Final = 256 << 20  # by then the graphs and the libraries have taken their part
_ADAPTERS_SHARE: Final = 0.05  # of the memory that the weights leave


class CudaBackend:
    """Decode steps of up to `graph_limit` tokens replay a graph."""

    def __init__(self, device: Device, *, deterministic: bool, graph_limit: int) -> None:
        self.ops = CudaOps(device, deterministic)
        self._device = device
        self._deterministic = deterministic
        self._graph_limit = graph_limit
        self._step_bytes = 0

    @property
    def description(self) -> str:
        return f"cuda ({self._device.chip.name}{', deterministic' if self._deterministic else ''})"

    def choose_activations(self, dtype: np.dtype[Any]) -> None:
        self.ops.choose_dtype(dtype)

    @memory_errors()
    def free_memory(self) -> int:
        self._device.activate()
        return self._device.free_memory()

    def spare_memory(self) -> int:
        return max(0, self.free_memory() - self._step_bytes - _MARGIN_BYTES_WHILE_SERVING)

    @memory_errors()
    def working_memory(self, forward: Forward, kv: KvShape, limits: Limits) -> int:
        largest = next(rehearsals(limits))
        peak = self._device.peak_memory(lambda: _rehearse(self._program(forward, kv, limits, full=False), largest))
        self._step_bytes = max(self._step_bytes, int(peak * _FRAGMENTATION))
        for_adapters = int(self.free_memory() * _ADAPTERS_SHARE) if limits.max_adapters else 0
        return int(peak * _FRAGMENTATION) + _MARGIN_BYTES + for_adapters

    @memory_errors()
    def compile(self, forward: Forward, kv: KvShape, limits: Limits) -> Program:
        program = self._program(forward, kv, limits)
        program.capture(graph_sizes(min(self._graph_limit, limits.max_running_requests)))
        # After the captures, which empty the allocator's cache: serving starts with the largest step's blocks in it.
        for batch in rehearsals(limits):
            _rehearse(program, batch)
        return program

    @memory_errors()
    def compile_encoder(self, stages: Sequence[Forward], kv: KvShape, limits: Limits) -> Encoder:
        state, (pool,) = self._allocate(kv, limits, two_way=True)
        encoder = CudaEncoder(self._device, self.ops, stages, state, pool)
        for batch in rehearsals(limits):
            for stage in range(len(stages)):
                _try(partial(encoder.run, stage), batch)
        return encoder

    def _program(self, forward: Forward, kv: KvShape, limits: Limits, full: bool = True) -> CudaProgram:
        adapters = AdapterLimits(limits.max_adapters, limits.max_adapter_rank)
        return CudaProgram(self._device, forward, *self._allocate(kv, limits, full), adapters)

    def _allocate(
        self, kv: KvShape, limits: Limits, full: bool = True, two_way: bool = False
    ) -> tuple[State, list[Pool]]:
        self._device.activate()
        state = State(self._device.place, kv, limits, self.ops.dtype, full)
        keeps_prompts = bool(limits.answer_window)
        groups = zip(state.kv, (limits.answer_window, kv.window), strict=False)
        tiling = partial(
            Tiling,
            self._device.chip,
            kv.heads,
            self._deterministic,
            two_way=two_way,
            block=kv.block,
            keeps_prompts=keeps_prompts,
        )
        return state, [Pool(tiling(window) if len(pool) else None, pool.shape[2] - 1) for pool, window in groups]


def _rehearse(program: Program, batch: Batch) -> None:
    _try(lambda batch: program.launch(batch).wait(), batch)


def _try(run: Callable[[Batch], object], batch: Batch) -> None:
    try:
        run(batch)
    except DeviceLost as error:
        raise LaunchError(
            f"the GPU failed in a trial step of {len(batch.tokens)} tokens ({error}); to find the kernel, "
            "set CUDA_LAUNCH_BLOCKING=1 and run make test-cuda"
        ) from error


def graph_sizes(limit: int) -> list[int]:
    sizes = [1, 2, 4, *range(8, 128, 8), *range(128, 256, 16), *range(256, 1024, 32), *range(1024, limit, 256)]
    return [size for size in sizes if size < limit] + [limit] if limit else []
