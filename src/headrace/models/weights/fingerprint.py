"""A short hash that tells whether two workers hold the same weights, however each loaded them."""

import hashlib
from typing import Final

from headrace.backends.ops import LiveOps
from headrace.models.weights.loader import Weights
from headrace.models.weights.parameters import MatrixParameter

_SAMPLED_VALUES: Final = 64


def fingerprint(weights: Weights, ops: LiveOps) -> str:
    """Returns a hash of the first few values of every parameter.

    Training changes some of those values, so it changes the hash. An edit to only a few other values goes unnoticed.
    """
    # Flags can change RoPE, which changes the keys in the KV cache, so each RoPE's lowest frequency is hashed too. It
    # is rounded to two digits, because its last bits differ between machines.
    digest = hashlib.blake2b(" ".join(f"{inv_freq:.1e}" for inv_freq in weights.min_inv_freqs).encode(), digest_size=8)
    for _, parameter in sorted(weights.parameters.items()):
        values = parameter.read_rows(ops, 1)[0] if isinstance(parameter, MatrixParameter) else parameter.values
        digest.update(values[:_SAMPLED_VALUES].tobytes())
    return digest.hexdigest()
