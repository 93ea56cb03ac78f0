"""The fused operations that a model is written against.

A forward pass only passes tensors from one operation to the next, and never looks inside one. A
backend may therefore run each call at once, or record the pass and replay it. Activations are
`[tokens, width]`. Weights come in as NumPy arrays of bfloat16, float16 or float32 that may be views
of a file: the backend copies them, keeping their precision.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Final, Literal, NewType, Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.backends.dtypes import HostArray as HostArray
from headrace.backends.quantized import Quantized, Scheme
from headrace.core.info import Pooling

# Opaque handles, which only the backend that made them can read.
Tensor = NewType("Tensor", object)
Matrix = NewType("Matrix", object)
Vector = NewType("Vector", object)
Rotary = NewType("Rotary", object)
MoeWeights = NewType("MoeWeights", object)
Context = NewType("Context", object)  # the step's tokens, positions, page tables and KV

HostMatrix = HostArray | Quantized
# Applies an update to the weights. The slow part of the update is done when this callable is created, which may happen
# while steps run. The callable is then called at most once, between two steps.
WeightChange = Callable[[], None]
# Sums a contiguous array over all ranks, in place. The array is NumPy float32 on a CPU, and a torch tensor on a GPU.
AllReduceFn = Callable[[Any], None]
# "silu" and "gelu_tanh" compute `f(gate) * up`. "clamped" is gpt-oss's SwiGLU. It first clamps `gate` from above and
# `up` on both sides to `CLAMPED_LIMIT`, and computes `gate * sigmoid(CLAMPED_SLOPE * gate) * (up + 1)`.
GatedActivation = Literal["silu", "gelu_tanh", "clamped"]
CLAMPED_LIMIT: Final = 7.0
CLAMPED_SLOPE: Final = 1.702
# "gelu" is the exact one, with erf, and "quick_gelu" is `x * sigmoid(1.702 * x)`, for which backends reuse
# `CLAMPED_SLOPE`. "relu2" is `max(x, 0) ** 2`.
UngatedActivation = Literal["gelu", "gelu_tanh", "quick_gelu", "tanh", "sigmoid", "silu", "relu2", "identity"]
ExpertActivation = GatedActivation | Literal["relu2"]  # experts with "relu2" have no gate
TokenProperty = Literal["position", "type"]
RecurrentKind = Literal["short_conv", "gated_delta_net", "mamba2"]  # the names of the recurrent operations
L2_NORM_EPS: Final = 1e-6  # added to the squared length of a gated delta net's query or key


class HeadShape(Struct, frozen=True):
    query: int  # the number of query heads
    kv: int  # the number of KV heads, which divides `query`
    size: int  # the head size, which is even
    latent: int = 0  # if set (MLA), there is one KV head, whose value is the first `latent` elements of its key

    @property
    def value_size(self) -> int:
        return self.latent or self.size


class StateShape(Struct, frozen=True):
    """The shape of a recurrent layer, whose float32 state is a convolution window and a matrix for each head.

    Consecutive heads form equal *groups*, which share a query and a key. They are the key heads of a gated delta net,
    and Mamba2's groups. Nothing is shared between groups, so a tensor-parallel rank can run any range of them. A short
    convolution has no matrices, and its heads are just equal blocks of channels, one in each group.
    """

    kind: RecurrentKind
    groups: int
    heads: int  # a multiple of `groups`
    key_size: int  # the rows of a head's matrix, which is Mamba2's state size; 0 for a short convolution
    value_size: int  # the columns of a head's matrix, which is the head's number of outputs
    conv_kernel: int  # the number of tokens that the convolution reads, including the current one

    @property
    def key_width(self) -> int:
        return self.groups * self.key_size

    @property
    def value_width(self) -> int:
        return self.heads * self.value_size

    @property
    def conv_channels(self) -> int:
        return 2 * self.key_width + self.value_width

    @property
    def window_floats(self) -> int:
        return (self.conv_kernel - 1) * self.conv_channels

    @property
    def state_floats(self) -> int:
        return self.window_floats + self.key_size * self.value_width

    @property
    def draft_floats(self) -> int:
        """What replaying a token needs: the convolution's inputs, and two numbers for each head's matrix."""
        return self.conv_channels + (2 * self.heads if self.key_size else 0)


class Indexer(Struct, frozen=True):
    """Selects the keys that a token attends to in sparse attention.

    The indexer has its own query heads, and stores one index key for each token.
    """

    heads: int
    size: int  # the size of an index head, which is even
    top_k: int  # how many keys each token selects


class IndexerInputs(Struct, frozen=True):
    """The activations that an `Indexer` needs for each token."""

    queries: Tensor
    key: Tensor
    weights: Tensor  # the weight of each index head


class Norm(Struct, frozen=True):
    """RMSNorm: `x / sqrt(mean(x * x) + eps) * weight`."""

    weight: Vector
    eps: float


class NormShard(Struct, frozen=True):
    """One tensor-parallel rank's part in `Ops.qk_norm`.

    The rank multiplies its sums of squares by these factors, so that their totals over the ranks are the mean squares.
    """

    reduce: AllReduceFn
    query_factor: float
    key_factor: float


class PositionScale(Struct, frozen=True):
    """The factor `1 + beta * log(1 + position // period)`, which keeps attention sharp in a long context."""

    beta: float
    period: int


class LayerNorm(Struct, frozen=True):
    """Applies `norm` to `x - mean(x)`, and adds `bias`."""

    norm: Norm
    bias: Vector


class RelativeBias(Struct, frozen=True):
    """A learned bias on attention scores, which depends on the head and on the key's offset from the query."""

    table: Vector  # [buckets, query heads], flattened
    buckets: tuple[int, ...]  # the bucket of each offset from -n to n; a farther key uses the nearer end


class CausalConv(Struct, frozen=True):
    """A depthwise convolution over the last `conv_kernel` tokens. Inputs before a sequence's start are zero."""

    weight: Vector  # [conv_channels, conv_kernel], flattened; the last tap is the current token's
    bias: Vector | None = None


class DeltaNetWeights(Struct, frozen=True):
    conv: CausalConv  # over [q | k | v]
    a_log: Vector  # [heads]
    dt_bias: Vector  # [heads]
    norm: Norm  # [value_size], which all heads share


class Mamba2Weights(Struct, frozen=True):
    conv: CausalConv  # over [x | B | C]
    a_log: Vector  # [heads]
    dt_bias: Vector  # [heads]
    skip: Vector  # [heads]: D
    norm: Norm  # [value_width]
    dt_limits: tuple[float, float] = (0.0, math.inf)


class LoraWeights(Struct, frozen=True):
    """A LoRA adapter's weights for one part of a matrix, such as the Q of a fused QKV projection.

    They add `x @ down.T @ up.T * scale` to that part's outputs, before any activation. `down` and `up` are lora_A and
    lora_B, and are unrelated to an MLP's down and up projections.
    """

    down: HostArray  # lora_A, as [rank, in_features]
    up: HostArray  # lora_B, as [out_features, rank]
    scale: float


class Expert(Struct, frozen=True):
    """One expert's MLP, `linear(gated_linear(x, up, activation, up_bias), down, down_bias)`. LoRA does not apply.

    An expert without a gate has `activate(linear(x, up, up_bias), activation)` in place of the `gated_linear`.
    """

    up: Matrix  # the fused gate and up projections from `gated_matrix`, or a plain up projection
    down: Matrix
    up_bias: Vector | None = None
    down_bias: Vector | None = None


class MoeRouting(Struct, frozen=True):
    """How a token's router logits select and weight its experts. Every tie goes to the lowest index.

    `scoring` turns the logits into scores, and experts are ranked by score plus `bias`. The experts form `num_groups`
    equal groups, of which the `top_k_groups` with the largest sum of their two best biased scores are kept. The best
    `top_k` experts of those groups are selected. Their weights are their unbiased scores, divided by their sum plus
    1e-20 if `renormalize`, times `scale`. If the logits hold a NaN, the weights are NaN but the expert indexes are
    valid.
    """

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    bias: Vector | None = None
    num_groups: int = 1
    top_k_groups: int = 1
    expert_scales: Vector | None = None  # a last factor on each expert's weight


class Ops(Protocol):
    """The operations that every backend provides.

    The methods from `quantize` to `rotary` run at load time, and turn host arrays into handles. The others make up a
    forward pass. The CPU backend calls a pass only once, to trace it, and a GPU replays captured calls. A pass must
    therefore make the same calls for every batch.
    """

    def quantize(self, values: HostArray, scheme: Scheme) -> Quantized:
        """Quantizes a matrix. `scheme` is one of `SCHEMES`, and its block size divides the number of inputs."""

    def matrix(self, parts: Sequence[HostMatrix]) -> Matrix:
        """Stacks `[outputs, inputs]` parts along their outputs. All unquantized parts have the same dtype."""

    def gated_matrix(self, gate: HostMatrix, up: HostMatrix) -> Matrix:
        """Makes the weight of a `gated_linear`. Its parts are `gate` (0) and `up` (1), which may differ in format."""

    def vector(self, values: HostArray) -> Vector: ...

    def moe_weights(self, experts: Sequence[Expert], routing: MoeRouting, activation: ExpertActivation) -> MoeWeights:
        """Makes the weights of a `fused_moe`. The experts' matrices can still be updated and offloaded afterwards.

        All experts have the same shapes and formats, and either all or none have biases.
        """

    def rotary(self, frequencies: NDArray[np.float32], scale: float, axes: NDArray[np.int32] | None = None) -> Rotary:
        """Makes a rotary position embedding (RoPE).

        With `n` frequencies, elements `i` and `i + n` of a head are rotated by the float32 angle `position *
        frequencies[i]`, and multiplied by `scale`. Elements from `2 * n` on are unchanged.

        With `axes` (M-RoPE), pair `i` takes its position from `Batch.rotary_positions[axes[i]]`, if the batch has them.

        For longrope, `frequencies` has two rows, and a token uses the second if `Batch.long_rope` says so.
        """

    def embed(self, context: Context, table: Matrix, scale: float = 1.0, image_token: int | None = None) -> Tensor:
        """Returns each token's row of the table times `scale`, or its unscaled row of `Batch.input_embeddings`.

        With `image_token`, a token that has an input embedding is looked up as that token instead.

        A model with tied embeddings passes the same matrix to `linear`.
        """

    def deepstack_features(self, context: Context, level: int, width: int) -> Tensor:
        """Returns each token's DeepStack features of this level, or zeros for a token without an input embedding."""

    def rms_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        """Returns the RMSNorm of `x`, plus `residual`. May overwrite `residual`."""

    def qk_norm(self, qkv: Tensor, query_norm: Norm, key_norm: Norm, shard: NormShard | None = None) -> Tensor:
        """Normalizes the queries of `[q | k | v]` as one vector over all heads, and likewise the keys.

        Each part is as wide as its norm's weight. A model passes no `shard`: tensor parallelism adds it.
        """

    def scale_by_position(self, context: Context, x: Tensor, scale: PositionScale) -> Tensor:
        """Multiplies each token's row by the factor for its position."""

    def reorder(self, x: Tensor, order: Vector) -> Tensor:
        """Column `j` of the result is column `order[j]` of `x`. `order` holds a permutation."""

    def slice_columns(self, x: Tensor, start: int, width: int) -> Tensor:
        """`x[:, start : start + width]`."""

    def concat_columns(self, parts: Sequence[Tensor]) -> Tensor: ...

    def scale_add(self, x: Tensor, scale: float | Vector = 1.0, residual: Tensor | None = None) -> Tensor:
        """`x * scale + residual`, in float32. A `Vector` holds one scale for each column, or a single one for all."""

    def activate(self, x: Tensor, activation: UngatedActivation) -> Tensor: ...

    def apply_gate(self, x: Tensor, gate: Tensor, activation: UngatedActivation) -> Tensor:
        """`activation(gate) * x`. `gate` is as wide as `x`, or is a single column."""

    def linear(self, x: Tensor, weight: Matrix, bias: Vector | None = None, residual: Tensor | None = None) -> Tensor:
        """`x @ weight.T + bias + residual`. May overwrite `residual`, so the caller must not use it again."""

    def gated_linear(
        self, x: Tensor, weight: Matrix, activation: GatedActivation, bias: Vector | None = None
    ) -> Tensor:
        """Applies `activation` to `x @ gate.T` and `x @ up.T`. `bias` holds the gate's bias, then up's."""

    def head_linear(self, x: Tensor, weight: Matrix) -> Tensor:
        """Multiplies each head's slice of `x` by that head's part of `weight`.

        The parts are unquantized, and all have the same shape.
        """

    def fused_moe(self, x: Tensor, logits: Tensor, weights: MoeWeights, residual: Tensor | None = None) -> Tensor:
        """Returns the weighted sum of each token's experts, plus `residual`. May overwrite `residual`.

        The result is as wide as `x`, and the order of the sum depends only on the token. Only the selected experts'
        weights are read. `logits` are the router's, and come from a plain `linear`.
        """

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        """`cap * tanh(logits / cap)`. It must be the last operation of a forward pass, directly after the LM head."""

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
        """Normalizes and rotates each query and key head, stores the keys and values, and returns the queries.

        `value_norm` applies to each value head.
        """

    def rope_queries(
        self, context: Context, queries: Tensor, layer: int, heads: HeadShape, rotary: Rotary, norm: Norm | None = None
    ) -> Tensor:
        """Normalizes and rotates the queries of a layer that shares an earlier layer's KV, and stores nothing.

        `layer` is the index of that earlier layer.
        """

    def latent_store(
        self, context: Context, queries: Tensor, key: Tensor, layer: int, heads: HeadShape, rotary: Rotary, norm: Norm
    ) -> Tensor:
        """`rope_store` for latent heads (MLA). Stores the key, and returns the queries.

        The key's first `heads.latent` elements are normalized. The remaining elements of the key and of each query are
        rotated as if they were a whole head.
        """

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
        """Causal attention over the KV cache, this step's tokens included. Each head outputs `heads.value_size` values.

        Attention is limited to the sliding or answer window of the layer's `CacheGroup`, if that has one. If
        `KvShape.block` is above 1, attention is causal between diffusion blocks, and bidirectional within each block.
        The layers in `KvShape.bidirectional_image_layers` also attend ahead, as far as `Batch.image_lookahead` says.

        With `cap`, a scaled score `s` becomes `cap * tanh(s / cap)`. `sinks` holds an attention sink for each query
        head. A sink is one more score, neither scaled nor capped, whose value is zero.
        """

    def short_conv(self, context: Context, bcx: Tensor, layer: int, conv: CausalConv) -> Tensor:
        """LFM2's gated short convolution, `C * conv(B * x)`. `bcx` is `[B | C | x]`.

        Like the other recurrent operations, it takes its `StateShape` from the layer's cache group, reads and writes
        the state slots that the batch's `RecurrentInputs` name, and returns `value_width` outputs for each token.
        """

    def gated_delta_net(
        self, context: Context, qkvz: Tensor, ba: Tensor, layer: int, weights: DeltaNetWeights
    ) -> Tensor:
        """The gated delta net of Qwen3-Next, between its projections. The inputs are `[q | k | v | z]` and `[b | a]`.

        q, k and v go through the convolution and SiLU. Each key is scaled to length 1, and each query to length
        `key_size ** -0.5`. A token then updates each head's matrix `S`, and gives that head's output:

            S *= exp(-exp(a_log) * softplus(a + dt_bias))
            S += outer(k, (v - k @ S) * sigmoid(b))
            output = norm(q @ S) * silu(z)
        """

    def mamba2(self, context: Context, zxbcdt: Tensor, layer: int, weights: Mamba2Weights) -> Tensor:
        """A Mamba2 mixer, between its projections. The input is `[z | x | B | C | dt]`.

        x, B and C go through the convolution and SiLU. A token then updates each head's matrix `S` as below. The output
        is `y` under an RMSNorm that treats each group of heads separately.

            dt = clip(softplus(dt + dt_bias), *dt_limits)
            S = S * exp(-exp(a_log) * dt) + outer(B, x * dt)
            y = (C @ S + skip * x) * silu(z)
        """

    def select_logits_rows(self, context: Context, x: Tensor) -> Tensor:
        """Keeps only the rows whose logits are needed, one for each `LogitsRequest`."""

    def all_reduce(self, x: Tensor, reduce: AllReduceFn, residual: Tensor | None = None) -> Tensor:
        """Returns `x` summed over the ranks, plus `residual`. May overwrite both.

        Every step calls `reduce`, even if `x` has no rows.
        """


class LiveOps(Ops, Protocol):
    """The operations that update, read or offload the weights of a model that is already compiled.

    Any thread may call them, even while a step runs. A `prepare_` method changes nothing itself: it returns a
    `WeightChange`, which applies the update when it is called.
    """

    def prepare_matrix_update(self, matrix: Matrix, part: int, values: HostMatrix) -> WeightChange:
        """Prepares to replace a part with `values`, which have the same shape and format.

        The returned `WeightChange` holds a packed copy of `values` until it is called or dropped.
        """

    def prepare_vector_update(self, vector: Vector, start: int, values: NDArray[np.float32]) -> WeightChange: ...

    def prepare_lora_update(self, matrix: Matrix, slot: int, parts: Sequence[LoraWeights | None]) -> WeightChange:
        """Prepares to set what a LoRA slot (from 1) adds to each part. If all `parts` are None, the slot is emptied."""

    def read_rows(self, matrix: Matrix, part: int, rows: int) -> NDArray[np.float32]:
        """Returns the first `rows` rows of a part, with the values that the backend holds."""

    def offload(self, matrices: Sequence[Matrix]) -> WeightChange:
        """Frees the matrices' memory, and returns the `WeightChange` that restores them.

        Until the matrices are restored, `prepare_lora_update` is the only operation allowed on them.
        """


class EncoderOps(LiveOps, Protocol):
    """The additional operations of a vision encoder. Embedding models and sparse attention use some of them too."""

    def input_embeddings(self, context: Context, width: int) -> Tensor:
        """Begins a forward pass in place of `embed`. `Batch.input_embeddings` must have a row for every token."""

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor: ...

    def clamp(self, x: Tensor, bounds: Vector) -> Tensor:
        """Limits `x` to the range from `bounds[0]` to `bounds[1]`. A NaN stays NaN."""

    def bidirectional_attention(
        self, context: Context, queries: Tensor, layer: int, heads: HeadShape, scale: float
    ) -> Tensor:
        """Like `attention`, but each token attends to its whole sequence."""


class SparseOps(EncoderOps, Protocol):
    """The additional operation of a model with sparse attention, whose `KvShape` has an indexer.

    It extends `EncoderOps` because the indexer's key goes through `layer_norm`.
    """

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
        """`latent_store`, followed by `attention` over only the `top_k` keys with the highest index scores.

        Index queries and keys are rotated, and the keys are stored. The index score of a token for itself and for each
        earlier token is the weighted sum, over its index heads, of `max(query @ key, 0)`. A NaN ranks highest, and ties
        go to the earlier token.
        """


class EmbeddingOps(EncoderOps, Protocol):
    """The additional operations of embedding models."""

    def add_embedding(self, context: Context, x: Tensor, table: Matrix, by: TokenProperty) -> Tensor:
        """Adds the table's row for each token's position or type."""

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
        """`bidirectional_attention` over keys up to `max_distance` away, with `bias` added to the scaled scores."""

    def pool(self, context: Context, x: Tensor, pooling: Pooling) -> Tensor:
        """Reduces each sequence's rows to one. A forward pass pools at most once."""
