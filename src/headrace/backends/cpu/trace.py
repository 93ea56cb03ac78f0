"""The objects behind the `Ops` handles while a forward pass is traced."""

from dataclasses import dataclass, field
from typing import cast

from headrace import _native as native
from headrace.backends.backend import KvShape
from headrace.backends.cpu.graph import Build, Node
from headrace.backends.ops import HeadShape, Tensor
from headrace.core.info import Pooling


@dataclass(frozen=True)
class RotaryParams:
    """What a `Rotary` handle holds."""

    values: native.Vector
    pairs: int
    scale: float
    axes: tuple[int, ...]


@dataclass(frozen=True)
class Projection:
    """An ungated linear operation without a residual. The last one of a forward pass is the LM head."""

    source: Node
    weight: native.Matrix
    bias: native.Vector | None
    cap: float = 0


@dataclass
class Trace:
    """What a `Context` handle holds: the nodes recorded so far."""

    kv: KvShape
    nodes: list[Node] = field(default_factory=list)
    pooling: Pooling | None = None
    _cos_sin: dict[RotaryParams, Node] = field(default_factory=dict)

    def record(self, node: Node) -> Tensor:
        self.nodes.append(node)
        return Tensor(TracedTensor(self, node))

    def kv_layer(self, layer: int, heads: HeadShape) -> native.KvLayer:
        if heads != (stored := self.kv.group_of(layer).heads):
            raise ValueError(f"the KV pool was made for {stored}, not {heads}")
        return native.KvLayer(*self.kv.place(layer))

    def cos_sin(self, rotary: RotaryParams) -> Node:
        """Returns the node of the step's RoPE cosines and sines, which all layers with this rotary share."""

        def build(out: native.Buffer) -> native.RopeCosSin:
            return native.RopeCosSin(rotary.values, rotary.scale, rotary.axes, out)

        if rotary not in self._cos_sin:
            self._cos_sin[rotary] = Node(build, (), 2 * rotary.pairs, native.RowKind.tokens)
            self.record(self._cos_sin[rotary])
        return self._cos_sin[rotary]


@dataclass(frozen=True)
class TracedTensor:
    """What a `Tensor` handle holds."""

    trace: Trace
    node: Node
    projection: Projection | None = None  # set if a projection produced this tensor


def node_of(x: Tensor) -> Node:
    return cast(TracedTensor, x).node


def record_row_wise(build: Build, *inputs: Tensor, width: int = 0, in_place: bool = False) -> Tensor:
    """Records an operation that treats each row independently. `width` defaults to that of the last input."""
    last = cast(TracedTensor, inputs[-1])
    node = Node(build, tuple(map(node_of, inputs)), width or last.node.width, last.node.row_kind, True, in_place)
    return last.trace.record(node)


def record_with_residual(residual: Tensor | None, build: Build, *inputs: Tensor, width: int = 0) -> Tensor:
    """`record_row_wise` with an optional residual. `build` takes the inputs, the residual or None, and the output."""
    if residual is None:
        return record_row_wise(lambda *buffers: build(*buffers[:-1], None, buffers[-1]), *inputs, width=width)
    return record_row_wise(build, *inputs, residual, in_place=True)
