"""Records where a backend keeps each checkpoint tensor, so that weight updates and LoRA adapters can find it."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from headrace.backends.dtypes import widen
from headrace.backends.ops import HostMatrix, LiveOps, LoraWeights, Matrix, Vector, WeightChange
from headrace.backends.quantized import dequantize, input_permutation
from headrace.models.weights.storage import StorageFormat


class MatrixParameter(Struct, frozen=True, eq=False):
    """One checkpoint matrix, and where the backend keeps it.

    The backend's `matrix` may fuse several checkpoint matrices, such as q_proj, k_proj and v_proj. Each is one *part*,
    which vLLM calls a shard.
    """

    matrix: Matrix
    part: int  # this parameter's index among the parts of `matrix`
    num_parts: int  # the number of parts in `matrix`
    shape: tuple[int, int]  # [out_features, in_features]
    storage: StorageFormat
    supports_lora: bool = True
    # Whether this parameter fills all of `matrix`, with one part for each head. MLA's absorbed `kv_b_proj` does.
    per_head: bool = False

    @property
    def nbytes(self) -> int:
        return self.storage.nbytes(math.prod(self.shape))

    def prepare_update(self, ops: LiveOps, name: str, values: HostMatrix) -> WeightChange:
        """Converts `values` to this parameter's format, and returns a function that swaps them in."""
        converted = self.storage.convert(ops, name, values)
        if not self.per_head:
            return ops.prepare_matrix_update(self.matrix, self.part, converted)
        heads = enumerate(np.split(dequantize(converted), self.num_parts))
        return partial(_apply_all, [ops.prepare_matrix_update(self.matrix, head, rows) for head, rows in heads])

    def prepare_lora_update(self, ops: LiveOps, slot: int, parts: Sequence[LoraWeights | None]) -> WeightChange:
        """Returns a function that installs a LoRA adapter's weights in the adapter slot `slot`.

        `parts` has the adapter's lora_A and lora_B for each part of `matrix`, or None for a part that it does not
        adapt.
        """
        if act_order := self.storage.order:
            # The layer permutes its input into GPTQ's activation order, so lora_A's columns must follow.
            columns = input_permutation(act_order)
            parts = [None if pair is None else replace(pair, down=pair.down.take(columns, axis=1)) for pair in parts]
        return ops.prepare_lora_update(self.matrix, slot, parts)

    def read_rows(self, ops: LiveOps, rows: int) -> NDArray[np.float32]:
        """Reads the first `rows` rows back from the backend, with columns in the checkpoint's order."""
        if self.per_head:
            rows_per_head = self.shape[0] // self.num_parts
            starts = enumerate(range(0, min(rows, self.shape[0]), rows_per_head))
            return np.concatenate([ops.read_rows(self.matrix, head, rows - start) for head, start in starts])
        values = ops.read_rows(self.matrix, self.part, rows)
        return values.take(input_permutation(self.storage.order).argsort(), axis=1) if self.storage.order else values


class VectorParameter(Struct, eq=False):
    """One checkpoint vector, such as a bias or a norm's weight. It begins at `start` in the backend's `vector`."""

    vector: Vector
    start: int
    values: NDArray[np.float32]  # the checkpoint's values, without `offset`
    offset: float = 0.0  # a constant that the backend's copy adds to `values`, such as 1 for Gemma's norms

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def prepare_update(self, ops: LiveOps, name: str, values: HostMatrix) -> WeightChange:
        floats = widen(dequantize(values))
        assignment = ops.prepare_vector_update(self.vector, self.start, floats + np.float32(self.offset))
        return partial(_apply_all, [assignment, partial(np.copyto, self.values, floats)])


Parameter = MatrixParameter | VectorParameter


def _apply_all(changes: Sequence[WeightChange]) -> None:
    for change in changes:
        change()
