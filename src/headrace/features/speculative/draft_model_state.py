"""The draft model's state for each request: how much KV it has computed, and its acceptance rates."""

from bisect import bisect_right
from collections.abc import Hashable
from typing import Final

from headrace.core.step import PAGE_TOKENS, DraftSlots, pages_for
from headrace.features.speculative.acceptance_rates import AcceptanceRates

# Draft tokens are bucketed by the draft model's confidence. The last bucket is for a token not yet sampled.
_CONFIDENCE_BOUNDS: Final = (0.2, 0.35, 0.5, 0.7, 0.9)
PRIORS: Final = (0.25, 0.4, 0.55, 0.7, 0.85, 0.97, 0.65)
_NOT_SAMPLED: Final = len(PRIORS) - 1


class DraftModelState:
    """The draft model's KV pool uses the target model's page numbers, so it needs no allocator.

    `prefixes` maps each full page of that pool to a hash of the prefix that it holds, so a prefix hit can serve both
    models.
    """

    def __init__(self, slots: DraftSlots, prefixes: dict[int, int], rates: AcceptanceRates) -> None:
        self.gave_up = False
        self.computed = 0
        self._prefixes = prefixes
        self._rates = rates
        self._known = len(slots.tokens)
        self._sampled: list[tuple[int, int]] = []  # this step's tokens, each with its bucket
        self._prefix: Hashable = slots.scope  # a hash of the pages recorded so far
        self._recorded_pages = 0
        for page in slots.scheduled_req.page_tables[0][: slots.scheduled_req.start // PAGE_TOKENS]:
            if prefixes.get(page) != self._with_next_page(slots):
                break
            self.computed += PAGE_TOKENS
            self._record_pages(slots)

    @property
    def next_chance(self) -> float:
        return self._rates[_NOT_SAMPLED]

    def follow(self, slots: DraftSlots) -> None:
        """Records which of the last step's draft tokens were accepted, and discards the KV of the rest."""
        right = 0
        for (draft_token, bucket), token in zip(self._sampled, slots.tokens[self._known :], strict=False):
            self._rates.record(bucket, draft_token == token)
            self._rates.record(_NOT_SAMPLED, draft_token == token)
            if draft_token != token:
                break
            right += 1
        if not self._sampled:
            self._rates.record(_NOT_SAMPLED, None)
        self.computed = min(self.computed, self._known + right, len(slots.tokens) - 1)
        self._sampled, self._known = [], len(slots.tokens)
        self._record_pages(slots)

    def read(self, slots: DraftSlots, count: int) -> None:
        """Accounts for `count` tokens that the draft model is about to compute, overwriting their pages."""
        start, self.computed = self.computed, self.computed + count
        for page in slots.scheduled_req.page_tables[0][start // PAGE_TOKENS : pages_for(self.computed)]:
            self._prefixes.pop(page, None)

    def record_sample(self, token: int, probability: float) -> float:
        """Records a draft token, and returns the probability that the target model samples it too."""
        bucket = bisect_right(_CONFIDENCE_BOUNDS, probability)
        self._sampled.append((token, bucket))
        return self._rates[bucket]

    def _record_pages(self, slots: DraftSlots) -> None:
        while self._recorded_pages < self.computed // PAGE_TOKENS and not self.gave_up:
            self._prefix = self._prefixes[slots.scheduled_req.page_tables[0][self._recorded_pages]] = (
                self._with_next_page(slots)
            )
            self._recorded_pages += 1

    def _with_next_page(self, slots: DraftSlots) -> int:
        start = self._recorded_pages * PAGE_TOKENS
        return hash((self._prefix, *slots.tokens[start : start + PAGE_TOKENS]))
