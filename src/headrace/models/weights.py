"""Turns checkpoint tensors into a backend's weights. Every fused or packed copy is made here."""

import logging
from collections import Counter
from collections.abc import Mapping
from typing import cast

import numpy as np
from msgspec import Struct

from headrace.backends.dtypes import FLOAT32, widen
from headrace.backends.ops import EmbeddingOps, HostMatrix, LayerNorm, Matrix, Norm, Ops, Vector
from headrace.backends.quantized import dense
from headrace.models.held import Held, HeldMatrix, HeldVector
from headrace.models.storage import Precision, storage_of
from headrace.models.tensors import TensorSource

logger = logging.getLogger(__name__)


class Linear(Struct, frozen=True):
    weight: Matrix
    bias: Vector | None


class Weights:
    """A model asks for each module by its checkpoint name, and states the shape that it expects."""

    def __init__(self, ops: Ops, source: TensorSource, precision: Precision) -> None:
        self.ops = ops
        self.held: dict[str, Held] = {}  # by checkpoint name; both names of a tied pair give the same object
        self._source = source
        self._precision = precision
        self._bytes_by_dtype: Counter[str] = Counter()
        self._narrowed = False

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

    def linear(self, outputs: Mapping[str, int], inputs: int, bias: bool = False) -> Linear:
        """Modules that share an input, fused. `outputs` gives each one's width."""
        return Linear(self._matrix(outputs, inputs), self._vector(outputs, "bias") if bias else None)

    def gated_linear(self, gate: str, up: str, outputs: int, inputs: int, bias: bool = False) -> Linear:
        modules = {gate: outputs, up: outputs}
        return Linear(self._matrix(modules, inputs, gated=True), self._vector(modules, "bias") if bias else None)

    def norm(self, module: str, size: int, eps: float) -> Norm:
        return Norm(self._vector({module: size}, "weight"), eps)

    def layer_norm(self, module: str, size: int, eps: float) -> LayerNorm:
        return LayerNorm(self.norm(module, size, eps), self._vector({module: size}, "bias"))

    def embeddings(self, table: str, head: str, shape: tuple[int, int], tied: bool) -> tuple[Matrix, Matrix]:
        """The input table and the output head. A tied pair may be saved under either name, or under both."""
        saved = [module for module in (table, head) if self.has(module)]
        if tied and len(saved) == 2 and not self._equal(table, head, shape):
            logger.warning("config.json ties %s to %s, but their weights differ, so they are kept apart", head, table)
            tied = False
        modules = [saved[0] if saved else table] if tied else [table, head]
        matrices = [self._matrix({module: shape[0]}, shape[1], vocabulary=True) for module in modules]
        if tied:
            self.held |= dict.fromkeys((f"{table}.weight", f"{head}.weight"), self.held[f"{modules[0]}.weight"])
        return matrices[0], matrices[-1]

    def _equal(self, first: str, second: str, shape: tuple[int, int]) -> bool:
        one, other = (dense(self._source.read(f"{module}.weight", shape)) for module in (first, second))
        # By rows, since two whole float32 copies could set the peak.
        return all(map(np.array_equal, map(widen, one), map(widen, other)))

    def _vector(self, sizes: Mapping[str, int], kind: str) -> Vector:
        names = {f"{module}.{kind}": size for module, size in sizes.items()}
        parts = {name: widen(dense(self._source.read(name, (size,)))) for name, size in names.items()}
        vector, start = self.ops.vector(np.concatenate(list(parts.values()))), 0
        for name, values in parts.items():
            self.held[name] = HeldVector(vector, start, values.copy())
            self._bytes_by_dtype[FLOAT32.name] += values.nbytes
            start += len(values)
        return vector

    def _matrix(self, outputs: Mapping[str, int], inputs: int, gated: bool = False, vocabulary: bool = False) -> Matrix:
        shapes = {f"{module}.weight": (width, inputs) for module, width in outputs.items()}
        parts = [self._rounded(name, shape) for name, shape in shapes.items()]
        if len({part.dtype for part in parts if isinstance(part, np.ndarray)}) > 1 or (
            gated and storage_of(parts[0]) != storage_of(parts[1])
        ):
            parts = [widen(dense(part)) for part in parts]  # the only dtype that holds the others exactly
        storages = [self._precision.storage(part, vocabulary) for part in parts]
        parts = [each.convert(self.ops, name, part) for each, name, part in zip(storages, shapes, parts, strict=True)]
        matrix = self.ops.gated_matrix(*parts) if gated else self.ops.matrix(parts)
        for index, (storage, (name, shape)) in enumerate(zip(storages, shapes.items(), strict=True)):
            self.held[name] = held = HeldMatrix(matrix, index, len(parts), shape, storage)
            self._bytes_by_dtype[storage.name] += held.nbytes
        return matrix

    def _rounded(self, name: str, shape: tuple[int, int]) -> HostMatrix:
        values = self._source.read(name, shape)
        rounded = self._precision.round(name, values)
        if self._precision.dtype is None and rounded is not values and not self._narrowed:
            self._narrowed = True
            logger.info("Storing float32 weights as float16 wherever they fit; --dtype float32 keeps them as they are")
        return rounded
