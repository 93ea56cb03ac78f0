"""The fused operations that a model is written against.

A forward pass only passes tensors from one operation to the next, and never looks inside one. A
backend may therefore run each call at once, or record the pass and replay it. Activations are
`[tokens, width]`. Weights come in as NumPy arrays of bfloat16, float16 or float32 that may be views
of a file: the backend copies them, keeping their precision.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NewType, Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.backends.dtypes import HostArray as HostArray
from headrace.backends.quantized import Quantized, Scheme
from headrace.core.info import Pooling

# Handles that only the backend which made them can read.
Tensor = NewType("Tensor", object)
Matrix = NewType("Matrix", object)
Vector = NewType("Vector", object)
Rotary = NewType("Rotary", object)
Context = NewType("Context", object)  # the step's tokens, positions, page tables and KV

HostMatrix = HostArray | Quantized
Change = Callable[[], None]  # prepared while steps run, and called at most once, between two of them
# Replaces a contiguous array by its sum over all ranks: NumPy's float32 on a host, and torch's on a GPU.
RankSum = Callable[[Any], None]
Activation = Literal["silu"]
Curve = Literal["gelu", "tanh"]  # GELU is the exact one, with erf
TokenProperty = Literal["position", "type"]


class Heads(Struct, frozen=True):
    query: int
    kv: int  # divides `query`
    size: int  # even


class Norm(Struct, frozen=True):
    """`x / sqrt(mean(x * x) + eps) * weight`."""

    weight: Vector
    eps: float


class LayerNorm(Struct, frozen=True):
    """`norm` of `x - mean(x)`, plus `bias`."""

    norm: Norm
    bias: Vector


class LowRank(Struct, frozen=True):
    """Adds `x @ down.T @ up.T * scale` to the outputs of one part of a matrix, before any activation."""

    down: HostArray  # [rank, inputs]
    up: HostArray  # [outputs, rank]
    scale: float


class Ops(Protocol):
    def quantize(self, values: HostArray, scheme: Scheme) -> Quantized:
        """`scheme.block` divides the number of inputs."""

    def matrix(self, parts: Sequence[HostMatrix]) -> Matrix:
        """Stack `[outputs, inputs]` parts along their outputs. Those that are not quantised have one dtype."""

    def gated_matrix(self, gate: HostMatrix, up: HostMatrix) -> Matrix:
        """The weight of `gated_linear`. Its parts, 0 and 1, are stored in the same way."""

    def vector(self, values: HostArray) -> Vector: ...

    def rotary(self, frequencies: NDArray[np.float32], scale: float) -> Rotary:
        """Pair `(i, i + size / 2)` turns by the float32 product `position * frequencies[i]`, times `scale`."""

    def embed(self, context: Context, table: Matrix) -> Tensor:
        """The table's row for each token. A tied model passes the same matrix to `linear`."""

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def linear(self, x: Tensor, weight: Matrix, bias: Vector | None = None, residual: Tensor | None = None) -> Tensor:
        """`x @ weight.T + bias + residual`. May overwrite `residual`, so the caller must not use it again."""

    def gated_linear(self, x: Tensor, weight: Matrix, activation: Activation, bias: Vector | None = None) -> Tensor:
        """`activation(x @ gate.T) * (x @ up.T)`. `bias` holds the gate's values, then up's."""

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
        """Norm each query and key head, rotate them, store keys and values, and return the queries."""

    def attention(self, context: Context, queries: Tensor, layer: int, heads: Heads, scale: float) -> Tensor:
        """Causal attention over the stored keys and values, this step's included."""

    def readout_rows(self, context: Context, x: Tensor) -> Tensor:
        """Keep the rows whose logits are read, one for each `Readout`."""

    def sum_ranks(self, x: Tensor, total: RankSum, residual: Tensor | None = None) -> Tensor:
        """`x` summed over the ranks, plus `residual`. It may overwrite both. Every pass calls `total`, rows or none."""


class LiveOps(Ops, Protocol):
    """Changes to weights that a program already uses. Any thread may call these, even while a step runs."""

    def replacement(self, matrix: Matrix, part: int, values: HostMatrix) -> Change:
        """`values` has the part's shape and storage. Until the change is called or dropped, it holds a packed copy."""

    def assignment(self, vector: Vector, start: int, values: NDArray[np.float32]) -> Change: ...

    def adaptation(self, matrix: Matrix, slot: int, parts: Sequence[LowRank | None]) -> Change:
        """Set what segments with this adapter slot (from 1) add to each part. All None empties the slot."""

    def read_rows(self, matrix: Matrix, part: int, rows: int) -> NDArray[np.float32]:
        """The first rows of a part, as the backend holds them."""

    def stow(self, matrices: Sequence[Matrix]) -> Change:
        """Give their memory back, and return what restores them. In between, they can only be adapted."""


class EmbeddingOps(LiveOps, Protocol):
    """What encoders and pooled decoders need besides."""

    def add_embedding(self, context: Context, x: Tensor, table: Matrix, by: TokenProperty) -> Tensor:
        """Add the table's row for each token's position or type."""

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor: ...

    def activate(self, x: Tensor, curve: Curve) -> Tensor: ...

    def two_way_attention(self, context: Context, queries: Tensor, layer: int, heads: Heads, scale: float) -> Tensor:
        """As `attention`, but a token sees to the end of its segment."""

    def pool(self, context: Context, x: Tensor, pooling: Pooling) -> Tensor:
        """One row for each segment, from that segment's rows. A pass pools once."""
