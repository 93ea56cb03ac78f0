"""Changes to the prefix cache, for routers that mirror it. A page number is reused once it is evicted."""

from msgspec import Struct

from headrace.core.kv_allocation import Namespace


class PageStored(Struct, frozen=True, tag=True, gc=False):
    page: int
    parent: int | Namespace  # a page that was stored earlier, or the namespace of a prefix's first page
    tokens: tuple[int, ...]  # the page's tokens, then the rest of a diffusion model's block, on which its KV depends


class PageEvicted(Struct, frozen=True, tag=True, gc=False):
    """A page left the prefix cache. Its children were evicted before it."""

    page: int


class CacheCleared(Struct, frozen=True, tag=True, gc=False):
    pass


KvEvent = PageStored | PageEvicted | CacheCleared
