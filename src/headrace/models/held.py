"""Where a backend keeps each of a checkpoint's tensors."""

import math
from typing import Final

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.backends.ops import Matrix, Vector
from headrace.models.storage import Storage

# What older checkpoints save although the config determines it, and the heads that an embedding does without.
_OFTEN_UNUSED: Final = (
    "rotary_emb.inv_freq",
    "position_ids",
    "pooler.dense.weight",
    "pooler.dense.bias",
    "lm_head.weight",
)


class HeldMatrix(Struct, frozen=True, eq=False):
    matrix: Matrix
    part: int
    parts: int  # of `matrix`
    shape: tuple[int, int]
    storage: Storage

    @property
    def nbytes(self) -> int:
        return self.storage.nbytes(math.prod(self.shape))


class HeldVector(Struct, eq=False):
    vector: Vector
    start: int
    values: NDArray[np.float32]  # a copy of the backend's

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


Held = HeldMatrix | HeldVector


def is_often_unused(name: str) -> bool:
    """Whether a model that does not hold this tensor should pass over it in silence."""
    return name.endswith(_OFTEN_UNUSED)
