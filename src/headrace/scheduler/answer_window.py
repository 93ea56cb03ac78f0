"""For a model whose generated tokens see the whole prompt, but only a window of the answer."""

from collections.abc import Iterable

from headrace.core.kv_allocation import KvAllocation
from headrace.core.request import Request
from headrace.core.step import PAGE_TOKENS, StepPlan, pages_for
from headrace.scheduler.config import SchedulerConfig
from headrace.scheduler.lists import Lists
from headrace.scheduler.memory import KvCacheManager, allocation_of, expected_pages
from headrace.scheduler.plugin import Plugin


class AnswerStarts(Plugin):
    """An answer's KV is not what the same tokens have as a prompt, also when it is computed again in chunks."""

    def __init__(self, lists: Lists) -> None:
        self._lists = lists

    def arrived(self, req: Request) -> None:
        req.most_shared = req.prompt_length

    def planned(self, plan: StepPlan, serials: list[int]) -> None:
        for scheduled_req, serial in zip(plan.scheduled_reqs, serials, strict=True):
            scheduled_req.answer_start = (self._lists.decoding.get(serial) or self._lists.require(serial)).prompt_length


class AnswerWindowManager(KvCacheManager):
    """A lease holds its prompt's pages and then its window's. Its table goes by position, and is stale in between.

    A page that falls out of the window moves to the table's end. So a request that has its window needs nothing more
    of the pool, and whatever else it takes, for a long chunk or for guesses, goes back when that step ends.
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

    def grow(self, decoders: list[Request]) -> bool:
        full = [allocation for req in decoders if req.scheduled >= _slots(allocation := allocation_of(req))]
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
                if len(pages) < self._most_pages(req) and _slots(allocation) < req.max_length - 1:
                    pages.append(page)
                    table.append(page)
                else:
                    self.cache.pool.give_back([page])
                    self.releases += 1

    def _first_pages(self, req: Request) -> int:
        return min(pages_for(len(req.tokens)), self._most_pages(req))

    def _growth_pages(self, req: Request) -> int:
        return max(min(expected_pages(req), self._most_pages(req)) - len(allocation_of(req).pages), 0)

    def _most_pages(self, req: Request) -> int:
        return pages_for(req.prompt_length) + self._limits.answer_pages


def _enter_last_page(allocation: KvAllocation) -> None:
    allocation.page_tables[0].append(allocation.pages[-1])


def _slots(allocation: KvAllocation) -> int:
    return len(allocation.page_tables[0]) * PAGE_TOKENS
