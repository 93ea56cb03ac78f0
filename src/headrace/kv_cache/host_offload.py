"""The manager of a host-offloaded cache group: HiSparse's device pages."""

from collections.abc import Sequence
from typing import cast

from headrace.core.kv_allocation import GroupAllocation, KvAllocation
from headrace.core.request import Request
from headrace.core.step import pages_for
from headrace.kv_cache.group_manager import GroupManager, allocation_of


class HostOffloadManager(GroupManager[GroupAllocation]):
    """Manages the device pages of layers whose full KV is kept in a host pool, which is another cache group.

    Prefill runs on the device, so a request first gets device pages for its whole prompt. Once that KV is copied to the
    host, the request keeps only a buffer for the tokens that each decode step selects. It gets all of these pages at
    admission, so only the host pool can run out while it decodes.
    """

    caches_prefixes = False  # prefill runs on the device, which keeps no earlier request's KV

    def fits(self, req: Request, hit: list[int], beside: Sequence[Request], released: Sequence[KvAllocation]) -> bool:
        return self.available + sum(len(self.of(other).table) for other in released) >= self.admission_pages(req)

    def acquire(self, hit: list[int]) -> GroupAllocation:
        return GroupAllocation([])

    def admission_pages(self, req: Request) -> int:
        return max(pages_for(len(req.tokens)), self._buffer_pages(req))

    def append_page(self, pages: GroupAllocation) -> None:
        pages.table.append(cast(int, self.pool.take()))

    def pages_for_decode(self, reqs: Sequence[Request]) -> list[GroupAllocation]:
        return []

    def allocate_up_to(self, pages: GroupAllocation, end: int) -> int:
        return end

    def shrink_to_buffer(self, req: Request) -> None:
        """Frees the device pages beyond the request's buffer. Called once the host pool has all of its KV."""
        self._keep_first(self.of(allocation_of(req)), self._buffer_pages(req))

    def free(self, pages: GroupAllocation) -> None:
        self._keep_first(pages, 0)

    def has_slots(self, pages: GroupAllocation, tokens: int) -> bool:
        return len(pages.table) >= pages_for(min(tokens, self.spec.window))

    def is_consistent(self, allocations: Sequence[GroupAllocation]) -> bool:
        held = (page for each in allocations for page in each.table)
        return sorted([*self.pool, *held]) == list(range(self.pool.capacity))

    def _keep_first(self, pages: GroupAllocation, count: int) -> None:
        self.pool.give_back(reversed(pages.table[count:]))
        del pages.table[count:]

    def _buffer_pages(self, req: Request) -> int:
        """Returns the size in pages of the request's device buffer, which is at most `spec.window` tokens.

        A short request needs less. Its last output token is never fed to the model, and so needs no KV slot.
        """
        return pages_for(min(self.spec.window, req.max_length - 1))
