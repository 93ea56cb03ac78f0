"""`Ops` that only record what is done with activations."""

from dataclasses import dataclass, field
from typing import cast

import numpy as np
from numpy.typing import NDArray

from headrace import _native as native
from headrace.backends.cpu.graph import Build, Node, readout_rows
from headrace.backends.cpu.weights import CpuWeights
from headrace.backends.ops import (
    Activation,
    Context,
    Curve,
    Heads,
    LayerNorm,
    Matrix,
    Norm,
    RankSum,
    Rotary,
    Tensor,
    TokenProperty,
    Vector,
)
from headrace.core.info import Pooling


@dataclass(frozen=True)
class _Rotary:
    frequencies: native.Vector
    scale: float


@dataclass
class Tape:
    """The `Context` of a pass that is being recorded."""

    heads: Heads
    nodes: list[Node] = field(default_factory=list)
    turns: dict[_Rotary, Node] = field(default_factory=dict)
    pooling: Pooling | None = None

    def record(self, node: Node, projection: "Projection | None" = None) -> Tensor:
        self.nodes.append(node)
        return Tensor(Traced(self, node, projection))


@dataclass(frozen=True)
class Projection:
    """A plain linear operation. The last one of a pass makes the logits."""

    source: Node
    weight: native.Matrix
    bias: native.Vector | None


@dataclass(frozen=True)
class Traced:
    """The `Tensor` of a pass that is being recorded."""

    tape: Tape
    node: Node
    projection: Projection | None  # what made it, if one did


class CpuOps(CpuWeights):
    def rotary(self, frequencies: NDArray[np.float32], scale: float) -> Rotary:
        return Rotary(_Rotary(cast(native.Vector, self.vector(frequencies)), scale))

    def embed(self, context: Context, table: Matrix) -> Tensor:
        matrix = cast(native.Matrix, table)
        node = Node(lambda out: native.Embed(matrix, out), (), matrix.inputs, native.Extent.tokens)
        return cast(Tape, context).record(node)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return _row_by_row(x, lambda x, out: native.RmsNorm(x, _norm(norm), out))

    def linear(self, x: Tensor, weight: Matrix, bias: Vector | None = None, residual: Tensor | None = None) -> Tensor:
        tape, source = _open(x)
        projection = Projection(source, cast(native.Matrix, weight), cast(native.Vector | None, bias))
        if residual is None:
            return tape.record(_linear(projection, native.Activation.none), projection)
        return tape.record(_linear(projection, native.Activation.none, _open(residual)[1]))

    def gated_linear(self, x: Tensor, weight: Matrix, activation: Activation, bias: Vector | None = None) -> Tensor:
        tape, source = _open(x)
        projection = Projection(source, cast(native.Matrix, weight), cast(native.Vector | None, bias))
        return tape.record(_linear(projection, native.Activation[activation]))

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
        tape = _tape_for(context, heads)
        return tape.record(
            Node(
                lambda qkv, turns, out: native.RopeStore(qkv, turns, layer, _norm(query_norm), _norm(key_norm), out),
                (_open(qkv)[1], _turns(tape, cast(_Rotary, rotary))),
                heads.query * heads.size,
                native.Extent.tokens,
            )
        )

    def attention(self, context: Context, queries: Tensor, layer: int, heads: Heads, scale: float) -> Tensor:
        _tape_for(context, heads)
        return _row_by_row(queries, lambda x, out: native.Attention(x, layer, scale, False, out))

    def two_way_attention(self, context: Context, queries: Tensor, layer: int, heads: Heads, scale: float) -> Tensor:
        _tape_for(context, heads)
        return _row_by_row(queries, lambda x, out: native.Attention(x, layer, scale, True, out))

    def readout_rows(self, context: Context, x: Tensor) -> Tensor:
        return cast(Tape, context).record(readout_rows(_open(x)[1]))

    def sum_ranks(self, x: Tensor, total: RankSum, residual: Tensor | None = None) -> Tensor:
        def call(values: memoryview) -> None:
            total(np.frombuffer(values, np.float32))

        def build(x: native.Buffer, *rest: native.Buffer) -> native.SumRanks:
            return native.SumRanks(x, call, rest[0] if residual else None, rest[-1])

        tape, source = _open(x)
        inputs = (source, _open(residual)[1]) if residual else (source,)
        return tape.record(Node(build, inputs, source.width, source.extent, row_wise=True, in_place=True))

    def add_embedding(self, context: Context, x: Tensor, table: Matrix, by: TokenProperty) -> Tensor:
        (tape, source), matrix, key = _open(x), cast(native.Matrix, table), native.TokenProperty[by]
        return tape.record(
            Node(lambda x, out: native.AddEmbedding(x, matrix, key, out), (source,), source.width, source.extent)
        )

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor:
        bias = cast(native.Vector, norm.bias)
        return _row_by_row(x, lambda x, out: native.LayerNorm(x, _norm(norm.norm), bias, out), in_place=True)

    def activate(self, x: Tensor, curve: Curve) -> Tensor:
        return _row_by_row(x, lambda x, out: native.Activate(x, native.Curve[curve], out), in_place=True)

    def pool(self, context: Context, x: Tensor, pooling: Pooling) -> Tensor:
        """Each segment gets one readout: at its first token for "first", and otherwise at its last."""
        tape, source = _open(x)
        tape.pooling = pooling
        if pooling == "mean":
            return tape.record(Node(native.MeanRows, (source,), source.width, native.Extent.readouts))
        return tape.record(readout_rows(source))


def _open(x: Tensor) -> tuple[Tape, Node]:
    traced = cast(Traced, x)
    return traced.tape, traced.node


def _row_by_row(x: Tensor, build: Build, in_place: bool = False) -> Tensor:
    tape, source = _open(x)
    return tape.record(Node(build, (source,), source.width, source.extent, row_wise=True, in_place=in_place))


def _tape_for(context: Context, heads: Heads) -> Tape:
    tape = cast(Tape, context)
    if heads != tape.heads:
        raise ValueError(f"the KV pool was made for {tape.heads}, not {heads}")
    return tape


def _norm(norm: Norm | None) -> native.Norm:
    return native.Norm() if norm is None else native.Norm(cast(native.Vector, norm.weight), norm.eps)


def _linear(projection: Projection, activation: native.Activation, residual: Node | None = None) -> Node:
    source, weight, bias = projection.source, projection.weight, projection.bias

    def build(x: native.Buffer, *rest: native.Buffer) -> native.Linear:
        return native.Linear(x, weight, activation, bias, rest[0] if residual else None, rest[-1])

    inputs = (source, residual) if residual else (source,)
    return Node(build, inputs, weight.outputs, source.extent, row_wise=True, in_place=residual is not None)


def _turns(tape: Tape, rotary: _Rotary) -> Node:
    """The step's cosines and sines, computed once for all the layers that use them."""
    if rotary not in tape.turns:
        width = 2 * len(rotary.frequencies)
        node = Node(lambda out: native.Turns(rotary.frequencies, rotary.scale, out), (), width, native.Extent.tokens)
        tape.record(node)
        tape.turns[rotary] = node
    return tape.turns[rotary]
