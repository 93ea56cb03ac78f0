"""OLMo 2, which normalizes each sublayer's output instead of its input, and its queries and keys over all heads."""

from headrace.backends.backend import Forward
from headrace.models.architecture import Architecture, Epsilon
from headrace.models.layers.decoder import DecoderOptions, build_decoder
from headrace.models.weights.loader import Weights


class Olmo2(Architecture, frozen=True, kw_only=True):
    model_type = "olmo2"
    qk_norm_spans_heads = True
    overflows_float16 = True  # no norm bounds the input of a projection

    rms_norm_eps: Epsilon = 1e-5
    attention_bias: bool = False
    sliding_window: None = None

    def build(self, weights: Weights) -> Forward:
        bias = self.attention_bias
        options = DecoderOptions(qkv_bias=bias, output_bias=bias, pre_norms=False, post_norms=True)
        return build_decoder(self, options, weights)
