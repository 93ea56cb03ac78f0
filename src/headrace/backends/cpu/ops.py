"""`Ops` that only record what is done with activations."""

from dataclasses import replace
from typing import Final, cast

import numpy as np
from numpy.typing import NDArray

from headrace import _native as native
from headrace.backends.cpu.graph import Build, Node, readout_rows
from headrace.backends.cpu.tape import Frequencies, Projection, Tape, Traced, node_of, onto, row_by_row
from headrace.backends.cpu.weights import CpuWeights
from headrace.backends.ops import (
    Context,
    GatedActivation,
    Heads,
    Indexing,
    LayerNorm,
    Matrix,
    MoeWeights,
    Norm,
    RankSum,
    Rotary,
    Tensor,
    TokenProperty,
    UngatedActivation,
    Vector,
)
from headrace.core.info import Pooling

_WHOLE_SEGMENT: Final = 1 << 31  # a reach beyond every position


class CpuOps(CpuWeights):
    def rotary(self, frequencies: NDArray[np.float32], scale: float, axes: NDArray[np.int32] | None = None) -> Rotary:
        values = cast(native.Vector, self.vector(frequencies.ravel()))
        return Rotary(Frequencies(values, frequencies.shape[-1], scale, () if axes is None else tuple(axes.tolist())))

    def embed(self, context: Context, table: Matrix, scale: float = 1.0) -> Tensor:
        matrix = cast(native.Matrix, table)
        node = Node(lambda out: native.Embed(matrix, scale, out), (), matrix.inputs, native.Extent.tokens)
        return cast(Tape, context).record(node)

    def given_rows(self, context: Context, width: int) -> Tensor:
        return cast(Tape, context).record(Node(lambda out: native.Embed(None, 1, out), (), width, native.Extent.tokens))

    def rms_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        return onto(residual, lambda x, addend, out: native.RmsNorm(x, _norm(norm), addend, out), x)

    def reorder(self, x: Tensor, order: Vector) -> Tensor:
        return row_by_row(lambda x, out: native.Reorder(x, cast(native.Vector, order), out), x)

    def linear(self, x: Tensor, weight: Matrix, bias: Vector | None = None, residual: Tensor | None = None) -> Tensor:
        projection = Projection(node_of(x), cast(native.Matrix, weight), cast(native.Vector | None, bias))
        result = _linear(x, projection, native.Activation.none, residual)
        return Tensor(replace(cast(Traced, result), projection=projection)) if residual is None else result

    def gated_linear(
        self, x: Tensor, weight: Matrix, activation: GatedActivation, bias: Vector | None = None
    ) -> Tensor:
        projection = Projection(node_of(x), cast(native.Matrix, weight), cast(native.Vector | None, bias))
        return _linear(x, projection, native.Activation[activation], None)

    def head_linear(self, x: Tensor, weight: Matrix) -> Tensor:
        heads = cast(native.Matrix, weight)
        return row_by_row(lambda x, out: native.HeadLinear(x, heads, out), x, width=heads.outputs)

    def mix(self, x: Tensor, logits: Tensor, mixture: MoeWeights, residual: Tensor | None = None) -> Tensor:
        experts = cast(native.Mixture, mixture)
        return onto(residual, lambda logits, x, addend, out: native.Mix(x, logits, experts, addend, out), logits, x)

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        """The program applies it, as it does the head, so nothing is recorded."""
        traced = cast(Traced, logits)
        if traced.projection is None:
            raise ValueError("a soft cap must follow the output head")
        return Tensor(replace(traced, projection=replace(traced.projection, cap=cap)))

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
        place, norms = cast(Tape, context).place(layer, heads), (_norm(query_norm), _norm(key_norm))
        return _store(
            context, heads, rotary, lambda qkv, turns, out: native.RopeStore(qkv, None, turns, place, *norms, out), qkv
        )

    def latent_store(
        self, context: Context, queries: Tensor, key: Tensor, layer: int, heads: Heads, rotary: Rotary, norm: Norm
    ) -> Tensor:
        place, norms = cast(Tape, context).place(layer, heads), (native.Norm(), _norm(norm))
        return _store(
            context,
            heads,
            rotary,
            lambda q, k, turns, out: native.RopeStore(q, k, turns, place, *norms, out),
            queries,
            key,
        )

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
        place, vector = cast(Tape, context).place(layer, heads), cast(native.Vector | None, sinks)
        width, reach = heads.query * heads.value_size, cast(Tape, context).kv.block
        return row_by_row(
            lambda x, out: native.Attention(x, place, scale, cap or 0, vector, reach, out), queries, width=width
        )

    def sparse_attention(
        self,
        context: Context,
        queries: Tensor,
        key: Tensor,
        indexing: Indexing,
        layer: int,
        rotary: Rotary,
        norm: Norm,
        scale: float,
    ) -> Tensor:
        tape = cast(Tape, context)

        def store(queries: Tensor, key: Tensor, norm: Norm | None) -> Tensor:
            def build(q: native.Buffer, k: native.Buffer, turns: native.Buffer, out: native.Buffer) -> native.SlotStore:
                return native.SlotStore(q, k, turns, layer, _norm(norm), out)

            sources = node_of(queries), node_of(key), tape.turns(cast(Frequencies, rotary))
            return tape.record(Node(build, sources, sources[0].width, native.Extent.tokens))

        return row_by_row(
            lambda index, weights, q, out: native.SparseAttention(index, weights, q, layer, scale, out),
            store(indexing.queries, indexing.key, None),
            indexing.weights,
            store(queries, key, norm),
            width=tape.kv.heads.query * tape.kv.heads.latent,
        )

    def two_way_attention(self, context: Context, queries: Tensor, layer: int, heads: Heads, scale: float) -> Tensor:
        place = cast(Tape, context).place(layer, heads)
        return row_by_row(lambda x, out: native.Attention(x, place, scale, 0, None, _WHOLE_SEGMENT, out), queries)

    def readout_rows(self, context: Context, x: Tensor) -> Tensor:
        return cast(Tape, context).record(readout_rows(node_of(x)))

    def sum_ranks(self, x: Tensor, total: RankSum, residual: Tensor | None = None) -> Tensor:
        def call(values: memoryview) -> None:
            total(np.frombuffer(values, np.float32))

        return onto(residual, lambda x, addend, out: native.SumRanks(x, call, addend, out), x)

    def add_embedding(self, context: Context, x: Tensor, table: Matrix, by: TokenProperty) -> Tensor:
        source, matrix, key = node_of(x), cast(native.Matrix, table), native.TokenProperty[by]
        return cast(Tape, context).record(
            Node(lambda x, out: native.AddEmbedding(x, matrix, key, out), (source,), source.width, source.extent)
        )

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor:
        bias = cast(native.Vector, norm.bias)
        return row_by_row(lambda x, out: native.LayerNorm(x, _norm(norm.norm), bias, out), x, in_place=True)

    def activate(self, x: Tensor, curve: UngatedActivation) -> Tensor:
        return row_by_row(lambda x, out: native.Activate(x, native.Curve[curve], out), x, in_place=True)

    def pool(self, context: Context, x: Tensor, pooling: Pooling) -> Tensor:
        """Each segment gets one readout: at its first token for "first", and otherwise at its last."""
        tape, source = cast(Tape, context), node_of(x)
        tape.pooling = pooling
        if pooling == "mean":
            return tape.record(Node(native.MeanRows, (source,), source.width, native.Extent.logits_requests))
        return tape.record(readout_rows(source))


def _norm(norm: Norm | None) -> native.Norm:
    return native.Norm() if norm is None else native.Norm(cast(native.Vector, norm.weight), norm.eps)


def _linear(x: Tensor, projection: Projection, activation: native.Activation, residual: Tensor | None) -> Tensor:
    weight, bias = projection.weight, projection.bias
    return onto(
        residual,
        lambda x, addend, out: native.Linear(x, weight, activation, bias, addend, out),
        x,
        width=weight.outputs,
    )


def _store(context: Context, heads: Heads, rotary: Rotary, build: Build, *inputs: Tensor) -> Tensor:
    tape = cast(Tape, context)
    sources = (*map(node_of, inputs), tape.turns(cast(Frequencies, rotary)))
    return tape.record(Node(build, sources, heads.query * heads.size, native.Extent.tokens))
