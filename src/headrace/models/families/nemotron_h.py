"""Nemotron-H and Nemotron 3. Each layer has a single sublayer: Mamba2, attention without RoPE, an MLP or an MoE."""

import re
from typing import Any, Final, Literal

from msgspec import field

from headrace.backends.backend import Forward
from headrace.backends.ops import Context, MoeRouting, StateShape, Tensor
from headrace.config.field_types import Positive
from headrace.core.errors import LaunchError
from headrace.models.architecture import Epsilon, NumPositions
from headrace.models.hybrid import ConvKernel, Mamba2Hybrid, StateSize
from headrace.models.layers.decoder import DecoderOptions, LayerSpec, Sublayer, build_decoder
from headrace.models.layers.moe import RoutedExperts, check_groups
from headrace.models.layers.recurrent import Mamba2
from headrace.models.rope import NO_ROPE, Factor, Rope
from headrace.models.weights.loader import Weights
from headrace.models.weights.mapping import MappedTensor, Shape, rename

_PATTERN_LETTERS: Final = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}
_TO_CANONICAL: Final = {"backbone": "model", "embeddings": "embed_tokens", "norm_f": "norm"}
# A checkpoint calls every layer's modules `norm` and `mixer`. These are their canonical names in each type of layer.
_LAYER_MODULES: Final = {
    "linear_attention": {"norm": "input_layernorm", "mixer": "mamba"},
    "full_attention": {"norm": "input_layernorm", "mixer": "self_attn"},
    "mlp": {"norm": "post_attention_layernorm", "mixer": "mlp"},
    "moe": {"norm": "post_attention_layernorm", "mixer": "mlp"},
}
_LAYER_TENSOR: Final = re.compile(r"model\.layers\.([0-9]{1,9})\.(norm|mixer)\.(.*)")


class NemotronH(Mamba2Hybrid, frozen=True, kw_only=True):
    model_type = "nemotron_h"
    overflows_float16 = True

    num_key_value_heads: Positive | None = 8
    head_dim: Positive | None = 128
    max_position_embeddings: NumPositions = 4096
    rms_norm_eps: Epsilon = field(default=1e-5, name="layer_norm_epsilon")
    mamba_num_heads: Positive = 128
    mamba_head_dim: StateSize = 64
    ssm_state_size: StateSize = 128
    n_groups: Positive = 8
    conv_kernel: ConvKernel = 4
    use_conv_bias: bool = True
    use_bias: bool = False
    n_routed_experts: Positive = 8
    num_experts_per_tok: Positive = 2
    moe_intermediate_size: Positive = 7688
    shared_expert_intermediate_size: Positive = field(default=7688, name="moe_shared_expert_intermediate_size")
    moe_latent_size: Positive | None = None
    n_group: Positive = 1
    topk_group: Positive = 1
    norm_topk_prob: bool | None = True
    routed_scaling_factor: Factor = 1.0

    mlp_hidden_act: Literal["relu2"] = "relu2"
    mamba_hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    n_shared_experts: Literal[1] = 1

    @classmethod
    def normalize_config(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Derives `layer_types` from `hybrid_override_pattern`. As in transformers, they set the number of layers."""
        fields = super().normalize_config(fields)
        if isinstance(pattern := fields.pop("hybrid_override_pattern", None), str) and not fields.get("layer_types"):
            fields["layer_types"] = [_PATTERN_LETTERS.get(letter, letter) for letter in pattern]
        if isinstance(fields.get("layer_types"), list):
            fields["num_hidden_layers"] = len(fields["layer_types"])
        if "attention_head_dim" in fields and not fields.get("head_dim"):
            fields["head_dim"] = fields["attention_head_dim"]
        return fields

    @property
    def supported_layer_types(self) -> tuple[str, ...]:
        return tuple(_LAYER_MODULES)

    @property
    def state_shape(self) -> StateShape:
        sizes = self.ssm_state_size, self.mamba_head_dim
        return StateShape("mamba2", self.n_groups, self.mamba_num_heads, *sizes, self.conv_kernel)

    def layer_rope(self, layer: int) -> Rope:
        return NO_ROPE

    def map_weights(self, name: str, shape: Shape) -> list[MappedTensor]:
        name = rename(name, _TO_CANONICAL)
        if (match := _LAYER_TENSOR.fullmatch(name)) and int(match[1]) < len(self.layer_types):
            module = _LAYER_MODULES[self.layer_types[int(match[1])]][match[2]]
            name = f"model.layers.{match[1]}.{module}.{match[3]}"
        return super().map_weights(name, shape)

    def published_name(self, module: str) -> str:
        return rename(module, dict.fromkeys(("mamba", "self_attn", "mlp"), "mixer"))

    def check(self) -> None:
        super().check()
        if self.mamba_num_heads % self.n_groups:
            raise LaunchError("n_groups must divide mamba_num_heads")
        if "moe" in self.layer_types:
            top_k, num_experts = self.num_experts_per_tok, self.n_routed_experts
            check_groups(top_k, num_experts, self.n_group, self.topk_group, "n_routed_experts")

    def build(self, weights: Weights) -> Forward:
        return build_decoder(self, DecoderOptions(), weights, self.mixer, self._mlp)

    def recurrent_sublayer(self, layer: LayerSpec) -> Sublayer:
        return Mamba2(layer, self.use_bias, self.use_conv_bias, self.time_step_limit)

    def _mlp(self, layer: LayerSpec) -> Sublayer | None:
        layer_type = self.layer_types[layer.index]
        if layer_type == "moe":
            return _Moe(self, layer)
        if layer_type != "mlp":
            return None
        norm, mlp = layer.norm("post_attention_layernorm"), _Relu2Mlp(layer, "mlp", self.intermediate_size)
        ops = layer.weights.ops
        return lambda _, x: mlp(ops.rms_norm(x, norm), x)


class _Relu2Mlp:
    """An MLP without a gate, down(relu(up(x)) ** 2), whose input is already normalized."""

    def __init__(self, layer: LayerSpec, module: str, intermediate: int) -> None:
        weights, hidden, prefix = layer.weights, layer.config.hidden_size, f"{layer.prefix}.{module}"
        self._ops = weights.ops
        self._up_proj = weights.linear({f"{prefix}.up_proj": intermediate}, hidden)
        self._down_proj = weights.linear({f"{prefix}.down_proj": hidden}, intermediate)

    def __call__(self, normed: Tensor, residual: Tensor) -> Tensor:
        return self._down_proj(self._ops.activate(self._up_proj(normed), "relu2"), residual)


class _Moe:
    """Routed experts and a shared one.

    With `moe_latent_size`, the routed experts work on a narrower projection of the input, and their sum is projected
    back. The router and the shared expert still read the whole input.
    """

    def __init__(self, config: NemotronH, layer: LayerSpec) -> None:
        weights, prefix = layer.weights, f"{layer.prefix}.mlp"
        hidden, latent, num_experts = config.hidden_size, config.moe_latent_size, config.n_routed_experts
        self._ops = weights.ops
        self._norm = layer.norm("post_attention_layernorm")
        self._shared_expert = _Relu2Mlp(layer, "mlp.shared_experts", config.shared_expert_intermediate_size)
        bias = weights.vector({f"{prefix}.gate.e_score_correction_bias": num_experts})
        top_k, renormalize, scale = (
            config.num_experts_per_tok,
            bool(config.norm_topk_prob),
            config.routed_scaling_factor,
        )
        routing = MoeRouting(top_k, "sigmoid", renormalize, scale, bias, config.n_group, config.topk_group)
        self._experts = RoutedExperts(layer, num_experts, config.moe_intermediate_size, routing, "relu2", width=latent)
        self._to_latent = weights.linear({f"{prefix}.fc1_latent_proj": latent}, hidden) if latent else None
        self._from_latent = weights.linear({f"{prefix}.fc2_latent_proj": hidden}, latent) if latent else None

    def __call__(self, context: Context, x: Tensor) -> Tensor:
        normed = self._ops.rms_norm(x, self._norm)
        residual = self._shared_expert(normed, x)
        if self._to_latent is None or self._from_latent is None:
            return self._experts(normed, normed, residual)
        return self._from_latent(self._experts(normed, self._to_latent(normed), None), residual)
