"""The real HiSparse over a fake runner with two pools. Copies run when the world says so, and may fail."""

from collections import deque

from msgspec import structs

from headrace.core.cache_group import BufferMisses, CacheKind, PoolSpec
from headrace.core.kv_store import KvLayout
from headrace.core.step import PAGE_TOKENS
from headrace.features.hisparse.connector import HiSparse
from tests.sim.runner import GARBAGE, FakeRunner

COPY_FAILED = "the copy broke"
HOST, DEVICE = range(2)  # the cache groups


def with_device_pool(rng, config):
    """Returns `config` with its KV pool as the device pool, and a host pool added."""
    device = config.limits.max_total_tokens
    host = PoolSpec(device * rng.choice([1, 2, 4]), CacheKind.LATENT)
    pools = host, PoolSpec(device, CacheKind.HOST_OFFLOADED, rng.choice([4, 16, 20, 64]))
    limits = structs.replace(config.limits, pools=pools)
    return structs.replace(config, limits=limits, max_draft_tokens=0)


class HiSparseRunner(FakeRunner):
    """Prefill touches only device pages. A decoding request reads host pages, and has one miss in each step."""

    def __init__(self, limits, max_in_flight=1, version="default"):
        super().__init__(limits, max_in_flight, version)
        self.device = [[GARBAGE] * PAGE_TOKENS for _ in range(limits.pools[DEVICE].tokens // PAGE_TOKENS)]
        self._buffer = limits.pools[DEVICE].window

    @property
    def host(self):
        return self._kv

    def run(self, scheduled_req, pages, index, result, version, spec):
        device_pages = self.page_tables[DEVICE]
        if index < self.plans[-1].group_inputs[DEVICE].num_reqs:
            assert len(scheduled_req.tokens) == 1
            assert (
                min(self._buffer, scheduled_req.start + 1)
                <= len(device_pages) * PAGE_TOKENS
                < self._buffer + PAGE_TOKENS
            )
            for page in device_pages:
                self.device[page] = [GARBAGE] * PAGE_TOKENS
            result.group_outputs = {DEVICE: BufferMisses(index + 1)}
            return super().run(scheduled_req, pages, index, result, version, spec)
        host = self._kv
        self._kv = {page: self.device[device_pages[at]] for at, page in enumerate(pages)}
        try:
            return super().run(scheduled_req, pages, index, result, version, spec)
        finally:
            self._kv = host


class FakePool:
    layout = KvLayout("fake", "int64", 1, 1, 1, 3 << 20)  # two pages to a batch

    def __init__(self, pages, may_touch):
        self._pages, self._may_touch = pages, may_touch

    def read(self, pages, tokens):
        self._may_touch(pages)
        slots = [value for page in pages for value in self._pages[page]][:tokens]
        return slots + [GARBAGE] * (-tokens % PAGE_TOKENS)

    def write(self, pages, data):
        self._may_touch(pages)
        assert len(data) == len(pages) * PAGE_TOKENS
        for at, page in enumerate(pages):
            self._pages[page] = data[at * PAGE_TOKENS :][:PAGE_TOKENS]


class FakeOffloads:
    def __init__(self, runner, should_fail=lambda: False):
        self.jobs = deque()
        self._runner, self._should_fail = runner, should_fail
        self._strays = []

    def make_plugin(self, scheduler):
        self._scheduler = scheduler
        return HiSparse(self._pools, HOST, self.jobs.append, scheduler)

    def finish_job(self, index=0):
        self.jobs.rotate(-index)
        self.jobs.popleft()()
        assert not self._strays, "a copy touched a page that its request had given up"

    def _pools(self):
        if self._should_fail():
            raise OSError(COPY_FAILED)
        copying = [req.allocation for req in self._scheduler.lists.holders() if req.allocation.copies]

        def pool(group, pages):
            held = {page for allocation in copying for page in allocation.page_tables[group]}
            return FakePool(pages, lambda touched: self._strays.extend(set(touched) - held))

        return pool(HOST, self._runner.host), pool(DEVICE, self._runner.device)
