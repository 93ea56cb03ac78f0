"""Selects the KV pages of a request that are transferred. Both workers arrive at the same number of pages."""

from collections.abc import Sequence
from typing import NamedTuple

from headrace.core.cache_group import PoolSpec
from headrace.core.request import Request
from headrace.core.step import PAGE_TOKENS, pages_for
from headrace.kv_cache.group_manager import allocation_of


class KvTransfer(NamedTuple):
    """A model's cache groups, which decide the pages to transfer for each of its requests."""

    pools: Sequence[PoolSpec]
    page_bytes: Sequence[int]  # the size of a page in each group, or 0 for a group without layers

    def pages(self, req: Request) -> list[list[int]]:
        """Returns the pages to transfer in each cache group.

        A sliding-window group transfers the prompt's last page, and the earlier pages in that page's window. Any other
        group transfers all of the prompt's pages.
        """
        last, pages = last_page(req), []
        for pool, nbytes, table in zip(self.pools, self.page_bytes, allocation_of(req).page_tables, strict=True):
            first = max(last - pages_for(pool.window - 1), 0) if pool.sliding_window else 0
            pages.append(table[first : last + 1] if nbytes else [])
        return pages


def last_page(req: Request) -> int:
    """Returns the index, in the request's page table, of the page that holds the prompt's last token."""
    return (req.prompt_length - 1) // PAGE_TOKENS
