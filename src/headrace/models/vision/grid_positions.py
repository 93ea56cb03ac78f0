"""Learned 2-D position embeddings that are the sum of one for a patch's column (x) and one for its row (y)."""

from functools import partial

import numpy as np

from headrace.backends.ops import HostMatrix
from headrace.backends.quantized import dequantize
from headrace.models.vision.chunking import FloatArray
from headrace.models.weights.loader import Weights
from headrace.models.weights.mapping import MappedTensor, Shape


def map_position_table(name: str, shape: Shape, axis: int) -> list[MappedTensor]:
    """Splits a tensor that holds both tables along `axis` into the two matrices that `GridPositions` loads."""
    table_shape = shape[:axis] + shape[axis + 1 :]
    return [
        MappedTensor(f"{name}.{coordinate}.weight", table_shape, partial(_take_table, index, axis))
        for index, coordinate in enumerate("xy"[: shape[axis]])
    ]


def _take_table(index: int, axis: int, values: HostMatrix) -> HostMatrix:
    return np.asarray(dequantize(values).take(index, axis))


class GridPositions:
    def __init__(self, weights: Weights, name: str, positions: int, width: int) -> None:
        self._ops = weights.embedding_ops
        self._x, self._y = (
            weights.linear({f"{name}.{coordinate}": positions}, width, role="unquantized").weight for coordinate in "xy"
        )

    def for_grid(self, rows: int, columns: int) -> FloatArray:
        """Returns the embedding of each patch, row by row: [rows * columns, width]."""
        by_row, by_column = self._ops.read_rows(self._y, 0, rows), self._ops.read_rows(self._x, 0, columns)
        return (by_row[:, None] + by_column).reshape(rows * columns, -1)
