"""SmolLM3: Llama in which every fourth layer has no position embedding (NoPE)."""

from typing import Literal

from headrace.backends.backend import Forward
from headrace.config.field_types import Positive
from headrace.core.errors import LaunchError
from headrace.models.architecture import Architecture, NumPositions
from headrace.models.layers.decoder import DecoderOptions, build_decoder
from headrace.models.rope import NO_ROPE, Rope
from headrace.models.weights.loader import Weights


class SmolLm3(Architecture, frozen=True, kw_only=True):
    model_type = "smollm3"

    num_key_value_heads: Positive | None = 4
    max_position_embeddings: NumPositions = 32768
    rope_theta: float | None = 2e6
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    mlp_bias: bool = False
    use_sliding_window: bool = False
    no_rope_layers: tuple[bool | Literal[0, 1], ...] | None = None  # despite its name, 1 marks a layer with RoPE
    no_rope_layer_interval: Positive = 4

    def layer_rope(self, layer: int) -> Rope:
        return self.rope if self._has_rope(layer) else NO_ROPE

    @property
    def active_sliding_window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def is_sliding_by_default(self, layer: int) -> bool:
        return not self._has_rope(layer)

    def check(self) -> None:
        if self.no_rope_layers is not None and (count := len(self.no_rope_layers)) < self.num_hidden_layers:
            raise LaunchError(f"no_rope_layers has {count} entries for {self.num_hidden_layers} layers")
        super().check()

    def build(self, weights: Weights) -> Forward:
        options = DecoderOptions(qkv_bias=self.attention_bias, output_bias=self.attention_bias, mlp_bias=self.mlp_bias)
        return build_decoder(self, options, weights)

    def _has_rope(self, layer: int) -> bool:
        if self.no_rope_layers is None:
            return (layer + 1) % self.no_rope_layer_interval > 0
        return bool(self.no_rope_layers[layer])
