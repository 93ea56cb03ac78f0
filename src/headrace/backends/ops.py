"""The fused operations that a model is written against.

A forward pass only passes tensors from one operation to the next, and never looks inside one. A
backend may therefore run each call at once, or record the pass and replay it. Activations are
`[tokens, width]`. Weights come in as NumPy arrays of bfloat16, float16 or float32 that may be views
of a file: the backend copies them, keeping their precision.
"""

from collections.abc import Callable, Sequence
from typing import Any, Final, Literal, NewType, Protocol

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
MoeWeights = NewType("MoeWeights", object)
Context = NewType("Context", object)  # the step's tokens, positions, page tables and KV

HostMatrix = HostArray | Quantized
WeightChange = Callable[[], None]  # prepared while steps run, and called at most once, between two of them
# Replaces a contiguous array by its sum over all ranks: NumPy's float32 on a host, and torch's on a GPU.
RankSum = Callable[[Any], None]
# "silu" and "gelu_tanh" give `f(gate) * up`. "clamped" first limits `gate` from above and `up` on both sides to
# `CLAMPED_LIMIT`, and gives `gate * sigmoid(CLAMPED_SLOPE * gate) * (up + 1)`.
GatedActivation = Literal["silu", "gelu_tanh", "clamped"]
CLAMPED_LIMIT: Final = 7.0
CLAMPED_SLOPE: Final = 1.702
# "gelu" is the exact one, with erf, and "quick_gelu" is `x * sigmoid(CLAMPED_SLOPE * x)`.
UngatedActivation = Literal["gelu", "gelu_tanh", "quick_gelu", "tanh"]
TokenProperty = Literal["position", "type"]


class Heads(Struct, frozen=True):
    query: int
    kv: int  # divides `query`
    size: int  # even
    latent: int = 0  # if set, there is one KV head, whose value is the first `latent` numbers of its key

    @property
    def value_size(self) -> int:
        return self.latent or self.size


class Indexer(Struct, frozen=True):
    """Chooses the keys that a token attends to, with query heads of its own and one key for each token."""

    heads: int
    size: int  # even
    chosen: int


class Indexing(Struct, frozen=True):
    """What an `Indexer` takes of each token."""

    queries: Tensor
    key: Tensor
    weights: Tensor  # one for each head


class Norm(Struct, frozen=True):
    """`x / sqrt(mean(x * x) + eps) * weight`."""

    weight: Vector
    eps: float


class LayerNorm(Struct, frozen=True):
    """`norm` of `x - mean(x)`, plus `bias`."""

    norm: Norm
    bias: Vector


class LoraWeights(Struct, frozen=True):
    """Adds `x @ down.T @ up.T * scale` to the outputs of one part of a matrix, before any activation."""

    down: HostArray  # [rank, inputs]
    up: HostArray  # [outputs, rank]
    scale: float


class Expert(Struct, frozen=True):
    """`linear(gated_linear(x, up, activation, up_bias), down, down_bias)`. Adapters do not apply to it."""

    up: Matrix  # from `gated_matrix`
    down: Matrix
    up_bias: Vector | None = None
    down_bias: Vector | None = None


class MoeRouting(Struct, frozen=True):
    """From a token's router logits to its experts and their weights. Every tie goes to the lowest index.

    `scoring` turns the logits into scores, and an expert's merit is its score plus `bias`. The experts form `groups`
    equal runs, of which the `kept_groups` with the largest sum of their two best merits stay. Of those experts, the
    `chosen` with the most merit are used. Their weights are their scores, divided by their sum plus 1e-20 if
    `renormalize`, times `scale`. Logits that hold a NaN give NaN, from experts that exist.
    """

    chosen: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    bias: Vector | None = None
    groups: int = 1
    kept_groups: int = 1


class Ops(Protocol):
    def quantize(self, values: HostArray, scheme: Scheme) -> Quantized:
        """`scheme` is one of `SCHEMES`, and its block divides the number of inputs."""

    def matrix(self, parts: Sequence[HostMatrix]) -> Matrix:
        """Stack `[outputs, inputs]` parts along their outputs. Those that are not quantised have one dtype."""

    def gated_matrix(self, gate: HostMatrix, up: HostMatrix) -> Matrix:
        """The weight of `gated_linear`. Its parts, 0 and 1, are stored in the same way."""

    def vector(self, values: HostArray) -> Vector: ...

    def mixture(self, experts: Sequence[Expert], routing: MoeRouting, activation: GatedActivation) -> MoeWeights:
        """The experts agree in shapes, storage and having biases. Their weights can still be changed and stowed."""

    def rotary(self, frequencies: NDArray[np.float32], scale: float, axes: NDArray[np.int32] | None = None) -> Rotary:
        """With `n` frequencies, pair `(i, i + n)` turns by the float32 product `position * frequencies[i]`, times
        `scale`. The rest of a head, past `2 * n`, stays as it is.

        With `axes`, pair `i` takes its position from `Batch.rotary_positions[axes[i]]`, where a batch has those.

        Longrope's `frequencies` have two rows, and a token takes the second if `Batch.long_rope` says so.
        """

    def embed(self, context: Context, table: Matrix, scale: float = 1.0) -> Tensor:
        """The table's row for each token, times `scale`, or else its row of `Batch.given`, as that is.

        A tied model passes the same matrix to `linear`.
        """

    def rms_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        """The norm of `x`, plus `residual`, which it may overwrite."""

    def reorder(self, x: Tensor, order: Vector) -> Tensor:
        """Column `j` of the result is column `order[j]` of `x`. `order` holds a permutation."""

    def linear(self, x: Tensor, weight: Matrix, bias: Vector | None = None, residual: Tensor | None = None) -> Tensor:
        """`x @ weight.T + bias + residual`. May overwrite `residual`, so the caller must not use it again."""

    def gated_linear(
        self, x: Tensor, weight: Matrix, activation: GatedActivation, bias: Vector | None = None
    ) -> Tensor:
        """`activation` of `x @ gate.T` and `x @ up.T`. `bias` holds the gate's values, then up's."""

    def head_linear(self, x: Tensor, weight: Matrix) -> Tensor:
        """`weight` has an equal, unquantised part for each head, which multiplies only that head's run of `x`."""

    def mix(self, x: Tensor, logits: Tensor, mixture: MoeWeights, residual: Tensor | None = None) -> Tensor:
        """The weighted sum of each token's experts, in an order that the token alone decides, plus `residual`.

        It is as wide as `x`, reads only the chosen experts, and may overwrite `residual`. `logits` is a plain `linear`.
        """

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        """`cap * tanh(logits / cap)`, only as the last operation of a pass, straight after its output head."""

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

    def latent_store(
        self, context: Context, queries: Tensor, key: Tensor, layer: int, heads: Heads, rotary: Rotary, norm: Norm
    ) -> Tensor:
        """`rope_store` for latent heads. Norm the first `heads.latent` numbers of the key, rotate the rest of it and
        of each query as if that rest were a head, store the key, and return the queries."""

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
        """Causal attention over the stored keys and values, this step's included, within the layer's window if
        `KvShape` gives it one or else within `Batch.answers`, and from block to block if `KvShape` has those. Each
        query head gives `heads.value_size` numbers.

        A scaled score `s` becomes `cap * tanh(s / cap)`. A head's sink is one more score, neither scaled nor capped,
        whose value is zero.
        """

    def readout_rows(self, context: Context, x: Tensor) -> Tensor:
        """Keep the rows whose logits are read, one for each `Readout`."""

    def sum_ranks(self, x: Tensor, total: RankSum, residual: Tensor | None = None) -> Tensor:
        """`x` summed over the ranks, plus `residual`. It may overwrite both. Every pass calls `total`, rows or none."""


class LiveOps(Ops, Protocol):
    """Changes to weights that a program already uses. Any thread may call these, even while a step runs."""

    def replacement(self, matrix: Matrix, part: int, values: HostMatrix) -> WeightChange:
        """`values` has the part's shape and storage. Until the change is called or dropped, it holds a packed copy."""

    def assignment(self, vector: Vector, start: int, values: NDArray[np.float32]) -> WeightChange: ...

    def adaptation(self, matrix: Matrix, slot: int, parts: Sequence[LoraWeights | None]) -> WeightChange:
        """Set what segments with this adapter slot (from 1) add to each part. All None empties the slot."""

    def read_rows(self, matrix: Matrix, part: int, rows: int) -> NDArray[np.float32]:
        """The first rows of a part, as the backend holds them."""

    def stow(self, matrices: Sequence[Matrix]) -> WeightChange:
        """Give their memory back, and return what restores them. In between, they can only be adapted."""


class EncoderOps(LiveOps, Protocol):
    """What a vision tower needs besides."""

    def given_rows(self, context: Context, width: int) -> Tensor:
        """Begins a pass in place of `embed`. `Batch.given` then has a row for every token."""

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor: ...

    def activate(self, x: Tensor, curve: UngatedActivation) -> Tensor: ...

    def two_way_attention(self, context: Context, queries: Tensor, layer: int, heads: Heads, scale: float) -> Tensor:
        """As `attention`, but a token sees to the end of its segment."""


class SparseOps(EncoderOps, Protocol):
    """What a model needs whose `KvShape` has an indexer."""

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
        """`latent_store`, and then `attention` over only the `chosen` keys with the highest index scores.

        Index queries and keys are rotated, and the keys stored. A token scores itself and each before it with the
        weighted sum over its index heads of `max(query @ key, 0)`. A NaN is highest, and the earlier token wins a tie.
        """


class EmbeddingOps(EncoderOps, Protocol):
    """What text encoders and pooled decoders need besides."""

    def add_embedding(self, context: Context, x: Tensor, table: Matrix, by: TokenProperty) -> Tensor:
        """Add the table's row for each token's position or type."""

    def pool(self, context: Context, x: Tensor, pooling: Pooling) -> Tensor:
        """One row for each segment, from that segment's rows. A pass pools once."""
