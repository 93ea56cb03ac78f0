"""Changes to the prefix cache, for routers that mirror it. A page number is reused once it is evicted."""

from msgspec import Struct

from headrace.core.kv_allocation import Namespace


class PageStored(Struct, frozen=True, tag=True, gc=False):
    page: int
    parent: int | Namespace  # a page that was stored earlier, or the namespace of a prefix's first page
    tokens: tuple[int, ...]  # its own, and then the rest of a diffusion model's block, on which its KV depends


class PageEvicted(Struct, frozen=True, tag=True, gc=False):
    """Its children have already gone."""

    page: int


class CacheCleared(Struct, frozen=True, tag=True, gc=False):
    pass


KvEvent = PageStored | PageEvicted | CacheCleared
