"""Each operation queues its kernels at once, except `linear`, which waits to see what uses it."""

from dataclasses import dataclass, replace
from typing import cast

import torch

from headrace.backends.cuda.device import Device
from headrace.backends.cuda.kernels import activations, attention, rope, rows
from headrace.backends.cuda.kernels.matmul import matmul
from headrace.backends.cuda.layout import RowSet
from headrace.backends.cuda.moe import DeviceMixture
from headrace.backends.cuda.state import Step
from headrace.backends.cuda.weight_ops import WeightOps
from headrace.backends.cuda.weights import DeviceMatrix, DeviceVector, values_of
from headrace.backends.ops import (
    Context,
    GatedActivation,
    Heads,
    LayerNorm,
    Matrix,
    MoeWeights,
    Norm,
    RankSum,
    Rotary,
    Tensor,
    UngatedActivation,
    Vector,
)


@dataclass(slots=True)
class _Rows:
    """What a `Tensor` holds, unless it is a `Product`."""

    values: torch.Tensor
    rows: RowSet


@dataclass(slots=True)
class Product:
    """A `linear`. A norm takes over its residual sum, and the output head is run a block of rows at a time."""

    x: torch.Tensor
    rows: RowSet
    weight: DeviceMatrix
    bias: Vector | None
    residual: torch.Tensor | None
    result: torch.Tensor | None = None
    total: RankSum | None = None  # comes before the residual, so that the ranks exchange 16 bits
    cap: float | None = None  # of the output head


class CudaOps(WeightOps):
    def __init__(self, device: Device, deterministic: bool) -> None:
        super().__init__(device)
        self._deterministic = deterministic

    def embed(self, context: Context, table: Matrix, scale: float = 1.0) -> Tensor:
        step, matrix = cast(Step, context), cast(DeviceMatrix, table)
        (band,), (scheme,) = matrix.bands, matrix.schemes
        embedded = rows.embed(band, scheme, matrix.inputs, step.tables.tokens, step.state.drawn, scale)
        if step.given:
            embedded.index_copy_(0, *step.given)
        return Tensor(_Rows(embedded, step.tables.token_rows))

    def given_rows(self, context: Context, width: int) -> Tensor:
        """A warm-up does not know the width, and gives none."""
        given, tables = cast(Step, context).given, cast(Step, context).tables
        values = given.values if given else tables.tokens.new_zeros((len(tables.tokens), width), dtype=torch.float32)
        return Tensor(_Rows(values, tables.token_rows))

    def rms_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        return self._norm(x, norm, None, self._stream(residual))

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor:
        return self._norm(x, norm.norm, norm.bias, None)

    def reorder(self, x: Tensor, order: Vector) -> Tensor:
        return _like(x, self.dense(x).index_select(1, cast(DeviceVector, order).as_dtype(torch.int64)))

    def linear(self, x: Tensor, weight: Matrix, bias: Vector | None = None, residual: Tensor | None = None) -> Tensor:
        matrix, stream = cast(DeviceMatrix, weight), self._stream(residual)
        return Tensor(Product(self.dense(x).to(matrix.dtype or self.dtype), _rows_of(x), matrix, bias, stream))

    def gated_linear(
        self, x: Tensor, weight: Matrix, activation: GatedActivation, bias: Vector | None = None
    ) -> Tensor:
        return _like(x, activations.gate(self.dense(self.linear(x, weight, bias)), activation))

    def head_linear(self, x: Tensor, weight: Matrix) -> Tensor:
        values, heads = cast(DeviceMatrix, weight).values, len(cast(DeviceMatrix, weight).heights)
        return _like(x, matmul(self._device.chip, self.dense(x).to(values.dtype), values, None, values.dtype, heads))

    def activate(self, x: Tensor, curve: UngatedActivation) -> Tensor:
        return _like(x, activations.activate(self.dense(x), curve))

    def mix(self, x: Tensor, logits: Tensor, mixture: MoeWeights, residual: Tensor | None = None) -> Tensor:
        scores = self._multiply(cast(Product, logits), torch.float32)  # in 16 bits, many experts would tie
        inputs, stream = self.dense(x).to(self.dtype), self._stream(residual)
        if stream is None:
            stream = torch.zeros_like(inputs, dtype=torch.float32)
        cast(DeviceMixture, mixture).add_to(stream, self._device.chip, inputs, scores, _rows_of(x).live)
        return _like(x, stream)

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        return Tensor(replace(cast(Product, logits), cap=cap))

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
        step, norms = cast(Step, context), (_head_norm(query_norm), _head_norm(key_norm))
        tokens, turns, state = step.tables.tokens, step.turns(cast(rope.Rotation, rotary)), step.state
        pool, group = state.pool[layer], state.groups[layer]
        return _like(qkv, rope.rope_store(self.dense(qkv), tokens, turns, pool, group, heads, *norms))

    def latent_store(
        self, context: Context, queries: Tensor, key: Tensor, layer: int, heads: Heads, rotary: Rotary, norm: Norm
    ) -> Tensor:
        step, inputs = cast(Step, context), (self.dense(queries), self.dense(key))
        tokens, turns, state = step.tables.tokens, step.turns(cast(rope.Rotation, rotary)), step.state
        keys, group = state.pool[layer][0], state.groups[layer]
        return _like(queries, rope.latent_store(*inputs, tokens, turns, keys, group, heads, _head_norm(norm)))

    def attention(
        self,
        context: Context,
        queries: Tensor,
        layer: int,
        heads: Heads,
        scale: float,
        cap: float | None = None,
        sinks: Vector | None = None,
    ) -> Tensor:
        return self._attend(cast(Step, context), queries, layer, heads, scale, cap, sinks, two_way=False)

    def two_way_attention(self, context: Context, queries: Tensor, layer: int, heads: Heads, scale: float) -> Tensor:
        return self._attend(cast(Step, context), queries, layer, heads, scale, None, None, two_way=True)

    def readout_rows(self, context: Context, x: Tensor) -> Tensor:
        tables = cast(Step, context).tables
        kept = tables.logits_requests
        if isinstance(x, Product) and x.result is None and x.residual is not None:
            inputs, stream = x.x.index_select(0, kept), x.residual.index_select(0, kept)
            return Tensor(replace(x, x=inputs, rows=tables.readout_rows, residual=stream))
        return Tensor(_Rows(self.dense(x).index_select(0, kept), tables.readout_rows))

    def sum_ranks(self, x: Tensor, total: RankSum, residual: Tensor | None = None) -> Tensor:
        stream = self._stream(residual)
        if isinstance(x, Product) and x.result is None and x.residual is None:
            return Tensor(replace(x, residual=stream, total=total))
        total(values := self.dense(x))
        return _like(x, values if stream is None else stream.add_(values))

    def dense(self, x: Tensor) -> torch.Tensor:
        if not isinstance(x, Product):
            return cast(_Rows, x).values
        if x.result is None:
            x.result = self._multiply(x) if x.residual is None else x.residual.add_(self._multiply(x))
        return x.result

    def _stream(self, residual: Tensor | None) -> torch.Tensor | None:
        return None if residual is None else self.dense(residual).float()

    def _norm(self, x: Tensor, norm: Norm, bias: Vector | None, stream: torch.Tensor | None) -> Tensor:
        update = None
        if isinstance(x, Product) and x.result is None and x.residual is not None:
            update, x.result = self._multiply(x), x.residual
        values = self.dense(x)
        out = torch.empty_like(values, dtype=self.dtype) if stream is None else stream
        rows.add_norm(out, values, update, values_of(norm.weight), values_of(bias), norm.eps, stream is not None)
        return _like(x, out)

    def _attend(
        self,
        step: Step,
        queries: Tensor,
        layer: int,
        heads: Heads,
        scale: float,
        cap: float | None,
        sinks: Vector | None,
        two_way: bool,
    ) -> Tensor:
        dense, group = self.dense(queries), step.state.groups[layer]
        pool, page_tables = step.state.pool[layer], step.state.group_tables[group]
        out = dense.new_empty((len(dense), heads.query * heads.value_size), dtype=self.dtype)
        for work in step.tables.attention[group]:
            if work.tile.two_way != two_way:
                raise ValueError("an encoder attends both ways, and no other pass does")
            attention.attend(out, dense, pool, page_tables, work, heads, scale, cap, values_of(sinks))
        return _like(queries, out)

    def _multiply(self, product: Product, dtype: torch.dtype | None = None) -> torch.Tensor:
        x, weight, bias = product.x, product.weight, product.bias
        if self._deterministic or dtype or not weight.is_plain:
            out = weight.multiply(self._device.chip, x, values_of(bias), dtype or x.dtype)
        else:
            added = None if bias is None else cast(DeviceVector, bias).as_dtype(x.dtype)
            out = torch.nn.functional.linear(x, weight.values, added)
        if product.rows.adapted:
            weight.add_adapters(out, x, product.rows.adapted)
        if product.total:
            product.total(out)
        return out


def _rows_of(x: Tensor) -> RowSet:
    return cast(_Rows | Product, x).rows


def _like(x: Tensor, values: torch.Tensor) -> Tensor:
    """Other values for the same rows."""
    return Tensor(_Rows(values, _rows_of(x)))


def _head_norm(norm: Norm | None) -> rope.HeadNorm:
    return (None, 0.0) if norm is None else (values_of(norm.weight), float(norm.eps))
