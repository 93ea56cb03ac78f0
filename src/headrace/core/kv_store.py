"""A KV pool's pages as bytes, for moving them to another worker."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

PageBytes = NDArray[np.uint8]  # [pages, KV heads, `KvLayout.head_bytes`], so ranks hold slices of axis 1


class KvLayout(Struct, frozen=True):
    """Pools with equal layouts can exchange pages."""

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
    """Any thread may call these while steps run, for pages that no unfinished step writes. Both block until done."""

    @property
    def layout(self) -> KvLayout: ...

    def read(self, pages: Sequence[int], tokens: int) -> PageBytes:
        """The last page is zero past the first `tokens` of all, where it holds what other requests left."""

    def write(self, pages: Sequence[int], data: PageBytes) -> None:
        """Whatever `data` holds, it affects only those who attend to these slots."""


Pools = Callable[[], Sequence[KvStore]]  # by layer group; asked each time, because a pool may be dropped
