"""Puts weights on the device, and changes them there."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.backends.cuda import packing
from headrace.backends.cuda.device import Device, memory_errors
from headrace.backends.cuda.kernels.rope import Rotation
from headrace.backends.cuda.moe import DeviceMixture
from headrace.backends.cuda.weights import DeviceMatrix, DeviceVector, values_of
from headrace.backends.ops import (
    Expert,
    GatedActivation,
    HostArray,
    HostMatrix,
    LoraWeights,
    Matrix,
    MoeRouting,
    MoeWeights,
    Rotary,
    Vector,
    WeightChange,
)
from headrace.backends.quantized import Quantized, Scheme


class WeightOps:
    """The half of `LiveOps` that no forward pass calls."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._dtype: torch.dtype | None = None
        self._mixtures: weakref.WeakSet[DeviceMixture] = weakref.WeakSet()

    @property
    def dtype(self) -> torch.dtype:
        """Of activations: the first to be chosen or to come with unquantised weights, and float16 if none has."""
        self._dtype = self._dtype or torch.float16
        return self._dtype

    def choose_dtype(self, dtype: np.dtype[Any]) -> None:
        """The first choice stands, so a draft model cannot change that of the served model."""
        self._dtype = self._dtype or packing.DTYPES[dtype.name]

    def quantize(self, values: HostArray, scheme: Scheme) -> Quantized:
        self.choose_dtype(values.dtype)
        with self._here():
            return packing.quantize(values, scheme, self._device.place)

    def matrix(self, parts: Sequence[HostMatrix]) -> Matrix:
        with self._here():
            matrix = DeviceMatrix(parts, self._device.place)
        self._dtype = self._dtype or matrix.dtype
        return Matrix(matrix)

    def gated_matrix(self, gate: HostMatrix, up: HostMatrix) -> Matrix:
        return self.matrix([gate, up])

    def vector(self, values: HostArray) -> Vector:
        with self._here():
            return Vector(DeviceVector(values, self._device.place))

    def mixture(self, experts: Sequence[Expert], routing: MoeRouting, activation: GatedActivation) -> MoeWeights:
        with self._here():
            self._mixtures.add(mixture := DeviceMixture(experts, routing, activation))
        return MoeWeights(mixture)

    def rotary(self, frequencies: NDArray[np.float32], scale: float, axes: NDArray[np.int32] | None = None) -> Rotary:
        with self._here():
            columns = None if axes is None else torch.tensor(axes, dtype=torch.int32, device=self._device.place)
        values = values_of(self.vector(frequencies.ravel())).view(frequencies.shape)
        return Rotary(Rotation(values, scale, columns))

    def replacement(self, matrix: Matrix, part: int, values: HostMatrix) -> WeightChange:
        with self._here():
            return self._later(cast(DeviceMatrix, matrix).replacement(part, values))

    def assignment(self, vector: Vector, start: int, values: NDArray[np.float32]) -> WeightChange:
        with self._here():
            return self._later(cast(DeviceVector, vector).assignment(start, values))

    def adaptation(self, matrix: Matrix, slot: int, parts: Sequence[LoraWeights | None]) -> WeightChange:
        adapted = cast(DeviceMatrix, matrix)
        with self._here():
            return self._later(adapted.adaptation(slot, parts, adapted.dtype or self.dtype))

    def read_rows(self, matrix: Matrix, part: int, rows: int) -> NDArray[np.float32]:
        with self._here():
            return cast(DeviceMatrix, matrix).read_rows(part, rows).numpy()

    def stow(self, matrices: Sequence[Matrix]) -> WeightChange:
        """They come back at other addresses, so a program from before is of no use."""
        stowed = cast(list[DeviceMatrix], list(matrices))
        with self._here():
            for matrix in stowed:
                matrix.stow()
            self._device.release()

        def restore() -> None:
            for matrix in stowed:
                matrix.restore()
            for mixture in self._mixtures:
                mixture.locate()

        return self._later(restore)

    @contextmanager
    def _here(self) -> Iterator[None]:
        """Any thread may be the caller."""
        self._device.activate()
        with memory_errors():
            yield

    def _later(self, change: WeightChange) -> WeightChange:
        return self._here()(change)
