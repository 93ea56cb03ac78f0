"""The little that this backend needs of a GPU beyond tensors and kernels."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol, TypeVar

import torch
from msgspec import Struct

T = TypeVar("T")


class DeviceLost(BaseException):
    """After a fault in a kernel or in the hardware, CUDA refuses all work until its process ends.

    This is no `Exception`, so that it stops the engine instead of failing one step after another.
    """


@contextmanager
def memory_errors() -> Iterator[None]:
    """torch, the driver and cuBLAS each have their own way to say that the device is full."""
    try:
        yield
    except RuntimeError as error:
        if any(sign in str(error) for sign in ("out of memory", "ALLOC_FAILED", "can't allocate memory")):
            raise MemoryError from error
        raise


class Chip(Struct, frozen=True):
    name: str
    processors: int
    shared_bytes: int  # the most shared memory that one program may have

    @property
    def is_hopper(self) -> bool:
        """Or newer. Earlier tensor cores take both operands from registers, which then hold smaller tiles."""
        return self.shared_bytes >= 227 << 10


class Event(Protocol):
    def synchronize(self) -> None: ...


class Device(Protocol):
    """Copies, kernels and replays form one queue, which runs in order and behind the host."""

    @property
    def chip(self) -> Chip: ...

    @property
    def place(self) -> torch.device: ...

    def activate(self) -> None:
        """Send the calling thread's work here."""

    def aside(self) -> AbstractContextManager[object]:
        """Within it, the calling thread's work forms a second queue, which neither waits for steps nor delays them."""

    def pinned(self, size: int) -> torch.Tensor:
        """Bytes of host memory that `copy` can use."""

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Queue a copy to or from pinned memory, which the host must leave alone until a later mark is reached."""

    def mark(self) -> Event:
        """The present end of the queue."""

    def capture(self, work: Callable[[], T]) -> Callable[[], T]:
        """Record what `work` queues. A replay's result is valid until the next replay of any recording."""

    def release(self) -> None:
        """Hand the memory of dropped tensors and recordings back to the driver, where other processes can have it."""

    def free_memory(self) -> int: ...

    def peak_memory(self, work: Callable[[], object]) -> int:
        """The most that `work` takes at one time."""


@contextmanager
def losing_device() -> Iterator[None]:
    """Around a wait for the device, which fails only after a fault."""
    try:
        yield
    except RuntimeError as error:
        raise DeviceLost(str(error).partition("\n")[0]) from error


@contextmanager
def fatal_faults(device: Device) -> Iterator[None]:
    """A fault shows in whichever call comes next. A device that can still empty its queue has had none."""
    try:
        yield
    except Exception:
        with losing_device():
            device.mark().synchronize()
        raise
