"""The transport's only access to the KV pools.

The scheduler calls `revoke` before it reuses a request's KV pages. Each frame is copied under the lock that `revoke`
takes, so the transport never touches the pages once `revoke` has returned.
"""

import threading
from collections.abc import Callable, Sequence

from headrace.core.kv_store import KvStores, PageBytes
from headrace.core.step import PAGE_TOKENS


class PageSender:
    """Pages that are queued for sending. They are read from the pool only when the socket can take them."""

    def __init__(self, first: int, pages: Sequence[int], tokens: int, group: int) -> None:
        self.group = group
        self.first = first  # the index in the transfer of the first of these pages
        self.taken = 0  # the number of pages that have been read from the pool
        self.seconds = 0.0
        self.revoked = False
        self._pages = list(pages)
        self._tokens = tokens
        self._lock = threading.Lock()

    @property
    def done(self) -> bool:
        return self.taken == len(self._pages)

    def take(self, pools: KvStores, max_pages: int) -> PageBytes | None:
        """Reads the next pages from the pool. Returns None if none are left, or if the copy was revoked."""
        with self._lock:
            if self.revoked or self.done:
                return None
            pages = self._pages[self.taken : self.taken + max_pages]
            tokens = min(self._tokens - self.taken * PAGE_TOKENS, len(pages) * PAGE_TOKENS)
            data = pools()[self.group].read(pages, tokens)
            self.taken += len(pages)
            return data

    def revoke(self) -> None:
        with self._lock:
            self.revoked = True


class PageReceiver:
    """Implements `KvReceiver`: writes the KV pages that arrive for one request into the pages allocated for it.

    `groups` lists the allocated pages of each cache group. The sender names a page only by its index in the transfer,
    so it cannot write to any other page of the pool. `forget` removes this receiver from its connection.
    """

    def __init__(self, groups: Sequence[Sequence[int]], forget: Callable[[], object]) -> None:
        self.received_pages = 0
        self._groups = [list(pages) for pages in groups]
        self._forget = forget
        self._lock = threading.Lock()

    def put(self, pools: KvStores, group: int, first: int, data: PageBytes) -> None:
        """Writes a frame whose first page has the index `first`. Ignores pages that are not expected.

        A transfer's indexes run through the pages of all cache groups, one group after another.
        """
        with self._lock:
            start = first - sum(map(len, self._groups[:group]))
            if group >= len(self._groups) or start < 0 or first > self.received_pages:
                return
            if pages := self._groups[group][start : start + len(data)]:
                pools()[group].write(pages, data[: len(pages)])
                self.received_pages = first + len(pages)

    def revoke(self) -> None:
        with self._lock:
            if self._groups:
                self._groups = []
                self._forget()
