"""Random weights in a model's shape, for benchmarks."""

import math
from typing import Final, cast

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from headrace.backends.dtypes import BFLOAT16, round_to_bfloat16
from headrace.backends.ops import HostArray, Ops
from headrace.models.architecture import Architecture
from headrace.models.loading.estimate import NoBackend
from headrace.models.weights.loader import Weights
from headrace.models.weights.storage import DTYPES, Precision

_BUFFER_SIZE: Final = 1 << 20
_STD: Final = 0.02


class DummyTensors:
    """Deterministic random tensors.

    Each row is a slice of one random buffer, because copying is much faster than generating new values.
    """

    unread: Final[frozenset[str]] = frozenset()

    def __init__(self, architecture: Architecture, dtype: str) -> None:
        self._architecture = architecture
        self._dtype = DTYPES[dtype] or BFLOAT16
        self._random = np.random.default_rng(0)
        buffer = self._random.standard_normal(_BUFFER_SIZE, np.float32) * _STD
        self._buffer = round_to_bfloat16(buffer) if self._dtype == BFLOAT16 else buffer.astype(self._dtype)

    def __contains__(self, name: str) -> bool:
        """Always False, so that a model loads none of its optional tensors."""
        return False

    def shapes(self) -> dict[str, tuple[int, ...]]:
        recorder = _ShapeRecorder()
        self._architecture.build(Weights(cast(Ops, NoBackend()), recorder, Precision()))
        return recorder.shapes

    def count_values(self) -> int:
        return sum(map(math.prod, self.shapes().values()))

    def nbytes(self, precision: Precision) -> int:
        return precision.nbytes(self.count_values())

    def read(self, name: str, shape: tuple[int, ...]) -> HostArray:
        if len(shape) == 1:
            return np.full(shape, 0 if name.endswith(".bias") else 1, np.float32)
        rows, width = math.prod(shape[:-1]), shape[-1]
        slices = sliding_window_view(self._buffer.view(f"u{self._dtype.itemsize}"), width)
        return slices[self._random.integers(len(slices), size=rows)].view(self._dtype).reshape(shape)


class _ShapeRecorder:
    """Acts as the checkpoint while a model is built, and records the shapes it loads."""

    def __init__(self) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, shape: tuple[int, ...]) -> HostArray:
        self.shapes[name] = shape
        return np.broadcast_to(np.float16(0), shape)
