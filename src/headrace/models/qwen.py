"""Qwen2, Qwen2.5 and the dense Qwen3 models."""

from headrace.backends.backend import Forward
from headrace.core.config import Positive
from headrace.models.architecture import Architecture, Positions
from headrace.models.decoder import Variant, build_decoder
from headrace.models.weights import Weights


class Qwen2(Architecture, frozen=True, kw_only=True):
    model_type = "qwen2"

    max_position_embeddings: Positions = 32768
    use_sliding_window: bool = False
    sliding_window: int = 4096
    max_window_layers: int = 28  # despite its name, the number of leading layers with full attention

    @property
    def window(self) -> int | None:
        in_use = self.use_sliding_window and self.max_window_layers < self.num_hidden_layers
        return self.sliding_window if in_use else None

    def build(self, weights: Weights) -> Forward:
        return build_decoder(self, Variant(qkv_bias=True), weights)


class Qwen3(Qwen2, frozen=True, kw_only=True):
    model_type = "qwen3"

    head_dim: Positive | None = 128
    attention_bias: bool = False

    def build(self, weights: Weights) -> Forward:
        variant = Variant(qkv_bias=self.attention_bias, output_bias=self.attention_bias, head_norms=True)
        return build_decoder(self, variant, weights)
