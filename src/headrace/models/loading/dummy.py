"""Random weights in a model's shape, for benchmarks."""

import math
from typing import Final, cast

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from headrace.backends.dtypes import BFLOAT16, round_to_bfloat16
from headrace.backends.ops import HostArray, Ops
from headrace.models.architecture import Architecture
from headrace.models.loading.storage import DTYPES, Precision
from headrace.models.loading.weights import Weights

_STOCK_VALUES: Final = 1 << 20
_DEVIATION: Final = 0.02


class DummyTensors:
    """The same on every start. A row is a copy of some stretch of one random stock, which is far quicker to make."""

    unread: Final[frozenset[str]] = frozenset()

    def __init__(self, architecture: Architecture, dtype: str) -> None:
        self._architecture = architecture
        self._dtype = DTYPES[dtype] or BFLOAT16
        self._random = np.random.default_rng(0)
        stock = self._random.standard_normal(_STOCK_VALUES, np.float32) * _DEVIATION
        self._stock = round_to_bfloat16(stock) if self._dtype == BFLOAT16 else stock.astype(self._dtype)

    def __contains__(self, name: str) -> bool:
        """Nothing is saved, so nothing optional is found."""
        return False

    def shapes(self) -> dict[str, tuple[int, ...]]:
        census = _Census()
        self._architecture.build(Weights(cast(Ops, census), census, Precision()))
        return census.shapes

    def count_values(self) -> int:
        return sum(map(math.prod, self.shapes().values()))

    def nbytes(self, precision: Precision) -> int:
        return precision.nbytes(self.count_values())

    def read(self, name: str, shape: tuple[int, ...]) -> HostArray:
        if len(shape) == 1:
            return np.full(shape, 0 if name.endswith(".bias") else 1, np.float32)
        rows, width = math.prod(shape[:-1]), shape[-1]
        stretches = sliding_window_view(self._stock.view(f"u{self._dtype.itemsize}"), width)
        return stretches[self._random.integers(len(stretches), size=rows)].view(self._dtype).reshape(shape)


class _Census:
    """Stands in for both the checkpoint and the backend while a model is built, to list what it asks for."""

    def __init__(self) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, shape: tuple[int, ...]) -> HostArray:
        self.shapes[name] = shape
        return np.broadcast_to(np.float16(0), shape)

    def _discard(self, *_: object) -> None:
        return None

    matrix = gated_matrix = mixture = vector = rotary = _discard
