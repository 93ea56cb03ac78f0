"""Llama 1 to 3, and the many models saved in its layout, such as SmolLM2."""

from headrace.backends.backend import Forward
from headrace.core.errors import LaunchError
from headrace.models.architecture import Architecture
from headrace.models.layers.decoder import DecoderOptions, build_decoder
from headrace.models.weights.loader import Weights


class Llama(Architecture, frozen=True, kw_only=True):
    model_type = "llama"

    attention_bias: bool = False
    mlp_bias: bool = False

    def check(self) -> None:
        super().check()
        # Transformers ignores a Llama's sliding window and other servers apply it, so the intent is unclear.
        if self.kv.has_sliding_window:
            raise LaunchError(
                f"sliding_window {self.sliding_window} is not supported for Llama; with one, it is a Mistral"
            )

    def build(self, weights: Weights) -> Forward:
        options = DecoderOptions(qkv_bias=self.attention_bias, output_bias=self.attention_bias, mlp_bias=self.mlp_bias)
        return build_decoder(self, options, weights)
