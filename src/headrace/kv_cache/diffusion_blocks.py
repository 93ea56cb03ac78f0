"""The manager of a diffusion model's cache group, whose KV is computed and shared a block at a time.

A block diffusion model generates a fixed number of tokens together, by denoising them over several steps. In this
module, "block" always means such a run of tokens, and never a KV page.
"""

from collections.abc import Sequence

from headrace.core.cache_group import PoolSpec
from headrace.core.info import Limits
from headrace.core.kv_allocation import Namespace
from headrace.core.request import Request
from headrace.core.step import PAGE_TOKENS, pages_for
from headrace.kv_cache.full_attention import FullAttentionManager, TreeAllocation
from headrace.kv_cache.group_manager import allocation_of


class DiffusionBlocks:
    """Where a diffusion model's blocks begin and end."""

    def __init__(self, limits: Limits) -> None:
        self.size = limits.block
        self._max_tokens = limits.max_request_tokens

    def round_down(self, tokens: int) -> int:
        return tokens - tokens % self.size

    def end_of(self, position: int) -> int:
        """Returns the end of the block that contains `position`. The context's last block may be short."""
        return min(self.round_down(position) + self.size, self._max_tokens)

    def next_block(self, req: Request) -> range:
        """Returns the positions of the next block that the request denoises.

        If the request will generate no more tokens, the range stops at its last known token.
        """
        known = len(req.tokens)
        return range(self.round_down(known), self.end_of(known) if known < req.max_length else known)


class DiffusionBlockManager(FullAttentionManager):
    """Manages a diffusion model's cache group.

    A request holds pages up to the end of its current block, even if its output must end sooner. A prefix cache hit is
    rounded down to whole blocks, because a token's KV depends on its whole block.
    """

    def __init__(self, index: int, spec: PoolSpec, blocks: DiffusionBlocks) -> None:
        super().__init__(index, spec, blocks.size)
        self._blocks = blocks

    def match_prefix(self, req: Request, namespace: Namespace, max_pages: int) -> list[int]:
        hit = super().match_prefix(req, namespace, max_pages)
        return hit[: self._blocks.round_down(len(hit) * PAGE_TOKENS) // PAGE_TOKENS]

    def admission_pages(self, req: Request) -> int:
        return pages_for(self._blocks.next_block(req).stop)

    def pages_for_decode(self, reqs: Sequence[Request]) -> list[TreeAllocation]:
        wanted = []
        for req in reqs:
            pages = self.of(allocation_of(req))
            wanted += [pages] * (self.admission_pages(req) - len(pages.table))
        return wanted

    def _growth_pages(self, req: Request) -> int:
        """Returns the pages to reserve for growth: as for ordinary decoding, but at least a block's worth."""
        expected = len(req.tokens) + max(self._blocks.size, PAGE_TOKENS) + req.output_length // 2
        end = self._blocks.end_of(min(expected, req.max_length - 1))
        return pages_for(end) - len(self.of(allocation_of(req)).table)
