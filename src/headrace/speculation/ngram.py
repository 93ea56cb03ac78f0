"""Guesses that a request goes on as its own text did before."""

from bisect import bisect_right
from itertools import count
from typing import Final

from headrace.speculation.budget import Budget
from headrace.speculation.draft import Draft
from headrace.speculation.hit_rates import HitRates

_ORDERS: Final = (4, 2, 1)  # the lengths of the indexed n-grams
_MOST_INDEXED: Final = 4096  # tokens in one step, so that a long prompt holds no stream up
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
        self._seen = 0
        self._latest: dict[int, int] = {}  # by an n-gram's hash, the position after it

    def follow(self, tokens: list[int]) -> None:
        if self.matched:
            self._score(tokens)
        last = len(tokens) - 1  # the n-grams that end the text must not find themselves
        start, end = max(self._seen - 1, 0), min(self._seen + _MOST_INDEXED, last)
        for order in _ORDERS:
            first = max(start - order + 1, 0)
            grams = zip(*(tokens[first + offset : end] for offset in range(order)), strict=False)
            self._latest.update(zip(map(hash, grams), count(first + order)))
        self._seen = end + 1
        if end == last and self.matched < _ORDERS[0]:
            self._search(tokens)

    def _score(self, tokens: list[int]) -> None:
        for token in tokens[self._seen :]:
            hit = token == tokens[self.source]
            self.rates.record(bisect_right(_LENGTHS, self.matched), hit)
            if not hit:
                self.matched = 0
                return
            self.source += 1
            self.matched += 1

    def _search(self, tokens: list[int]) -> None:
        for order in _ORDERS:
            if order > self.matched and (source := self._latest.get(hash(tuple(tokens[-order:])))):
                most = min(source, _LONGEST_CHECKED)
                self.matched = next((n for n in range(most) if tokens[source - 1 - n] != tokens[-1 - n]), most)
                self.source = source
                return


class NgramDrafter:
    def __init__(self) -> None:
        self._rates = HitRates(_PRIORS)
        self._echoes: dict[int, _Echo] = {}  # by lease

    def fill(self, drafts: list[Draft], budget: Budget) -> None:
        known, self._echoes = self._echoes, {}
        for draft in drafts:
            lease, tokens = draft.opening.segment.lease, draft.opening.tokens
            echo = self._echoes[lease] = known.get(lease) or _Echo(HitRates(self._rates))
            echo.follow(tokens)
            while echo.matched and draft.room:
                chance = echo.rates[bisect_right(_LENGTHS, echo.matched + len(draft.tokens))]
                if draft.reach * chance < budget.least_reach:
                    break
                # A source that runs into the guesses is a loop.
                draft.add(tokens[echo.source + len(draft.tokens) % (len(tokens) - echo.source)], chance)
