"""The pre-norm decoder that every generating family shares."""

from collections.abc import Callable

from msgspec import Struct

from headrace.backends.backend import Forward
from headrace.backends.ops import Context, GatedActivation, Matrix, Norm, Rotary, Tensor
from headrace.core.errors import LaunchError
from headrace.models.architecture import Architecture
from headrace.models.loading.weights import Linear, Weights


class Variant(Struct, frozen=True, kw_only=True):
    """Where the families differ."""

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False  # queries and keys are normed, head by head, before they are rotated
    output_norms: bool = False  # a block's output is normed too, before it joins the residual stream
    norm_offset: float = 0.0  # added to every norm's weight
    activation: GatedActivation = "silu"
    embedding_scale: float = 1.0
    score_scale: float | None = None  # by default, one over the root of the head size
    score_cap: float | None = None
    logit_cap: float | None = None
    sinks: bool = False


class Layer(Struct, frozen=True):
    """What a block is built from."""

    config: Architecture
    variant: Variant
    weights: Weights
    index: int
    at: str  # begins the names of its tensors
    rotary: Rotary

    def norm(self, module: str, size: int | None = None) -> Norm:
        size, eps = size or self.config.hidden_size, self.config.rms_norm_eps
        return self.weights.norm(f"{self.at}.{module}", size, eps, self.variant.norm_offset)


Block = Callable[[Context, Tensor], Tensor]  # from the residual stream to the same
MakeBlock = Callable[[Layer], Block]


class _Output:
    """The projection that ends a block, and its way into the residual stream."""

    def __init__(self, layer: Layer, linear: Linear, norm: str) -> None:
        self._linear = linear
        self._norm = layer.norm(norm) if layer.variant.output_norms else None

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        if self._norm is None:
            return self._linear(x, residual)
        return self._linear.ops.rms_norm(self._linear(x), self._norm, residual)


class Attention:
    def __init__(self, layer: Layer) -> None:
        weights, variant, heads, hidden = layer.weights, layer.variant, layer.config.heads, layer.config.hidden_size
        query, kv, at = heads.query * heads.size, heads.kv * heads.size, f"{layer.at}.self_attn"
        self._ops, self._layer, self._heads, self._rotary = weights.ops, layer.index, heads, layer.rotary
        self._scale, self._cap = variant.score_scale or heads.size**-0.5, variant.score_cap
        self._norm = layer.norm("input_layernorm")
        self._qkv = weights.linear(
            {f"{at}.q_proj": query, f"{at}.k_proj": kv, f"{at}.v_proj": kv}, hidden, variant.qkv_bias
        )
        self._query_norm = layer.norm("self_attn.q_norm", heads.size) if variant.head_norms else None
        self._key_norm = layer.norm("self_attn.k_norm", heads.size) if variant.head_norms else None
        self._sinks = weights.vector({f"{at}.sinks": heads.query}) if variant.sinks else None
        output = weights.linear({f"{at}.o_proj": hidden}, query, variant.output_bias)
        self._output = _Output(layer, output, "post_attention_layernorm")

    def __call__(self, context: Context, x: Tensor) -> Tensor:
        ops, layer, heads = self._ops, self._layer, self._heads
        qkv = self._qkv(ops.rms_norm(x, self._norm))
        queries = ops.rope_store(context, qkv, layer, heads, self._rotary, self._query_norm, self._key_norm)
        return self._output(ops.attention(context, queries, layer, heads, self._scale, self._cap, self._sinks), x)


class Gated:
    """An MLP without its norm."""

    def __init__(self, layer: Layer, module: str, inner: int) -> None:
        weights, hidden, at, bias = (
            layer.weights,
            layer.config.hidden_size,
            f"{layer.at}.{module}",
            layer.variant.mlp_bias,
        )
        self._activation = layer.variant.activation
        self._up = weights.gated_linear(f"{at}.gate_proj", f"{at}.up_proj", inner, hidden, bias)
        down = weights.linear({f"{at}.down_proj": hidden}, inner, bias)
        self._down = _Output(layer, down, "post_feedforward_layernorm")

    def __call__(self, normed: Tensor, residual: Tensor) -> Tensor:
        return self._down(self._up.gated(normed, self._activation), residual)


class Mlp:
    def __init__(self, layer: Layer) -> None:
        self._ops = layer.weights.ops
        self._norm = layer.norm(
            "pre_feedforward_layernorm" if layer.variant.output_norms else "post_attention_layernorm"
        )
        self._gated = Gated(layer, "mlp", layer.config.intermediate_size)

    def __call__(self, context: Context, x: Tensor) -> Tensor:
        return self._gated(self._ops.rms_norm(x, self._norm), x)


def build_decoder(
    config: Architecture, variant: Variant, weights: Weights, attention: MakeBlock = Attention, mlp: MakeBlock = Mlp
) -> Forward:
    # A model that was saved without its head has no prefix on its names.
    ops, root = weights.ops, "" if weights.has("embed_tokens") else "model."
    # The largest tensors go first, so that their passing copies do not add to the peak.
    table, head = _vocabulary(config, weights, root)
    rotaries = [weights.rotary(*config.rotation(rope), config.rotary_axes) for rope in dict.fromkeys(config.ropes)]
    blocks: list[Block] = []
    for index in range(config.num_hidden_layers):
        rotary = rotaries[-1 if config.is_local(index) else 0]
        layer = Layer(config, variant, weights, index, f"{root}layers.{index}", rotary)
        blocks += [attention(layer), mlp(layer)]
    norm = weights.norm(f"{root}norm", config.hidden_size, config.rms_norm_eps, variant.norm_offset)

    def stream(context: Context) -> Tensor:
        x = ops.embed(context, table, variant.embedding_scale)
        for block in blocks:
            x = block(context, x)
        return x

    if pooling := config.pooling:
        pool = weights.embedding_ops.pool
        return lambda context: pool(context, ops.rms_norm(stream(context), norm), pooling)

    def logits(context: Context) -> Tensor:
        plain = ops.linear(ops.rms_norm(ops.readout_rows(context, stream(context)), norm), head)
        return plain if variant.logit_cap is None else ops.soft_cap(plain, variant.logit_cap)

    return logits


def _vocabulary(config: Architecture, weights: Weights, root: str) -> tuple[Matrix, Matrix]:
    """The table and the output head. A model that pools has only the table."""
    if config.pooling is not None:
        table = weights.linear({f"{root}embed_tokens": config.vocab_size}, config.hidden_size).weight
        return table, table
    if not root:
        raise LaunchError("the checkpoint was saved without a language head; to serve embeddings, add --is-embedding")
    shape = config.vocab_size, config.hidden_size
    return weights.embeddings("model.embed_tokens", "lm_head", shape, config.tie_word_embeddings)
