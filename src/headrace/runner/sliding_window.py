"""How KV memory is divided between the layers that see a whole text and those that see a window. All in pages."""

from typing import Final

from headrace.core.info import Limits
from headrace.core.step import pages_for

_WINDOWS_PER_REQUEST: Final = 2  # its own, and one for the prefix cache
_TEXT_PER_WINDOW_PAGE: Final = 8  # that the prefix cache keeps track of, where no layer stores a whole text


def least_window_pages(limits: Limits) -> int:
    """A window and a chunk, or else the longest request."""
    chunk = pages_for(limits.window - 1) + 1 + pages_for(limits.chunked_prefill_size)
    return min(chunk, pages_for(limits.max_request_tokens))


def most_window_pages(limits: Limits, ratio: float | None) -> int:
    """If memory were no object."""
    pages, least = pages_for(limits.max_total_tokens), least_window_pages(limits)
    if ratio:
        return max(int(pages * ratio), least)
    windows = _WINDOWS_PER_REQUEST * limits.max_running_requests
    return min(pages, windows * (pages_for(limits.window - 1) + 2) + 2 * least)


def divide(equal: int, full_cost: int, window_cost: int, widest: Limits, ratio: float | None) -> tuple[int, int]:
    """The two pools, in the memory that `equal` pages of each would take. The costs are of a token in each."""
    least, context = least_window_pages(widest), pages_for(widest.context_length)
    if equal < least:
        return equal, equal
    budget = equal * (full_cost + window_cost)
    if ratio:
        window = int(budget / (full_cost / ratio + window_cost))
    else:  # one whole context comes first, if that leaves the windows half of the memory
        window = min(equal, max(budget - context * full_cost, budget // 2) // window_cost)
    window = min(max(window, least), pages_for(widest.max_window_tokens))
    full = (budget - window * window_cost) // full_cost if full_cost else context + _TEXT_PER_WINDOW_PAGE * window
    return full, window
