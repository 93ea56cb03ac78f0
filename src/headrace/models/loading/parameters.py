"""Where a backend keeps each of a checkpoint's tensors."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Final

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from headrace.backends.dtypes import widen
from headrace.backends.ops import HostMatrix, LiveOps, LoraWeights, Matrix, Vector, WeightChange
from headrace.backends.quantized import dense, inputs_in
from headrace.models.loading.storage import Storage

# What older checkpoints save although the config determines it, and the heads that an embedding does without.
_OFTEN_UNUSED: Final = (
    "rotary_emb.inv_freq",
    "position_ids",
    "pooler.dense.weight",
    "pooler.dense.bias",
    "lm_head.weight",
)


class MatrixParameter(Struct, frozen=True, eq=False):
    matrix: Matrix
    part: int
    parts: int  # of `matrix`
    shape: tuple[int, int]
    storage: Storage
    adaptable: bool = True
    by_head: bool = False  # its rows are all of the matrix's parts

    @property
    def nbytes(self) -> int:
        return self.storage.nbytes(math.prod(self.shape))

    def replacement(self, ops: LiveOps, name: str, values: HostMatrix) -> WeightChange:
        converted = self.storage.convert(ops, name, values)
        if not self.by_head:
            return ops.replacement(self.matrix, self.part, converted)
        heads = enumerate(np.split(dense(converted), self.parts))
        return partial(_in_turn, [ops.replacement(self.matrix, head, rows) for head, rows in heads])

    def adaptation(self, ops: LiveOps, slot: int, parts: Sequence[LoraWeights | None]) -> WeightChange:
        """`parts` are for the whole matrix."""
        if order := self.storage.order:
            parts = [pair and replace(pair, down=pair.down.take(inputs_in(order), axis=1)) for pair in parts]
        return ops.adaptation(self.matrix, slot, parts)

    def read_rows(self, ops: LiveOps, rows: int) -> NDArray[np.float32]:
        if self.by_head:
            height = self.shape[0] // self.parts
            starts = enumerate(range(0, min(rows, self.shape[0]), height))
            return np.concatenate([ops.read_rows(self.matrix, head, rows - start) for head, start in starts])
        values = ops.read_rows(self.matrix, self.part, rows)
        return values.take(inputs_in(self.storage.order).argsort(), axis=1) if self.storage.order else values


class VectorParameter(Struct, eq=False):
    vector: Vector
    start: int
    values: NDArray[np.float32]  # as the checkpoint has them
    offset: float = 0.0  # what the backend's are larger by

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def replacement(self, ops: LiveOps, name: str, values: HostMatrix) -> WeightChange:
        floats = widen(dense(values))
        assignment = ops.assignment(self.vector, self.start, floats + np.float32(self.offset))
        return partial(_in_turn, [assignment, partial(np.copyto, self.values, floats)])


Held = MatrixParameter | VectorParameter


def is_often_unused(name: str) -> bool:
    """Whether a model that does not hold this tensor should pass over it in silence."""
    return name.endswith(_OFTEN_UNUSED)


def _in_turn(changes: Sequence[WeightChange]) -> None:
    for change in changes:
        change()
