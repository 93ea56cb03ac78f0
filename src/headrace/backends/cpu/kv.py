"""The native KV pools, and their `KvStore`s."""

from collections.abc import Mapping, Sequence

import numpy as np

from headrace import _native as native
from headrace.backends.backend import CacheGroup, KvShape
from headrace.backends.cpu.recurrent import state_pool
from headrace.backends.recurrent import StateStore
from headrace.backends.token_major_kv import SparsePools
from headrace.core.cache_group import BufferMisses
from headrace.core.info import Limits
from headrace.core.kv_store import KvStore, PageBytes
from headrace.core.step import pages_for


class CpuKvStore:
    def __init__(self, group: CacheGroup, pool: native.KvPool, int8: bool) -> None:
        self.pool = pool
        self.layout = group.layout("cpu", "int8" if int8 else "int16", pool.head_bytes)

    def read(self, pages: Sequence[int], tokens: int) -> PageBytes:
        data = np.empty((len(pages), self.layout.heads, self.layout.head_bytes), np.uint8)
        self.pool.read(np.array(pages, np.int32), tokens, data)
        return data

    def write(self, pages: Sequence[int], data: PageBytes) -> None:
        self.pool.write(np.array(pages, np.int32), data)


class KvStorage:
    """The native pools that a workspace needs, and the `KvStore`s that a `CompiledModel` exposes for them."""

    def __init__(self, kv: KvShape, limits: Limits) -> None:
        self.sparse: native.SparseKv | None = None
        self.recurrent: native.StatePool | None = None
        self._sparse_pools = SparsePools.of(kv, limits)
        sparse_stores: Mapping[int, KvStore] = {}
        if sizes := self._sparse_pools:
            self.sparse = sparse = _sparse_kv(kv.groups[sizes.group], sizes)
            sparse_stores = sizes.stores(kv, "cpu", "int16", sparse.latent(), sparse.index(), sparse.device())
        self.pools: list[native.KvPool] = []
        self.stores: list[KvStore] = []
        for index, (group, spec) in enumerate(zip(kv.groups, limits.pools, strict=True)):
            if group.state:
                self.recurrent = state_pool(index, group, spec, limits.max_running_requests)
                slots = self.recurrent.slots()
                self.pools.append(
                    native.KvPool(0, native.HeadShape(1, 1, 2, 0), 1, False, 0)
                )  # holds the group's place
                self.stores.append(StateStore(group.layout("cpu", "float32", slots.shape[2]), slots))
                continue
            # `self.sparse` stores the KV of sparse attention's cache groups. Their pools here get no layers, and serve
            # only to check page numbers.
            layers = 0 if index in sparse_stores else len(group.layers)
            pool = native.KvPool(layers, _heads(group), pages_for(spec.tokens), kv.int8, group.sliding_window)
            self.pools.append(pool)
            self.stores.append(sparse_stores.get(index) or CpuKvStore(group, pool, kv.int8))

    def take_group_outputs(self) -> dict[int, BufferMisses]:
        return self._sparse_pools.group_outputs(self.sparse.take_misses()) if self.sparse and self._sparse_pools else {}


def _sparse_kv(group: CacheGroup, sizes: SparsePools) -> native.SparseKv:
    assert group.indexer
    indexer = native.Indexer(group.indexer.heads, group.indexer.size, group.indexer.top_k)
    device = sizes.device_group or 0, sizes.device_pages, sizes.buffer
    return native.SparseKv(len(group.layers), _heads(group), indexer, sizes.group, sizes.pages, *device)


def _heads(group: CacheGroup) -> native.HeadShape:
    return native.HeadShape(group.heads.query, group.heads.kv, group.heads.size, group.heads.latent)
