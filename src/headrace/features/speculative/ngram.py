"""Guesses that a request goes on as its own text did before."""

from bisect import bisect_right
from typing import Final

from headrace.features.speculative.acceptance_rates import HitRates
from headrace.features.speculative.budget import Budget
from headrace.features.speculative.draft import Draft

_ORDERS: Final = (1, 2, 4)  # the lengths of the n-grams that are looked for
_CHARACTERS: Final = 0x110000  # only an image's pseudo-tokens go beyond
_LONGEST_CHECKED: Final = 16  # of a new match
# Guesses are of one kind if they follow matches of about one length.
_LENGTHS: Final = (2, 3, 4, 6, 9, 16)
_PRIORS: Final = (0.15, 0.3, 0.45, 0.55, 0.7, 0.8, 0.93)


class _Echo:
    """The earlier place that one request's text now repeats. It scores its guesses even where no step ran them."""

    def __init__(self, rates: HitRates) -> None:
        self.rates = rates
        self.source = 0  # the position after the match
        self.matched = 0
        # A character for each token. Searching it is quicker than keeping an index, and far quicker than attention.
        self._text = ""

    def follow(self, tokens: list[int]) -> None:
        new = tokens[len(self._text) :]
        if self.matched:
            self._score(tokens, new)
        self._text += "".join([chr(token % _CHARACTERS) for token in new])
        self._search(tokens)

    def _score(self, tokens: list[int], new: list[int]) -> None:
        for token in new:
            hit = token == tokens[self.source]
            self.rates.record(bisect_right(_LENGTHS, self.matched), hit)
            if not hit:
                self.matched = 0
                return
            self.source += 1
            self.matched += 1

    def _search(self, tokens: list[int]) -> None:
        text, end = self._text, len(tokens) - 1  # the n-grams that end the text must not find themselves
        for order in _ORDERS:
            if order > self.matched:
                if (found := text.rfind(text[-order:], 0, end)) < 0:
                    return
                self.source = end = found + order
                self.matched, most = 0, min(end, _LONGEST_CHECKED)
                while self.matched < most and tokens[end - 1 - self.matched] == tokens[-1 - self.matched]:
                    self.matched += 1


class NgramDrafter:
    def __init__(self) -> None:
        self._rates = HitRates(_PRIORS)
        self._echoes: dict[int, _Echo] = {}  # by lease

    def fill(self, drafts: list[Draft], budget: Budget) -> None:
        known, self._echoes = self._echoes, {}
        for draft in drafts:
            allocation, tokens = draft.opening.scheduled_req.allocation, draft.opening.tokens
            echo = self._echoes[allocation] = known.get(allocation) or _Echo(HitRates(self._rates))
            echo.follow(tokens)
            while echo.matched and draft.room:
                chance = echo.rates[bisect_right(_LENGTHS, echo.matched + len(draft.tokens))]
                if draft.reach * chance < budget.least_reach:
                    break
                # A source that runs into the guesses is a loop.
                draft.add(tokens[echo.source + len(draft.tokens) % (len(tokens) - echo.source)], chance)
