"""The manager of a cache group whose generated tokens attend to the prompt and an answer window.

The *answer window* is a sliding window over the generated tokens only. The whole prompt always stays visible.
"""

from collections.abc import Iterable

from headrace.core.request import Request
from headrace.core.step import PAGE_TOKENS, pages_for, pages_spanned
from headrace.kv_cache.full_attention import FullAttentionManager, TreeAllocation
from headrace.kv_cache.group_manager import allocation_of, expected_pages


class AnswerWindowManager(FullAttentionManager):
    """Keeps a request's prompt pages, and recycles the pages of its answer.

    An allocation's `pages` lists the prompt's pages and then the answer window's. Its page table has an entry for every
    position, so the entries between the prompt and the answer window are stale.

    A page that leaves the answer window is appended to the page table again, for the tokens to come. A request with a
    full answer window therefore needs no more pages. If it gets extra pages for a long prefill chunk or for draft
    tokens, they are freed when that step ends.
    """

    skips_pages = True

    def acquire(self, hit: list[int]) -> TreeAllocation:
        pages = super().acquire(hit)
        # The page table needs a list of its own, because it will keep stale entries that `pages.pages` drops.
        pages.table = list(hit)
        return pages

    def admission_pages(self, req: Request) -> int:
        return min(pages_for(len(req.tokens)), self._max_pages(req))

    def append_page(self, pages: TreeAllocation) -> None:
        super().append_page(pages)
        pages.table.append(pages.pages[-1])

    def truncate(self, pages: TreeAllocation, num_pages: int) -> None:
        self._keep_first(pages, len(pages.pages) - len(pages.table) + num_pages)
        del pages.table[num_pages:]

    def remove_skipped_pages(self, reqs: Iterable[Request]) -> bool:
        has_freed = False
        for req in reqs:
            pages, prompt_pages = self.of(allocation_of(req)), pages_for(req.prompt_length)
            table, held = pages.table, pages.pages
            # Both are page table indexes: the oldest answer page still held, and the oldest that the next token reads.
            oldest_held = len(table) - len(held) + prompt_pages
            oldest_needed = (req.computed + 1 - self.spec.window) // PAGE_TOKENS
            for _ in range(oldest_held, oldest_needed):
                page = held.pop(prompt_pages)
                # The request reuses the page if its window is not full yet and it has more tokens to come.
                if len(held) < self._max_pages(req) and len(table) * PAGE_TOKENS < req.max_length - 1:
                    held.append(page)
                    table.append(page)
                else:
                    self.pool.give_back([page])
                    has_freed = True
        return has_freed

    def _growth_pages(self, req: Request) -> int:
        return max(min(expected_pages(req), self._max_pages(req)) - len(self.of(allocation_of(req)).pages), 0)

    def _max_pages(self, req: Request) -> int:
        """Returns the pages that hold the request's prompt and a full answer window."""
        return pages_for(req.prompt_length) + pages_spanned(self.spec.window)
