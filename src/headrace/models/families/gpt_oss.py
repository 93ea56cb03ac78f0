"""gpt-oss: a sliding window in every other layer, attention sinks, and experts with biases and a clamped SwiGLU."""

from typing import Any

from msgspec import field

from headrace.backends.backend import Forward
from headrace.backends.ops import CLAMPED_LIMIT, CLAMPED_SLOPE, MoeRouting
from headrace.config.field_types import Positive
from headrace.core.errors import LaunchError
from headrace.models.architecture import Architecture, Epsilon, NumPositions
from headrace.models.layers.decoder import DecoderOptions, LayerSpec, Sublayer, build_decoder
from headrace.models.layers.moe import SparseMoe, check_top_k
from headrace.models.weights.loader import Weights


def _default_rope() -> dict[str, Any]:
    return {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(Architecture, frozen=True, kw_only=True):
    model_type = "gpt_oss"
    overflows_float16 = True
    interleaved_experts = True

    num_key_value_heads: Positive | None = 8
    head_dim: Positive | None = 64
    max_position_embeddings: NumPositions = 131072
    rms_norm_eps: Epsilon = 1e-5
    rope_theta: float | None = 150_000.0
    rope_scaling: dict[str, Any] = field(default_factory=_default_rope)
    sliding_window: Positive | None = 128
    attention_bias: bool = True
    num_local_experts: Positive = 128
    num_experts_per_tok: Positive = 4
    swiglu_limit: float = CLAMPED_LIMIT
    swiglu_alpha: float = CLAMPED_SLOPE

    def is_sliding_by_default(self, layer: int) -> bool:
        return layer % 2 == 0

    def check(self) -> None:
        super().check()
        check_top_k(self.num_experts_per_tok, self.num_local_experts)
        for option, supported in ("swiglu_limit", CLAMPED_LIMIT), ("swiglu_alpha", CLAMPED_SLOPE):
            if getattr(self, option) != supported:
                raise LaunchError(f"{option} {getattr(self, option)} is not supported (supported: {supported})")

    def build(self, weights: Weights) -> Forward:
        biased = self.attention_bias
        options = DecoderOptions(qkv_bias=biased, output_bias=biased, mlp_bias=True, activation="clamped", sinks=True)
        return build_decoder(self, options, weights, mlp=self._moe)

    def _moe(self, layer: LayerSpec) -> Sublayer:
        routing = MoeRouting(self.num_experts_per_tok)
        return SparseMoe(layer, self.num_local_experts, self.intermediate_size, routing, router="router")
