"""Changes to the prefix cache, for routers that mirror it. A page number is reused once it is evicted."""

from msgspec import Struct

from headrace.core.kv_allocation import Namespace


class PageStored(Struct, frozen=True, tag=True, gc=False):
    page: int
    parent: int | Namespace  # the preceding page of the prefix, or the namespace if this is the prefix's first page
    # The page's tokens. If a diffusion model's block extends past the page, the rest of the block's tokens follow,
    # because the page's KV depends on them too.
    tokens: tuple[int, ...]


class PageEvicted(Struct, frozen=True, tag=True, gc=False):
    """A page left the prefix cache. Its children were evicted before it."""

    page: int


class CacheCleared(Struct, frozen=True, tag=True, gc=False):
    pass


KvEvent = PageStored | PageEvicted | CacheCleared
