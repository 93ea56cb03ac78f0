"""The activation functions."""

import math
from collections.abc import Callable
from typing import Final

import numpy as np

from headrace.backends.ops import CLAMPED_LIMIT, CLAMPED_SLOPE, GatedActivation
from headrace.backends.reference.kv import Floats

ACTIVATIONS: Final[dict[str, Callable[[Floats], Floats]]] = {
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": np.vectorize(lambda x: x * math.erfc(-x / math.sqrt(2)) / 2, otypes=[np.float32]),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "quick_gelu": lambda x: x / (1 + np.exp(-CLAMPED_SLOPE * x)),
    "tanh": np.tanh,
    "relu2": lambda x: np.square(np.maximum(x, 0)),
    "identity": np.copy,
}


def gated(both: Floats, activation: GatedActivation) -> Floats:
    gate, up = np.split(both, 2, axis=-1)
    if activation != "clamped":
        return ACTIVATIONS[activation](gate) * up
    gate, up = np.minimum(gate, CLAMPED_LIMIT), np.clip(up, -CLAMPED_LIMIT, CLAMPED_LIMIT)
    return np.asarray(gate * ACTIVATIONS["sigmoid"](CLAMPED_SLOPE * gate) * (up + 1))
