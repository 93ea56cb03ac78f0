"""What a step costs, by the number of its tokens. Learnt from the steps that ran."""

import math
from functools import lru_cache
from itertools import pairwise
from operator import mul, sub
from typing import Final, NamedTuple

# Between two of these, the cost is a power of the token count.
_KNOTS: Final = (1, 2, 3, 4, 6, 8, 10, 12, 16, 24, 32, 64, 128, 256, 512, math.inf)
_SPANS: Final = [(math.log(low), math.log(high)) for low, high in pairwise(_KNOTS)]
_LEAST_TERM: Final = 0.01  # keeps the curve rising, so that a hopeless guess is never free
_MOST_TERM: Final = 2.0
_LEARNING_RATE: Final = 0.15
_WORST_SURPRISE: Final = 0.3  # in log seconds; more is likelier to be a busy machine than a wrong curve
_FORGETTING: Final = 0.002  # for each step, so that a size which was unlucky is tried again
_FORGETS_EVERY: Final = 32  # steps; in between, steps of one size leave the curve as it is and cost no arithmetic


class _Timed(NamedTuple):
    requests: int
    draft_tokens: int
    seconds: float


class StepCosts:
    """In units of a step of one token. It starts flat up to about `knee` tokens, and proportional beyond.

    Only neighbouring steps are compared, so longer contexts and a slower machine do not bend the curve.
    """

    def __init__(self, knee: float) -> None:
        # The first term is the price of guessing at all, and the rest are the powers.
        self._priors = [_LEAST_TERM, *(max(low**2 / (low**2 + knee**2), _LEAST_TERM) for low in _KNOTS[1:-1]), 1.0]
        self._terms = self._priors
        self._latest: _Timed | None = None
        self._unit_seconds: float | None = None  # as of the latest step without a prompt
        self._steps = 0
        self.of = lru_cache(4096)(self._of)
        self.least_reach = lru_cache(4096)(self._least_reach)

    def seconds(self, tokens: int) -> float | None:
        return self._unit_seconds and self._unit_seconds * self.of(tokens)

    def record(self, requests: int, tokens: int, draft_tokens: int, seconds: float) -> None:
        """`tokens` does not count the guesses."""
        before, self._latest = self._latest, None
        if tokens == requests and seconds > 0:
            self._latest = _Timed(requests, draft_tokens, seconds)
            if before and before.requests == requests and before.draft_tokens != draft_tokens:
                self._learn(before, self._latest)
            self._steps += 1
            if self._steps % _FORGETS_EVERY == 0:
                gaps = zip(self._priors, self._terms, strict=True)
                self._bend(_FORGETTING * _FORGETS_EVERY, [prior - term for prior, term in gaps])
            self._unit_seconds = seconds / self.of(tokens, draft_tokens)

    def _of(self, tokens: int, draft_tokens: int = 0) -> float:
        return math.exp(self._log_cost(_features(tokens, draft_tokens)))

    def _least_reach(self, tokens: int) -> float:
        """No guess pays whose reach is lower. Costs rise unevenly, so a few more tokens may each cost less than one."""
        return tokens * min((self.of(tokens + more) / self.of(tokens) - 1) / more for more in (1, 3, 7))

    def _learn(self, before: _Timed, after: _Timed) -> None:
        """One round of normalised least mean squares."""
        changes = list(
            map(sub, _features(after.requests, after.draft_tokens), _features(before.requests, before.draft_tokens))
        )
        surprise = math.log(after.seconds / before.seconds) - self._log_cost(changes)
        gain = _LEARNING_RATE * _clamp(surprise, -_WORST_SURPRISE, _WORST_SURPRISE)
        self._bend(gain / (sum(change**2 for change in changes) + 0.1), changes)

    def _bend(self, gain: float, changes: list[float]) -> None:
        pairs = zip(self._terms, changes, strict=True)
        self._terms = [_clamp(term + gain * change, _LEAST_TERM, _MOST_TERM) for term, change in pairs]
        self.of.cache_clear()
        self.least_reach.cache_clear()

    def _log_cost(self, features: list[float]) -> float:
        return math.fsum(map(mul, self._terms, features))


class Share:
    """The cost of a draft model's step over that of the served model's."""

    def __init__(self, expected: float) -> None:
        self.value = self._expected = expected
        self._timings = 0

    def record(self, seconds: float, served_seconds: float | None) -> None:
        if seconds > 0 and served_seconds:
            self._timings += 1
            surprise = _clamp(math.log(seconds / served_seconds / self.value), -_WORST_SURPRISE, _WORST_SURPRISE)
            self.value *= math.exp(max(_LEARNING_RATE, 3 / self._timings) * surprise)

    def age(self) -> None:
        self.value += _FORGETTING * (self._expected - self.value)


@lru_cache(4096)
def _features(tokens: int, draft_tokens: int) -> list[float]:
    size = math.log(tokens + draft_tokens)
    return [float(draft_tokens > 0), *(_clamp(size, low, high) - low for low, high in _SPANS)]


def _clamp(value: float, least: float, most: float) -> float:
    return min(max(value, least), most)
