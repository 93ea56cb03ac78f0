"""The draft model's state for each request: how much KV it has computed, and its acceptance rates."""

from bisect import bisect_right
from collections.abc import Hashable
from typing import Final

from headrace.core.step import PAGE_TOKENS, DraftRequest, pages_for
from headrace.features.speculative.acceptance_rates import AcceptanceRates

# Draft tokens are sorted into buckets by the probability that the draft model gave them, and `PRIORS` has each bucket's
# initial acceptance rate. An extra, last bucket averages over all draft tokens. It predicts the acceptance of a token
# that has not been sampled yet, and whose probability is therefore unknown.
_CONFIDENCE_BOUNDS: Final = (0.2, 0.35, 0.5, 0.7, 0.9)
PRIORS: Final = (0.25, 0.4, 0.55, 0.7, 0.85, 0.97, 0.65)
_NOT_SAMPLED: Final = len(PRIORS) - 1


class DraftModelState:
    """Tracks how much of one request the draft model has computed, and how often its draft tokens are accepted.

    The draft model's KV pool uses the target model's page numbers, so it needs no allocator. However, the draft model
    may never have computed a page that is a prefix hit for the target model. All requests therefore share `prefixes`,
    which maps each full page of the draft model's pool to a hash of the prefix that the page holds.

    A draft model with recurrent state has no checkpoints, so it computes each request from the start. It cannot take
    back a rejected token either. The state after the request's real tokens therefore stays in the first of
    `state_slots`, and the draft tokens advance a copy in the second.
    """

    def __init__(
        self, request: DraftRequest, prefixes: dict[int, int], rates: AcceptanceRates, is_recurrent: bool
    ) -> None:
        self.gave_up = False  # whether drafting has stopped for this request
        self.computed = 0  # the number of tokens whose KV the draft model has
        self.state_slots: range | None = None  # assigned when a recurrent draft model first runs on the request
        self._is_recurrent = is_recurrent
        self._prefixes = prefixes
        self._rates = rates
        self._previous_length = len(request.tokens)  # the request's length at the previous step
        self._sampled: list[tuple[int, int]] = []  # this step's tokens, each with its bucket
        self._prefix_hash: Hashable = request.scope  # a hash of the pages recorded so far
        self._recorded_pages = 0
        # Count as computed the leading pages for which the draft model's pool already holds this request's prefix.
        for page in request.scheduled_req.page_tables[0][: request.scheduled_req.start // PAGE_TOKENS]:
            if is_recurrent or prefixes.get(page) != self._hash_with_next_page(request):
                break
            self.computed += PAGE_TOKENS
            self._record_pages(request)

    @property
    def next_accept_prob(self) -> float:
        """The acceptance rate that is expected of a draft token that has not been sampled yet."""
        return self._rates[_NOT_SAMPLED]

    def follow(self, request: DraftRequest) -> None:
        """Records which of the last step's draft tokens were accepted, and discards the KV of the rest."""
        num_accepted = 0
        for (draft_token, bucket), token in zip(self._sampled, request.tokens[self._previous_length :], strict=False):
            self._rates.record(bucket, draft_token == token)
            self._rates.record(_NOT_SAMPLED, draft_token == token)
            if draft_token != token:
                break
            num_accepted += 1
        if not self._sampled:
            self._rates.record(_NOT_SAMPLED, None)
        if self._is_recurrent:
            # The accepted draft tokens are run again, in one pass with the token after them. If there is no new token
            # to run, the state is already past the position to sample from.
            kept = min(self.computed, self._previous_length)
            self.computed = kept if kept < len(request.tokens) else 0
        else:
            self.computed = min(self.computed, self._previous_length + num_accepted, len(request.tokens) - 1)
        self._sampled, self._previous_length = [], len(request.tokens)
        self._record_pages(request)

    def mark_computed(self, request: DraftRequest, count: int) -> None:
        """Counts the next `count` tokens as computed, just before the draft model runs on them.

        The step overwrites those tokens' pages, so the pages' entries in `prefixes` are removed.
        """
        start, self.computed = self.computed, self.computed + count
        for page in request.scheduled_req.page_tables[0][start // PAGE_TOKENS : pages_for(self.computed)]:
            self._prefixes.pop(page, None)

    def record_sample(self, token: int, probability: float) -> float:
        """Records a draft token, and returns the probability that the target model samples it too."""
        bucket = bisect_right(_CONFIDENCE_BOUNDS, probability)
        self._sampled.append((token, bucket))
        return self._rates[bucket]

    def _record_pages(self, request: DraftRequest) -> None:
        """Enters in `prefixes` each page that the draft model has filled since the last call."""
        while self._recorded_pages < self.computed // PAGE_TOKENS and not self.gave_up:
            page = request.scheduled_req.page_tables[0][self._recorded_pages]
            self._prefix_hash = self._prefixes[page] = self._hash_with_next_page(request)
            self._recorded_pages += 1

    def _hash_with_next_page(self, request: DraftRequest) -> int:
        """Returns the hash of the prefix that ends with the first page that is not yet recorded."""
        start = self._recorded_pages * PAGE_TOKENS
        return hash((self._prefix_hash, *request.tokens[start : start + PAGE_TOKENS]))
