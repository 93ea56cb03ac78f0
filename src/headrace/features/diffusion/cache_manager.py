"""The KV cache manager of a dLLM, whose KV is computed and shared a block at a time."""

from headrace.core.request import Request
from headrace.core.step import PAGE_TOKENS, pages_for
from headrace.scheduler.config import SchedulerConfig
from headrace.scheduler.memory import KvCacheManager, allocation_of


class DiffusionCacheManager(KvCacheManager):
    """A request holds pages up to the end of its current block, even if its output must end sooner."""

    def __init__(self, config: SchedulerConfig) -> None:
        super().__init__(config)
        self._size = config.limits.block
        self._max_tokens = config.limits.max_request_tokens

    def round_down(self, tokens: int) -> int:
        """Rounds a token count down to whole blocks."""
        return tokens - tokens % self._size

    def block(self, req: Request) -> range:
        """Returns the positions of the request's next block. If no more tokens are due, it ends with the known ones."""
        known = len(req.tokens)
        return range(self.round_down(known), self._end(known) if known < req.max_length else known)

    def match(self, req: Request) -> list[int]:
        hit = super().match(req)
        return hit[: self.round_down(len(hit) * PAGE_TOKENS) // PAGE_TOKENS]

    def grow(self, reqs: list[Request]) -> bool:
        """Allocates pages for each request's current block. Returns False if the pool is too small."""
        wanted = [
            allocation_of(req) for req in reqs for _ in range(self._first_pages(req) - len(allocation_of(req).pages))
        ]
        return self._add_pages(wanted)

    def _first_pages(self, req: Request) -> int:
        return pages_for(self.block(req).stop)

    def _growth_pages(self, req: Request) -> int:
        """Returns the pages to reserve for growth: as for ordinary decoding, but at least a block's worth."""
        expected = len(req.tokens) + max(self._size, PAGE_TOKENS) + req.output_length // 2
        return pages_for(self._end(min(expected, req.max_length - 1))) - len(allocation_of(req).pages)

    def _end(self, position: int) -> int:
        """Returns the end of the block that contains `position`. The context's last block may be short."""
        return min(self.round_down(position) + self._size, self._max_tokens)
