"""HiSparse's KV cache manager. An allocation's `pages` are in the host pool, and also address its indexer keys."""

from collections.abc import Sequence
from typing import cast

from headrace.core.kv_allocation import KvAllocation
from headrace.core.request import Request
from headrace.core.snapshot import PoolStats
from headrace.core.step import PAGE_TOKENS, pages_for
from headrace.kv_cache.page_pool import PagePool
from headrace.scheduler.config import SchedulerConfig
from headrace.scheduler.memory import KvCacheManager, allocation_of, pool_stats


def device_pages(allocation: KvAllocation) -> list[int]:
    return allocation.page_tables[1]


class HostOffloadManager(KvCacheManager):
    """A request gets all of its device pages at admission, so only the host pool can run out while it decodes.

    No KV is shared or pinned, because prefill runs on the device, which keeps no earlier request's KV.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        super().__init__(config)
        self.device = PagePool(pages_for(config.limits.max_device_tokens))
        self._buffer = config.limits.device_buffer

    def namespace(self, req: Request) -> None:
        return None

    def fits(self, req: Request, hit: list[int], beside: Sequence[Request], without: Sequence[Request] = ()) -> bool:
        room = len(self.device) + sum(len(device_pages(allocation_of(other))) for other in without)
        return room >= self._prefill_pages(req) and super().fits(req, hit, beside, without)

    def admit(self, req: Request, hit: list[int]) -> None:
        super().admit(req, hit)
        allocation = allocation_of(req)
        allocation.page_tables = (
            allocation.pages,
            [cast(int, self.device.take()) for _ in range(self._prefill_pages(req))],
        )

    def shrink_to_buffer(self, req: Request) -> None:
        """Frees the device pages beyond the request's buffer. Called once the host pool has all of its KV."""
        self._keep(allocation_of(req), self._buffer_pages(req))
        self.releases += 1

    def release(self, req: Request, pin: str | None = None) -> None:
        super().release(req)

    def slots(self, allocation: KvAllocation) -> int:
        return len(allocation.pages) * PAGE_TOKENS

    def device_stats(self) -> PoolStats:
        return pool_stats(self.device, 0)

    def _let_go(self, allocation: KvAllocation) -> None:
        super()._let_go(allocation)
        self._keep(allocation, 0)

    def _keep(self, allocation: KvAllocation, pages: int) -> None:
        self.device.give_back(reversed(device_pages(allocation)[pages:]))
        del device_pages(allocation)[pages:]

    def _buffer_pages(self, req: Request) -> int:
        """Returns the buffer's size in pages. The last output token needs no KV slot."""
        return pages_for(min(self._buffer, req.max_length - 1))

    def _prefill_pages(self, req: Request) -> int:
        return max(pages_for(len(req.tokens)), self._buffer_pages(req))
