"""For a model whose generated tokens see the whole prompt, but only a window of the answer."""

from collections.abc import Iterable

from headrace.core.lease import KvLease
from headrace.core.request import Request
from headrace.core.step import PAGE_TOKENS, StepPlan, pages_for
from headrace.scheduler.config import SchedulerConfig
from headrace.scheduler.lists import Lists
from headrace.scheduler.memory import Memory, expected_pages, lease_of
from headrace.scheduler.plugin import Plugin


class AnswerStarts(Plugin):
    """An answer's KV is not what the same tokens have as a prompt, also when it is computed again in chunks."""

    def __init__(self, lists: Lists) -> None:
        self._lists = lists

    def arrived(self, req: Request) -> None:
        req.most_shared = req.prompt_length

    def planned(self, plan: StepPlan, serials: list[int]) -> None:
        for segment, serial in zip(plan.segments, serials, strict=True):
            segment.answer_start = (self._lists.decoding.get(serial) or self._lists.require(serial)).prompt_length


class AnswerMemory(Memory):
    """A lease holds its prompt's pages and then its window's. Its table goes by position, and is stale in between.

    A page that falls out of the window moves to the table's end. So a request that has its window needs nothing more
    of the pool, and whatever else it takes, for a long chunk or for guesses, goes back when that step ends.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        super().__init__(config)
        self._limits = config.limits

    def admit(self, req: Request, hit: list[int]) -> None:
        super().admit(req, hit)
        lease = lease_of(req)
        lease.page_tables = (list(lease.pages),)

    def extend(self, req: Request, tokens: int) -> int:
        return self.lend(lease_of(req), min(req.scheduled + tokens, len(req.tokens))) - req.scheduled

    def grow(self, decoders: list[Request]) -> bool:
        full = [lease for req in decoders if req.scheduled >= _slots(lease := lease_of(req))]
        if not self._add_pages(full):
            return False
        for lease in full:
            _enter_last_page(lease)
        return True

    def lend(self, lease: KvLease, end: int) -> int:
        while _slots(lease) < end and self.cache.available:
            self.cache.grow(lease)
            _enter_last_page(lease)
        return min(end, _slots(lease))

    def take_back(self, lease: KvLease, end: int) -> None:
        (table,) = lease.page_tables
        self.cache.shrink(lease, len(lease.pages) - len(table) + pages_for(end))
        del table[pages_for(end) :]

    def slide(self, reqs: Iterable[Request]) -> None:
        for req in reqs:
            lease, prompt = lease_of(req), pages_for(req.prompt_length)
            (table,), pages = lease.page_tables, lease.pages
            oldest = len(table) - len(pages) + prompt
            for _ in range(oldest, (req.computed + 1 - self._limits.answer_window) // PAGE_TOKENS):
                page = pages.pop(prompt)
                if len(pages) < self._most_pages(req) and _slots(lease) < req.max_length - 1:
                    pages.append(page)
                    table.append(page)
                else:
                    self.cache.pool.give_back([page])
                    self.releases += 1

    def _first_pages(self, req: Request) -> int:
        return min(pages_for(len(req.tokens)), self._most_pages(req))

    def _growth_pages(self, req: Request) -> int:
        return max(min(expected_pages(req), self._most_pages(req)) - len(lease_of(req).pages), 0)

    def _most_pages(self, req: Request) -> int:
        return pages_for(req.prompt_length) + self._limits.answer_pages


def _enter_last_page(lease: KvLease) -> None:
    lease.page_tables[0].append(lease.pages[-1])


def _slots(lease: KvLease) -> int:
    return len(lease.page_tables[0]) * PAGE_TOKENS
