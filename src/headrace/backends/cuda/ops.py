"""Each operation queues its kernels at once, except `linear`, which waits to see what uses it."""

from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.backends.cuda.device import Device
from headrace.backends.cuda.kernels import attention, rope, rows
from headrace.backends.cuda.kernels.low_rank import Groups
from headrace.backends.cuda.kernels.matmul import matmul
from headrace.backends.cuda.layout import Tables
from headrace.backends.cuda.live import WeightOps
from headrace.backends.cuda.weights import DeviceMatrix, DeviceVector
from headrace.backends.ops import Activation, Context, Heads, Matrix, Norm, RankSum, Rotary, Tensor, Vector


@dataclass(frozen=True, eq=False, slots=True)
class _Rotation:
    frequencies: torch.Tensor
    scale: float


@dataclass(frozen=True, slots=True)
class State:
    """What stays on the device from one step to the next."""

    kv: torch.Tensor  # [layer, key or value, page, KV head, slot, head size]
    pool: list[tuple[torch.Tensor, torch.Tensor]]  # views of each layer's keys and values
    page_tables: torch.Tensor
    drawn: torch.Tensor  # each row's last token


@dataclass(slots=True)
class Step:
    """What a `Context` holds, for one pass."""

    state: State
    tables: Tables
    turns: dict[_Rotation, torch.Tensor] = field(default_factory=dict)


@dataclass(slots=True)
class _Rows:
    """What a `Tensor` holds, unless it is a `Product`."""

    values: torch.Tensor
    adapted: Groups | None


@dataclass(slots=True)
class Product:
    """A `linear`. A norm takes over its residual sum, and the output head is run a block of rows at a time."""

    x: torch.Tensor
    adapted: Groups | None
    weight: DeviceMatrix
    bias: DeviceVector | None
    residual: torch.Tensor | None
    result: torch.Tensor | None = None
    total: RankSum | None = None  # comes before the residual, so that the ranks exchange 16 bits


class CudaOps(WeightOps):
    def __init__(self, device: Device, deterministic: bool) -> None:
        super().__init__(device)
        self._deterministic = deterministic

    def rotary(self, frequencies: NDArray[np.float32], scale: float) -> Rotary:
        return Rotary(_Rotation(_values(self.vector(frequencies)), scale))

    def embed(self, context: Context, table: Matrix) -> Tensor:
        step = cast(Step, context)
        embedded = rows.embed(cast(DeviceMatrix, table).values, step.tables.tokens, step.state.drawn)
        return Tensor(_Rows(embedded, step.tables.adapted_tokens))

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        update = None
        if isinstance(x, Product) and x.result is None and x.residual is not None:
            update, x.result = self._multiply(x), x.residual
        return _like(x, rows.add_norm(self._dense(x), update, _values(norm.weight), norm.eps, self.dtype))

    def linear(self, x: Tensor, weight: Matrix, bias: Vector | None = None, residual: Tensor | None = None) -> Tensor:
        matrix, stream = cast(DeviceMatrix, weight), None if residual is None else self._dense(residual)
        inputs = self._dense(x).to(matrix.values.dtype)
        return Tensor(Product(inputs, _adapted(x), matrix, cast(DeviceVector | None, bias), stream))

    def gated_linear(self, x: Tensor, weight: Matrix, activation: Activation, bias: Vector | None = None) -> Tensor:
        return _like(x, rows.silu_gate(self._dense(self.linear(x, weight, bias))))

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
        tokens, pool = step.tables.tokens, step.state.pool[layer]
        if rotation not in step.turns:
            step.turns[rotation] = rope.turns_for(tokens, rotation.frequencies, rotation.scale)
        norms = _head_norm(query_norm), _head_norm(key_norm)
        return _like(qkv, rope.rope_store(self._dense(qkv), tokens, step.turns[rotation], pool, heads, *norms))

    def attention(self, context: Context, queries: Tensor, layer: int, heads: Heads, scale: float) -> Tensor:
        step, dense = cast(Step, context), self._dense(queries)
        out = torch.empty_like(dense, dtype=self.dtype)
        for work in step.tables.attention:
            attention.attend(out, dense, step.state.pool[layer], step.state.page_tables, work, heads, scale)
        return _like(queries, out)

    def readout_rows(self, context: Context, x: Tensor) -> Tensor:
        tables = cast(Step, context).tables
        kept, adapted = tables.readouts, tables.adapted_readouts
        if isinstance(x, Product) and x.result is None and x.residual is not None:
            inputs, stream = x.x.index_select(0, kept), x.residual.index_select(0, kept)
            return Tensor(replace(x, x=inputs, adapted=adapted, residual=stream))
        return Tensor(_Rows(self._dense(x).index_select(0, kept), adapted))

    def sum_ranks(self, x: Tensor, total: RankSum, residual: Tensor | None = None) -> Tensor:
        stream = None if residual is None else self._dense(residual)
        if isinstance(x, Product) and x.result is None and x.residual is None:
            return Tensor(replace(x, residual=stream, total=total))
        total(values := self._dense(x))
        return _like(x, values if stream is None else stream.add_(values))

    def _dense(self, x: Tensor) -> torch.Tensor:
        if not isinstance(x, Product):
            return cast(_Rows, x).values
        if x.result is None:
            x.result = self._multiply(x) if x.residual is None else x.residual.add_(self._multiply(x))
        return x.result

    def _multiply(self, product: Product) -> torch.Tensor:
        x, weight, bias = product.x, product.weight.values, product.bias
        if self._deterministic:
            out = matmul(self._device.chip, x, weight, bias.values if bias else None, weight.dtype)
        else:
            out = torch.nn.functional.linear(x, weight, bias.as_dtype(x.dtype) if bias else None)
        if product.adapted:
            product.weight.add_adapters(out, x, product.adapted)
        if product.total:
            product.total(out)
        return out


def _adapted(x: Tensor) -> Groups | None:
    return cast(_Rows | Product, x).adapted


def _like(x: Tensor, values: torch.Tensor) -> Tensor:
    """Other values for the same rows."""
    return Tensor(_Rows(values, _adapted(x)))


def _values(vector: Vector) -> torch.Tensor:
    return cast(DeviceVector, vector).values


def _head_norm(norm: Norm | None) -> rope.HeadNorm:
    return (None, 0.0) if norm is None else (_values(norm.weight), float(norm.eps))
