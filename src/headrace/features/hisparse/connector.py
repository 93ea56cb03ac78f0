"""HiSparse's KV connector: moves each prefilled prompt's KV to a pool in host memory, which is called staging.

Sparse attention reads only the top-k tokens at each step, so a decoding request needs only a small buffer of its KV on
the device.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

from headrace.core.cache_group import BufferedDecodes
from headrace.core.kv_store import KvStore, KvStores
from headrace.core.list_kind import ListKind
from headrace.core.messages import Aborted
from headrace.core.request import Request
from headrace.core.step import StepPlan, StepResult, StepRunner
from headrace.features.hisparse.offload import Offload
from headrace.kv_cache.group_manager import allocation_of
from headrace.kv_cache.host_offload import HostOffloadManager
from headrace.scheduler.plugin import KvConnector, Lifecycle, Start, StepObserver
from headrace.scheduler.request_list import RequestList, move
from headrace.scheduler.scheduler import Scheduler


class HiSparse(KvConnector, StepObserver, Lifecycle):
    """Copies each prefilled request's KV to the host pool before the request starts decoding.

    The request waits in `HISPARSE_STAGING` while another thread makes the copy. Its device pages then shrink to a small
    buffer, so every request in the decoding list has only that buffer on the device.
    """

    def __init__(self, pools: KvStores, host_group: int, start: Start, scheduler: Scheduler) -> None:
        (self._device,) = (group for group in scheduler.kv_cache.groups if isinstance(group, HostOffloadManager))
        self._host_group = host_group
        self._pools = pools
        self._start = start
        self._kv_cache = scheduler.kv_cache
        self._totals = scheduler.stats.totals
        self._staging = scheduler.lists[ListKind.HISPARSE_STAGING]
        self._decoding = scheduler.lists.decoding
        self._wake: Callable[[], None] = lambda: None

    def start(self, runner: StepRunner, wake: Callable[[], None]) -> StepRunner:
        assert runner.max_in_flight == 1, "a second step would decode a request before it is staged"
        self._wake = wake
        return runner

    def decode_list(self, req: Request, requests: RequestList) -> RequestList:
        return self._staging

    def advance(self) -> None:
        """Starts the copy for each request that is new to staging, and lets those whose copy has ended decode."""
        for req in list(self._staging):
            allocation = allocation_of(req)
            if not allocation.copies:
                host, device = allocation.page_tables[self._host_group], allocation.page_tables[self._device.index]
                allocation.copies.append(offload := Offload(host, device, req.computed))
                self._start(partial(offload.run, self._host_and_device, self._wake))
            elif (offload := cast(Offload, allocation.copies[0])).done:
                self._staged(req, offload.error)

    def after_plan(self, plan: StepPlan, serials: list[int]) -> None:
        """Records how many requests decode from a device buffer. Decoding requests come first in a plan."""
        num_reqs = sum(self._decoding.get(serial) is not None for serial in serials)
        plan.group_inputs[self._device.index] = BufferedDecodes(num_reqs)

    def before_commit(self, plan: StepPlan, serials: list[int], result: StepResult) -> None:
        if misses := result.group_outputs.get(self._device.index):
            self._totals.hisparse_misses += misses.keys

    def _host_and_device(self) -> Sequence[KvStore]:
        pools = self._pools()
        return pools[self._host_group], pools[self._device.index]

    def _staged(self, req: Request, error: Exception | None) -> None:
        if error:
            self._staging.abort_one(req, Aborted(f"Copying its KV to the host pool failed: {error!r}", 500))
            return
        allocation_of(req).copies.clear()
        self._device.shrink_to_buffer(req)
        # This tells admission that pages were freed, so that a waiting request may fit now.
        self._kv_cache.releases += 1
        move([req], self._staging, self._decoding)
