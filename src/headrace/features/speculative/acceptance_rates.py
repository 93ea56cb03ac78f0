"""How often guesses of each kind have been right."""

from collections.abc import Sequence
from typing import Final, Self

_PRIOR_WEIGHT: Final = 4.0  # in guesses
_REQUEST_MEMORY: Final = 24.0
_SERVER_MEMORY: Final = 200.0


class HitRates:
    """A server's rates start from fixed ones, and a request's from the server's. Old outcomes count for less."""

    def __init__(self, priors: Sequence[float] | Self) -> None:
        self._priors = priors
        self._keep = 1 - 1 / (_REQUEST_MEMORY if isinstance(priors, HitRates) else _SERVER_MEMORY)
        self._counts: dict[int, tuple[float, float]] = {}  # hits and guesses, by kind

    def __getitem__(self, kind: int) -> float:
        hits, draft_tokens = self._counts.get(kind, (0.0, 0.0))
        return (hits + _PRIOR_WEIGHT * self._priors[kind]) / (draft_tokens + _PRIOR_WEIGHT)

    def record(self, kind: int, hit: bool | None) -> None:
        """None is a guess that was not made. It only ages the others, so that guessing is tried again in time."""
        hits, draft_tokens = self._counts.get(kind, (0.0, 0.0))
        self._counts[kind] = hits * self._keep + bool(hit), draft_tokens * self._keep + (hit is not None)
        if isinstance(self._priors, HitRates):
            self._priors.record(kind, hit)
