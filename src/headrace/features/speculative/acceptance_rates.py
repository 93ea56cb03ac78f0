"""Estimates the acceptance rate of each bucket of draft tokens.

A drafter sorts its draft tokens into buckets by how promising they look: by the length of the n-gram match, or by the
draft model's confidence. A bucket's prior is the rate that is assumed before any of its tokens have been verified.
"""

from collections.abc import Sequence
from typing import Final, Self

_PRIOR_WEIGHT: Final = 4.0  # the number of draft tokens that a prior counts as
_REQUEST_MEMORY: Final = 24.0  # roughly how many recent outcomes a request's average covers
_SERVER_MEMORY: Final = 200.0  # roughly how many recent outcomes the server's average covers


class AcceptanceRates:
    """A decaying average of the acceptance rate in each bucket.

    The server has one instance, with fixed priors. Each request has another, which takes the server's rates as its
    priors and passes every outcome on to the server's instance.
    """

    def __init__(self, priors: Sequence[float] | Self) -> None:
        self._priors = priors
        self._decay = 1 - 1 / (_REQUEST_MEMORY if isinstance(priors, AcceptanceRates) else _SERVER_MEMORY)
        self._counts: dict[int, tuple[float, float]] = {}  # accepted and proposed tokens, by bucket

    def __getitem__(self, bucket: int) -> float:
        num_accepted, num_proposed = self._counts.get(bucket, (0.0, 0.0))
        return (num_accepted + _PRIOR_WEIGHT * self._priors[bucket]) / (num_proposed + _PRIOR_WEIGHT)

    def record(self, bucket: int, accepted: bool | None) -> None:
        """Records whether a draft token was accepted.

        None means that nothing was drafted. The counts then only decay, so the rate drifts back to its prior and
        drafting is tried again.
        """
        num_accepted, num_proposed = self._counts.get(bucket, (0.0, 0.0))
        self._counts[bucket] = (
            num_accepted * self._decay + bool(accepted),
            num_proposed * self._decay + (accepted is not None),
        )
        if isinstance(self._priors, AcceptanceRates):
            self._priors.record(bucket, accepted)
