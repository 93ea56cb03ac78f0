"""Reads and writes the GPU's KV pages or state slots, as a `KvStore`."""

from collections.abc import Sequence

import numpy as np
import torch

from headrace.backends.backend import CacheGroup
from headrace.backends.cuda.device import CudaDevice
from headrace.core.kv_store import PageBytes
from headrace.core.step import PAGE_TOKENS


class _PageStore:
    """Copies pages on the side stream, concurrently with steps.

    Nothing on the GPU orders a copy against the steps. Instead, the caller must first wait for every step that uses the
    pages, and `read` and `write` return only once their copy is complete.
    """

    def __init__(self, device: CudaDevice, group: CacheGroup, pages: torch.Tensor) -> None:
        """`pages` is a view of the pool as `[page, KV head, ...]`."""
        self._device = device
        self._pages = pages
        self.layout = group.layout("cuda", str(pages.dtype).removeprefix("torch."), pages[0, 0].nbytes)

    def read(self, pages: Sequence[int], tokens: int) -> PageBytes:
        with self._device.side_stream():
            gathered = self._pages[self._upload(np.array(pages, np.int64).view(np.uint8)).view(torch.int64)]
            self._clear_unused(gathered[-1], tokens)
            host = self._device.pinned(gathered.nbytes)
            self._device.copy(host, gathered.contiguous().view(-1).view(torch.uint8))
            self._device.record_event().synchronize()
        return host.numpy().reshape(len(pages), self.layout.heads, self.layout.head_bytes)

    def write(self, pages: Sequence[int], data: PageBytes) -> None:
        with self._device.side_stream():
            page_ids = self._upload(np.array(pages, np.int64).view(np.uint8)).view(torch.int64)
            self._pages[page_ids] = self._upload(data).view(self._pages.dtype).view(len(pages), *self._pages.shape[1:])
            self._device.record_event().synchronize()

    def _clear_unused(self, last_page: torch.Tensor, tokens: int) -> None:
        """Zeroes what a page holds after the last of `tokens` tokens."""

    def _upload(self, data: PageBytes) -> torch.Tensor:
        host, uploaded = self._device.pinned(data.size), self._pages.new_empty(data.size, dtype=torch.uint8)
        host.numpy()[:] = data.reshape(-1)
        self._device.copy(uploaded, host)
        return uploaded


class CudaKv(_PageStore):
    def __init__(self, device: CudaDevice, group: CacheGroup, pool: torch.Tensor) -> None:
        super().__init__(device, group, pool.permute(2, 3, 0, 1, 4, 5))  # [page, KV head, layer, K or V, slot, size]

    def _clear_unused(self, last_page: torch.Tensor, tokens: int) -> None:
        last_page[..., (tokens - 1) % PAGE_TOKENS + 1 :, :] = 0


class CudaStateStore(_PageStore):
    """Treats a state slot as a page that is always full, and a group of heads as a KV head."""

    def __init__(self, device: CudaDevice, group: CacheGroup, states: torch.Tensor) -> None:
        super().__init__(device, group, states.permute(1, 2, 0, 3))  # [slot, group, layer, floats]
