"""HiSparse's KV connector: stages each computed prompt to the host pool, and marks which requests use a buffer."""

from collections.abc import Callable
from functools import partial
from typing import cast

from headrace.core.kv_store import KvStores
from headrace.core.list_kind import ListKind
from headrace.core.messages import Aborted
from headrace.core.request import Request
from headrace.core.step import StepPlan, StepResult, StepRunner
from headrace.features.hisparse.cache_manager import HostOffloadManager, device_pages
from headrace.features.hisparse.offload import Offload
from headrace.scheduler.memory import allocation_of
from headrace.scheduler.plugin import KvConnector, Lifecycle, Start, StepObserver
from headrace.scheduler.request_list import RequestList, move
from headrace.scheduler.scheduler import Scheduler


class HiSparse(KvConnector, StepObserver, Lifecycle):
    """Every request in the decoding list has been staged, and has only its buffer on the device."""

    def __init__(self, pools: KvStores, start: Start, scheduler: Scheduler) -> None:
        assert isinstance(scheduler.kv_cache, HostOffloadManager)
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
        for req in list(self._staging):
            allocation = allocation_of(req)
            if not allocation.copies:
                allocation.copies.append(offload := Offload(allocation.pages, device_pages(allocation), req.computed))
                self._start(partial(offload.run, self._pools, self._wake))
            elif (offload := cast(Offload, allocation.copies[0])).done:
                self._staged(req, offload.error)

    def after_plan(self, plan: StepPlan, serials: list[int]) -> None:
        """Records how many requests decode from a device buffer. Decoding requests come first in a plan."""
        plan.buffered = sum(self._decoding.get(serial) is not None for serial in serials)

    def before_commit(self, plan: StepPlan, result: StepResult) -> None:
        self._totals.hisparse_misses += result.misses

    def _staged(self, req: Request, error: Exception | None) -> None:
        if error:
            self._staging.abort_one(req, Aborted(f"Copying its KV to the host pool failed: {error!r}", 500))
            return
        allocation_of(req).copies.clear()
        self._kv_cache.shrink_to_buffer(req)
        move([req], self._staging, self._decoding)
