"""The `CudaDevice` interface: streams, pinned memory and graph capture. Tests implement it without a GPU."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol, TypeVar

import torch
from msgspec import Struct

T = TypeVar("T")


class DeviceLost(BaseException):
    """After a kernel or hardware fault, CUDA refuses all work until the process ends.

    This is not an `Exception`, so it stops the engine instead of failing one step after another.
    """


@contextmanager
def memory_errors() -> Iterator[None]:
    """Turns the differing out-of-memory errors of torch, the driver and cuBLAS into `MemoryError`."""
    try:
        yield
    except RuntimeError as error:
        if any(text in str(error) for text in ("out of memory", "ALLOC_FAILED", "can't allocate memory")):
            raise MemoryError from error
        raise


class GpuSpec(Struct, frozen=True):
    name: str
    num_sms: int
    shared_bytes: int  # the most shared memory that one thread block may use

    @property
    def is_hopper(self) -> bool:
        """Whether this is Hopper or newer, whose tensor cores allow larger tiles by reading operands from shared
        memory.
        """
        return self.shared_bytes >= 227 << 10


class Event(Protocol):
    def synchronize(self) -> None: ...


class CudaDevice(Protocol):
    """A GPU with one main stream, on which copies, kernels and graph replays run in order and asynchronously."""

    @property
    def spec(self) -> GpuSpec: ...

    @property
    def torch_device(self) -> torch.device: ...

    def activate(self) -> None:
        """Makes this the calling thread's current device."""

    def side_stream(self) -> AbstractContextManager[object]:
        """Runs the calling thread's work on a second stream, which neither waits for steps nor delays them."""

    def pinned(self, size: int) -> torch.Tensor:
        """Allocates `size` bytes of pinned host memory for `copy`."""

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Queues a copy to or from pinned memory. The host must not touch that memory until a later event completes."""

    def record_event(self) -> Event:
        """Records an event at the current end of the stream."""

    def capture(self, work: Callable[[], T]) -> Callable[[], T]:
        """Captures `work` as a CUDA graph, and returns a function that replays the graph.

        A replay's result is valid until the next replay of any graph.
        """

    def release(self) -> None:
        """Returns the memory of dropped tensors and graphs to the driver, so that other processes can use it."""

    def free_memory(self) -> int: ...

    def peak_memory(self, work: Callable[[], object]) -> int:
        """Runs `work`, and returns the peak of the bytes that it allocates."""


@contextmanager
def wait_errors_are_fatal() -> Iterator[None]:
    """Wraps a wait for the device. A wait fails only after a fault, so its error becomes `DeviceLost`."""
    try:
        yield
    except RuntimeError as error:
        raise DeviceLost(str(error).partition("\n")[0]) from error


@contextmanager
def fatal_faults(device: CudaDevice) -> Iterator[None]:
    """Raises `DeviceLost` in place of an error that a device fault caused.

    Kernels run asynchronously, so a fault is reported by whichever CUDA call comes next. After any error, this waits
    for the device. If the device can still synchronize, the error had another cause.
    """
    try:
        yield
    except Exception:
        with wait_errors_are_fatal():
            device.record_event().synchronize()
        raise
