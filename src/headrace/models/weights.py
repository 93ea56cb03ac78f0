"""Turns checkpoint tensors into a backend's weights. Every fused or packed copy is made here."""

import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any, Final, cast

import numpy as np
from msgspec import Struct

from headrace.backends.dtypes import BFLOAT16, FLOAT16, FLOAT32, round_to_bfloat16, widen
from headrace.backends.ops import EmbeddingOps, HostArray, LayerNorm, Matrix, Norm, Ops, Vector
from headrace.core.errors import LaunchError
from headrace.models.tensors import TensorSource

logger = logging.getLogger(__name__)

# By the values of `--dtype`. None leaves the choice to each tensor.
PRECISIONS: Final = {
    "auto": None,
    "half": FLOAT16,
    "float16": FLOAT16,
    "bfloat16": BFLOAT16,
    "float": FLOAT32,
    "float32": FLOAT32,
}


def bytes_per_value(dtype: str) -> int:
    precision = PRECISIONS[dtype]
    return 2 if precision is None else precision.itemsize


class Linear(Struct, frozen=True):
    weight: Matrix
    bias: Vector | None


class Weights:
    """A model asks for each module by its checkpoint name, and states the shape that it expects."""

    def __init__(self, ops: Ops, source: TensorSource, dtype: str) -> None:
        self.ops = ops
        self._source = source
        self._precision = PRECISIONS[dtype]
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

    def has(self, module: str) -> bool:
        return f"{module}.weight" in self._source

    def linear(self, outputs: Mapping[str, int], inputs: int, bias: bool = False) -> Linear:
        """Modules that share an input, fused. `outputs` gives each one's width."""
        return Linear(self.ops.matrix(self._parts(outputs, inputs)), self._bias(outputs) if bias else None)

    def gated_linear(self, gate: str, up: str, outputs: int, inputs: int, bias: bool = False) -> Linear:
        modules = {gate: outputs, up: outputs}
        return Linear(self.ops.gated_matrix(*self._parts(modules, inputs)), self._bias(modules) if bias else None)

    def norm(self, module: str, size: int, eps: float) -> Norm:
        return Norm(self._vector(self._source.read(f"{module}.weight", (size,))), eps)

    def layer_norm(self, module: str, size: int, eps: float) -> LayerNorm:
        return LayerNorm(self.norm(module, size, eps), self._bias({module: size}))

    def embeddings(self, table: str, head: str, shape: tuple[int, int], tied: bool) -> tuple[Matrix, Matrix]:
        """The input table and the output head. A tied pair may be saved under either name, or under both."""
        saved = [module for module in (table, head) if self.has(module)]
        if tied and len(saved) == 2 and not self._equal(table, head, shape):
            logger.warning("config.json ties %s to %s, but their weights differ, so they are kept apart", head, table)
            tied = False
        modules = [saved[0] if saved else table] if tied else [table, head]
        matrices = [self.linear({module: shape[0]}, shape[1]).weight for module in modules]
        return matrices[0], matrices[-1]

    def _equal(self, first: str, second: str, shape: tuple[int, int]) -> bool:
        one, other = (self._source.read(f"{module}.weight", shape) for module in (first, second))
        # By rows, since two whole float32 copies could set the peak.
        return all(map(np.array_equal, map(widen, one), map(widen, other)))

    def _bias(self, outputs: Mapping[str, int]) -> Vector:
        parts = [self._source.read(f"{module}.bias", (width,)) for module, width in outputs.items()]
        return self._vector(np.concatenate([widen(part) for part in parts]))

    def _vector(self, values: HostArray) -> Vector:
        self._bytes_by_dtype[FLOAT32.name] += values.size * FLOAT32.itemsize
        return self.ops.vector(widen(values))

    def _parts(self, outputs: Mapping[str, int], inputs: int) -> list[HostArray]:
        parts = [self._stored(f"{module}.weight", (width, inputs)) for module, width in outputs.items()]
        if len({part.dtype for part in parts}) > 1:
            parts = [widen(part) for part in parts]  # the only dtype that holds the others exactly
        self._bytes_by_dtype[parts[0].dtype.name] += sum(part.nbytes for part in parts)
        return parts

    def _stored(self, name: str, shape: tuple[int, int]) -> HostArray:
        values = self._source.read(name, shape)
        if self._precision is not None:
            converted = _convert(values, self._precision)
            if converted is None:
                raise LaunchError(f"{name} holds values too large for {self._precision.name}; use --dtype auto")
            return converted
        if values.dtype != FLOAT32:
            return values
        if not self._narrowed:
            self._narrowed = True
            logger.info("Storing float32 weights as float16 wherever they fit; --dtype float32 keeps them as they are")
        converted = _convert(values, FLOAT16)
        return values if converted is None else converted


def _convert(values: HostArray, dtype: np.dtype[Any]) -> HostArray | None:
    """None if a value would overflow."""
    if values.dtype == dtype:
        return values
    if dtype == BFLOAT16:
        return round_to_bfloat16(widen(values))
    try:
        with np.errstate(over="raise"):
            return widen(values).astype(dtype, copy=False)
    except FloatingPointError:
        return None
