"""The CPU backend's `Ops`, which trace the operations on activations instead of running them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Final, cast

import numpy as np
from numpy.typing import NDArray

from headrace import _native as native
from headrace.backends.cpu.graph import Build, Node, logits_rows_node
from headrace.backends.cpu.recurrent import record_recurrent
from headrace.backends.cpu.trace import (
    Projection,
    RotaryParams,
    Trace,
    TracedTensor,
    node_of,
    record_row_wise,
    record_with_residual,
)
from headrace.backends.cpu.weights import CpuWeights
from headrace.backends.ops import (
    AllReduceFn,
    CausalConv,
    Context,
    DeltaNetWeights,
    GatedActivation,
    HeadShape,
    IndexerInputs,
    LayerNorm,
    Mamba2Weights,
    Matrix,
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
)
from headrace.core.info import Pooling

# In the native `Attention`, a token attends up to the next multiple of `lookahead_block`. This value is above any
# sequence's length, so it makes attention bidirectional.
_WHOLE_SEQUENCE: Final = 1 << 31


class CpuOps(CpuWeights):
    """Records each operation as a `Node`, whose `build` makes the native operation once buffers are assigned."""

    def rotary(self, frequencies: NDArray[np.float32], scale: float, axes: NDArray[np.int32] | None = None) -> Rotary:
        values = cast(native.Vector, self.vector(frequencies.ravel()))
        return Rotary(RotaryParams(values, frequencies.shape[-1], scale, () if axes is None else tuple(axes.tolist())))

    def embed(self, context: Context, table: Matrix, scale: float = 1.0, image_token: int | None = None) -> Tensor:
        matrix = cast(native.Matrix, table)
        node = Node(lambda out: native.Embed(matrix, scale, image_token, out), (), matrix.inputs, native.RowKind.tokens)
        return cast(Trace, context).record(node)

    def deepstack_features(self, context: Context, level: int, width: int) -> Tensor:
        node = Node(lambda out: native.DeepStackFeatures(level, out), (), width, native.RowKind.tokens)
        return cast(Trace, context).record(node)

    def input_embeddings(self, context: Context, width: int) -> Tensor:
        return cast(Trace, context).record(
            Node(lambda out: native.Embed(None, 1, None, out), (), width, native.RowKind.tokens)
        )

    def rms_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        return record_with_residual(
            residual, lambda x, residual_buffer, out: native.RmsNorm(x, _norm(norm), residual_buffer, out), x
        )

    def qk_norm(self, qkv: Tensor, query_norm: Norm, key_norm: Norm, shard: NormShard | None = None) -> Tensor:
        norms, source = (_norm(query_norm), _norm(key_norm)), node_of(qkv)
        widths = (len(cast(native.Vector, norm.weight)) for norm in (query_norm, key_norm))
        query_factor, key_factor = (shard.query_factor, shard.key_factor) if shard else (1 / each for each in widths)
        reduce = _on_memory(shard.reduce) if shard else None

        def build(x: native.Buffer, out: native.Buffer) -> native.QkNorm:
            return native.QkNorm(x, *norms, query_factor, key_factor, reduce, out)

        return cast(TracedTensor, qkv).trace.record(
            Node(build, (source,), source.width, source.row_kind, in_place=True)
        )

    def scale_by_position(self, context: Context, x: Tensor, scale: PositionScale) -> Tensor:
        def build(x: native.Buffer, out: native.Buffer) -> native.ScaleByPosition:
            return native.ScaleByPosition(x, scale.beta, scale.period, out)

        source = node_of(x)
        return cast(Trace, context).record(Node(build, (source,), source.width, source.row_kind, in_place=True))

    def reorder(self, x: Tensor, order: Vector) -> Tensor:
        return record_row_wise(lambda x, out: native.Reorder(x, cast(native.Vector, order), out), x)

    def slice_columns(self, x: Tensor, start: int, width: int) -> Tensor:
        return record_row_wise(lambda x, out: native.SliceColumns(x, start, out), x, width=width)

    def concat_columns(self, parts: Sequence[Tensor]) -> Tensor:
        width = sum(node_of(part).width for part in parts)
        return record_row_wise(lambda *buffers: native.ConcatColumns(buffers[:-1], buffers[-1]), *parts, width=width)

    def scale_add(self, x: Tensor, scale: float | Vector = 1.0, residual: Tensor | None = None) -> Tensor:
        scales = native.Vector(np.array([scale], np.float32)) if isinstance(scale, int | float) else scale
        return record_with_residual(
            residual, lambda x, addend, out: native.ScaleAdd(x, cast(native.Vector, scales), addend, out), x
        )

    def apply_gate(self, x: Tensor, gate: Tensor, activation: UngatedActivation) -> Tensor:
        function = native.UngatedActivation[activation]
        return record_row_wise(lambda gate, x, out: native.ApplyGate(gate, x, function, out), gate, x, in_place=True)

    def clamp(self, x: Tensor, bounds: Vector) -> Tensor:
        return record_row_wise(lambda x, out: native.Clamp(x, cast(native.Vector, bounds), out), x, in_place=True)

    def linear(self, x: Tensor, weight: Matrix, bias: Vector | None = None, residual: Tensor | None = None) -> Tensor:
        projection = Projection(node_of(x), cast(native.Matrix, weight), cast(native.Vector | None, bias))
        result = _linear(x, projection, native.GatedActivation.none, residual)
        return Tensor(replace(cast(TracedTensor, result), projection=projection)) if residual is None else result

    def gated_linear(
        self, x: Tensor, weight: Matrix, activation: GatedActivation, bias: Vector | None = None
    ) -> Tensor:
        projection = Projection(node_of(x), cast(native.Matrix, weight), cast(native.Vector | None, bias))
        return _linear(x, projection, native.GatedActivation[activation], None)

    def head_linear(self, x: Tensor, weight: Matrix) -> Tensor:
        heads = cast(native.Matrix, weight)
        return record_row_wise(lambda x, out: native.HeadLinear(x, heads, out), x, width=heads.outputs)

    def fused_moe(self, x: Tensor, logits: Tensor, weights: MoeWeights, residual: Tensor | None = None) -> Tensor:
        experts = cast(native.MoeWeights, weights)
        return record_with_residual(
            residual,
            lambda logits, x, residual_buffer, out: native.FusedMoe(x, logits, experts, residual_buffer, out),
            logits,
            x,
        )

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        """Records no node, because the native model applies the cap along with the LM head."""
        traced = cast(TracedTensor, logits)
        if traced.projection is None:
            raise ValueError("a soft cap must follow the output head")
        return Tensor(replace(traced, projection=replace(traced.projection, cap=cap)))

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
        kv_layer = cast(Trace, context).kv_layer(layer, heads)
        norms = _norm(query_norm), _norm(key_norm), _norm(value_norm)
        return _record_rope_store(
            context,
            heads,
            rotary,
            lambda qkv, cos_sin, out: native.RopeStore(qkv, None, cos_sin, kv_layer, *norms, False, out),
            qkv,
        )

    def rope_queries(
        self, context: Context, queries: Tensor, layer: int, heads: HeadShape, rotary: Rotary, norm: Norm | None = None
    ) -> Tensor:
        """Records a row-wise node, because nothing is stored.

        If a model's last layers all share earlier KV, they then run only for the tokens that need logits.
        """
        kv_layer, norms = cast(Trace, context).kv_layer(layer, heads), (_norm(norm), native.Norm(), native.Norm())
        return _record_rope_store(
            context,
            heads,
            rotary,
            lambda q, cos_sin, out: native.RopeStore(q, None, cos_sin, kv_layer, *norms, True, out),
            queries,
            row_wise=True,
        )

    def latent_store(
        self, context: Context, queries: Tensor, key: Tensor, layer: int, heads: HeadShape, rotary: Rotary, norm: Norm
    ) -> Tensor:
        kv_layer, norms = cast(Trace, context).kv_layer(layer, heads), (native.Norm(), _norm(norm), native.Norm())
        return _record_rope_store(
            context,
            heads,
            rotary,
            lambda q, k, cos_sin, out: native.RopeStore(q, k, cos_sin, kv_layer, *norms, False, out),
            queries,
            key,
        )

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
        kv_layer, vector = cast(Trace, context).kv_layer(layer, heads), cast(native.Vector | None, sinks)
        width, lookahead_block = heads.query * heads.value_size, cast(Trace, context).kv.block
        images = layer in cast(Trace, context).kv.bidirectional_image_layers
        return record_row_wise(
            lambda x, out: native.Attention(
                x, kv_layer, scale, cap or 0, vector, lookahead_block, images, native.DistanceRule(), out
            ),
            queries,
            width=width,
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
        trace = cast(Trace, context)
        heads, (_, kv_layer) = trace.kv.group_of(layer).heads, trace.kv.place(layer)

        def store(queries: Tensor, key: Tensor, norm: Norm | None) -> Tensor:
            def build(
                q: native.Buffer, k: native.Buffer, cos_sin: native.Buffer, out: native.Buffer
            ) -> native.SparseRopeStore:
                return native.SparseRopeStore(q, k, cos_sin, kv_layer, _norm(norm), out)

            sources = node_of(queries), node_of(key), trace.cos_sin(cast(RotaryParams, rotary))
            return trace.record(Node(build, sources, sources[0].width, native.RowKind.tokens))

        return record_row_wise(
            lambda index, weights, q, out: native.SparseAttention(index, weights, q, kv_layer, scale, out),
            store(indexing.queries, indexing.key, None),
            indexing.weights,
            store(queries, key, norm),
            width=heads.query * heads.latent,
        )

    def bidirectional_attention(
        self, context: Context, queries: Tensor, layer: int, heads: HeadShape, scale: float
    ) -> Tensor:
        return self.relative_attention(context, queries, layer, heads, scale)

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
        kv_layer = cast(Trace, context).kv_layer(layer, heads)
        table, buckets = (cast(native.Vector, bias.table), bias.buckets) if bias else (None, ())
        rule = native.DistanceRule(max_distance or 0, table, buckets)
        return record_row_wise(
            lambda x, out: native.Attention(x, kv_layer, scale, 0, None, _WHOLE_SEQUENCE, False, rule, out), queries
        )

    def short_conv(self, context: Context, bcx: Tensor, layer: int, conv: CausalConv) -> Tensor:
        return record_recurrent(context, layer, conv, None, bcx)

    def gated_delta_net(
        self, context: Context, qkvz: Tensor, ba: Tensor, layer: int, weights: DeltaNetWeights
    ) -> Tensor:
        return record_recurrent(context, layer, weights.conv, weights, qkvz, ba)

    def mamba2(self, context: Context, zxbcdt: Tensor, layer: int, weights: Mamba2Weights) -> Tensor:
        return record_recurrent(context, layer, weights.conv, weights, zxbcdt)

    def select_logits_rows(self, context: Context, x: Tensor) -> Tensor:
        return cast(Trace, context).record(logits_rows_node(node_of(x)))

    def all_reduce(self, x: Tensor, reduce: AllReduceFn, residual: Tensor | None = None) -> Tensor:
        call = _on_memory(reduce)
        return record_with_residual(
            residual, lambda x, residual_buffer, out: native.AllReduce(x, call, residual_buffer, out), x
        )

    def add_embedding(self, context: Context, x: Tensor, table: Matrix, by: TokenProperty) -> Tensor:
        source, matrix, key = node_of(x), cast(native.Matrix, table), native.TokenProperty[by]
        return cast(Trace, context).record(
            Node(lambda x, out: native.AddEmbedding(x, matrix, key, out), (source,), source.width, source.row_kind)
        )

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor:
        bias = cast(native.Vector, norm.bias)
        return record_row_wise(lambda x, out: native.LayerNorm(x, _norm(norm.norm), bias, out), x, in_place=True)

    def activate(self, x: Tensor, activation: UngatedActivation) -> Tensor:
        return record_row_wise(
            lambda x, out: native.Activate(x, native.UngatedActivation[activation], out), x, in_place=True
        )

    def pool(self, context: Context, x: Tensor, pooling: Pooling) -> Tensor:
        """Records the pooling, whose result has one row for each sequence.

        When it runs a batch, the embedder marks one token of each sequence as a logits row: the first token for
        "first", and otherwise the last. Mean pooling averages that token's whole sequence, and the other kinds copy its
        row.
        """
        trace, source = cast(Trace, context), node_of(x)
        trace.pooling = pooling
        if pooling == "mean":
            return trace.record(Node(native.MeanRows, (source,), source.width, native.RowKind.logits))
        return trace.record(logits_rows_node(source))


def _on_memory(reduce: AllReduceFn) -> Callable[[memoryview], None]:
    return lambda values: reduce(np.frombuffer(values, np.float32))


def _norm(norm: Norm | None) -> native.Norm:
    return native.Norm() if norm is None else native.Norm(cast(native.Vector, norm.weight), norm.eps)


def _linear(x: Tensor, projection: Projection, activation: native.GatedActivation, residual: Tensor | None) -> Tensor:
    weight, bias = projection.weight, projection.bias
    return record_with_residual(
        residual,
        lambda x, residual_buffer, out: native.Linear(x, weight, activation, bias, residual_buffer, out),
        x,
        width=weight.outputs,
    )


def _record_rope_store(
    context: Context, heads: HeadShape, rotary: Rotary, build: Build, *inputs: Tensor, row_wise: bool = False
) -> Tensor:
    trace = cast(Trace, context)
    sources = (*map(node_of, inputs), trace.cos_sin(cast(RotaryParams, rotary)))
    return trace.record(Node(build, sources, heads.query * heads.size, native.RowKind.tokens, row_wise))
