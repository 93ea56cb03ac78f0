"""Estimates the acceptance rate of each bucket of draft tokens."""

from collections.abc import Sequence
from typing import Final, Self

_PRIOR_WEIGHT: Final = 4.0  # in draft tokens
_REQUEST_MEMORY: Final = 24.0
_SERVER_MEMORY: Final = 200.0


class AcceptanceRates:
    """Decaying averages. The server's rates start from fixed priors, and a request's start from the server's."""

    def __init__(self, priors: Sequence[float] | Self) -> None:
        self._priors = priors
        self._keep = 1 - 1 / (_REQUEST_MEMORY if isinstance(priors, AcceptanceRates) else _SERVER_MEMORY)
        self._counts: dict[int, tuple[float, float]] = {}  # accepted and proposed tokens, by bucket

    def __getitem__(self, bucket: int) -> float:
        num_accepted, draft_tokens = self._counts.get(bucket, (0.0, 0.0))
        return (num_accepted + _PRIOR_WEIGHT * self._priors[bucket]) / (draft_tokens + _PRIOR_WEIGHT)

    def record(self, bucket: int, accepted: bool | None) -> None:
        """Records an outcome.

        None means that nothing was drafted: it only decays the counts, so drafting is retried.
        """
        num_accepted, draft_tokens = self._counts.get(bucket, (0.0, 0.0))
        self._counts[bucket] = (
            num_accepted * self._keep + bool(accepted),
            draft_tokens * self._keep + (accepted is not None),
        )
        if isinstance(self._priors, AcceptanceRates):
            self._priors.record(bucket, accepted)
