"""Each operation, written as its definition and run at once."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import cast

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.backends.backend import Batch
from headrace.backends.dtypes import widen
from headrace.backends.ops import (
    Activation,
    Change,
    Context,
    Curve,
    Heads,
    HostArray,
    HostMatrix,
    LayerNorm,
    LowRank,
    Matrix,
    Norm,
    RankSum,
    Rotary,
    Tensor,
    TokenProperty,
    Vector,
)
from headrace.backends.quantized import Quantized, Scheme
from headrace.backends.reference.kv import Kv
from headrace.backends.reference.matrix import Stack, quantize, stack_of
from headrace.core.info import Pooling
from headrace.core.step import PAGE_TOKENS

Floats = NDArray[np.float32]


class Step(Struct):
    """What a `Context` holds."""

    batch: Batch
    kv: Kv

    def tokens(self, two_way: bool = False) -> Iterator[tuple[int, NDArray[np.int64]]]:
        """Each token's position, and the slots of its sequence up to and including its own, or its segment's last."""
        batch = self.batch
        for row, start, count in zip(batch.rows, batch.starts, np.diff(batch.bounds), strict=True):
            positions = np.arange(start + count)
            slots = batch.page_tables[0, row, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
            for position in range(start, start + count):
                yield position, slots if two_way else slots[: position + 1]


class _Rotation(Struct):
    frequencies: Floats
    scale: float

    def apply(self, heads: Floats, position: int) -> Floats:
        angles = np.float32(position) * self.frequencies
        cos, sin = np.cos(angles) * self.scale, np.sin(angles) * self.scale
        first, second = np.split(heads, 2, axis=-1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class _Rows(Struct):
    """What a `Tensor` holds."""

    values: Floats
    adapters: NDArray[np.int32]  # the slot of each row's


def floats(handle: Tensor | Vector) -> Floats:
    return handle.values if isinstance(handle, _Rows) else cast(Floats, handle)


def _like(x: Tensor, values: Floats) -> Tensor:
    return Tensor(_Rows(values, cast(_Rows, x).adapters))


def _normed(x: Floats, norm: Norm | None) -> Floats:
    if norm is None:
        return x
    root: Floats = np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + norm.eps)
    return x / root * floats(norm.weight)


def _attend(step: Step, queries: Tensor, layer: int, heads: Heads, scale: float, two_way: bool) -> Tensor:
    outputs = []
    for row, (_, slots) in zip(floats(queries), step.tokens(two_way), strict=True):
        keys = step.kv.keys[layer, slots].transpose(1, 2, 0)  # [kv heads, size, positions]
        values = step.kv.values[layer, slots].transpose(1, 0, 2)
        scores = row.reshape(heads.kv, -1, heads.size) @ keys * np.float32(scale)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        outputs.append((weights / weights.sum(axis=-1, keepdims=True) @ values).ravel())
    return _like(queries, np.stack(outputs))


class ReferenceOps:
    """Tokens are computed one at a time, so that no result depends on the rest of the batch."""

    def quantize(self, values: HostArray, scheme: Scheme) -> Quantized:
        return quantize(values, scheme)

    def matrix(self, parts: Sequence[HostMatrix]) -> Matrix:
        return Matrix(Stack(parts))

    def gated_matrix(self, gate: HostMatrix, up: HostMatrix) -> Matrix:
        return self.matrix([gate, up])

    def replacement(self, matrix: Matrix, part: int, values: HostMatrix) -> Change:
        return partial(np.copyto, stack_of(matrix).parts[part], Stack([values]).values)

    def assignment(self, vector: Vector, start: int, values: Floats) -> Change:
        return partial(np.copyto, floats(vector)[start : start + len(values)], values.copy())

    def adaptation(self, matrix: Matrix, slot: int, parts: Sequence[LowRank | None]) -> Change:
        return partial(stack_of(matrix).adapters.update, {slot: list(parts)})

    def read_rows(self, matrix: Matrix, part: int, rows: int) -> Floats:
        return np.array(stack_of(matrix).parts[part][:rows])

    def stow(self, matrices: Sequence[Matrix]) -> Change:
        """An oracle has no memory worth giving back."""
        return lambda: None

    def vector(self, values: HostArray) -> Vector:
        return Vector(widen(values).copy())

    def rotary(self, frequencies: NDArray[np.float32], scale: float) -> Rotary:
        return Rotary(_Rotation(frequencies.copy(), float(scale)))

    def embed(self, context: Context, table: Matrix) -> Tensor:
        batch = cast(Step, context).batch
        adapters = np.zeros_like(batch.rows) if batch.adapters is None else batch.adapters
        return Tensor(_Rows(stack_of(table).values[batch.tokens], np.repeat(adapters, np.diff(batch.bounds))))

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return _like(x, _normed(floats(x), norm))

    def linear(self, x: Tensor, weight: Matrix, bias: Vector | None = None, residual: Tensor | None = None) -> Tensor:
        result = np.empty((len(floats(x)), len(stack_of(weight).values)), np.float32)
        for index, row in enumerate(floats(x)):
            result[index] = stack_of(weight).times(row, cast(_Rows, x).adapters[index])
        if bias is not None:
            result += floats(bias)
        if residual is not None:
            result += floats(residual)
        return _like(x, result)

    def gated_linear(self, x: Tensor, weight: Matrix, activation: Activation, bias: Vector | None = None) -> Tensor:
        gate, up = np.split(floats(self.linear(x, weight, bias)), 2, axis=-1)
        return _like(x, gate / (1 + np.exp(-gate)) * up)

    def rope_store(
        self,
        context: Context,
        qkv: Tensor,
        layer: int,
        heads: Heads,
        rotary: Rotary,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> Tensor:
        step, rotation = cast(Step, context), cast(_Rotation, rotary)
        queries = []
        for row, (position, slots) in zip(floats(qkv), step.tokens(), strict=True):
            query, key, value = np.split(row.reshape(-1, heads.size), [heads.query, heads.query + heads.kv])
            step.kv.store(layer, slots[-1], rotation.apply(_normed(key, key_norm), position), value)
            queries.append(step.kv.turned(rotation.apply(_normed(query, query_norm), position)).ravel())
        return _like(qkv, np.stack(queries))

    def attention(self, context: Context, queries: Tensor, layer: int, heads: Heads, scale: float) -> Tensor:
        return _attend(cast(Step, context), queries, layer, heads, scale, two_way=False)

    def two_way_attention(self, context: Context, queries: Tensor, layer: int, heads: Heads, scale: float) -> Tensor:
        return _attend(cast(Step, context), queries, layer, heads, scale, two_way=True)

    def readout_rows(self, context: Context, x: Tensor) -> Tensor:
        kept = [readout.index for readout in cast(Step, context).batch.readouts]
        return Tensor(_Rows(floats(x)[kept], cast(_Rows, x).adapters[kept]))

    def sum_ranks(self, x: Tensor, total: RankSum, residual: Tensor | None = None) -> Tensor:
        total(floats(x) if floats(x).size else np.zeros(1, np.float32))
        return x if residual is None else _like(x, floats(x) + floats(residual))

    def add_embedding(self, context: Context, x: Tensor, table: Matrix, by: TokenProperty) -> Tensor:
        step = cast(Step, context)
        rows = [position for position, _ in step.tokens()] if by == "position" else step.batch.token_types
        assert rows is not None
        return _like(x, floats(x) + stack_of(table).values[rows])

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor:
        return _like(x, _normed(floats(x) - floats(x).mean(axis=-1, keepdims=True), norm.norm) + floats(norm.bias))

    def activate(self, x: Tensor, curve: Curve) -> Tensor:
        function = math.tanh if curve == "tanh" else lambda value: value * math.erfc(-value / math.sqrt(2)) / 2
        return _like(x, np.vectorize(function, otypes=[np.float32])(floats(x)))

    def pool(self, context: Context, x: Tensor, pooling: Pooling) -> Tensor:
        bounds = cast(Step, context).batch.bounds
        segments = np.split(floats(x), bounds[1:-1])
        pooled = [
            rows.mean(axis=0) if pooling == "mean" else rows[0 if pooling == "first" else -1] for rows in segments
        ]
        return Tensor(_Rows(np.stack(pooled), cast(_Rows, x).adapters[bounds[:-1]]))
