"""Divides one budget of bytes between the KV pools of a model's cache groups."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Final

from msgspec import Struct

from headrace.core.cache_group import CacheKind, PoolSpec
from headrace.core.step import PAGE_TOKENS, pages_for, pages_spanned

# If memory allows, a sliding-window pool holds two sliding windows for each running request: the one that the request
# is using, and one that stays in the prefix cache.
_WINDOWS_PER_REQUEST: Final = 2
# If no layer has full attention, the primary cache group has no layers, so its pages cost no memory. It then gets this
# many pages for each page of the largest sliding-window pool, for its prefix cache.
_FULL_PAGES_PER_WINDOW_PAGE: Final = 8


class GroupCost(Struct, frozen=True):
    """What sizing needs to know of a cache group."""

    bytes_per_token: int
    kind: CacheKind = CacheKind.FULL
    window: int = 0  # the group's window in tokens, as in `PoolSpec`
    # The pool's size relative to the other pools that hold whole sequences. It is above 1 for HiSparse's host pool.
    scale: float = 1
    # The rest describes a recurrent group, whose pool is sized in `state_pool.py` before the KV pools are.
    bytes_per_slot: int = 0
    bytes_per_draft_token: int = 0
    max_draft_tokens: int = 0  # for each running request
    fixed_slots: int = 0  # the pool's size, if it does not depend on memory, as in a draft model


class PoolSizes(Struct, frozen=True):
    """The pools' sizes, in pages."""

    pages: int  # the size of each pool that holds whole sequences
    window_pages: list[int]  # the size of each sliding-window pool


class PoolSizer:
    """Sizes the pools that hold whole sequences, and the sliding-window pools.

    Most pools hold whole sequences. They all get the same number of pages, up to `max_pages`, times their
    `GroupCost.scale`. The sliding-window pools all aim for one common page count, called the *level*. Each of them
    clamps the level to its own minimum and maximum.

    A budget is given in bytes divided by `PAGE_TOKENS`. In that unit, the cost of a page is simply the cache group's
    bytes per token. `full_cost` is the cost of one page in every pool that holds whole sequences, and `window_cost` is
    the cost of one page in every sliding-window pool.
    """

    def __init__(
        self, groups: Sequence[GroupCost], max_pages: int, context: int, running: int, chunk: int, ratio: float | None
    ) -> None:
        self._groups = groups
        self._context_pages = pages_for(context)
        self._ratio = ratio  # --swa-full-tokens-ratio
        self.windows: Final = [group for group in groups if group.kind is CacheKind.SLIDING_WINDOW]
        self.full_cost: Final = sum(int(g.scale * g.bytes_per_token) for g in groups if g not in self.windows)
        self.window_cost: Final = sum(group.bytes_per_token for group in self.windows)
        # The smallest usable pool holds one window and one prefill chunk, or the longest request if that is less.
        spans = [pages_spanned(group.window) for group in self.windows]
        self._min_window_pages = [min(span + pages_for(chunk), self._context_pages, max_pages) for span in spans]
        max_window_pages = [
            max(int(max_pages * ratio), min_pages)
            if ratio
            else min(max_pages, _WINDOWS_PER_REQUEST * running * (span + 1) + 2 * min_pages)
            for span, min_pages in zip(spans, self._min_window_pages, strict=True)
        ]
        self.unconstrained: Final = PoolSizes(max_pages, max_window_pages)
        self.min_window_budget: Final = self._cost_of(self._min_window_pages)

    def fill_windows(self, budget: int) -> PoolSizes:
        """Gives `max_pages` to the pools of whole sequences, and the rest of the budget to the sliding windows."""
        pages = self.unconstrained.pages
        spare = budget - pages * self.full_cost
        # Find the highest level that the rest of the budget can pay for.
        level = bisect_right(range(spare + 1), spare, key=lambda level: self._cost_of(self._clamped(level))) - 1
        return PoolSizes(pages, self._clamped(level))

    def divide(self, equal_pages: int) -> PoolSizes:
        """Returns sizes that together take at most the memory of `equal_pages` pages in every pool."""
        if not self.windows or equal_pages < max(self._min_window_pages):
            return PoolSizes(equal_pages, [min(equal_pages, limit) for limit in self.unconstrained.window_pages])
        full_cost, window_cost = self.full_cost, self.window_cost
        budget = equal_pages * (full_cost + window_cost)
        if self._ratio:
            level = int(budget / (full_cost / self._ratio + window_cost))
        else:
            # The pools of whole sequences first get room for one context, but at most half of the memory.
            level = min(equal_pages, max(budget - self._context_pages * full_cost, budget // 2) // window_cost)
        window_pages = self._clamped(level)
        if not full_cost:
            return PoolSizes(self._context_pages + _FULL_PAGES_PER_WINDOW_PAGE * max(window_pages), window_pages)
        return PoolSizes((budget - self._cost_of(window_pages)) // full_cost, window_pages)

    def pools(self, sizes: PoolSizes, state_slots: int) -> tuple[PoolSpec, ...]:
        window_pages = iter(sizes.window_pages)

        def pool_of(group: GroupCost) -> PoolSpec:
            if group.kind is CacheKind.RECURRENT:
                return PoolSpec(0, group.kind, state_slots=state_slots, max_draft_tokens=group.max_draft_tokens)
            pages = next(window_pages) if group in self.windows else round(sizes.pages * group.scale)
            return PoolSpec(pages * PAGE_TOKENS, group.kind, group.window)

        return tuple(map(pool_of, self._groups))

    def _clamped(self, level: int) -> list[int]:
        bounds = zip(self._min_window_pages, self.unconstrained.window_pages, strict=True)
        return [min(max(level, min_pages), max_pages) for min_pages, max_pages in bounds]

    def _cost_of(self, window_pages: list[int]) -> int:
        return sum(pages * group.bytes_per_token for pages, group in zip(window_pages, self.windows, strict=True))
