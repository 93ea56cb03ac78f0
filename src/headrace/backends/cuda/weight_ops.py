"""Uploads weights to the GPU, and updates them there."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.backends.cuda import quantization
from headrace.backends.cuda.device import CudaDevice, memory_errors
from headrace.backends.cuda.kernels.rope import RopeParams
from headrace.backends.cuda.moe import DeviceMoe
from headrace.backends.cuda.weights import DeviceMatrix, DeviceVector, values_of
from headrace.backends.ops import (
    Expert,
    ExpertActivation,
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
    """The operations of `LiveOps` that load and change weights. No forward pass calls them."""

    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self._dtype: torch.dtype | None = None
        self._moe_layers: weakref.WeakSet[DeviceMoe] = weakref.WeakSet()

    @property
    def dtype(self) -> torch.dtype:
        """The activations' dtype, which never changes once it is set.

        It is set by `choose_dtype` or by the first unquantized weights, whichever comes first. If it is read before
        either, it becomes float16.
        """
        self._dtype = self._dtype or torch.float16
        return self._dtype

    def choose_dtype(self, dtype: np.dtype[Any]) -> None:
        """Sets the activations' dtype. The first choice stands, so a draft model cannot change the target model's."""
        self._dtype = self._dtype or quantization.DTYPES[dtype.name]

    def quantize(self, values: HostArray, scheme: Scheme) -> Quantized:
        self.choose_dtype(values.dtype)
        with self._on_device():
            return quantization.quantize(values, scheme, self._device.torch_device)

    def matrix(self, parts: Sequence[HostMatrix]) -> Matrix:
        with self._on_device():
            matrix = DeviceMatrix(parts, self._device.torch_device)
        self._dtype = self._dtype or matrix.dtype
        return Matrix(matrix)

    def gated_matrix(self, gate: HostMatrix, up: HostMatrix) -> Matrix:
        return self.matrix([gate, up])

    def vector(self, values: HostArray) -> Vector:
        with self._on_device():
            return Vector(DeviceVector(values, self._device.torch_device))

    def moe_weights(self, experts: Sequence[Expert], routing: MoeRouting, activation: ExpertActivation) -> MoeWeights:
        with self._on_device():
            self._moe_layers.add(moe := DeviceMoe(experts, routing, activation))
        return MoeWeights(moe)

    def rotary(self, frequencies: NDArray[np.float32], scale: float, axes: NDArray[np.int32] | None = None) -> Rotary:
        with self._on_device():
            columns = None if axes is None else torch.tensor(axes, dtype=torch.int32, device=self._device.torch_device)
        values = values_of(self.vector(frequencies.ravel())).view(frequencies.shape)
        return Rotary(RopeParams(values, scale, columns))

    def prepare_matrix_update(self, matrix: Matrix, part: int, values: HostMatrix) -> WeightChange:
        with self._on_device():
            return self._bound_to_device(cast(DeviceMatrix, matrix).prepare_update(part, values))

    def prepare_vector_update(self, vector: Vector, start: int, values: NDArray[np.float32]) -> WeightChange:
        with self._on_device():
            return self._bound_to_device(cast(DeviceVector, vector).prepare_update(start, values))

    def prepare_lora_update(self, matrix: Matrix, slot: int, parts: Sequence[LoraWeights | None]) -> WeightChange:
        device_matrix = cast(DeviceMatrix, matrix)
        with self._on_device():
            return self._bound_to_device(device_matrix.prepare_lora(slot, parts, device_matrix.dtype or self.dtype))

    def read_rows(self, matrix: Matrix, part: int, rows: int) -> NDArray[np.float32]:
        with self._on_device():
            return cast(DeviceMatrix, matrix).read_rows(part, rows).numpy()

    def offload(self, matrices: Sequence[Matrix]) -> WeightChange:
        """Moves `matrices` to the host. They are restored at new addresses, so models must be compiled again."""
        offloaded = cast(list[DeviceMatrix], list(matrices))
        with self._on_device():
            for matrix in offloaded:
                matrix.move_to_host()
            self._device.release()

        def restore() -> None:
            for matrix in offloaded:
                matrix.move_to_device()
            for moe in self._moe_layers:
                moe.update_addresses()

        return self._bound_to_device(restore)

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        """Activates the device, since any thread may be the caller, and translates out-of-memory errors."""
        self._device.activate()
        with memory_errors():
            yield

    def _bound_to_device(self, change: WeightChange) -> WeightChange:
        """Wraps `change` so that it runs inside `_on_device` when it is called."""
        return self._on_device()(change)
