"""Tells whether two workers hold the same weights, however each came by them."""

import hashlib
from typing import Final

from headrace.backends.ops import LiveOps
from headrace.models.loading.parameters import MatrixParameter
from headrace.models.loading.weights import Weights

_SAMPLED_VALUES: Final = 64


def fingerprint(weights: Weights, ops: LiveOps) -> str:
    """Of the first values of every tensor, as the backend holds them. Training moves some; a narrow edit may not."""
    # Flags can change the rope, and so the keys. It counts coarsely, since machines differ in its last bits.
    digest = hashlib.blake2b(" ".join(f"{turn:.1e}" for turn in weights.slowest_turns).encode(), digest_size=8)
    for _, held in sorted(weights.held.items()):
        values = held.read_rows(ops, 1)[0] if isinstance(held, MatrixParameter) else held.values
        digest.update(values[:_SAMPLED_VALUES].tobytes())
    return digest.hexdigest()
