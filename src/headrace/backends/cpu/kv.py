"""The native KV pools, and their `KvStore`s."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from headrace import _native as native
from headrace.backends.backend import KvShape
from headrace.backends.token_major_kv import sparse_stores
from headrace.core.info import Limits
from headrace.core.kv_store import KvStore, PageBytes
from headrace.core.step import pages_for


class CpuKvStore:
    def __init__(self, kv: KvShape, tokens: int, window: int) -> None:
        self.pool = native.KvPool(kv.layers, _heads(kv), pages_for(tokens), kv.int8, window)
        self.layout = kv.layout("cpu", "int8" if kv.int8 else "int16", self.pool.head_bytes)

    def read(self, pages: Sequence[int], tokens: int) -> PageBytes:
        data = np.empty((len(pages), self.layout.heads, self.layout.head_bytes), np.uint8)
        self.pool.read(np.array(pages, np.int32), tokens, data)
        return data

    def write(self, pages: Sequence[int], data: PageBytes) -> None:
        self.pool.write(np.array(pages, np.int32), data)


@dataclass(frozen=True, slots=True)
class KvStorage:
    """The native pools that a workspace needs, and the `KvStore`s that a `CompiledModel` exposes for them."""

    pools: list[native.KvPool]  # one for each group
    sparse: native.SparseKv | None
    kv: KvStore
    window_kv: KvStore | None = None
    device_kv: KvStore | None = None


def allocate_kv(kv: KvShape, limits: Limits) -> KvStorage:
    if kv.indexer is None:
        stores = list(map(CpuKvStore, kv.groups, (limits.max_total_tokens, limits.max_window_tokens), (0, kv.window)))
        return KvStorage([store.pool for store in stores], None, *stores)
    indexer = native.Indexer(kv.indexer.heads, kv.indexer.size, kv.indexer.top_k)
    pages, device_pages = pages_for(limits.max_total_tokens), pages_for(limits.max_device_tokens)
    sparse = native.SparseKv(kv.layers, _heads(kv), indexer, pages, device_pages, limits.device_buffer)
    pools = [native.KvPool(0, _heads(kv), count, False, 0) for count in (pages, device_pages) if count]
    main, device = sparse_stores(kv, "cpu", "int16", sparse.latent(), sparse.index(), sparse.device())
    return KvStorage(pools, sparse, main, device_kv=device)


def _heads(kv: KvShape) -> native.HeadShape:
    return native.HeadShape(kv.heads.query, kv.heads.kv, kv.heads.size, kv.heads.latent)
