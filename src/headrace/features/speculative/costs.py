"""A cost model for steps as a function of their token count, learnt from measured step times."""

import math
from functools import lru_cache
from itertools import pairwise
from operator import mul, sub
from typing import Final, NamedTuple

# The cost curve is piecewise linear on log-log axes, and these token counts are its knots. Between two knots, the cost
# grows as a power of the token count. The learnt *terms* are a fixed cost for having any draft tokens, followed by the
# exponent of each interval.
_KNOTS: Final = (1, 2, 3, 4, 6, 8, 10, 12, 16, 24, 32, 64, 128, 256, 512, math.inf)
_LOG_INTERVALS: Final = [(math.log(low), math.log(high)) for low, high in pairwise(_KNOTS)]
# A lower bound on each term keeps the curve rising, so that no draft token is free.
_MIN_TERM: Final = 0.01
_MAX_TERM: Final = 2.0
_LEARNING_RATE: Final = 0.15
# Errors in the logarithm of a time are clamped to this, because a larger one more likely means a busy machine.
_MAX_ERROR: Final = 0.3
# Each step moves the terms back towards their priors by this fraction. Otherwise a token count that was slow once by
# chance would never be tried again.
_FORGETTING: Final = 0.002
# The forgetting is applied once in this many steps, so that the cached costs usually stay valid.
_FORGETS_EVERY: Final = 32


class _Timed(NamedTuple):
    requests: int
    draft_tokens: int
    seconds: float


class StepCosts:
    """Predicts the cost of a step, in units of a one-token step.

    The logarithm of the cost is a dot product of learnt terms with `_features`. The prior curve is flat up to about
    `knee` tokens, and linear beyond. The terms are learnt from the ratio of the times of two consecutive decode steps
    that differ only in their number of draft tokens. Longer contexts or a slower machine therefore do not distort the
    curve.
    """

    def __init__(self, knee: float) -> None:
        # The first term is the fixed cost of verifying any draft tokens, and the rest are the exponents.
        self._priors = [_MIN_TERM, *(max(low**2 / (low**2 + knee**2), _MIN_TERM) for low in _KNOTS[1:-1]), 1.0]
        self._terms = self._priors
        self._latest: _Timed | None = None
        self._unit_seconds: float | None = None  # the time of one unit of cost, as of the latest decode-only step
        self._steps = 0
        self.of = lru_cache(4096)(self._of)
        self.min_accept_prob = lru_cache(4096)(self._min_accept_prob)

    def seconds(self, tokens: int) -> float | None:
        """Returns the predicted time of a step, or None if no step has been timed yet."""
        return self._unit_seconds and self._unit_seconds * self.of(tokens)

    def record(self, requests: int, tokens: int, draft_tokens: int, seconds: float) -> None:
        """Learns from one step's time. `tokens` excludes the draft tokens."""
        before, self._latest = self._latest, None
        if tokens == requests and seconds > 0:
            self._latest = _Timed(requests, draft_tokens, seconds)
            if before and before.requests == requests and before.draft_tokens != draft_tokens:
                self._learn(before, self._latest)
            self._steps += 1
            if self._steps % _FORGETS_EVERY == 0:
                gaps = zip(self._priors, self._terms, strict=True)
                self._adjust(_FORGETTING * _FORGETS_EVERY, [prior - term for prior, term in gaps])
            self._unit_seconds = seconds / self.of(tokens, draft_tokens)

    def _of(self, tokens: int, draft_tokens: int = 0) -> float:
        return math.exp(self._log_cost(_features(tokens, draft_tokens)))

    def _min_accept_prob(self, tokens: int) -> float:
        """Returns the acceptance probability that a draft token needs to be worth adding to a step of `tokens` tokens.

        The cost curve rises unevenly, so adding several tokens may cost less per token than adding one. The cheapest of
        three sizes is used.
        """
        return tokens * min((self.of(tokens + extra) / self.of(tokens) - 1) / extra for extra in (1, 3, 7))

    def _learn(self, before: _Timed, after: _Timed) -> None:
        """Moves the terms towards predicting the ratio of two steps' times, by normalized least mean squares."""
        changes = list(
            map(sub, _features(after.requests, after.draft_tokens), _features(before.requests, before.draft_tokens))
        )
        error = math.log(after.seconds / before.seconds) - self._log_cost(changes)
        gain = _LEARNING_RATE * _clamp(error, -_MAX_ERROR, _MAX_ERROR)
        self._adjust(gain / (sum(change**2 for change in changes) + 0.1), changes)

    def _adjust(self, gain: float, changes: list[float]) -> None:
        pairs = zip(self._terms, changes, strict=True)
        self._terms = [_clamp(term + gain * change, _MIN_TERM, _MAX_TERM) for term, change in pairs]
        self.of.cache_clear()
        self.min_accept_prob.cache_clear()

    def _log_cost(self, features: list[float]) -> float:
        return math.fsum(map(mul, self._terms, features))


class DraftCostRatio:
    """Estimates the cost of a draft model's step relative to the target model's."""

    def __init__(self, expected: float) -> None:
        self.value = self._expected = expected
        self._timings = 0

    def record(self, seconds: float, target_seconds: float | None) -> None:
        if seconds > 0 and target_seconds:
            self._timings += 1
            error = _clamp(math.log(seconds / target_seconds / self.value), -_MAX_ERROR, _MAX_ERROR)
            # The first few timings get a larger learning rate, so that a poor initial estimate is corrected quickly.
            self.value *= math.exp(max(_LEARNING_RATE, 3 / self._timings) * error)

    def age(self) -> None:
        """Moves the estimate slightly back towards its initial value, so that a bad timing does not last."""
        self.value += _FORGETTING * (self._expected - self.value)


@lru_cache(4096)
def _features(tokens: int, draft_tokens: int) -> list[float]:
    """Returns the vector whose dot product with the terms is the logarithm of a step's cost.

    The first entry is 1 if the step has draft tokens. Each further entry belongs to an interval between two knots, and
    is the length of the part of that interval that lies below the step's token count, on a log scale.
    """
    size = math.log(tokens + draft_tokens)
    return [float(draft_tokens > 0), *(_clamp(size, low, high) - low for low, high in _LOG_INTERVALS)]


def _clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)
