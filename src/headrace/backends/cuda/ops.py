"""The forward-pass operations on a GPU.

Each operation launches its kernels at once, except `linear`. That one returns a `DeferredLinear`, whose matmul is
launched only when its result is needed, so that the next operation can be fused with it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch

from headrace.backends.cuda.batch_layout import RowMetadata
from headrace.backends.cuda.device import CudaDevice
from headrace.backends.cuda.kernels import activations, attention, query_key, rope, rowwise
from headrace.backends.cuda.kernels.matmul import matmul
from headrace.backends.cuda.kernels.recurrent import LayerWeights, recurrent_layer
from headrace.backends.cuda.moe import DeviceMoe
from headrace.backends.cuda.recurrent import layer_weights
from headrace.backends.cuda.state import StepContext
from headrace.backends.cuda.weight_ops import WeightOps
from headrace.backends.cuda.weights import DeviceMatrix, DeviceVector, values_of
from headrace.backends.ops import (
    AllReduceFn,
    CausalConv,
    Context,
    DeltaNetWeights,
    GatedActivation,
    HeadShape,
    LayerNorm,
    Mamba2Weights,
    Matrix,
    MoeWeights,
    Norm,
    NormShard,
    PositionScale,
    Rotary,
    Tensor,
    UngatedActivation,
    Vector,
)


@dataclass(slots=True)
class _Activations:
    """What a `Tensor` handle holds, unless it is a `DeferredLinear`."""

    values: torch.Tensor
    rows: RowMetadata


@dataclass(slots=True)
class DeferredLinear:
    """A `linear` that has not run yet.

    Deferring it lets a following norm fuse the residual add, and lets the LM head run one block of rows at a time.
    """

    x: torch.Tensor
    rows: RowMetadata
    weight: DeviceMatrix
    bias: Vector | None
    residual: torch.Tensor | None
    result: torch.Tensor | None = None
    # The all-reduce runs before the residual is added, so that the ranks exchange 16-bit values.
    reduce: AllReduceFn | None = None
    cap: float | None = None  # the LM head's logit soft cap


class CudaOps(WeightOps):
    """The `Ops` of the CUDA backend. A `Tensor` handle holds either computed values or a `DeferredLinear`.

    An operation that needs values calls `materialize`. Three operations first check for a `DeferredLinear` that has not
    run yet. A norm does the linear's residual add in its own kernel. `select_logits_rows` drops the unneeded rows
    before the matmul. `all_reduce` is postponed, to run between the matmul and the residual add.
    """

    def __init__(self, device: CudaDevice, deterministic: bool) -> None:
        super().__init__(device)
        self._deterministic = deterministic

    def embed(self, context: Context, table: Matrix, scale: float = 1.0, image_token: int | None = None) -> Tensor:
        step, matrix = cast(StepContext, context), cast(DeviceMatrix, table)
        (slab,), (scheme,) = matrix.slabs, matrix.schemes
        tokens, images = step.tables.tokens, step.input_embeddings
        if images and image_token is not None:
            tokens = tokens.clone()
            tokens[:, rowwise.TOKEN.value].index_fill_(0, images.indexes, image_token)
        embedded = rowwise.embed(slab, scheme, matrix.inputs, tokens, step.state.last_tokens, scale)
        if images and image_token is None:
            embedded.index_copy_(0, images.indexes, images.values[:, : matrix.inputs])
        return Tensor(_Activations(embedded, step.tables.token_rows))

    def deepstack_features(self, context: Context, level: int, width: int) -> Tensor:
        step, start = cast(StepContext, context), (1 + level) * width
        features = step.tables.tokens.new_zeros((len(step.tables.tokens), width), dtype=torch.float32)
        if embeddings := step.input_embeddings:
            features.index_copy_(0, embeddings.indexes, embeddings.values[:, start : start + width])
        return Tensor(_Activations(features, step.tables.token_rows))

    def input_embeddings(self, context: Context, width: int) -> Tensor:
        """Returns the batch's input embeddings, or zeros in a warm-up, whose batches have none."""
        embeddings, tables = cast(StepContext, context).input_embeddings, cast(StepContext, context).tables
        values = (
            embeddings.values
            if embeddings
            else tables.tokens.new_zeros((len(tables.tokens), width), dtype=torch.float32)
        )
        return Tensor(_Activations(values, tables.token_rows))

    def rms_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        return self._norm(x, norm, None, self._residual_values(residual))

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor:
        return self._norm(x, norm.norm, norm.bias, None)

    def qk_norm(self, qkv: Tensor, query_norm: Norm, key_norm: Norm, shard: NormShard | None = None) -> Tensor:
        queries, keys = ((values_of(norm.weight), float(norm.eps)) for norm in (query_norm, key_norm))
        return _with_values(qkv, query_key.qk_norm(self.materialize(qkv), queries, keys, shard))

    def scale_by_position(self, context: Context, x: Tensor, scale: PositionScale) -> Tensor:
        tokens = cast(StepContext, context).tables.tokens
        return _with_values(x, query_key.scale_by_position(self.materialize(x), tokens, scale))

    def reorder(self, x: Tensor, order: Vector) -> Tensor:
        return _with_values(x, self.materialize(x).index_select(1, cast(DeviceVector, order).as_dtype(torch.int64)))

    def slice_columns(self, x: Tensor, start: int, width: int) -> Tensor:
        return _with_values(x, self.materialize(x).narrow(1, start, width).clone(memory_format=torch.contiguous_format))

    def concat_columns(self, parts: Sequence[Tensor]) -> Tensor:
        return _with_values(parts[0], torch.cat(list(map(self.materialize, parts)), dim=1))

    def scale_add(self, x: Tensor, scale: float | Vector = 1.0, residual: Tensor | None = None) -> Tensor:
        scales = scale if isinstance(scale, int | float) else values_of(scale)
        return _with_values(x, activations.scale_add(self.materialize(x), scales, self._residual_values(residual)))

    def apply_gate(self, x: Tensor, gate: Tensor, activation: UngatedActivation) -> Tensor:
        return _with_values(x, activations.apply_gate(self.materialize(x), self.materialize(gate), activation))

    def clamp(self, x: Tensor, bounds: Vector) -> Tensor:
        values = self.materialize(x)
        low, high = cast(DeviceVector, bounds).as_dtype(values.dtype).unbind()
        return _with_values(x, values.clamp(low, high))

    def linear(self, x: Tensor, weight: Matrix, bias: Vector | None = None, residual: Tensor | None = None) -> Tensor:
        matrix, residual_values = cast(DeviceMatrix, weight), self._residual_values(residual)
        return Tensor(
            DeferredLinear(
                self.materialize(x).to(matrix.dtype or self.dtype), _rows_of(x), matrix, bias, residual_values
            )
        )

    def gated_linear(
        self, x: Tensor, weight: Matrix, activation: GatedActivation, bias: Vector | None = None
    ) -> Tensor:
        return _with_values(x, activations.gate(self.materialize(self.linear(x, weight, bias)), activation))

    def head_linear(self, x: Tensor, weight: Matrix) -> Tensor:
        values, heads = cast(DeviceMatrix, weight).values, len(cast(DeviceMatrix, weight).part_widths)
        return _with_values(
            x, matmul(self._device.spec, self.materialize(x).to(values.dtype), values, None, values.dtype, heads)
        )

    def activate(self, x: Tensor, activation: UngatedActivation) -> Tensor:
        return _with_values(x, activations.activate(self.materialize(x), activation))

    def fused_moe(self, x: Tensor, logits: Tensor, weights: MoeWeights, residual: Tensor | None = None) -> Tensor:
        scores = self._multiply(cast(DeferredLinear, logits), torch.float32)  # in 16 bits, many router logits would tie
        inputs, residual_values = self.materialize(x).to(self.dtype), self._residual_values(residual)
        if residual_values is None:
            residual_values = torch.zeros_like(inputs, dtype=torch.float32)
        cast(DeviceMoe, weights).add_to(residual_values, self._device.spec, inputs, scores, _rows_of(x).num_valid)
        return _with_values(x, residual_values)

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        return Tensor(replace(cast(DeferredLinear, logits), cap=cap))

    def rope_store(
        self,
        context: Context,
        qkv: Tensor,
        layer: int,
        heads: HeadShape,
        rotary: Rotary,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        value_norm: Norm | None = None,
    ) -> Tensor:
        step, norms = cast(StepContext, context), (_head_norm(query_norm), _head_norm(key_norm), _head_norm(value_norm))
        slots, cos_sin = step.slots(layer), step.cos_sin(cast(rope.RopeParams, rotary))
        pool = step.state.layer_kv[layer]
        return _with_values(qkv, rope.rope_store(self.materialize(qkv), slots, cos_sin, pool, heads, *norms))

    def rope_queries(
        self, context: Context, queries: Tensor, layer: int, heads: HeadShape, rotary: Rotary, norm: Norm | None = None
    ) -> Tensor:
        step, norms = cast(StepContext, context), (_head_norm(norm), _head_norm(None))
        slots, cos_sin = step.slots(layer), step.cos_sin(cast(rope.RopeParams, rotary))
        values, pool = self.materialize(queries), step.state.layer_kv[layer]
        return _with_values(queries, rope.rope_store(values, slots, cos_sin, pool, heads, *norms, queries_only=True))

    def latent_store(
        self, context: Context, queries: Tensor, key: Tensor, layer: int, heads: HeadShape, rotary: Rotary, norm: Norm
    ) -> Tensor:
        step, inputs = cast(StepContext, context), (self.materialize(queries), self.materialize(key))
        slots, cos_sin = step.slots(layer), step.cos_sin(cast(rope.RopeParams, rotary))
        keys, _ = step.state.layer_kv[layer]
        return _with_values(queries, rope.latent_store(*inputs, slots, cos_sin, keys, heads, _head_norm(norm)))

    def attention(
        self,
        context: Context,
        queries: Tensor,
        layer: int,
        heads: HeadShape,
        scale: float,
        cap: float | None = None,
        sinks: Vector | None = None,
    ) -> Tensor:
        return self._attend(cast(StepContext, context), queries, layer, heads, scale, cap, sinks, bidirectional=False)

    def bidirectional_attention(
        self, context: Context, queries: Tensor, layer: int, heads: HeadShape, scale: float
    ) -> Tensor:
        return self._attend(cast(StepContext, context), queries, layer, heads, scale, None, None, bidirectional=True)

    def short_conv(self, context: Context, bcx: Tensor, layer: int, conv: CausalConv) -> Tensor:
        return self._recur(cast(StepContext, context), layer, layer_weights(conv), bcx)

    def gated_delta_net(
        self, context: Context, qkvz: Tensor, ba: Tensor, layer: int, weights: DeltaNetWeights
    ) -> Tensor:
        return self._recur(cast(StepContext, context), layer, layer_weights(weights.conv, weights), qkvz, ba)

    def mamba2(self, context: Context, zxbcdt: Tensor, layer: int, weights: Mamba2Weights) -> Tensor:
        return self._recur(cast(StepContext, context), layer, layer_weights(weights.conv, weights), zxbcdt)

    def select_logits_rows(self, context: Context, x: Tensor) -> Tensor:
        tables = cast(StepContext, context).tables
        indexes = tables.logits_requests
        if isinstance(x, DeferredLinear) and x.result is None and x.residual is not None:
            inputs, residual_values = x.x.index_select(0, indexes), x.residual.index_select(0, indexes)
            return Tensor(replace(x, x=inputs, rows=tables.logits_rows, residual=residual_values))
        return Tensor(_Activations(self.materialize(x).index_select(0, indexes), tables.logits_rows))

    def all_reduce(self, x: Tensor, reduce: AllReduceFn, residual: Tensor | None = None) -> Tensor:
        residual_values = self._residual_values(residual)
        if isinstance(x, DeferredLinear) and x.result is None and x.residual is None:
            return Tensor(replace(x, residual=residual_values, reduce=reduce))
        reduce(values := self.materialize(x))
        return _with_values(x, values if residual_values is None else residual_values.add_(values))

    def materialize(self, x: Tensor) -> torch.Tensor:
        """Returns the values of `x`, and runs it first if it is a `DeferredLinear`."""
        if not isinstance(x, DeferredLinear):
            return cast(_Activations, x).values
        if x.result is None:
            x.result = self._multiply(x) if x.residual is None else x.residual.add_(self._multiply(x))
        return x.result

    def _residual_values(self, residual: Tensor | None) -> torch.Tensor | None:
        return None if residual is None else self.materialize(residual).float()

    def _norm(self, x: Tensor, norm: Norm, bias: Vector | None, residual_values: torch.Tensor | None) -> Tensor:
        update = None
        if isinstance(x, DeferredLinear) and x.result is None and x.residual is not None:
            # `add_norm` below adds the product to the residual in place, which makes the residual the linear's result.
            update, x.result = self._multiply(x), x.residual
        values = self.materialize(x)
        out = torch.empty_like(values, dtype=self.dtype) if residual_values is None else residual_values
        rowwise.add_norm(
            out, values, update, values_of(norm.weight), values_of(bias), norm.eps, residual_values is not None
        )
        return _with_values(x, out)

    def _attend(
        self,
        step: StepContext,
        queries: Tensor,
        layer: int,
        heads: HeadShape,
        scale: float,
        cap: float | None,
        sinks: Vector | None,
        bidirectional: bool,
    ) -> Tensor:
        query_values, group = self.materialize(queries), step.state.layer_groups[layer]
        pool, page_tables = step.state.layer_kv[layer], step.state.group_tables[group]
        out = query_values.new_empty((len(query_values), heads.query * heads.value_size), dtype=self.dtype)
        token_table = step.tables.tokens if layer in step.state.shape.bidirectional_image_layers else None
        for work in step.tables.attention[group]:
            if work.tile.bidirectional != bidirectional:
                raise ValueError("an encoder attends both ways, and no other pass does")
            attention.attend(
                out, query_values, pool, page_tables, work, heads, scale, cap, values_of(sinks), token_table
            )
        return _with_values(queries, out)

    def _recur(
        self, step: StepContext, layer: int, weights: LayerWeights, x: Tensor, ba: Tensor | None = None
    ) -> Tensor:
        pool, tables = step.state.recurrent, step.tables.recurrent
        if pool is None or tables is None or layer not in pool.layers:
            raise ValueError(f"layer {layer} is not in a recurrent cache group")
        inputs = self.materialize(x), None if ba is None else self.materialize(ba)
        return _with_values(x, recurrent_layer(pool.shape, *inputs, weights, pool.layers[layer], tables))

    def _multiply(self, deferred: DeferredLinear, dtype: torch.dtype | None = None) -> torch.Tensor:
        x, weight, bias = deferred.x, deferred.weight, deferred.bias
        if self._deterministic or dtype or not weight.is_unquantized:
            out = weight.multiply(self._device.spec, x, values_of(bias), dtype or x.dtype)
        else:
            added = None if bias is None else cast(DeviceVector, bias).as_dtype(x.dtype)
            out = torch.nn.functional.linear(x, weight.values, added)
        if deferred.rows.lora_blocks:
            weight.add_adapters(out, x, deferred.rows.lora_blocks)
        if deferred.reduce:
            deferred.reduce(out)
        return out


def _rows_of(x: Tensor) -> RowMetadata:
    return cast(_Activations | DeferredLinear, x).rows


def _with_values(x: Tensor, values: torch.Tensor) -> Tensor:
    """Returns a tensor with `values` and the row metadata of `x`."""
    return Tensor(_Activations(values, _rows_of(x)))


def _head_norm(norm: Norm | None) -> rope.HeadNorm:
    return (None, 0.0) if norm is None else (values_of(norm.weight), float(norm.eps))
