"""Turns checkpoint tensors into a backend's weights. Every fused or packed copy is made here."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal, cast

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
from headrace.backends.quantized import dense, inputs_in
from headrace.core.errors import LaunchError
from headrace.models.loading.parameters import Held, MatrixParameter, VectorParameter
from headrace.models.loading.storage import Precision, storage_of
from headrace.models.loading.tensors import TensorSource

logger = logging.getLogger(__name__)


# What a matrix is for. Only a "layer" takes adapters, and --quantization leaves an "exact" one alone.
Role = Literal["layer", "vocabulary", "expert", "exact"]


class Linear(Struct, frozen=True):
    ops: Ops
    weight: Matrix
    bias: Vector | None
    order: Vector | None  # in which it takes its inputs; only a "layer" can have one

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.ops.linear(self._ordered(x), self.weight, self.bias, residual)

    def gated(self, x: Tensor, activation: GatedActivation) -> Tensor:
        return self.ops.gated_linear(self._ordered(x), self.weight, activation, self.bias)

    def _ordered(self, x: Tensor) -> Tensor:
        return x if self.order is None else self.ops.reorder(x, self.order)


class Weights:
    """A model asks for each module by its checkpoint name, and states the shape that it expects."""

    def __init__(self, ops: Ops, source: TensorSource, precision: Precision) -> None:
        self.ops = ops
        self.held: dict[str, Held] = {}  # by checkpoint name; both names of a tied pair give the same object
        self.slowest_turns: list[float] = []  # of each rotary, in radians for a token
        self._source = source
        self._precision = precision
        self._bytes_by_dtype: Counter[str] = Counter()
        self._narrowed = self._expanded = False

    @property
    def nbytes(self) -> int:
        return self._bytes_by_dtype.total()

    @property
    def dtype(self) -> str:
        """The one that takes the most memory."""
        return self._bytes_by_dtype.most_common(1)[0][0]

    @property
    def embedding_ops(self) -> EmbeddingOps:
        """For a model that pools, which is loaded only on an `EmbeddingBackend`."""
        return cast(EmbeddingOps, self.ops)

    def finish(self) -> None:
        """Let go of the checkpoint, whose open files would otherwise keep their space after a trainer deletes them."""
        del self._source

    def has(self, module: str) -> bool:
        return f"{module}.weight" in self._source

    def linear(self, outputs: Mapping[str, int], inputs: int, bias: bool = False, role: Role = "layer") -> Linear:
        """Modules that share an input, fused. `outputs` gives each one's width."""
        return self._linear(outputs, inputs, bias, role, gated=False)

    def gated_linear(
        self, gate: str, up: str, outputs: int, inputs: int, bias: bool = False, role: Role = "layer"
    ) -> Linear:
        return self._linear({gate: outputs, up: outputs}, inputs, bias, role, gated=True)

    def by_head(self, name: str, heads: int, each: tuple[int, int]) -> Matrix:
        """The weight of `head_linear`."""
        shape = heads * each[0], each[1]
        values = dense(self._rounded(name, dense(self._source.read(name, shape))))
        matrix = self.ops.matrix(np.split(values, heads))
        self._hold(name, MatrixParameter(matrix, 0, heads, shape, storage_of(values), adaptable=False, by_head=True))
        return matrix

    def norm(self, module: str, size: int, eps: float, offset: float = 0.0) -> Norm:
        return Norm(self.vector({f"{module}.weight": size}, offset), eps)

    def layer_norm(self, module: str, size: int, eps: float) -> LayerNorm:
        return LayerNorm(self.norm(module, size, eps), self.vector({f"{module}.bias": size}))

    def vector(self, sizes: Mapping[str, int], offset: float = 0.0) -> Vector:
        """Tensors, end to end."""
        parts = {name: self.host(name, (size,)) for name, size in sizes.items()}
        vector, start = self.ops.vector(np.concatenate(list(parts.values())) + np.float32(offset)), 0
        for name, values in parts.items():
            self.held[name] = VectorParameter(vector, start, values.copy(), offset)
            self._bytes_by_dtype[FLOAT32.name] += values.nbytes
            start += len(values)
        return vector

    def host_vector(self, name: str, size: int) -> NDArray[np.float32]:
        """For the host's own use. Updates overwrite it."""
        self.vector({name: size})
        return cast(VectorParameter, self.held[name]).values

    def rotary(self, frequencies: NDArray[np.float32], scale: float, axes: NDArray[np.int32] | None) -> Rotary:
        self.slowest_turns.append(float(frequencies.min()))
        return self.ops.rotary(frequencies, scale, axes)

    def host(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """For the host's own use. It is not held, so no update reaches it."""
        return widen(dense(self._source.read(name, shape)))

    def require_alike(self, modules: Sequence[str]) -> None:
        storages = [cast(MatrixParameter, self.held[f"{module}.weight"]).storage for module in modules]
        for module, storage in zip(modules, storages, strict=True):
            if storage != storages[0]:
                raise LaunchError(
                    f"{module} is {storage.name} and {modules[0]} is {storages[0].name}, "
                    "but a layer's experts must all be stored in the same way"
                )

    def embeddings(self, table: str, head: str, shape: tuple[int, int], tied: bool) -> tuple[Matrix, Matrix]:
        """The input table and the output head. A tied pair may be saved under either name, or under both."""
        saved = [module for module in (table, head) if self.has(module)]
        if tied and len(saved) == 2 and not self._equal(table, head, shape):
            logger.warning("config.json ties %s to %s, but their weights differ, so they are kept apart", head, table)
            tied = False
        modules = [saved[0] if saved else table] if tied else [table, head]
        matrices = [self.linear({module: shape[0]}, shape[1], role="vocabulary").weight for module in modules]
        if tied:
            self.held |= dict.fromkeys((f"{table}.weight", f"{head}.weight"), self.held[f"{modules[0]}.weight"])
        return matrices[0], matrices[-1]

    def _equal(self, first: str, second: str, shape: tuple[int, int]) -> bool:
        one, other = (dense(self._source.read(f"{module}.weight", shape)) for module in (first, second))
        # By rows, since two whole float32 copies could set the peak.
        return all(map(np.array_equal, map(widen, one), map(widen, other)))

    def _linear(self, outputs: Mapping[str, int], inputs: int, bias: bool, role: Role, gated: bool) -> Linear:
        shapes = {f"{module}.weight": (width, inputs) for module, width in outputs.items()}
        parts = self._parts(shapes, role, gated)
        storages = [
            storage_of(part) if role == "exact" else self._precision.storage(part, role == "vocabulary")
            for part in parts
        ]
        parts = [each.convert(self.ops, name, part) for each, name, part in zip(storages, shapes, parts, strict=True)]
        matrix = self.ops.gated_matrix(*parts) if gated else self.ops.matrix(parts)
        for index, (storage, (name, shape)) in enumerate(zip(storages, shapes.items(), strict=True)):
            self._hold(name, MatrixParameter(matrix, index, len(parts), shape, storage, adaptable=role == "layer"))
        biases = self.vector({f"{module}.bias": width for module, width in outputs.items()}) if bias else None
        order = self.ops.vector(inputs_in(storages[0].order).astype(np.float32)) if storages[0].order else None
        return Linear(self.ops, matrix, biases, order)

    def _parts(self, shapes: Mapping[str, tuple[int, int]], role: Role, gated: bool) -> list[HostMatrix]:
        """In forms that one matrix can hold together."""
        parts = [self._source.read(name, shape) for name, shape in shapes.items()]
        orders = {storage_of(part).order for part in parts}
        unordered = any(orders) and (len(orders) > 1 or role != "layer")
        if unordered and not self._expanded:
            self._expanded = True
            logger.warning("The activation order of %s cannot be kept, so it and its like are expanded", min(shapes))
        if unordered or role == "exact":
            parts = [dense(part) for part in parts]
        parts = list(map(self._rounded, shapes, parts))
        if len({part.dtype for part in parts if isinstance(part, np.ndarray)}) > 1 or (
            gated and storage_of(parts[0]) != storage_of(parts[1])
        ):
            return [widen(dense(part)) for part in parts]  # the only dtype that holds the others exactly
        return parts

    def _hold(self, name: str, held: MatrixParameter) -> None:
        self.held[name] = held
        self._bytes_by_dtype[held.storage.name] += held.nbytes

    def _rounded(self, name: str, values: HostMatrix) -> HostMatrix:
        rounded = self._precision.round(name, values)
        if self._precision.dtype is None and rounded is not values and not self._narrowed:
            self._narrowed = True
            logger.info("Storing float32 weights as float16 wherever they fit; --dtype float32 keeps them as they are")
        return rounded
