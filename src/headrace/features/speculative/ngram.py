"""N-gram speculative decoding: drafts the tokens that followed an earlier occurrence of the request's last tokens."""

from bisect import bisect_right
from typing import Final

from headrace.features.speculative.acceptance_rates import AcceptanceRates
from headrace.features.speculative.budget import DraftBudget
from headrace.features.speculative.draft import Draft

_ORDERS: Final = (1, 2, 4)  # the lengths of the n-grams that are looked for
# The number of Unicode code points. Token ids are searched as the characters of a string, and only the placeholder ids
# of image tokens are too large for that, so they wrap around.
_CHARACTERS: Final = 0x110000
_MAX_CHECKED_LENGTH: Final = 16  # how far back a new match is compared to find its length
# Draft tokens are sorted into buckets by the length of the match that precedes them. `_LENGTHS` has the bounds between
# the buckets, and `_PRIORS` has each bucket's initial acceptance rate.
_LENGTHS: Final = (2, 3, 4, 6, 9, 16)
_PRIORS: Final = (0.15, 0.3, 0.45, 0.55, 0.7, 0.8, 0.93)


class _NgramMatch:
    """Tracks a request's *match*: an earlier run of its tokens that equals its last tokens.

    The token after the match predicts the request's next token. Every new token is compared with that prediction, so
    the acceptance rates are learnt even when nothing is drafted.
    """

    def __init__(self, rates: AcceptanceRates) -> None:
        self.rates = rates
        self.source = 0  # the position after the match, whose token is the next prediction
        self.matched = 0  # the length of the match in tokens, or 0 if there is none
        # The text has one character for each token. Searching it is faster than maintaining an index, and takes far
        # less time than attention does.
        self._text = ""

    def follow(self, tokens: list[int]) -> None:
        """Takes in the request's new tokens, and extends the match or looks for another."""
        new = tokens[len(self._text) :]
        if self.matched:
            self._check_predictions(tokens, new)
        self._text += "".join([chr(token % _CHARACTERS) for token in new])
        self._search(tokens)

    def _check_predictions(self, tokens: list[int], new: list[int]) -> None:
        for token in new:
            accepted = token == tokens[self.source]
            self.rates.record(bisect_right(_LENGTHS, self.matched), accepted)
            if not accepted:
                self.matched = 0
                return
            self.source += 1
            self.matched += 1

    def _search(self, tokens: list[int]) -> None:
        """Looks for a longer match, by finding the latest earlier occurrence of each longer n-gram in turn."""
        # The search stops before the last token, or the text's final n-gram would match itself.
        text, end = self._text, len(tokens) - 1
        for order in _ORDERS:
            if order > self.matched:
                if (found := text.rfind(text[-order:], 0, end)) < 0:
                    return
                self.source = end = found + order
                self.matched, limit = 0, min(end, _MAX_CHECKED_LENGTH)
                while self.matched < limit and tokens[end - 1 - self.matched] == tokens[-1 - self.matched]:
                    self.matched += 1


class NgramDrafter:
    """A `Drafter` that copies the tokens after each request's match for as long as they are likely to pay off."""

    def __init__(self) -> None:
        self._rates = AcceptanceRates(_PRIORS)
        self._matches: dict[int, _NgramMatch] = {}  # each request's match, by its KV allocation

    def fill(self, drafts: list[Draft], budget: DraftBudget) -> None:
        previous, self._matches = self._matches, {}
        for draft in drafts:
            allocation, tokens = draft.request.scheduled_req.allocation, draft.request.tokens
            ngram = self._matches[allocation] = previous.get(allocation) or _NgramMatch(AcceptanceRates(self._rates))
            ngram.follow(tokens)
            while ngram.matched and draft.remaining:
                probability = ngram.rates[bisect_right(_LENGTHS, ngram.matched + len(draft.token_ids))]
                if draft.accept_prob * probability < budget.min_accept_prob:
                    break
                # If the copy reaches the end of the request's tokens, the text is repeating in a loop, so the copy
                # starts again from `source`.
                draft.add(tokens[ngram.source + len(draft.token_ids) % (len(tokens) - ngram.source)], probability)
