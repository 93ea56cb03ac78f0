"""Access to KV cache pages as bytes, for copying them to another worker or cache tier."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

PageBytes = NDArray[np.uint8]  # [pages, KV heads, `KvLayout.head_bytes`]; tensor parallelism splits the heads


class KvLayout(Struct, frozen=True):
    """How a pool lays out a page in bytes. Only pools with equal layouts can exchange pages."""

    backend: str
    dtype: str
    layers: int
    heads: int
    head_size: int
    head_bytes: int  # one head's share of a page, over all layers

    @property
    def page_bytes(self) -> int:
        return self.heads * self.head_bytes

    def __str__(self) -> str:
        return f"{self.layers} layers of {self.heads} heads of {self.head_size} {self.dtype} on {self.backend}"


class KvStore(Protocol):
    """Reads and writes the pages of one KV pool.

    Any thread may call these methods while steps run, for pages that no in-flight step writes. Both block until done.
    """

    @property
    def layout(self) -> KvLayout: ...

    def read(self, pages: Sequence[int], tokens: int) -> PageBytes:
        """Returns the bytes of `pages`, which hold the KV of `tokens` tokens.

        The unused KV slots after those tokens are zeroed in the result, because they may hold another request's KV.
        """

    def write(self, pages: Sequence[int], data: PageBytes) -> None:
        """Overwrites the pages. Corrupt `data` affects only the requests that attend to these slots."""


# A function that returns the `KvStore` of each cache group. Call it for every copy and do not keep its result, because
# the KV pools may be freed in between.
KvStores = Callable[[], Sequence[KvStore]]
