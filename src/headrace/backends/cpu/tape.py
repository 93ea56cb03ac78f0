"""The handles of a pass that is being recorded."""

from dataclasses import dataclass, field
from typing import cast

from headrace import _native as native
from headrace.backends.backend import KvShape
from headrace.backends.cpu.graph import Build, Node
from headrace.backends.ops import Heads, Tensor
from headrace.core.info import Pooling


@dataclass(frozen=True)
class Frequencies:
    """A `Rotary`."""

    values: native.Vector
    pairs: int
    scale: float
    axes: tuple[int, ...]


@dataclass(frozen=True)
class Projection:
    """A plain linear operation. The last one of a pass makes the logits."""

    source: Node
    weight: native.Matrix
    bias: native.Vector | None
    cap: float = 0


@dataclass
class Tape:
    """A `Context`."""

    kv: KvShape
    nodes: list[Node] = field(default_factory=list)
    pooling: Pooling | None = None
    _turns: dict[Frequencies, Node] = field(default_factory=dict)

    def record(self, node: Node) -> Tensor:
        self.nodes.append(node)
        return Tensor(Traced(self, node))

    def place(self, layer: int, heads: Heads) -> native.KvLayer:
        if heads != self.kv.heads:
            raise ValueError(f"the KV pool was made for {self.kv.heads}, not {heads}")
        return native.KvLayer(*self.kv.place(layer))

    def turns(self, rotary: Frequencies) -> Node:
        """The step's cosines and sines, computed once for all the layers that use them."""

        def build(out: native.Buffer) -> native.Turns:
            return native.Turns(rotary.values, rotary.scale, rotary.axes, out)

        if rotary not in self._turns:
            self._turns[rotary] = Node(build, (), 2 * rotary.pairs, native.Extent.tokens)
            self.record(self._turns[rotary])
        return self._turns[rotary]


@dataclass(frozen=True)
class Traced:
    """A `Tensor`."""

    tape: Tape
    node: Node
    projection: Projection | None = None  # what made it, if one did


def node_of(x: Tensor) -> Node:
    return cast(Traced, x).node


def row_by_row(build: Build, *inputs: Tensor, width: int = 0, in_place: bool = False) -> Tensor:
    """Record an operation that treats each row alone. Its width is that of its last input, unless it is given."""
    last = cast(Traced, inputs[-1])
    node = Node(build, tuple(map(node_of, inputs)), width or last.node.width, last.node.extent, True, in_place)
    return last.tape.record(node)


def onto(residual: Tensor | None, build: Build, *inputs: Tensor, width: int = 0) -> Tensor:
    """`row_by_row` for an operation that may add a residual. `build` takes the inputs, that or None, and the output."""
    if residual is None:
        return row_by_row(lambda *buffers: build(*buffers[:-1], None, buffers[-1]), *inputs, width=width)
    return row_by_row(build, *inputs, residual, in_place=True)
