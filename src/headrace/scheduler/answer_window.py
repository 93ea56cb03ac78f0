"""KV cache management for models whose generated tokens attend to the prompt and an answer window."""

from collections.abc import Iterable

from headrace.core.kv_allocation import KvAllocation
from headrace.core.request import Request
from headrace.core.step import PAGE_TOKENS, StepPlan, pages_for
from headrace.scheduler.config import SchedulerConfig
from headrace.scheduler.lists import Lists
from headrace.scheduler.memory import KvCacheManager, allocation_of, expected_pages
from headrace.scheduler.plugin import RequestObserver, StepObserver


class AnswerStarts(RequestObserver, StepObserver):
    """Tells the runner where each prompt ends, and keeps answers out of the prefix cache.

    The same tokens have different KV in an answer than in a prompt, even when the answer is recomputed in chunks.
    """

    def __init__(self, lists: Lists) -> None:
        self._lists = lists

    def on_arrival(self, req: Request) -> None:
        req.max_shared_tokens = req.prompt_length

    def after_plan(self, plan: StepPlan, serials: list[int]) -> None:
        for scheduled_req, serial in zip(plan.scheduled_reqs, serials, strict=True):
            scheduled_req.answer_start = (self._lists.decoding.get(serial) or self._lists.require(serial)).prompt_length


class AnswerWindowManager(KvCacheManager):
    """An allocation holds the prompt's pages, then the answer window's. Page table entries in between are stale.

    A page that leaves the window moves to the end of the table. A request with a full window therefore needs no more
    pages, and any extra that it takes for a long chunk or for draft tokens is returned when that step ends.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        super().__init__(config)
        self._limits = config.limits

    def admit(self, req: Request, hit: list[int]) -> None:
        super().admit(req, hit)
        allocation = allocation_of(req)
        allocation.page_tables = (list(allocation.pages),)

    def extend(self, req: Request, tokens: int) -> int:
        return self.lend(allocation_of(req), min(req.scheduled + tokens, len(req.tokens))) - req.scheduled

    def grow(self, decoding_reqs: list[Request]) -> bool:
        full = [allocation for req in decoding_reqs if req.scheduled >= _slots(allocation := allocation_of(req))]
        if not self._add_pages(full):
            return False
        for allocation in full:
            _enter_last_page(allocation)
        return True

    def lend(self, allocation: KvAllocation, end: int) -> int:
        while _slots(allocation) < end and self.cache.available:
            self.cache.grow(allocation)
            _enter_last_page(allocation)
        return min(end, _slots(allocation))

    def take_back(self, allocation: KvAllocation, end: int) -> None:
        (table,) = allocation.page_tables
        self.cache.shrink(allocation, len(allocation.pages) - len(table) + pages_for(end))
        del table[pages_for(end) :]

    def slide(self, reqs: Iterable[Request]) -> None:
        for req in reqs:
            allocation, prompt = allocation_of(req), pages_for(req.prompt_length)
            (table,), pages = allocation.page_tables, allocation.pages
            oldest = len(table) - len(pages) + prompt
            for _ in range(oldest, (req.computed + 1 - self._limits.answer_window) // PAGE_TOKENS):
                page = pages.pop(prompt)
                if len(pages) < self._max_pages(req) and _slots(allocation) < req.max_length - 1:
                    pages.append(page)
                    table.append(page)
                else:
                    self.cache.pool.give_back([page])
                    self.releases += 1

    def _first_pages(self, req: Request) -> int:
        return min(pages_for(len(req.tokens)), self._max_pages(req))

    def _growth_pages(self, req: Request) -> int:
        return max(min(expected_pages(req), self._max_pages(req)) - len(allocation_of(req).pages), 0)

    def _max_pages(self, req: Request) -> int:
        return pages_for(req.prompt_length) + self._limits.answer_pages


def _enter_last_page(allocation: KvAllocation) -> None:
    allocation.page_tables[0].append(allocation.pages[-1])


def _slots(allocation: KvAllocation) -> int:
    return len(allocation.page_tables[0]) * PAGE_TOKENS
