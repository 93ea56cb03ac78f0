"""Copies arrays to and from the device asynchronously, through pinned memory."""

from typing import Final

import numpy as np
import torch

from headrace.backends.cuda.device import CudaDevice
from headrace.backends.ops import HostArray

_FIRST_SIZE: Final = 8 << 20
_ALIGNMENT: Final = 64


class StagingBuffer:
    """A bump allocator over one step's pinned memory. Call `reset` only once that step has ended."""

    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self._block = device.pinned(_FIRST_SIZE)
        self._used = 0

    def reset(self) -> None:
        self._used = 0

    def upload(self, values: HostArray, target: torch.Tensor | None = None) -> torch.Tensor:
        source = torch.from_numpy(values)
        if target is None:
            target = torch.empty(source.shape, dtype=source.dtype, device=self._device.torch_device)
        pinned = self._allocate_pinned(source)
        np.copyto(pinned.numpy(), values)
        self._device.copy(target, pinned)
        return target

    def download(self, source: torch.Tensor) -> HostArray:
        """Queues a copy to the host. The returned array is valid from the step's end until `reset`."""
        pinned = self._allocate_pinned(source)
        self._device.copy(pinned, source)
        return pinned.numpy()

    def _allocate_pinned(self, like: torch.Tensor) -> torch.Tensor:
        size = like.nbytes
        if self._used + size > len(self._block):
            # torch keeps the old pinned memory for as long as a queued copy or an array refers to it.
            self._block, self._used = self._device.pinned(2 * (len(self._block) + size)), 0
        start = self._used
        self._used += size + -size % _ALIGNMENT
        return self._block[start : start + size].view(like.dtype).view(like.shape)
