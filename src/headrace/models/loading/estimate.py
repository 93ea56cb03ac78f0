"""Estimates a model's memory from its config alone, by building it from placeholders that hold no weights."""

import math
from collections.abc import Callable
from typing import Final, cast

import numpy as np
from msgspec import Struct

from headrace.backends.dtypes import FLOAT16
from headrace.backends.ops import HostArray, Ops
from headrace.backends.quantized import INT4, INT8, Quantized, Scheme
from headrace.core.multimodal import ImageInfo
from headrace.models.architecture import Architecture
from headrace.models.quantization.methods import read_quantization_config
from headrace.models.vision.encoder import reads_images
from headrace.models.weights.loader import Weights
from headrace.models.weights.parameters import MatrixParameter
from headrace.models.weights.storage import Precision

_VECTOR_BITS: Final = 32  # norms and biases are kept in float32


class _PlannedMatrix(Struct, frozen=True, gc=False):
    count: int
    checkpoint_bits: float | None  # the bits per weight if the checkpoint is quantized there
    int4_scheme: Scheme | None  # the scheme that `--quantization int4` would give it


class WeightPlan(Struct, frozen=True):
    """The sizes of the weights that a model would load."""

    matrices: list[_PlannedMatrix]
    vector_values: int

    @property
    def num_parameters(self) -> int:
        return self.vector_values + sum(matrix.count for matrix in self.matrices)

    def nbytes(self, precision: Precision) -> int:
        float_bits = 8 * (precision.dtype or FLOAT16).itemsize

        def bits(matrix: _PlannedMatrix) -> float:
            if matrix.checkpoint_bits is not None:
                return matrix.checkpoint_bits
            if precision.scheme is None or matrix.int4_scheme is None:
                return float_bits
            return (INT8 if precision.scheme == INT8 else matrix.int4_scheme).bits_per_weight

        return int(self.vector_values * _VECTOR_BITS + sum(each.count * bits(each) for each in self.matrices)) // 8


def plan_weights(architecture: Architecture, images: ImageInfo | None = None) -> WeightPlan:
    """Builds the model without reading a tensor. Raises the `LaunchError` that a real build would for this config."""
    # Building with int4 shows, for each matrix, whether and how far --quantization would shrink it.
    weights = Weights(cast(Ops, _NoBackend()), _Placeholders(), Precision(scheme=INT4))
    context_length = architecture.served_context or architecture.rope.context_length
    if images and reads_images(architecture):
        architecture.build_vision_model(weights, images, context_length)
    architecture.build(weights)
    quantization = read_quantization_config(architecture.quantization_config)
    matrices, vector_values = [], 0
    # A tied pair is one parameter under two names, and must count once.
    for parameter, name in {parameter: name for name, parameter in weights.parameters.items()}.items():
        count = math.prod(parameter.shape)
        if not isinstance(parameter, MatrixParameter):
            vector_values += count
            continue
        scheme = parameter.storage.scheme
        module, _ = architecture.published_module(name.removesuffix(".weight"))
        bits = quantization.expected_bits(module) if quantization and scheme else None
        matrices.append(_PlannedMatrix(count, bits, scheme))
    return WeightPlan(matrices, vector_values)


class _Placeholders:
    """A checkpoint that has any tensor that a model must have. Each is a view of one value, and takes no memory."""

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, shape: tuple[int, ...]) -> HostArray:
        return np.broadcast_to(np.float16(1), shape)


class _NoBackend:
    """Accepts every load-time operation, and keeps nothing."""

    def quantize(self, values: HostArray, scheme: Scheme) -> Quantized:
        return Quantized(scheme, np.broadcast_to(np.uint8(0), values.shape), values)

    def __getattr__(self, operation: str) -> Callable[..., None]:
        return lambda *_, **__: None
