"""Loads checkpoint tensors into a backend. All fusing, rounding and quantizing at load time happens here."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Final, Literal, cast

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.backends.dtypes import FLOAT32, widen
from headrace.backends.ops import (
    EmbeddingOps,
    GatedActivation,
    HostMatrix,
    LayerNorm,
    Matrix,
    Norm,
    Ops,
    Rotary,
    Tensor,
    Vector,
)
from headrace.backends.quantized import dequantize, input_permutation
from headrace.core.errors import LaunchError
from headrace.models.weights.parameters import MatrixParameter, Parameter, VectorParameter
from headrace.models.weights.storage import Precision, storage_of
from headrace.models.weights.tensors import TensorSource

logger = logging.getLogger(__name__)


# A role says what a matrix is for, and so how it is stored. A "layer" is an ordinary projection. An "embedding" is the
# token embeddings or the LM head, which --quantization stores in int8. An "expert" belongs to an MoE expert. An
# "unquantized" matrix, such as an MoE router, is always stored as floats. So is a "gate", which is a projection with a
# few outputs that each scale many values. Only a "layer" or a "gate" takes LoRA adapters.
Role = Literal["layer", "embedding", "expert", "unquantized", "gate"]
_FLOAT_ROLES: Final = ("unquantized", "gate")
_LORA_ROLES: Final = ("layer", "gate")


class LinearLayer(Struct, frozen=True):
    """A loaded linear layer: [tokens, in_features] -> [tokens, out_features]."""

    ops: Ops
    weight: Matrix
    bias: Vector | None
    # GPTQ's activation order (act-order) stores the weight's columns in another order, so the input must be permuted to
    # match. This is that permutation. Only a matrix with the role "layer" can have one.
    order: Vector | None

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.ops.linear(self._permute(x), self.weight, self.bias, residual)

    def gated(self, x: Tensor, activation: GatedActivation) -> Tensor:
        return self.ops.gated_linear(self._permute(x), self.weight, activation, self.bias)

    def _permute(self, x: Tensor) -> Tensor:
        return x if self.order is None else self.ops.reorder(x, self.order)


class Weights:
    """The loader that a family's `build` calls to get its layers, norms and embeddings.

    Each method reads tensors by name, checks their shapes, converts them as --dtype and --quantization ask, and hands
    them to the backend. It also records each tensor in `parameters`, so that weight updates and LoRA adapters can find
    it later.
    """

    def __init__(self, ops: Ops, source: TensorSource, precision: Precision) -> None:
        self.ops = ops
        # The parameters by tensor name. Both names of a tied pair map to the same object.
        self.parameters: dict[str, Parameter] = {}
        self.min_inv_freqs: list[float] = []  # the lowest nonzero frequency of each RoPE, for `fingerprint`
        self._source = source
        self._precision = precision
        self._bytes_by_dtype: Counter[str] = Counter()
        self._logged_float16 = self._warned_of_order = False

    @property
    def nbytes(self) -> int:
        return self._bytes_by_dtype.total()

    @property
    def dtype(self) -> str:
        """The dtype or quantization scheme that takes the most memory."""
        return self._bytes_by_dtype.most_common(1)[0][0]

    @property
    def embedding_ops(self) -> EmbeddingOps:
        """The operations of embedding models and vision encoders, which load only on a backend that has them."""
        return cast(EmbeddingOps, self.ops)

    def finish(self) -> None:
        """Releases the checkpoint, whose open files would otherwise use disk space after a trainer deletes them."""
        del self._source

    def has(self, module: str) -> bool:
        return f"{module}.weight" in self._source

    def linear(self, outputs: Mapping[str, int], inputs: int, bias: bool = False, role: Role = "layer") -> LinearLayer:
        """Loads modules that share an input as one fused layer. `outputs` gives each module's output size."""
        return self._linear(outputs, inputs, bias, role, gated=False)

    def gated_linear(
        self, gate: str, up: str, outputs: int, inputs: int, bias: bool = False, role: Role = "layer"
    ) -> LinearLayer:
        return self._linear({gate: outputs, up: outputs}, inputs, bias, role, gated=True)

    def per_head_matrix(self, name: str, heads: int, head_shape: tuple[int, int]) -> Matrix:
        """Loads the weight of `Ops.head_linear`: one matrix of `head_shape`, [outputs, inputs], for each head."""
        shape = heads * head_shape[0], head_shape[1]
        values = dequantize(self._round(name, dequantize(self._source.read(name, shape))))
        matrix = self.ops.matrix(np.split(values, heads))
        self._register(
            name, MatrixParameter(matrix, 0, heads, shape, storage_of(values), supports_lora=False, per_head=True)
        )
        return matrix

    def norm(self, module: str, size: int, eps: float, offset: float = 0.0) -> Norm:
        return Norm(self.vector({f"{module}.weight": size}, offset), eps)

    def unweighted_norm(self, size: int, eps: float) -> Norm:
        """Makes an RMSNorm that has no weight in the checkpoint."""
        return Norm(self.ops.vector(np.ones(size, np.float32)), eps)

    def layer_norm(self, module: str, size: int, eps: float) -> LayerNorm:
        return LayerNorm(self.norm(module, size, eps), self.vector({f"{module}.bias": size}))

    def vector(self, sizes: Mapping[str, int], offset: float = 0.0) -> Vector:
        """Loads 1-D tensors, concatenated, and adds `offset` to them."""
        parts = {name: self._read_floats(name, (size,)) for name, size in sizes.items()}
        vector, start = self.ops.vector(np.concatenate(list(parts.values())) + np.float32(offset)), 0
        for name, values in parts.items():
            self.parameters[name] = VectorParameter(vector, start, values.copy(), offset)
            self._bytes_by_dtype[FLOAT32.name] += values.nbytes
            start += len(values)
        return vector

    def host_vector(self, name: str, size: int) -> NDArray[np.float32]:
        """Loads a vector for use in NumPy. Weight updates overwrite the returned array in place."""
        self.vector({name: size})
        return cast(VectorParameter, self.parameters[name]).values

    def rotary(self, frequencies: NDArray[np.float32], scale: float, axes: NDArray[np.int32] | None) -> Rotary:
        self.min_inv_freqs.append(float(min(frequencies[frequencies > 0], default=0)))
        return self.ops.rotary(frequencies, scale, axes)

    def _read_floats(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """Reads a tensor in float32 without recording it as a parameter, so weight updates do not reach it."""
        return widen(dequantize(self._source.read(name, shape)))

    def require_same_storage(self, modules: Sequence[str]) -> None:
        storages = [cast(MatrixParameter, self.parameters[f"{module}.weight"]).storage for module in modules]
        for module, storage in zip(modules, storages, strict=True):
            if storage != storages[0]:
                raise LaunchError(
                    f"{module} is {storage.name} and {modules[0]} is {storages[0].name}, "
                    "but a layer's experts must all be stored in the same way"
                )

    def embeddings(self, table: str, head: str, shape: tuple[int, int], tied: bool) -> tuple[Matrix, Matrix]:
        """Returns the token embeddings and the LM head. A tied pair may be saved under either name, or both."""
        saved = [module for module in (table, head) if self.has(module)]
        if tied and len(saved) == 2 and not self._are_equal(table, head, shape):
            logger.warning("config.json ties %s to %s, but their weights differ, so they are kept apart", head, table)
            tied = False
        modules = [saved[0] if saved else table] if tied else [table, head]
        matrices = [self.linear({module: shape[0]}, shape[1], role="embedding").weight for module in modules]
        if tied:
            self.parameters |= dict.fromkeys(
                (f"{table}.weight", f"{head}.weight"), self.parameters[f"{modules[0]}.weight"]
            )
        return matrices[0], matrices[-1]

    def _are_equal(self, first: str, second: str, shape: tuple[int, int]) -> bool:
        one, other = (dequantize(self._source.read(f"{module}.weight", shape)) for module in (first, second))
        # Compare row by row, because two whole float32 copies could set the peak memory.
        return all(map(np.array_equal, map(widen, one), map(widen, other)))

    def _linear(self, outputs: Mapping[str, int], inputs: int, bias: bool, role: Role, gated: bool) -> LinearLayer:
        shapes = {f"{module}.weight": (width, inputs) for module, width in outputs.items()}
        parts = self._read_parts(shapes, role)
        storages = [
            storage_of(part) if role in _FLOAT_ROLES else self._precision.storage(part, role == "embedding")
            for part in parts
        ]
        parts = [each.convert(self.ops, name, part) for each, name, part in zip(storages, shapes, parts, strict=True)]
        matrix = self.ops.gated_matrix(*parts) if gated else self.ops.matrix(parts)
        for index, (storage, (name, shape)) in enumerate(zip(storages, shapes.items(), strict=True)):
            self._register(
                name, MatrixParameter(matrix, index, len(parts), shape, storage, supports_lora=role in _LORA_ROLES)
            )
        biases = self.vector({f"{module}.bias": width for module, width in outputs.items()}) if bias else None
        order = self.ops.vector(input_permutation(storages[0].order).astype(np.float32)) if storages[0].order else None
        return LinearLayer(self.ops, matrix, biases, order)

    def _read_parts(self, shapes: Mapping[str, tuple[int, int]], role: Role) -> list[HostMatrix]:
        """Reads the parts of a fused matrix, converted where needed so that one matrix can hold them all."""
        parts = [self._source.read(name, shape) for name, shape in shapes.items()]
        orders = {storage_of(part).order for part in parts}
        # GPTQ's activation order is applied by permuting the layer's input. Fused parts share their input, so they must
        # all have the same order, and only the role "layer" permutes its input at all. Otherwise the parts are
        # dequantized, which restores their column order.
        loses_order = any(orders) and (len(orders) > 1 or role != "layer")
        if loses_order and not self._warned_of_order:
            self._warned_of_order = True
            logger.warning("The activation order of %s cannot be kept, so such tensors are dequantized", min(shapes))
        if loses_order or role in _FLOAT_ROLES:
            parts = [dequantize(part) for part in parts]
        parts = list(map(self._round, shapes, parts))
        # Quantized parts may differ in any way, but the others must share a dtype. float32 represents them all exactly.
        if len({part.dtype for part in parts if isinstance(part, np.ndarray)}) > 1:
            return [widen(part) if isinstance(part, np.ndarray) else part for part in parts]
        return parts

    def _register(self, name: str, parameter: MatrixParameter) -> None:
        self.parameters[name] = parameter
        self._bytes_by_dtype[parameter.storage.name] += parameter.nbytes

    def _round(self, name: str, values: HostMatrix) -> HostMatrix:
        rounded = self._precision.round(name, values)
        if self._precision.dtype is None and rounded is not values and not self._logged_float16:
            self._logged_float16 = True
            logger.info("Storing float32 weights as float16 wherever they fit; --dtype float32 keeps them as they are")
        return rounded
