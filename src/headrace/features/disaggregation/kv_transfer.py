"""Selects the KV pages of a request that are transferred. Both workers compute the same counts."""

from typing import NamedTuple

from headrace.core.request import Request
from headrace.core.step import PAGE_TOKENS, pages_for
from headrace.scheduler.memory import allocation_of


class KvTransfer(NamedTuple):
    """A model's kinds of attention layer, which decide the pages to transfer for each of its requests."""

    has_full_layers: bool
    window: int

    def pages(self, req: Request, end: int) -> list[int]:
        """Returns the full-attention layers' pages before index `end`."""
        return allocation_of(req).pages[: end if self.has_full_layers else 0]

    def window_pages(self, req: Request) -> list[int]:
        """Returns the sliding-window layers' pages: the prompt's last page, and those in its window."""
        if not self.window:
            return []
        return allocation_of(req).page_tables[1][
            max(last_page(req) - pages_for(self.window - 1), 0) : last_page(req) + 1
        ]


def last_page(req: Request) -> int:
    return (req.prompt_length - 1) // PAGE_TOKENS
