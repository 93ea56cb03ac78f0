"""GLM-4, dense or MoE. All of them rotate only half of each head."""

from typing import Any, Final

from headrace.backends.backend import Forward
from headrace.config.field_types import Positive
from headrace.models.architecture import Architecture, Epsilon, NumPositions
from headrace.models.families.deepseek import Count, DeepseekMoe
from headrace.models.layers.decoder import DecoderOptions, build_decoder
from headrace.models.rope import Factor
from headrace.models.weights.loader import Weights
from headrace.models.weights.mapping import FusedModules, fused_gate_up

_GLM4_NORMS: Final = {
    "post_attention_layernorm": "post_self_attn_layernorm",
    "pre_feedforward_layernorm": "post_attention_layernorm",
    "post_feedforward_layernorm": "post_mlp_layernorm",
}


class Glm(Architecture, frozen=True, kw_only=True):
    """The first GLM-4-9B in transformers' layout, and GLM-Edge."""

    model_type = "glm"
    partial_rotary = True

    num_key_value_heads: Positive | None = 2
    head_dim: Positive | None = 128
    max_position_embeddings: NumPositions = 131072
    rms_norm_eps: Epsilon = 1.5625e-7
    partial_rotary_factor: float | None = 0.5
    attention_bias: bool = True
    sliding_window: None = None

    @property
    def fused_modules(self) -> FusedModules:
        return fused_gate_up(self.intermediate_size)

    def build(self, weights: Weights) -> Forward:
        return build_decoder(self, DecoderOptions(qkv_bias=self.attention_bias, interleaved_rope=True), weights)


class Glm4(Glm, frozen=True, kw_only=True):
    """GLM-4-0414 and GLM-Z1, which also normalize each sublayer's output."""

    model_type = "glm4"
    overflows_float16 = True

    def build(self, weights: Weights) -> Forward:
        options = DecoderOptions(
            qkv_bias=self.attention_bias, interleaved_rope=True, post_norms=True, norm_names=_GLM4_NORMS
        )
        return build_decoder(self, options, weights)


class Glm4Moe(DeepseekMoe, frozen=True, kw_only=True):
    """GLM-4.5 to GLM-4.7: DeepSeek-V3's experts with grouped-query attention."""

    model_type = "glm4_moe"
    overflows_float16 = True
    partial_rotary = True

    num_key_value_heads: Positive | None = 8
    max_position_embeddings: NumPositions = 131072
    rms_norm_eps: Epsilon = 1e-5
    partial_rotary_factor: float | None = 0.5
    attention_bias: bool = False
    use_qk_norm: bool = False
    first_k_dense_replace: Count = 1
    moe_intermediate_size: Positive = 1408
    n_routed_experts: Positive = 128
    n_group: Positive = 1
    topk_group: Positive = 1
    routed_scaling_factor: Factor = 1.0

    @classmethod
    def normalize_config(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return {"num_nextn_predict_layers" if name == "num_mtp_layers" else name: fields[name] for name in fields}

    def build(self, weights: Weights) -> Forward:
        options = DecoderOptions(qkv_bias=self.attention_bias, qk_norm=self.use_qk_norm)
        return build_decoder(self, options, weights, mlp=self._mlp)
