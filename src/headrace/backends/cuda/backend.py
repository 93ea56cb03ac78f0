"""Compiles kernels and captures CUDA graphs when the server starts, so that no request waits for either."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final

import numpy as np

from headrace.backends.backend import Batch, CompiledEncoder, CompiledModel, Forward, KvShape
from headrace.backends.cuda.attention_planner import AttentionPlanner
from headrace.backends.cuda.batch_layout import AdapterLimits, GroupLayout
from headrace.backends.cuda.compiled_model import CudaCompiledModel
from headrace.backends.cuda.device import CudaDevice, DeviceLost, memory_errors
from headrace.backends.cuda.encoder import CudaEncoder
from headrace.backends.cuda.ops import CudaOps
from headrace.backends.cuda.state import DeviceState
from headrace.backends.cuda.warmup import warmup_batches
from headrace.core.cache_group import CacheKind
from headrace.core.errors import LaunchError
from headrace.core.info import Limits

# Memory beyond a step's own tensors: a factor for fragmentation, and a margin for CUDA graphs, cuBLAS workspaces and
# kernels that load later.
_FRAGMENTATION: Final = 1.25
_MARGIN_BYTES: Final = 1 << 30
# Once the server is running, the CUDA graphs and the libraries have their memory, so a smaller margin is enough.
_MARGIN_BYTES_WHILE_SERVING: Final = 256 << 20
_LORA_MEMORY_FRACTION: Final = 0.05  # of the memory left after the weights


class CudaBackend:
    """The backend for NVIDIA GPUs.

    `working_memory` measures the largest step with a tiny KV pool, so that the runner can size the real one. `compile`
    then allocates that pool, captures the CUDA graphs and warms up the kernels. Decode steps of up to `graph_limit`
    tokens replay a graph.
    """

    def __init__(self, device: CudaDevice, *, deterministic: bool, graph_limit: int) -> None:
        self.ops = CudaOps(device, deterministic)
        self._device = device
        self._deterministic = deterministic
        self._graph_limit = graph_limit
        self._step_bytes = 0

    @property
    def description(self) -> str:
        return f"cuda ({self._device.spec.name}{', deterministic' if self._deterministic else ''})"

    def set_activation_dtype(self, dtype: np.dtype[Any]) -> None:
        self.ops.choose_dtype(dtype)

    @memory_errors()
    def free_memory(self) -> int:
        self._device.activate()
        return self._device.free_memory()

    def spare_memory(self) -> int:
        return max(0, self.free_memory() - self._step_bytes - _MARGIN_BYTES_WHILE_SERVING)

    @memory_errors()
    def working_memory(self, forward: Forward, kv: KvShape, limits: Limits) -> int:
        largest = next(warmup_batches(limits))
        peak = self._device.peak_memory(lambda: _warm_up(self._build(forward, kv, limits, full=False), largest))
        self._step_bytes = max(self._step_bytes, int(peak * _FRAGMENTATION))
        for_adapters = int(self.free_memory() * _LORA_MEMORY_FRACTION) if limits.max_adapters else 0
        return int(peak * _FRAGMENTATION) + _MARGIN_BYTES + for_adapters

    @memory_errors()
    def compile(self, forward: Forward, kv: KvShape, limits: Limits) -> CompiledModel:
        compiled = self._build(forward, kv, limits)
        compiled.capture(graph_sizes(min(self._graph_limit, limits.max_running_requests)))
        # Capturing a graph empties the cache of torch's allocator. The warm-up therefore comes second, so that the
        # memory of the largest step is still cached when serving begins.
        for batch in warmup_batches(limits):
            _warm_up(compiled, batch)
        return compiled

    @memory_errors()
    def compile_encoder(self, stages: Sequence[Forward], kv: KvShape, limits: Limits) -> CompiledEncoder:
        state, groups = self._allocate(kv, limits, bidirectional=True)
        encoder = CudaEncoder(self._device, self.ops, stages, state, groups)
        for batch in warmup_batches(limits):
            for stage in range(len(stages)):
                _run_trial(partial(encoder.run, stage), batch)
        return encoder

    def _build(self, forward: Forward, kv: KvShape, limits: Limits, full: bool = True) -> CudaCompiledModel:
        adapters = AdapterLimits(limits.max_adapters, limits.max_adapter_rank)
        return CudaCompiledModel(self._device, forward, *self._allocate(kv, limits, full), adapters)

    def _allocate(
        self, kv: KvShape, limits: Limits, full: bool = True, bidirectional: bool = False
    ) -> tuple[DeviceState, list[GroupLayout]]:
        self._device.activate()
        state = DeviceState(self._device.torch_device, kv, limits, self.ops.dtype, full)
        layouts = []
        for group, pool in zip(kv.groups, state.kv, strict=True):
            if group.state:
                layouts.append(GroupLayout(None, 0, state.recurrent))
                continue
            masking = group.window, bidirectional, kv.block, group.kind is CacheKind.ANSWER_WINDOW
            planner = AttentionPlanner(self._device.spec, group.heads, self._deterministic, *masking)
            layouts.append(GroupLayout(planner if group.layers else None, pool.shape[2] - 1))
        return state, layouts


def _warm_up(compiled: CompiledModel, batch: Batch) -> None:
    _run_trial(lambda batch: compiled.launch(batch).wait(), batch)


def _run_trial(run: Callable[[Batch], object], batch: Batch) -> None:
    try:
        run(batch)
    except DeviceLost as error:
        raise LaunchError(
            f"the GPU failed in a trial step of {len(batch.tokens)} tokens ({error}); to find the kernel, "
            "set CUDA_LAUNCH_BLOCKING=1 and run make test-cuda"
        ) from error


def graph_sizes(limit: int) -> list[int]:
    """Returns the batch sizes, in tokens, for which CUDA graphs are captured."""
    sizes = [1, 2, 4, *range(8, 128, 8), *range(128, 256, 16), *range(256, 1024, 32), *range(1024, limit, 256)]
    return [size for size in sizes if size < limit] + [limit] if limit else []
