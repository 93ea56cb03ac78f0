"""Divides KV memory between the full-attention layers and the sliding-window layers. All sizes are in pages."""

from typing import Final

from headrace.core.info import Limits
from headrace.core.step import pages_for

_WINDOWS_PER_REQUEST: Final = 2  # the request's own window, and one for the prefix cache
_FULL_PAGES_PER_WINDOW_PAGE: Final = 8  # full pages that the prefix cache tracks if no layer has full attention


def min_window_pages(limits: Limits) -> int:
    """Returns the smallest usable pool: one sliding window and one prefill chunk, or the longest request if less."""
    chunk = pages_for(limits.window - 1) + 1 + pages_for(limits.chunked_prefill_size)
    return min(chunk, pages_for(limits.max_request_tokens))


def max_window_pages(limits: Limits, ratio: float | None) -> int:
    """Returns the size of the sliding-window pool with unlimited memory."""
    pages, min_pages = pages_for(limits.max_total_tokens), min_window_pages(limits)
    if ratio:
        return max(int(pages * ratio), min_pages)
    windows = _WINDOWS_PER_REQUEST * limits.max_running_requests
    return min(pages, windows * (pages_for(limits.window - 1) + 2) + 2 * min_pages)


def divide_pools(
    equal_pages: int, full_cost: int, window_cost: int, unconstrained: Limits, ratio: float | None
) -> tuple[int, int]:
    """Returns the sizes of the full-attention pool and the sliding-window pool.

    Together they take the memory of `equal_pages` pages in each. The costs are bytes per token.
    """
    min_pages, context = min_window_pages(unconstrained), pages_for(unconstrained.context_length)
    if equal_pages < min_pages:
        return equal_pages, equal_pages
    budget = equal_pages * (full_cost + window_cost)
    if ratio:
        window = int(budget / (full_cost / ratio + window_cost))
    else:  # the full-attention pool first gets room for one context, but at most half of the memory
        window = min(equal_pages, max(budget - context * full_cost, budget // 2) // window_cost)
    window = min(max(window, min_pages), pages_for(unconstrained.max_window_tokens))
    full = (budget - window * window_cost) // full_cost if full_cost else context + _FULL_PAGES_PER_WINDOW_PAGE * window
    return full, window
