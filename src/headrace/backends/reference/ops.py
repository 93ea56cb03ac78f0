"""The reference `Ops`: each operation is written as its definition, and runs eagerly."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.backends.backend import Batch
from headrace.backends.dtypes import widen
from headrace.backends.ops import (
    AllReduceFn,
    CausalConv,
    Context,
    DeltaNetWeights,
    Expert,
    ExpertActivation,
    GatedActivation,
    HeadShape,
    HostArray,
    HostMatrix,
    IndexerInputs,
    LayerNorm,
    LoraWeights,
    Mamba2Weights,
    Matrix,
    MoeRouting,
    MoeWeights,
    Norm,
    NormShard,
    PositionScale,
    RelativeBias,
    Rotary,
    Tensor,
    TokenProperty,
    UngatedActivation,
    Vector,
    WeightChange,
)
from headrace.backends.quantized import Quantized, Scheme
from headrace.backends.reference.activations import ACTIVATIONS, gated
from headrace.backends.reference.attention import AttentionSoftmax, RotaryEmbedding, Step, attend
from headrace.backends.reference.kv import Floats
from headrace.backends.reference.matrix import StackedMatrix, quantize, unwrap_matrix
from headrace.backends.reference.moe import ReferenceMoe
from headrace.backends.reference.recurrent import LayerState, silu, softplus
from headrace.core.info import Pooling


class _Activations(Struct):
    """What a `Tensor` handle holds."""

    values: Floats
    adapters: NDArray[np.int32]  # each row's LoRA slot


def floats(handle: Tensor | Vector) -> Floats:
    return handle.values if isinstance(handle, _Activations) else cast(Floats, handle)


def _with_values(x: Tensor, values: Floats) -> Tensor:
    return Tensor(_Activations(values, cast(_Activations, x).adapters))


def _input_tensor(batch: Batch, values: Floats) -> Tensor:
    adapters = np.zeros_like(batch.batch_slots) if batch.adapters is None else batch.adapters
    return Tensor(_Activations(values, np.repeat(adapters, np.diff(batch.query_start_loc))))


def _normed(x: Floats, norm: Norm | None) -> Floats:
    if norm is None:
        return x
    root: Floats = np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + norm.eps)
    return x / root * floats(norm.weight)


def _convolved(state: LayerState, x: Floats, conv: CausalConv) -> Floats:
    return state.convolve(x, floats(conv.weight), None if conv.bias is None else floats(conv.bias))


def _map_rows(x: Tensor, function: Callable[..., Floats], width: int, *others: Tensor) -> Floats:
    rows = map(function, floats(x), *map(floats, others))
    return np.array(list(rows), np.float32).reshape(len(floats(x)), width)


class ReferenceOps:
    """Tokens are computed one at a time, so that no result depends on the rest of the batch."""

    def quantize(self, values: HostArray, scheme: Scheme) -> Quantized:
        return quantize(values, scheme)

    def matrix(self, parts: Sequence[HostMatrix]) -> Matrix:
        return Matrix(StackedMatrix(parts))

    def gated_matrix(self, gate: HostMatrix, up: HostMatrix) -> Matrix:
        return self.matrix([gate, up])

    def prepare_matrix_update(self, matrix: Matrix, part: int, values: HostMatrix) -> WeightChange:
        return partial(np.copyto, unwrap_matrix(matrix).parts[part], StackedMatrix([values]).values)

    def prepare_vector_update(self, vector: Vector, start: int, values: Floats) -> WeightChange:
        return partial(np.copyto, floats(vector)[start : start + len(values)], values.copy())

    def prepare_lora_update(self, matrix: Matrix, slot: int, parts: Sequence[LoraWeights | None]) -> WeightChange:
        return partial(unwrap_matrix(matrix).adapters.update, {slot: list(parts)})

    def read_rows(self, matrix: Matrix, part: int, rows: int) -> Floats:
        return np.array(unwrap_matrix(matrix).parts[part][:rows])

    def offload(self, matrices: Sequence[Matrix]) -> WeightChange:
        """Does nothing, because the reference backend only runs tiny models."""
        return lambda: None

    def vector(self, values: HostArray) -> Vector:
        return Vector(widen(values).copy())

    def moe_weights(self, experts: Sequence[Expert], routing: MoeRouting, activation: ExpertActivation) -> MoeWeights:
        return MoeWeights(ReferenceMoe(experts, routing, activation))

    def rotary(self, frequencies: NDArray[np.float32], scale: float, axes: NDArray[np.int32] | None = None) -> Rotary:
        return Rotary(RotaryEmbedding(frequencies.copy(), float(scale), axes))

    def embed(self, context: Context, table: Matrix, scale: float = 1.0, image_token: int | None = None) -> Tensor:
        batch = cast(Step, context).batch
        rows, images = unwrap_matrix(table).values, batch.input_embeddings
        values = rows[batch.tokens] * np.float32(scale)
        if images is not None:
            given = images.values[:, : values.shape[1]]
            values[images.indexes] = given if image_token is None else rows[image_token] * np.float32(scale)
        return _input_tensor(batch, values)

    def deepstack_features(self, context: Context, level: int, width: int) -> Tensor:
        batch, start = cast(Step, context).batch, (1 + level) * width
        values = np.zeros((len(batch.tokens), width), np.float32)
        if batch.input_embeddings is not None:
            values[batch.input_embeddings.indexes] = batch.input_embeddings.values[:, start : start + width]
        return _input_tensor(batch, values)

    def input_embeddings(self, context: Context, width: int) -> Tensor:
        batch = cast(Step, context).batch
        assert batch.input_embeddings is not None
        return _input_tensor(batch, batch.input_embeddings.values.reshape(len(batch.tokens), width).copy())

    def rms_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        return _with_values(x, _normed(floats(x), norm) + (0 if residual is None else floats(residual)))

    def qk_norm(self, qkv: Tensor, query_norm: Norm, key_norm: Norm, shard: NormShard | None = None) -> Tensor:
        weights = floats(query_norm.weight), floats(key_norm.weight)
        queries, keys, values = np.split(floats(qkv), np.cumsum([len(weight) for weight in weights]), axis=1)
        means = np.stack([np.sum(part * part, axis=1) for part in (queries, keys)], axis=1)  # [tokens, 2]
        means *= (shard.query_factor, shard.key_factor) if shard else [1 / len(weight) for weight in weights]
        if shard:
            shard.reduce(means)
        queries = queries / np.sqrt(means[:, :1] + query_norm.eps) * weights[0]
        keys = keys / np.sqrt(means[:, 1:] + key_norm.eps) * weights[1]
        return _with_values(qkv, np.hstack([queries, keys, values]))

    def scale_by_position(self, context: Context, x: Tensor, scale: PositionScale) -> Tensor:
        periods = np.array(cast(Step, context).positions())[:, None] // scale.period
        return _with_values(x, floats(x) * (1 + scale.beta * np.log1p(periods)).astype(np.float32))

    def reorder(self, x: Tensor, order: Vector) -> Tensor:
        return _with_values(x, floats(x).take(floats(order).astype(np.intp), axis=1))

    def slice_columns(self, x: Tensor, start: int, width: int) -> Tensor:
        return _with_values(x, floats(x).take(np.arange(start, start + width), axis=1))

    def concat_columns(self, parts: Sequence[Tensor]) -> Tensor:
        return _with_values(parts[0], np.concatenate(list(map(floats, parts)), axis=1))

    def clamp(self, x: Tensor, bounds: Vector) -> Tensor:
        return _with_values(x, np.clip(floats(x), floats(bounds)[0], floats(bounds)[1]))

    def scale_add(self, x: Tensor, scale: float | Vector = 1.0, residual: Tensor | None = None) -> Tensor:
        scaled = floats(x) * (np.float32(scale) if isinstance(scale, int | float) else floats(scale))
        return _with_values(x, scaled if residual is None else scaled + floats(residual))

    def activate(self, x: Tensor, activation: UngatedActivation) -> Tensor:
        return _with_values(x, ACTIVATIONS[activation](floats(x)))

    def apply_gate(self, x: Tensor, gate: Tensor, activation: UngatedActivation) -> Tensor:
        return _with_values(x, ACTIVATIONS[activation](floats(gate)) * floats(x))

    def linear(self, x: Tensor, weight: Matrix, bias: Vector | None = None, residual: Tensor | None = None) -> Tensor:
        result = np.empty((len(floats(x)), len(unwrap_matrix(weight).values)), np.float32)
        for index, row in enumerate(floats(x)):
            result[index] = unwrap_matrix(weight).multiply(row, cast(_Activations, x).adapters[index])
        if bias is not None:
            result += floats(bias)
        if residual is not None:
            result += floats(residual)
        return _with_values(x, result)

    def gated_linear(
        self, x: Tensor, weight: Matrix, activation: GatedActivation, bias: Vector | None = None
    ) -> Tensor:
        return _with_values(x, gated(floats(self.linear(x, weight, bias)), activation))

    def head_linear(self, x: Tensor, weight: Matrix) -> Tensor:
        stack = unwrap_matrix(weight)

        def multiply(row: Floats) -> Floats:
            return np.concatenate(list(map(np.matmul, stack.parts, np.split(row, len(stack.parts)))))

        return _with_values(x, _map_rows(x, multiply, len(stack.values)))

    def fused_moe(self, x: Tensor, logits: Tensor, weights: MoeWeights, residual: Tensor | None = None) -> Tensor:
        output = _map_rows(x, cast(ReferenceMoe, weights), floats(x).shape[1], logits)
        return _with_values(x, output if residual is None else output + floats(residual))

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        return _with_values(logits, np.tanh(floats(logits) / cap) * cap)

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
        step, rope = cast(Step, context), cast(RotaryEmbedding, rotary)
        (kv, index), queries = step.pool(layer), []
        for row, slots, angles in zip(floats(qkv), step.slots(layer), rope.angles(step), strict=True):
            query, key, value = np.split(row.reshape(-1, heads.size), [heads.query, heads.query + heads.kv])
            kv.store(index, slots[-1], rope.apply(_normed(key, key_norm), angles), _normed(value, value_norm))
            queries.append(kv.to_key_basis(rope.apply(_normed(query, query_norm), angles)).ravel())
        return _with_values(qkv, np.stack(queries))

    def rope_queries(
        self, context: Context, queries: Tensor, layer: int, heads: HeadShape, rotary: Rotary, norm: Norm | None = None
    ) -> Tensor:
        step, rope = cast(Step, context), cast(RotaryEmbedding, rotary)
        kv, _ = step.pool(layer)
        rotated = [
            kv.to_key_basis(rope.apply(_normed(row.reshape(heads.query, heads.size), norm), angles)).ravel()
            for row, angles in zip(floats(queries), rope.angles(step), strict=True)
        ]
        return _with_values(queries, np.stack(rotated))

    def latent_store(
        self, context: Context, queries: Tensor, key: Tensor, layer: int, heads: HeadShape, rotary: Rotary, norm: Norm
    ) -> Tensor:
        step, rope, rank = cast(Step, context), cast(RotaryEmbedding, rotary), heads.latent
        (kv, index), rotated = step.pool(layer), floats(queries).reshape(-1, heads.query, heads.size).copy()
        for query, row, slots, angles in zip(rotated, floats(key), step.slots(layer), rope.angles(step), strict=True):
            value = _normed(row[:rank], norm)
            kv.store(index, slots[-1], np.concatenate([value, rope.apply(row[rank:], angles)]), value)
            query[:, rank:] = rope.apply(query[:, rank:], angles)
        return _with_values(queries, rotated.reshape(len(rotated), -1))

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
        scoring = AttentionSoftmax(scale, cap, None if sinks is None else floats(sinks))
        return _with_values(
            queries, attend(cast(Step, context), floats(queries), layer, heads, scoring, bidirectional=False)
        )

    def sparse_attention(
        self,
        context: Context,
        queries: Tensor,
        key: Tensor,
        indexing: IndexerInputs,
        layer: int,
        rotary: Rotary,
        norm: Norm,
        scale: float,
    ) -> Tensor:
        step, rope, outputs = cast(Step, context), cast(RotaryEmbedding, rotary), []
        kv, heads = step.sparse, step.shape.group_of(layer).heads
        rank, (_, index) = heads.latent, step.shape.place(layer)
        assert kv is not None
        for row, (token, angles) in enumerate(zip(kv.tokens_of(step.batch), rope.angles(step), strict=True)):
            latent_key, index_key = floats(key)[row], rope.apply(floats(indexing.key)[row], angles)
            latent_key = np.concatenate([_normed(latent_key[:rank], norm), rope.apply(latent_key[rank:], angles)])
            kv.store(index, token, latent_key, index_key)
            index_queries = rope.apply(floats(indexing.queries)[row].reshape(-1, len(index_key)), angles)
            keys = kv.select_keys(index, token, index_queries, floats(indexing.weights)[row])
            rotated = floats(queries)[row].reshape(1, heads.query, heads.size).copy()
            rotated[..., rank:] = rope.apply(rotated[..., rank:], angles)
            outputs.append((AttentionSoftmax(scale).weights(rotated @ keys.T) @ keys[:, :rank]).ravel())
        return _with_values(queries, np.stack(outputs))

    def bidirectional_attention(
        self, context: Context, queries: Tensor, layer: int, heads: HeadShape, scale: float
    ) -> Tensor:
        return _with_values(
            queries,
            attend(cast(Step, context), floats(queries), layer, heads, AttentionSoftmax(scale), bidirectional=True),
        )

    def short_conv(self, context: Context, bcx: Tensor, layer: int, conv: CausalConv) -> Tensor:
        def advance(state: LayerState, row: Floats) -> Floats:
            b, c, x = np.split(row, 3)
            return c * _convolved(state, b * x, conv).ravel()

        return _with_values(bcx, cast(Step, context).scan(layer, floats(bcx), advance))

    def gated_delta_net(
        self, context: Context, qkvz: Tensor, ba: Tensor, layer: int, weights: DeltaNetWeights
    ) -> Tensor:
        def advance(state: LayerState, row: Floats) -> Floats:
            shape = state.shape
            qkv, z, b, a = np.split(row, np.cumsum([shape.conv_channels, shape.value_width, shape.heads]))
            decay = np.exp(-np.exp(floats(weights.a_log)) * softplus(a + floats(weights.dt_bias)))
            heads = state.delta_rule(silu(_convolved(state, qkv, weights.conv)), decay, ACTIVATIONS["sigmoid"](b))
            return _normed(heads, weights.norm).ravel() * silu(z)

        return _with_values(qkvz, cast(Step, context).scan(layer, np.hstack([floats(qkvz), floats(ba)]), advance))

    def mamba2(self, context: Context, zxbcdt: Tensor, layer: int, weights: Mamba2Weights) -> Tensor:
        def advance(state: LayerState, row: Floats) -> Floats:
            shape = state.shape
            z, xbc, dt = np.split(row, np.cumsum([shape.value_width, shape.conv_channels]))
            dt = np.clip(softplus(dt + floats(weights.dt_bias)), *weights.dt_limits)
            decay = np.exp(-np.exp(floats(weights.a_log)) * dt)
            heads = state.selective_scan(silu(_convolved(state, xbc, weights.conv)), decay, dt, floats(weights.skip))
            group_weights = Vector(floats(weights.norm.weight).reshape(shape.groups, -1))
            return _normed((heads.ravel() * silu(z)).reshape(shape.groups, -1), Norm(group_weights, weights.norm.eps))

        return _with_values(zxbcdt, cast(Step, context).scan(layer, floats(zxbcdt), advance))

    def select_logits_rows(self, context: Context, x: Tensor) -> Tensor:
        kept = [logits_request.index for logits_request in cast(Step, context).batch.logits_requests]
        return Tensor(_Activations(floats(x)[kept], cast(_Activations, x).adapters[kept]))

    def all_reduce(self, x: Tensor, reduce: AllReduceFn, residual: Tensor | None = None) -> Tensor:
        reduce(floats(x) if floats(x).size else np.zeros(1, np.float32))
        return x if residual is None else _with_values(x, floats(x) + floats(residual))

    def add_embedding(self, context: Context, x: Tensor, table: Matrix, by: TokenProperty) -> Tensor:
        step = cast(Step, context)
        rows = step.positions() if by == "position" else step.batch.token_types
        assert rows is not None
        return _with_values(x, floats(x) + unwrap_matrix(table).values[rows])

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor:
        return _with_values(
            x, _normed(floats(x) - floats(x).mean(axis=-1, keepdims=True), norm.norm) + floats(norm.bias)
        )

    def relative_attention(
        self,
        context: Context,
        queries: Tensor,
        layer: int,
        heads: HeadShape,
        scale: float,
        max_distance: int | None = None,
        bias: RelativeBias | None = None,
    ) -> Tensor:
        step, outputs = cast(Step, context), []
        (kv, index), longest = step.pool(layer), max(step.positions()) + 1
        for row, position, sequence in zip(floats(queries), step.positions(), step.slots(layer, longest), strict=True):
            near = np.flatnonzero(np.abs(np.arange(len(sequence)) - position) <= (max_distance or longest))
            slots, offsets = sequence[near], near - position
            scores = row.reshape(heads.kv, -1, heads.size) @ kv.keys[index, slots].transpose(1, 2, 0) * scale
            if bias is not None:
                middle = len(bias.buckets) // 2
                buckets = np.take(bias.buckets, offsets + middle, mode="clip")
                scores += floats(bias.table).reshape(-1, heads.query)[buckets].T.reshape(scores.shape)
            outputs.append((AttentionSoftmax(1.0).weights(scores) @ kv.values[index, slots].transpose(1, 0, 2)).ravel())
        return _with_values(queries, np.stack(outputs))

    def pool(self, context: Context, x: Tensor, pooling: Pooling) -> Tensor:
        bounds = cast(Step, context).batch.query_start_loc
        sequences = np.split(floats(x), bounds[1:-1])
        pooled = [
            rows.mean(axis=0) if pooling == "mean" else rows[0 if pooling == "first" else -1] for rows in sequences
        ]
        return Tensor(_Activations(np.stack(pooled), cast(_Activations, x).adapters[bounds[:-1]]))
