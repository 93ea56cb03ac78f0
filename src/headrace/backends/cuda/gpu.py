"""A real GPU."""

import gc
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Final

import torch
import triton

from headrace.backends.cuda.device import Chip, Device, Event, T
from headrace.core.errors import LaunchError

_OLDEST_CHIP: Final = (8, 0)


def open_gpu(index: int) -> Device:
    if problem := _problem(index):
        raise LaunchError(f"cannot use the GPU: {problem}, or use --device cpu")
    return _Gpu(index)


def _problem(index: int) -> str | None:
    """What stands in the way, and how to clear it."""
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA; install a CUDA build of it"
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        return f"CUDA did not start ({_first_line(error)}); install a driver for CUDA {torch.version.cuda} or newer"
    if index >= (count := torch.cuda.device_count()):
        return f"--base-gpu-id is {index}, but {count} can be seen; choose one below {count}"
    if (capability := torch.cuda.get_device_capability(index)) < _OLDEST_CHIP:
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
    """Freeing an older graph in the middle of a capture would spoil it."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class _Gpu:
    """The queue is the default stream, which every thread shares."""

    def __init__(self, index: int) -> None:
        limits = triton.runtime.driver.active.utils.get_device_properties(index)
        self.chip = Chip(torch.cuda.get_device_name(index), limits["multiprocessor_count"], limits["max_shared_mem"])
        self.place = torch.device("cuda", index)
        self._capture_stream = torch.cuda.Stream(self.place)  # type: ignore[no-untyped-call]
        self._side_stream = torch.cuda.Stream(self.place)  # type: ignore[no-untyped-call]
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def activate(self) -> None:
        torch.cuda.set_device(self.place)

    def aside(self) -> AbstractContextManager[object]:
        self.activate()
        return torch.cuda.stream(self._side_stream)

    def pinned(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def mark(self) -> Event:
        event: Event = torch.cuda.current_stream(self.place).record_event()
        return event

    def capture(self, work: Callable[[], T]) -> Callable[[], T]:
        # A rehearsal on the same stream loads the kernels and gives cuBLAS its workspace, outside the recording.
        torch.cuda.synchronize(self.place)
        with torch.cuda.stream(self._capture_stream):
            work()
        # The graphs share a pool, which ends with the last of them.
        graph, pool = torch.cuda.CUDAGraph(), next((other.pool() for other in self._graphs), None)
        recording = torch.cuda.graph(graph, pool, self._capture_stream, capture_error_mode="thread_local")
        with _no_garbage_collection(), recording:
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
        return torch.cuda.mem_get_info(self.place)[0]

    def peak_memory(self, work: Callable[[], object]) -> int:
        torch.cuda.reset_peak_memory_stats(self.place)
        before = torch.cuda.memory_allocated(self.place)
        work()
        return torch.cuda.max_memory_allocated(self.place) - before
