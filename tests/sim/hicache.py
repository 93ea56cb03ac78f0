"""The real HiCache over the fake runner's pages. Copies run when the world says so, and entries go missing."""

from collections import deque
from functools import partial

import numpy as np

from headrace.core.kv_store import KvLayout
from headrace.core.list_kind import ListKind
from headrace.core.step import PAGE_TOKENS
from headrace.features.hicache.connector import CacheSource, HiCache
from headrace.features.hicache.host_cache import HostCache

PAGE_BYTES = 2 * PAGE_TOKENS * 8


class FlakyHostCache(HostCache):
    def __init__(self, pages, is_damaged=lambda: False):
        super().__init__(pages * PAGE_BYTES)
        self.is_damaged = is_damaged

    def get(self, key, length):
        return None if self.is_damaged() else super().get(key, length)


class FakePool:
    layout = KvLayout("fake", "int64", 1, 1, 1, PAGE_BYTES)

    def __init__(self, hicache, group):
        self._hicache, self._group = hicache, group

    def read(self, pages, tokens):
        rows = [(self._hicache.runner.read_page(self._group, page) * 2)[:2] for page in pages]
        return np.array(rows, np.int64).reshape(len(pages), 1, -1).view(np.uint8)

    def write(self, pages, data):
        self._hicache.written += [(self._group, page) for page in pages]
        for page, rows in zip(pages, data.view(np.int64).reshape(-1, 2, PAGE_TOKENS).tolist(), strict=True):
            self._hicache.runner.write_page(self._group, page, [*rows, [self._hicache.version] * PAGE_TOKENS])


class FakeHiCache:
    def __init__(self, runner, host_cache):
        self.runner, self.host_cache = runner, host_cache
        self.jobs, self.written = deque(), []
        self.version = None  # the weight version for the pages that the current job writes
        self._restoring = None

    def make_plugin(self, scheduler):
        self._restoring = scheduler.lists[ListKind.RESTORING]
        pools = [FakePool(self, group) for group in range(len(scheduler.config.limits.pools))]
        source = CacheSource(lambda: pools, lambda: b"%d" % self.runner.weights, lambda slot: bytes([slot]))
        return HiCache(source, self.host_cache, self._start, scheduler)

    def finish_job(self, index=0):
        self.jobs.rotate(-index)
        self.jobs.popleft()()

    def _start(self, work):
        self.jobs.append(partial(self._run, work, self.runner.version))

    def _run(self, work, version):
        self.version, self.written = version, []
        allocations = [req.allocation for req in self._restoring]
        held = {
            (group, page)
            for allocation in allocations
            for group, pages in enumerate(allocation.groups)
            for page in pages.held[getattr(pages, "shared", 0) :]
        }
        work()  # ends by waking the plugins, which may end the request
        assert held.issuperset(self.written), "a copy touched a page that its request had given up"
