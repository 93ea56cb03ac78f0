"""Memory for a diffusion model, whose KV is computed, and shared, a block at a time."""

from headrace.core.request import Request
from headrace.core.step import PAGE_TOKENS, pages_for
from headrace.scheduler.config import SchedulerConfig
from headrace.scheduler.memory import KvCacheManager, allocation_of


class DiffusionCacheManager(KvCacheManager):
    """A request holds pages to the end of the block that it fills, however soon its answer must end."""

    def __init__(self, config: SchedulerConfig) -> None:
        super().__init__(config)
        self._size = config.limits.block
        self._longest = config.limits.max_request_tokens

    def whole(self, tokens: int) -> int:
        """How many of them are in whole blocks."""
        return tokens - tokens % self._size

    def block(self, req: Request) -> range:
        """The positions of the one that it fills next. If it asks for no token, only those that it has."""
        known = len(req.tokens)
        return range(self.whole(known), self._end(known) if known < req.max_length else known)

    def match(self, req: Request) -> list[int]:
        hit = super().match(req)
        return hit[: self.whole(len(hit) * PAGE_TOKENS) // PAGE_TOKENS]

    def grow(self, decoders: list[Request]) -> bool:
        """Give each the slots of its block."""
        wanted = [
            allocation_of(req)
            for req in decoders
            for _ in range(self._first_pages(req) - len(allocation_of(req).pages))
        ]
        return self._add_pages(wanted)

    def _first_pages(self, req: Request) -> int:
        return pages_for(self.block(req).stop)

    def _growth_pages(self, req: Request) -> int:
        """As for a decoder, but by a block at least."""
        expected = len(req.tokens) + max(self._size, PAGE_TOKENS) + req.output_length // 2
        return pages_for(self._end(min(expected, req.max_length - 1))) - len(allocation_of(req).pages)

    def _end(self, position: int) -> int:
        """Of the block around it. The context's last block may be short."""
        return min(self.whole(position) + self._size, self._longest)
