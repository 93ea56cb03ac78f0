"""The pre-norm transformer decoder that all generative families share."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.backends.backend import CacheGroup, Forward, KvShape
from headrace.backends.ops import Context, GatedActivation, HeadShape, Matrix, Norm, PositionScale, Rotary, Tensor
from headrace.core.errors import LaunchError
from headrace.models.architecture import Architecture
from headrace.models.weights.loader import LinearLayer, Weights


class DecoderOptions(Struct, frozen=True, kw_only=True):
    """The ways in which a family's decoder can differ from Llama's."""

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False  # whether each query and key head gets an RMSNorm before RoPE
    value_norm: bool = False  # whether each value head gets an RMSNorm that has no weight
    output_gate: bool = False  # whether attention's output is multiplied by the sigmoid of a projection of its input
    interleaved_rope: bool = False  # whether RoPE pairs adjacent elements; it excludes query and key norms
    query_scale: PositionScale | None = None  # a factor on each query that grows with its position
    pre_norms: bool = True  # whether the input of `SelfAttention` and of `DenseMlp` gets an RMSNorm
    post_norms: bool = False  # whether each sublayer's output gets an RMSNorm before the residual is added
    norm_names: Mapping[str, str] = {}  # the family's own names for a layer's norms, if they differ from Gemma's
    norm_offset: float = 0.0  # a constant that is added to every norm's weight
    activation: GatedActivation = "silu"
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # the factor on each sublayer's output, before the residual is added
    logits_scale: float = 1.0
    attention_scale: float | None = None  # the factor on attention scores; None means 1 / sqrt(head_dim)
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None
    sinks: bool = False  # whether each head has a learned attention sink, as in gpt-oss


class LayerSpec(Struct, frozen=True):
    """Everything needed to build the sublayers of one decoder layer."""

    config: Architecture
    options: DecoderOptions
    weights: Weights
    index: int
    prefix: str  # the prefix of the layer's tensor names, such as "model.layers.3"
    rotary: Rotary
    kv: KvShape

    @property
    def cache_group(self) -> CacheGroup:
        """The cache group that holds the KV that this layer attends to, or its recurrent state."""
        return self.kv.group_of(self.config.kv_source(self.index))

    def norm(self, module: str, size: int | None = None) -> Norm:
        size, eps = size or self.config.hidden_size, self.config.rms_norm_eps
        module = self.options.norm_names.get(module, module)
        return self.weights.norm(f"{self.prefix}.{module}", size, eps, self.options.norm_offset)


# A sublayer is an attention or MLP block, from [tokens, hidden] to [tokens, hidden]. It applies its own input norm, and
# adds the residual itself.
Sublayer = Callable[[Context, Tensor], Tensor]
SublayerFactory = Callable[[LayerSpec], Sublayer | None]  # returns None for a layer that has no such sublayer
Epilogue = Callable[[Tensor], Tensor]  # is applied to a layer's output
# Takes the token embeddings at the start of a forward pass, and returns the epilogue of each layer.
Epilogues = Callable[[Context, Tensor], Sequence[Epilogue]]


class OutputProjection:
    """A sublayer's last projection, with its optional post-norm and scale, and the residual addition."""

    def __init__(self, layer: LayerSpec, linear: LinearLayer, norm: str) -> None:
        self._linear, self._scale = linear, layer.options.residual_scale
        self._norm = layer.norm(norm) if layer.options.post_norms else None

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        ops, norm = self._linear.ops, self._norm
        if self._scale == 1:
            return self._linear(x, residual) if norm is None else ops.rms_norm(self._linear(x), norm, residual)
        output = self._linear(x)
        return ops.scale_add(output if norm is None else ops.rms_norm(output, norm), self._scale, residual)


class SelfAttention:
    """The standard attention sublayer, for multi-head and grouped-query attention.

    A layer that shares an earlier layer's KV has no key or value projection, and computes only its queries.
    """

    def __init__(self, layer: LayerSpec) -> None:
        weights, options = layer.weights, layer.options
        heads, hidden = layer.cache_group.heads, layer.config.hidden_size
        q_size, kv_size, prefix = heads.query * heads.size, heads.kv * heads.size, f"{layer.prefix}.self_attn"
        self._ops, self._heads, self._rotary = weights.ops, heads, layer.rotary
        self._kv_layer = layer.config.kv_source(layer.index)
        self._stores_kv = self._kv_layer == layer.index
        self._scale, self._softcap = options.attention_scale or heads.size**-0.5, options.attn_logit_softcapping
        self._norm = layer.norm("input_layernorm") if options.pre_norms else None
        self._has_v_proj = not layer.config.shares_kv_projection(layer.index)
        kv_modules = ("k_proj", "v_proj") if self._has_v_proj else ("k_proj",)
        kv_parts = {f"{prefix}.{module}": kv_size for module in kv_modules if self._stores_kv}
        self._qkv_proj = weights.linear({f"{prefix}.q_proj": q_size} | kv_parts, hidden, options.qkv_bias)
        self._q_norm = layer.norm("self_attn.q_norm", heads.size) if options.qk_norm else None
        self._k_norm = layer.norm("self_attn.k_norm", heads.size) if options.qk_norm and self._stores_kv else None
        self._v_norm = weights.unweighted_norm(heads.size, layer.config.rms_norm_eps) if options.value_norm else None
        self._qk_norms = None
        if layer.config.qk_norm_spans_heads:
            self._qk_norms = layer.norm("self_attn.q_norm", q_size), layer.norm("self_attn.k_norm", kv_size)
        self._rope_order = None
        if options.interleaved_rope:
            pairs = layer.config.rotary_args(layer.index)[0].shape[-1]
            self._rope_order = weights.ops.vector(_deinterleaving_order(heads, pairs))
        self._encoder_ops = None if layer.config.causal else weights.embedding_ops
        self._query_scale = options.query_scale
        self._sinks = weights.vector({f"{prefix}.sinks": heads.query}) if options.sinks else None
        gate = {f"{prefix}.output_gate": q_size}
        self._output_gate = weights.linear(gate, hidden, options.qkv_bias) if options.output_gate else None
        output = weights.linear({f"{prefix}.o_proj": hidden}, q_size, options.output_bias)
        self._o_proj = OutputProjection(layer, output, "post_attention_layernorm")

    def __call__(self, context: Context, x: Tensor) -> Tensor:
        ops, layer, heads = self._ops, self._kv_layer, self._heads
        normed = ops.rms_norm(x, self._norm) if self._norm else x
        qkv = self._qkv_proj(normed)  # [tokens, (heads + 2 * kv_heads) * head_dim]
        if self._stores_kv and not self._has_v_proj:
            qkv = ops.concat_columns([qkv, ops.slice_columns(qkv, heads.query * heads.size, heads.kv * heads.size)])
        if self._qk_norms:
            qkv = ops.qk_norm(qkv, *self._qk_norms)
        if self._rope_order is not None:
            qkv = ops.reorder(qkv, self._rope_order)
        if self._stores_kv:
            queries = ops.rope_store(context, qkv, layer, heads, self._rotary, self._q_norm, self._k_norm, self._v_norm)
        else:
            queries = ops.rope_queries(context, qkv, layer, heads, self._rotary, self._q_norm)
        if self._query_scale:
            queries = ops.scale_by_position(context, queries, self._query_scale)
        if self._encoder_ops:
            attended = self._encoder_ops.bidirectional_attention(context, queries, layer, heads, self._scale)
        else:
            attended = ops.attention(context, queries, layer, heads, self._scale, self._softcap, self._sinks)
        if self._output_gate:
            attended = ops.apply_gate(attended, self._output_gate(normed), "sigmoid")
        return self._o_proj(attended, x)


def _deinterleaving_order(heads: HeadShape, pairs: int) -> NDArray[np.float32]:
    """Returns the order of `[q | k | v]` that moves each head's adjacent rotary pairs to where `Ops.rotary` has them.

    Queries and keys are permuted alike, so their products do not change. Permuting the activations and not the weights
    leaves quantized checkpoints, LoRA adapters and weight updates in their published layout.
    """
    order = np.arange((heads.query + 2 * heads.kv) * heads.size, dtype=np.float32).reshape(-1, heads.size)
    rotary = order[: heads.query + heads.kv, : 2 * pairs]
    rotary[:] = np.hstack([rotary[:, 0::2], rotary[:, 1::2]])
    return order.ravel()


class GatedMlp:
    """A gated MLP, down(activation(gate(x)) * up(x)), whose input is already normalized."""

    def __init__(self, layer: LayerSpec, module: str, intermediate: int) -> None:
        weights, hidden, bias = layer.weights, layer.config.hidden_size, layer.options.mlp_bias
        prefix = f"{layer.prefix}.{module}"
        self._activation = layer.options.activation
        self._gate_up_proj = weights.gated_linear(
            f"{prefix}.gate_proj", f"{prefix}.up_proj", intermediate, hidden, bias
        )
        down = weights.linear({f"{prefix}.down_proj": hidden}, intermediate, bias)
        self._down_proj = OutputProjection(layer, down, "post_feedforward_layernorm")

    def __call__(self, normed: Tensor, residual: Tensor) -> Tensor:
        return self._down_proj(self._gate_up_proj.gated(normed, self._activation), residual)


class DenseMlp:
    """The standard MLP sublayer: a norm, a gated MLP and the residual addition."""

    def __init__(self, layer: LayerSpec) -> None:
        self._ops = layer.weights.ops
        norm = "pre_feedforward_layernorm" if layer.options.post_norms else "post_attention_layernorm"
        self._norm = layer.norm(norm) if layer.options.pre_norms else None
        self._mlp = GatedMlp(layer, "mlp", layer.config.intermediate_size * layer.config.mlp_width_factor(layer.index))

    def __call__(self, context: Context, x: Tensor) -> Tensor:
        return self._mlp(self._ops.rms_norm(x, self._norm) if self._norm else x, x)


def build_decoder(
    config: Architecture,
    options: DecoderOptions,
    weights: Weights,
    attention: SublayerFactory = SelfAttention,
    mlp: SublayerFactory = DenseMlp,
    epilogues: Epilogues | None = None,
) -> Forward:
    """Loads a decoder and returns its forward pass, which yields [logits requests, vocab] or pooled vectors."""
    # A checkpoint saved without its LM head has no "model." prefix on its tensor names.
    ops, root = weights.ops, "" if weights.has("embed_tokens") else "model."
    # The largest tensors load first, so that their temporary copies do not raise peak memory.
    embed_tokens, lm_head = _load_embeddings(config, weights, root)
    rotaries = {
        key: weights.rotary(*config.rotary_args(index), config.mrope_axes)
        for key, index in config.rotary_layers().items()
    }
    kv = config.kv
    layers: list[list[Sublayer]] = []
    for index in range(config.num_hidden_layers):
        rotary = rotaries[config.rotary_key(index)]
        layer = LayerSpec(config, options, weights, index, f"{root}layers.{index}", rotary, kv)
        layers.append(list(filter(None, (attention(layer), mlp(layer)))))
        if index < config.deepstack_levels:
            layers[-1].append(_add_deepstack_features(layer))
    norm = weights.norm(f"{root}norm", config.hidden_size, config.rms_norm_eps, options.norm_offset)

    def hidden_states(context: Context) -> Tensor:
        x = ops.embed(context, embed_tokens, options.embedding_scale)
        layer_epilogues = epilogues(context, x) if epilogues else None
        for index, sublayers in enumerate(layers):
            for sublayer in sublayers:
                x = sublayer(context, x)
            if layer_epilogues:
                x = layer_epilogues[index](x)
        return x

    if pooling := config.pooling:
        pool = weights.embedding_ops.pool
        return lambda context: pool(context, ops.rms_norm(hidden_states(context), norm), pooling)

    def logits(context: Context) -> Tensor:
        x = ops.rms_norm(ops.select_logits_rows(context, hidden_states(context)), norm)
        # The LM head must be the last operation, so its input is scaled in place of the logits.
        uncapped = ops.linear(x if options.logits_scale == 1 else ops.scale_add(x, options.logits_scale), lm_head)
        softcap = options.final_logit_softcapping
        return uncapped if softcap is None else ops.soft_cap(uncapped, softcap)

    return logits


def _add_deepstack_features(layer: LayerSpec) -> Sublayer:
    ops, hidden = layer.weights.ops, layer.config.hidden_size
    return lambda context, x: ops.scale_add(ops.deepstack_features(context, layer.index, hidden), residual=x)


def _load_embeddings(config: Architecture, weights: Weights, root: str) -> tuple[Matrix, Matrix]:
    """Returns the token embeddings and the LM head.

    An embedding model has no LM head, so its token embeddings are returned in both places.
    """
    if config.pooling is not None:
        embed_tokens = weights.linear({f"{root}embed_tokens": config.vocab_size}, config.hidden_size).weight
        return embed_tokens, embed_tokens
    if not root:
        raise LaunchError("the checkpoint was saved without an LM head; to serve embeddings, add --is-embedding")
    shape = config.vocab_size, config.hidden_size
    return weights.embeddings("model.embed_tokens", "lm_head", shape, config.tie_word_embeddings)
