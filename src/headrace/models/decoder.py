"""The pre-norm decoder that Llama and its relatives share."""

from msgspec import Struct

from headrace.backends.backend import Forward
from headrace.backends.ops import Context, Matrix, Rotary, Tensor
from headrace.core.errors import LaunchError
from headrace.core.info import Pooling
from headrace.models.architecture import Architecture
from headrace.models.weights import Weights


class Variant(Struct, frozen=True, kw_only=True):
    """Where the relatives differ."""

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False  # queries and keys are normed, head by head, before they are rotated


def _root(weights: Weights) -> str:
    """A model that was saved without its head has no prefix on its names."""
    return "" if weights.has("embed_tokens") else "model."


class Attention:
    def __init__(self, config: Architecture, variant: Variant, weights: Weights, layer: int, rotary: Rotary) -> None:
        heads, hidden, eps = config.heads, config.hidden_size, config.rms_norm_eps
        query, kv = heads.query * heads.size, heads.kv * heads.size
        at = f"{_root(weights)}layers.{layer}.self_attn"
        self._ops, self._layer, self._heads, self._rotary = weights.ops, layer, heads, rotary
        self._norm = weights.norm(f"{_root(weights)}layers.{layer}.input_layernorm", hidden, eps)
        self._qkv = weights.linear(
            {f"{at}.q_proj": query, f"{at}.k_proj": kv, f"{at}.v_proj": kv}, hidden, variant.qkv_bias
        )
        self._query_norm = weights.norm(f"{at}.q_norm", heads.size, eps) if variant.head_norms else None
        self._key_norm = weights.norm(f"{at}.k_norm", heads.size, eps) if variant.head_norms else None
        self._output = weights.linear({f"{at}.o_proj": hidden}, query, variant.output_bias)

    def __call__(self, context: Context, x: Tensor) -> Tensor:
        ops, layer, heads = self._ops, self._layer, self._heads
        qkv = ops.linear(ops.rms_norm(x, self._norm), self._qkv.weight, self._qkv.bias)
        queries = ops.rope_store(context, qkv, layer, heads, self._rotary, self._query_norm, self._key_norm)
        attended = ops.attention(context, queries, layer, heads, heads.size**-0.5)
        return ops.linear(attended, self._output.weight, self._output.bias, residual=x)


class Mlp:
    def __init__(self, config: Architecture, variant: Variant, weights: Weights, layer: int) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        block = f"{_root(weights)}layers.{layer}"
        at = f"{block}.mlp"
        self._ops = weights.ops
        self._norm = weights.norm(f"{block}.post_attention_layernorm", hidden, config.rms_norm_eps)
        self._up = weights.gated_linear(f"{at}.gate_proj", f"{at}.up_proj", inner, hidden, variant.mlp_bias)
        self._down = weights.linear({f"{at}.down_proj": hidden}, inner, variant.mlp_bias)

    def __call__(self, x: Tensor) -> Tensor:
        ops = self._ops
        inner = ops.gated_linear(ops.rms_norm(x, self._norm), self._up.weight, "silu", self._up.bias)
        return ops.linear(inner, self._down.weight, self._down.bias, residual=x)


class Stack:
    """From tokens to the last layer's output."""

    def __init__(self, config: Architecture, variant: Variant, weights: Weights, table: Matrix) -> None:
        self._ops, self._table = weights.ops, table
        rotary = weights.ops.rotary(config.rope.frequencies(config.heads.size), config.rope.scale)
        self._layers = [
            (Attention(config, variant, weights, layer, rotary), Mlp(config, variant, weights, layer))
            for layer in range(config.num_hidden_layers)
        ]
        self.norm = weights.norm(f"{_root(weights)}norm", config.hidden_size, config.rms_norm_eps)

    def __call__(self, context: Context) -> Tensor:
        x = self._ops.embed(context, self._table)
        for attention, mlp in self._layers:
            x = mlp(attention(context, x))
        return x


def build_decoder(config: Architecture, variant: Variant, weights: Weights) -> Forward:
    if config.pooling is not None:
        return _pooled(config, variant, weights, config.pooling)
    if not _root(weights):
        raise LaunchError("the checkpoint was saved without a language head; to serve embeddings, add --is-embedding")
    # The largest tensors go first, so that their passing copies do not add to the peak.
    table, head = weights.embeddings(
        "model.embed_tokens", "lm_head", (config.vocab_size, config.hidden_size), config.tie_word_embeddings
    )
    ops, stack = weights.ops, Stack(config, variant, weights, table)
    return lambda context: ops.linear(ops.rms_norm(ops.readout_rows(context, stack(context)), stack.norm), head)


def _pooled(config: Architecture, variant: Variant, weights: Weights, pooling: Pooling) -> Forward:
    table = weights.linear({f"{_root(weights)}embed_tokens": config.vocab_size}, config.hidden_size).weight
    ops, stack = weights.embedding_ops, Stack(config, variant, weights, table)
    return lambda context: ops.pool(context, ops.rms_norm(stack(context), stack.norm), pooling)
