"""The `CudaDevice` for a real GPU."""

import gc
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Final

import torch
import triton

from headrace.backends.cuda.device import CudaDevice, Event, GpuSpec, T
from headrace.core.errors import LaunchError

_MIN_CAPABILITY: Final = (8, 0)


def open_gpu(index: int) -> CudaDevice:
    if problem := _why_unusable(index):
        raise LaunchError(f"cannot use the GPU: {problem}, or use --device cpu")
    return _Gpu(index)


def _why_unusable(index: int) -> str | None:
    """Returns why the GPU cannot be used and how to fix that, or None if it is usable."""
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA; install a CUDA build of it"
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        return f"CUDA did not start ({_first_line(error)}); install a driver for CUDA {torch.version.cuda} or newer"
    if index >= (count := torch.cuda.device_count()):
        return f"--base-gpu-id is {index}, but {count} can be seen; choose one below {count}"
    if (capability := torch.cuda.get_device_capability(index)) < _MIN_CAPABILITY:
        name = torch.cuda.get_device_name(index)
        return f"{name} has compute capability {capability[0]}.{capability[1]}; choose a GPU with 8.0 or newer"
    try:
        torch.cuda.set_device(index)
        torch.cuda.synchronize()
    except RuntimeError as error:
        return f"GPU {index} is busy or full ({_first_line(error)}); choose another with --base-gpu-id"
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # Triton builds its launcher on first use, and passes on whatever that raises
        return f"Triton did not start ({_first_line(error)}); check that a C compiler and Python's headers are there"
    return None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Pauses garbage collection, because freeing an older graph during a capture would invalidate the capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class _Gpu:
    """Implements `CudaDevice` with torch. The main stream is CUDA's default stream, which every thread shares."""

    def __init__(self, index: int) -> None:
        limits = triton.runtime.driver.active.utils.get_device_properties(index)
        self.spec = GpuSpec(torch.cuda.get_device_name(index), limits["multiprocessor_count"], limits["max_shared_mem"])
        self.torch_device = torch.device("cuda", index)
        self._capture_stream = torch.cuda.Stream(self.torch_device)  # type: ignore[no-untyped-call]
        self._side_stream = torch.cuda.Stream(self.torch_device)  # type: ignore[no-untyped-call]
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def activate(self) -> None:
        torch.cuda.set_device(self.torch_device)

    def side_stream(self) -> AbstractContextManager[object]:
        self.activate()
        return torch.cuda.stream(self._side_stream)

    def pinned(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def record_event(self) -> Event:
        event: Event = torch.cuda.current_stream(self.torch_device).record_event()
        return event

    def capture(self, work: Callable[[], T]) -> Callable[[], T]:
        # A warm-up run on the same stream loads the kernels and allocates cuBLAS's workspace before the capture.
        torch.cuda.synchronize(self.torch_device)
        with torch.cuda.stream(self._capture_stream):
            work()
        # The graphs share a memory pool, which is freed with the last of them.
        graph, pool = torch.cuda.CUDAGraph(), next((other.pool() for other in self._graphs), None)
        capturing = torch.cuda.graph(graph, pool, self._capture_stream, capture_error_mode="thread_local")
        with _no_garbage_collection(), capturing:
            result = work()
        self._graphs.add(graph)

        def replay() -> T:
            graph.replay()
            return result

        return replay

    def release(self) -> None:
        torch.cuda.empty_cache()

    def free_memory(self) -> int:
        self.release()
        return torch.cuda.mem_get_info(self.torch_device)[0]

    def peak_memory(self, work: Callable[[], object]) -> int:
        torch.cuda.reset_peak_memory_stats(self.torch_device)
        before = torch.cuda.memory_allocated(self.torch_device)
        work()
        return torch.cuda.max_memory_allocated(self.torch_device) - before
