"""Gemma 4's decoder, in its dense, mixture-of-experts and per-layer-embedding forms."""

import re
from functools import partial
from typing import Annotated, Any, Final

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from headrace.backends.backend import Forward
from headrace.backends.ops import Context, HeadShape, MoeRouting, Norm, Tensor, Vector
from headrace.config.field_types import Positive
from headrace.core.errors import LaunchError
from headrace.models.architecture import NumPositions
from headrace.models.families.gemma import Gemma3
from headrace.models.layers.decoder import DecoderOptions, DenseMlp, Epilogue, LayerSpec, build_decoder
from headrace.models.layers.moe import RoutedExperts
from headrace.models.layers.per_layer_embeddings import PerLayerEmbeddings
from headrace.models.weights.loader import Weights
from headrace.models.weights.mapping import MappedTensor, Shape, canonical_name

Count = Annotated[int, Meta(ge=0, lt=2**31)]
_LayerIndex = Annotated[str, Meta(pattern="^[0-9]{1,9}$")]

_KV_TENSOR: Final = re.compile(r"model\.layers\.([0-9]{1,9})\.self_attn\.[kv]_(?:proj|norm)\.")
_EXPERTS: Final = re.compile(r"(layers\.\d+)\.experts\.")


class _LayerConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """The fields that `per_layer_config` may override for one layer."""

    head_dim: Positive | None = None
    num_key_value_heads: Positive | None = None


class Gemma4(Gemma3, frozen=True, kw_only=True):
    """Gemma 4, whose full-attention layers have larger heads than its sliding-window layers, and often fewer."""

    model_type = "gemma4_text"

    vocab_size: Positive = 262144
    hidden_size: Positive = 2304
    intermediate_size: Positive = 9216
    sliding_window: Positive | None = 512
    rope_scaling: dict[str, Any] = field(
        default_factory=lambda: {"rope_type": "proportional", "partial_rotary_factor": 0.25}
    )
    pad_token_id: Count = 0
    bidirectional_images: bool = False  # whether `use_bidirectional_attention` is "vision"

    # Published configs give the full-attention layers' heads in the first two fields. Current transformers releases
    # save them in the third instead.
    global_head_dim: Positive = 512
    num_global_key_value_heads: Positive | None = None
    per_layer_config: dict[_LayerIndex, _LayerConfig] | None = None
    attention_k_eq_v: bool = False  # whether the full-attention layers use k_proj for their values too

    num_kv_shared_layers: Count = 0  # this many layers at the end read the KV of earlier layers
    use_double_wide_mlp: bool = False  # whether those layers have twice the `intermediate_size`
    hidden_size_per_layer_input: Count = 256
    vocab_size_per_layer_input: Positive = 262144

    enable_moe_block: bool = False
    num_experts: Count = 0
    top_k_experts: Count = 0
    moe_intermediate_size: Count = 0

    @classmethod
    def normalize_config(cls, fields: dict[str, Any]) -> dict[str, Any]:
        fields = super().normalize_config(fields)
        if (mode := fields.get("use_bidirectional_attention", "absent")) in ("vision", None):
            fields |= {"use_bidirectional_attention": False, "bidirectional_images": mode == "vision"}
        return fields

    def is_sliding_layer(self, layer: int) -> bool:
        """The last layer has full attention whatever `layer_types` says, as in transformers."""
        return layer < self.num_hidden_layers - 1 and super().is_sliding_layer(layer)

    def layer_heads(self, layer: int) -> HeadShape:
        heads, own = self.heads, _LayerConfig()
        if self.per_layer_config is not None:
            own = next((each for index, each in self.per_layer_config.items() if int(index) == layer), own)
        elif not self.is_sliding_layer(layer):
            own = _LayerConfig(self.global_head_dim, self.num_global_key_value_heads if self.attention_k_eq_v else None)
        return replace(heads, kv=own.num_key_value_heads or heads.kv, size=own.head_dim or heads.size)

    def kv_source(self, layer: int) -> int:
        """A layer that shares KV reads the last layer of its own type that stores any, or -1 if there is none."""
        num_storing, is_sliding = self.num_hidden_layers - self.num_kv_shared_layers, self.is_sliding_layer(layer)
        if layer < num_storing:
            return layer
        return next((each for each in reversed(range(num_storing)) if self.is_sliding_layer(each) == is_sliding), -1)

    def shares_kv_projection(self, layer: int) -> bool:
        return self.attention_k_eq_v and not self.is_sliding_layer(layer)

    def mlp_width_factor(self, layer: int) -> int:
        return 2 if self.use_double_wide_mlp and self.kv_source(layer) != layer else 1

    def map_weights(self, name: str, shape: Shape) -> list[MappedTensor]:
        """Drops the key and value weights that published checkpoints keep in layers that share KV."""
        name = canonical_name(name)
        if (kv_tensor := _KV_TENSOR.match(name)) and self.kv_source(int(kv_tensor[1])) != int(kv_tensor[1]):
            return []
        return super().map_weights(_EXPERTS.sub(r"\1.mlp.experts.", name).replace(".router.proj.", ".mlp.gate."), shape)

    def published_name(self, module: str) -> str:
        return module.replace(".mlp.experts.", ".experts.")

    def check(self) -> None:
        if any(self.kv_source(layer) < 0 for layer in range(self.num_hidden_layers)):
            raise LaunchError(f"num_kv_shared_layers {self.num_kv_shared_layers} leaves a layer with no KV to read")
        super().check()
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input != self.vocab_size:
            raise LaunchError(f"vocab_size_per_layer_input must equal vocab_size, which is {self.vocab_size}")
        if self.hidden_size_per_layer_input and self.pad_token_id >= self.vocab_size:
            raise LaunchError(f"pad_token_id {self.pad_token_id} is outside the vocabulary of {self.vocab_size}")
        if self.enable_moe_block and not (self.moe_intermediate_size and 0 < self.top_k_experts <= self.num_experts):
            raise LaunchError("enable_moe_block needs moe_intermediate_size, and a top_k_experts from 1 to num_experts")

    def build(self, weights: Weights) -> Forward:
        options = DecoderOptions(
            qk_norm=True,
            value_norm=True,
            post_norms=True,
            activation="gelu_tanh",
            embedding_scale=self.hidden_size**0.5,
            attention_scale=1.0,
            final_logit_softcapping=self.final_logit_softcapping,
        )
        mlp = partial(_DenseAndMoe, self) if self.enable_moe_block else DenseMlp
        return build_decoder(self, options, weights, mlp=mlp, epilogues=_Epilogues(self, weights))


class Gemma4Unified(Gemma4, frozen=True, kw_only=True):
    """The decoder of the models that have no vision transformer. It has neither experts nor per-layer embeddings."""

    model_type = "gemma4_unified_text"

    max_position_embeddings: NumPositions = 262144
    sliding_window: Positive | None = 1024
    bidirectional_images: bool = True

    @classmethod
    def normalize_config(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return super().normalize_config(fields) | {"hidden_size_per_layer_input": 0, "enable_moe_block": False}


class _DenseAndMoe:
    """The MLP sublayer of the MoE form: a dense MLP beside routed experts, each with norms of its own."""

    def __init__(self, config: Gemma4, layer: LayerSpec) -> None:
        weights, hidden, prefix = layer.weights, config.hidden_size, layer.prefix
        inner = config.intermediate_size * config.mlp_width_factor(layer.index)
        self._ops, self._router_scale = weights.ops, hidden**-0.5
        self._gate_up_proj = weights.gated_linear(f"{prefix}.mlp.gate_proj", f"{prefix}.mlp.up_proj", inner, hidden)
        self._down_proj = weights.linear({f"{prefix}.mlp.down_proj": hidden}, inner)
        self._dense_norms = layer.norm("pre_feedforward_layernorm"), layer.norm("post_feedforward_layernorm_1")
        self._expert_norms = layer.norm("pre_feedforward_layernorm_2"), layer.norm("post_feedforward_layernorm_2")
        self._output_norm = layer.norm("post_feedforward_layernorm")
        self._router_norm = Norm(weights.vector({f"{prefix}.router.scale": hidden}), config.rms_norm_eps)
        scales = weights.vector({f"{prefix}.router.per_expert_scale": config.num_experts})
        routing = MoeRouting(config.top_k_experts, expert_scales=scales)
        self._experts = RoutedExperts(layer, config.num_experts, config.moe_intermediate_size, routing, "gelu_tanh")

    def __call__(self, context: Context, x: Tensor) -> Tensor:
        ops, (dense_in, dense_out), (experts_in, experts_out) = self._ops, self._dense_norms, self._expert_norms
        inner = self._gate_up_proj.gated(ops.rms_norm(x, dense_in), "gelu_tanh")
        dense = ops.rms_norm(self._down_proj(inner), dense_out)
        router_input = ops.scale_add(ops.rms_norm(x, self._router_norm), self._router_scale)
        routed = self._experts(router_input, ops.rms_norm(x, experts_in), None)
        return ops.rms_norm(ops.rms_norm(routed, experts_out, residual=dense), self._output_norm, residual=x)


class _Epilogues:
    """Ends each layer: adds its per-layer embedding, if the model has them, and multiplies by a learned scalar."""

    def __init__(self, config: Gemma4, weights: Weights) -> None:
        width, layers = config.hidden_size_per_layer_input, range(config.num_hidden_layers)
        self._ops = weights.ops
        self._embeddings = PerLayerEmbeddings(config, weights, width, config.pad_token_id) if width else None
        self._scalars = [weights.vector({f"model.layers.{layer}.layer_scalar": 1}) for layer in layers]

    def __call__(self, context: Context, embeddings: Tensor) -> list[Epilogue]:
        additions = self._embeddings(context, embeddings) if self._embeddings else [None] * len(self._scalars)
        return [partial(self._end_layer, *each) for each in zip(additions, self._scalars, strict=True)]

    def _end_layer(self, add_embedding: Epilogue | None, scalar: Vector, x: Tensor) -> Tensor:
        return self._ops.scale_add(add_embedding(x) if add_embedding else x, scalar)
