"""LFM2 and LFM2.5, dense or MoE: gated short convolutions, with attention in a few layers."""

import math
from typing import Annotated, Any, Final

from msgspec import Meta, field
from msgspec.structs import force_setattr

from headrace.backends.backend import Forward
from headrace.backends.ops import MoeRouting, StateShape
from headrace.config.field_types import Positive
from headrace.core.errors import LaunchError
from headrace.models.architecture import Epsilon, NumPositions
from headrace.models.hybrid import ConvKernel, Hybrid
from headrace.models.layers.decoder import DecoderOptions, DenseMlp, LayerSpec, Sublayer, build_decoder
from headrace.models.layers.moe import SparseMoe, check_top_k
from headrace.models.layers.recurrent import ShortConv
from headrace.models.rope import Factor
from headrace.models.weights.loader import Weights
from headrace.models.weights.mapping import MappedTensor, Shape, rename
from headrace.utils.integers import ceil_div

_TO_CANONICAL: Final = {
    "embedding_norm": "norm", "operator_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm",
    "q_layernorm": "q_norm", "k_layernorm": "k_norm", "feed_forward": "mlp", "w1": "gate_proj", "w2": "down_proj",
    "w3": "up_proj",
}  # fmt: skip
_TO_PUBLISHED: Final = {canonical: published for published, canonical in _TO_CANONICAL.items()} | {"o_proj": "out_proj"}
_OLD_FIELDS: Final = {"tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size"}
_CHANNEL_BLOCK: Final = 128  # the convolution's channels are split among threads and ranks in blocks of up to this size


class _Lfm2Base(Hybrid, frozen=True, kw_only=True):
    recurrent_layer_type = "conv"

    num_key_value_heads: Positive | None = 8
    max_position_embeddings: NumPositions = 128000
    rms_norm_eps: Epsilon = field(default=1e-5, name="norm_eps")
    rope_theta: float | None = 1e6
    tie_word_embeddings: bool = True
    conv_kernel: ConvKernel = field(default=3, name="conv_L_cache")
    conv_bias: bool = False

    @classmethod
    def normalize_config(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {new: fields[old] for old, new in _OLD_FIELDS.items() if old in fields}

    @property
    def state_shape(self) -> StateShape:
        block = math.gcd(self.hidden_size, _CHANNEL_BLOCK)
        num_blocks = self.hidden_size // block
        return StateShape("short_conv", num_blocks, num_blocks, 0, block, self.conv_kernel)

    def map_weights(self, name: str, shape: Shape) -> list[MappedTensor]:
        name = name.replace(".conv.conv.", ".conv.conv1d.").replace(".self_attn.out_proj.", ".self_attn.o_proj.")
        return super().map_weights(rename(name, _TO_CANONICAL), shape)

    def published_name(self, module: str) -> str:
        return rename(module, _TO_PUBLISHED)

    def build(self, weights: Weights) -> Forward:
        return build_decoder(self, DecoderOptions(qk_norm=True), weights, self.mixer, self._mlp)

    def recurrent_sublayer(self, layer: LayerSpec) -> Sublayer:
        return ShortConv(layer, self.conv_bias)

    def _mlp(self, layer: LayerSpec) -> Sublayer:
        return DenseMlp(layer)


class Lfm2(_Lfm2Base, frozen=True, kw_only=True):
    model_type = "lfm2"

    full_attn_idxs: tuple[int, ...] | None = None
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Annotated[float, Meta(gt=0, le=1024)] = 1.0
    block_multiple_of: Positive = 256

    def __post_init__(self) -> None:
        """Derives `layer_types`, and replaces `intermediate_size` with the width that the MLP really has."""
        if not self.layer_types:
            layers = range(self.num_hidden_layers)
            attending = layers if self.full_attn_idxs is None else self.full_attn_idxs
            force_setattr(self, "layer_types", tuple("full_attention" if i in attending else "conv" for i in layers))
        if self.block_auto_adjust_ff_dim:
            width, multiple = (
                int(2 * self.intermediate_size // 3 * self.block_ffn_dim_multiplier),
                self.block_multiple_of,
            )
            force_setattr(self, "intermediate_size", ceil_div(width, multiple) * multiple)
            force_setattr(self, "block_auto_adjust_ff_dim", False)

    def check(self) -> None:
        super().check()
        if not self.intermediate_size:
            raise LaunchError("block_auto_adjust_ff_dim leaves the MLP with no units")


class Lfm2Moe(_Lfm2Base, frozen=True, kw_only=True):
    model_type = "lfm2_moe"

    num_dense_layers: Annotated[int, Meta(ge=0)] = 2
    num_experts: Positive = 32
    num_experts_per_tok: Positive = 4
    moe_intermediate_size: Positive = 1792
    use_expert_bias: bool = True
    norm_topk_prob: bool | None = True
    routed_scaling_factor: Factor = 1.0

    def check(self) -> None:
        super().check()
        check_top_k(self.num_experts_per_tok, self.num_experts)

    def _mlp(self, layer: LayerSpec) -> Sublayer:
        if layer.index < self.num_dense_layers:
            return DenseMlp(layer)
        num_experts, top_k = self.num_experts, self.num_experts_per_tok
        bias = layer.weights.vector({f"{layer.prefix}.mlp.expert_bias": num_experts}) if self.use_expert_bias else None
        routing = MoeRouting(top_k, "sigmoid", bool(self.norm_topk_prob), self.routed_scaling_factor, bias)
        return SparseMoe(layer, num_experts, self.moe_intermediate_size, routing)
