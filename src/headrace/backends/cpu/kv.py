"""The native KV pool, as a `KvStore`."""

from collections.abc import Sequence

import numpy as np

from headrace import _native as native
from headrace.backends.backend import KvShape
from headrace.core.info import Limits
from headrace.core.kv_store import PageBytes
from headrace.core.step import pages_for


class CpuKv:
    def __init__(self, kv: KvShape, tokens: int, window: int) -> None:
        heads = native.Heads(kv.heads.query, kv.heads.kv, kv.heads.size, kv.heads.latent)
        self.pool = native.KvPool(kv.layers, heads, pages_for(tokens), kv.int8, window)
        self.layout = kv.layout("cpu", "int8" if kv.int8 else "int16", self.pool.head_bytes)

    def read(self, pages: Sequence[int], tokens: int) -> PageBytes:
        data = np.empty((len(pages), self.layout.heads, self.layout.head_bytes), np.uint8)
        self.pool.read(np.array(pages, np.int32), tokens, data)
        return data

    def write(self, pages: Sequence[int], data: PageBytes) -> None:
        self.pool.write(np.array(pages, np.int32), data)


def kv_pools(kv: KvShape, limits: Limits) -> list[CpuKv]:
    """One for each group of layers."""
    return list(map(CpuKv, kv.groups, (limits.max_total_tokens, limits.max_window_tokens), (0, kv.window)))
