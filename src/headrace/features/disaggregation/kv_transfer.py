"""Which of a request's pages travel. Both workers arrive at the same counts."""

from typing import NamedTuple

from headrace.core.request import Request
from headrace.core.step import PAGE_TOKENS, pages_for
from headrace.scheduler.memory import allocation_of


class KvTransfer(NamedTuple):
    """The same for every request of one model."""

    has_full_layers: bool
    window: int

    def pages(self, req: Request, end: int) -> list[int]:
        """Of the layers without a window, as far as the page `end`."""
        return allocation_of(req).pages[: end if self.has_full_layers else 0]

    def window_pages(self, req: Request) -> list[int]:
        """The prompt's last page, and those that it reads."""
        if not self.window:
            return []
        return allocation_of(req).page_tables[1][
            max(last_page(req) - pages_for(self.window - 1), 0) : last_page(req) + 1
        ]


def last_page(req: Request) -> int:
    return (req.prompt_length - 1) // PAGE_TOKENS
