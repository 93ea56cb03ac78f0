"""The decoders of Gemma 2 and Gemma 3."""

from typing import Any, Literal

from msgspec import field
from msgspec.structs import replace

from headrace.backends.backend import Forward
from headrace.config.field_types import Positive
from headrace.models.architecture import Architecture, NumPositions
from headrace.models.layers.decoder import DecoderOptions, build_decoder
from headrace.models.rope import Factor, LinearRope, Rope, read_rope
from headrace.models.weights.loader import Weights


class Gemma2(Architecture, frozen=True, kw_only=True):
    model_type = "gemma2"
    overflows_float16 = True

    vocab_size: Positive = 256000
    num_attention_heads: Positive = 8
    num_key_value_heads: Positive | None = 4
    head_dim: Positive | None = 256
    max_position_embeddings: NumPositions = 8192
    tie_word_embeddings: bool = True
    sliding_window: Positive | None = 4096
    query_pre_attn_scalar: Factor = 256
    attn_logit_softcapping: Factor | None = 50.0
    final_logit_softcapping: Factor | None = 30.0
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    attention_bias: Literal[False] = False

    @classmethod
    def normalize_config(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Drops `hidden_act`, which checkpoints often save and transformers never reads."""
        return fields | {"hidden_act": None}

    def is_sliding_by_default(self, layer: int) -> bool:
        return layer % 2 == 0

    def build(self, weights: Weights) -> Forward:
        options = DecoderOptions(
            qk_norm=isinstance(self, Gemma3),
            post_norms=True,
            norm_offset=1.0,
            activation="gelu_tanh",
            embedding_scale=self.hidden_size**0.5,
            attention_scale=self.query_pre_attn_scalar**-0.5,
            attn_logit_softcapping=self.attn_logit_softcapping,
            final_logit_softcapping=self.final_logit_softcapping,
        )
        return build_decoder(self, options, weights)


class Gemma3(Gemma2, frozen=True, kw_only=True):
    """Gemma 3, which adds QK norms and gives the sliding-window layers a RoPE of their own."""

    model_type = "gemma3_text"

    vocab_size: Positive = 262208
    max_position_embeddings: NumPositions = 131072
    sliding_window_pattern: Positive = 6
    rope_theta: float | None = 1e6
    rope_local_base_freq: float = 10_000.0
    rope_local_scaling: dict[str, Any] = field(default_factory=dict)
    attn_logit_softcapping: None = None  # transformers accepts a value, but does not apply it
    final_logit_softcapping: Factor | None = None

    @classmethod
    def normalize_config(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Unpacks the per-layer-type RoPE parameters that current transformers releases save."""
        fields, by_type = super().normalize_config(fields), fields.get("rope_scaling")
        for layer_type, theta, scaling in (
            ("full_attention", "rope_theta", "rope_scaling"),
            ("sliding_attention", "rope_local_base_freq", "rope_local_scaling"),
        ):
            if isinstance(by_type, dict) and isinstance(rope := by_type.get(layer_type), dict):
                fields[scaling] = rope
                if "rope_theta" in rope:
                    fields[theta] = rope["rope_theta"]
        return fields

    @property
    def rope(self) -> Rope:
        rope = super().rope
        return replace(rope, includes_factor=True) if isinstance(rope, LinearRope) else rope

    def layer_rope(self, layer: int) -> Rope:
        if not self.is_sliding_layer(layer):
            return self.rope
        local = self.rope_local_scaling | {"rope_theta": self.rope_local_base_freq}
        return read_rope(local, self.max_position_embeddings)

    def is_sliding_by_default(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern > 0
