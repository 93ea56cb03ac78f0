"""Puts weights on the device, and changes them there."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.backends.cuda.device import Device, memory_errors
from headrace.backends.cuda.weights import DTYPES, DeviceMatrix, DeviceVector
from headrace.backends.ops import Change, HostArray, HostMatrix, LowRank, Matrix, Vector
from headrace.backends.quantized import Quantized, Scheme
from headrace.core.errors import LaunchError

logger = logging.getLogger(__name__)


class WeightOps:
    """The half of `LiveOps` that no forward pass calls."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._dtype: torch.dtype | None = None
        self._widened = False

    @property
    def dtype(self) -> torch.dtype:
        """Of activations: that of the first matrix."""
        assert self._dtype is not None
        return self._dtype

    def quantize(self, values: HostArray, scheme: Scheme) -> Quantized:
        raise LaunchError(
            f"the cuda backend cannot quantise to int{scheme.bits}, as --quantization or an update of a GGUF model "
            "needs; serve 16-bit weights, or use --device cpu"
        )

    def matrix(self, parts: Sequence[HostMatrix]) -> Matrix:
        dtypes = [DTYPES[part.dtype.name] for part in parts if not isinstance(part, Quantized)]
        if len(dtypes) < len(parts) and not self._widened:
            self._widened = True
            logger.warning("The cuda backend has no quantised kernels, so it keeps quantised weights in 16 bits")
        dtype = dtypes[0] if dtypes else torch.float16
        self._dtype = self._dtype or dtype
        with self._here():
            return Matrix(DeviceMatrix(parts, dtype, self._device.place))

    def gated_matrix(self, gate: HostMatrix, up: HostMatrix) -> Matrix:
        return self.matrix([gate, up])

    def vector(self, values: HostArray) -> Vector:
        with self._here():
            return Vector(DeviceVector(values, self._device.place))

    def replacement(self, matrix: Matrix, part: int, values: HostMatrix) -> Change:
        with self._here():
            return self._later(cast(DeviceMatrix, matrix).replacement(part, values))

    def assignment(self, vector: Vector, start: int, values: NDArray[np.float32]) -> Change:
        with self._here():
            return self._later(cast(DeviceVector, vector).assignment(start, values))

    def adaptation(self, matrix: Matrix, slot: int, parts: Sequence[LowRank | None]) -> Change:
        with self._here():
            return self._later(cast(DeviceMatrix, matrix).adaptation(slot, parts))

    def read_rows(self, matrix: Matrix, part: int, rows: int) -> NDArray[np.float32]:
        with self._here():
            return cast(DeviceMatrix, matrix).part(part)[:rows].cpu().to(torch.float32, copy=True).numpy()

    def stow(self, matrices: Sequence[Matrix]) -> Change:
        """They come back at other addresses, so a program from before is of no use."""
        stowed = cast(list[DeviceMatrix], list(matrices))
        with self._here():
            for matrix in stowed:
                matrix.stow()
            self._device.release()

        def restore() -> None:
            for matrix in stowed:
                matrix.restore()

        return self._later(restore)

    @contextmanager
    def _here(self) -> Iterator[None]:
        """Any thread may be the caller."""
        self._device.activate()
        with memory_errors():
            yield

    def _later(self, change: Change) -> Change:
        return self._here()(change)
