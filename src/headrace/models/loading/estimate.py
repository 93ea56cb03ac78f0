"""Estimates a model's memory by building it from placeholders that hold no weights."""

import math
from collections.abc import Callable
from typing import Final, cast

import numpy as np
from msgspec import Struct

from headrace.backends.dtypes import FLOAT16
from headrace.backends.ops import HostArray, Ops
from headrace.backends.quantized import INT4, INT8, Quantized, Scheme
from headrace.core.errors import LaunchError
from headrace.core.multimodal import ImageInfo
from headrace.models.architecture import Architecture
from headrace.models.loading.unused_tensors import check_unused
from headrace.models.quantization.methods import read_quantization_config
from headrace.models.vision.encoder import VisionModel, reads_images
from headrace.models.weights.loader import Weights
from headrace.models.weights.parameters import MatrixParameter
from headrace.models.weights.storage import Precision
from headrace.models.weights.tensors import Tensors

_VECTOR_BITS: Final = 32  # norms and biases are kept in float32
# No tensors bound the sizes in a config, so these do. Both are several times those of the largest published models.
_MAX_AXIS: Final = 1 << 24
_MAX_TENSORS: Final = 1 << 19


class _PlannedMatrix(Struct, frozen=True, gc=False):
    count: int
    checkpoint_bits: float | None  # the bits per weight if the checkpoint is quantized there
    int4_scheme: Scheme | None  # the scheme that `--quantization int4` would give it


class WeightPlan(Struct, frozen=True):
    """The sizes of the weights that a model would load."""

    matrices: list[_PlannedMatrix]
    vector_values: int
    vision_model: VisionModel | None  # it cannot run, but it gives the sizes of its stages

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


def plan_weights(
    architecture: Architecture, images: ImageInfo | None, tensors: Tensors | None, overridden: bool
) -> WeightPlan:
    """Builds the model without reading its weights, and raises the `LaunchError` that a real build would.

    With `tensors`, that includes the errors for a missing, misshapen or unused tensor. See `check_unused` for
    `overridden`.
    """
    placeholders, vision_model = _Placeholders(tensors), None
    # Building with int4 shows, for each matrix, whether and how far --quantization would shrink it.
    weights = Weights(cast(Ops, NoBackend()), placeholders, Precision(scheme=INT4))
    context_length = architecture.served_context or architecture.rope.context_length
    if images and reads_images(architecture):
        vision_model = architecture.build_vision_model(weights, images, context_length)
    architecture.build(weights)
    if tensors:
        check_unused(tensors, weights.parameters.keys(), overridden, planned=placeholders.names)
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
    return WeightPlan(matrices, vector_values, vision_model)


class _Placeholders:
    """Stands in for `tensors`, or without them for a checkpoint that has just the tensors that a model must have.

    Each tensor is a view of one value, and takes no memory.
    """

    def __init__(self, tensors: Tensors | None) -> None:
        self._tensors, self._shapes = tensors, tensors.shapes() if tensors else {}
        self.names: set[str] = set()  # the tensors that were asked for

    def __contains__(self, name: str) -> bool:
        return name in self._shapes

    def read(self, name: str, shape: tuple[int, ...]) -> HostArray:
        if self._tensors and self._shapes.get(name) != shape:
            self._tensors.read(name, shape)  # raises the checkpoint's own error, unless it may omit this tensor
        if max(shape, default=0) > _MAX_AXIS:
            raise LaunchError(f"the config gives {name} the shape {list(shape)}, which is too large")
        self.names.add(name)
        if len(self.names) > _MAX_TENSORS:
            raise LaunchError(f"the config calls for more than {_MAX_TENSORS:,} tensors, such as {name}")
        return np.broadcast_to(np.float16(1), shape)


class NoBackend:
    """Accepts every load-time operation, and keeps nothing."""

    def quantize(self, values: HostArray, scheme: Scheme) -> Quantized:
        return Quantized(scheme, np.broadcast_to(np.uint8(0), values.shape), values)

    def __getattr__(self, operation: str) -> Callable[..., None]:
        return lambda *_, **__: None
