"""Qwen3.5, its successors and Qwen3-Next: gated delta nets, with gated attention in every fourth layer."""

from typing import Literal

import numpy as np
from msgspec.structs import force_setattr
from numpy.typing import NDArray

from headrace.backends.backend import Forward
from headrace.backends.ops import MoeRouting, StateShape
from headrace.config.field_types import Positive
from headrace.core.errors import LaunchError
from headrace.models.architecture import NumPositions
from headrace.models.hybrid import ConvKernel, Hybrid, StateSize
from headrace.models.layers.decoder import DecoderOptions, DenseMlp, LayerSpec, Sublayer, build_decoder
from headrace.models.layers.moe import GatedSharedMoe, check_top_k
from headrace.models.layers.recurrent import GatedDeltaNet, conv_widths
from headrace.models.rope import interleaved_mrope_axes
from headrace.models.weights.loader import Weights
from headrace.models.weights.mapping import FusedModules, MappedTensor, Shape, concatenated, interleaved_by_head


class Qwen35(Hybrid, frozen=True, kw_only=True):
    """The text model of a dense Qwen3.5."""

    model_type = "qwen3_5"
    partial_rotary = True
    overflows_float16 = True

    num_key_value_heads: Positive | None = 4
    head_dim: Positive | None = 256
    max_position_embeddings: NumPositions = 32768
    partial_rotary_factor: float | None = 0.25
    attention_bias: bool = False
    full_attention_interval: Positive = 4
    linear_conv_kernel_dim: ConvKernel = 4
    linear_key_head_dim: StateSize = 128
    linear_value_head_dim: StateSize = 128
    linear_num_key_heads: Positive = 16
    linear_num_value_heads: Positive = 32

    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["silu", "swish"] = "swish"

    def __post_init__(self) -> None:
        if not self.layer_types:
            recurrent = ((layer + 1) % self.full_attention_interval for layer in range(self.num_hidden_layers))
            force_setattr(self, "layer_types", tuple("linear_attention" if r else "full_attention" for r in recurrent))

    @property
    def state_shape(self) -> StateShape:
        heads = self.linear_num_key_heads, self.linear_num_value_heads
        sizes = self.linear_key_head_dim, self.linear_value_head_dim
        return StateShape("gated_delta_net", *heads, *sizes, self.linear_conv_kernel_dim)

    @property
    def mrope_axes(self) -> NDArray[np.int32] | None:
        return interleaved_mrope_axes(self.rope_scaling, self.rotary_args(0)[0].shape[-1], (11, 11, 10))

    @property
    def fused_modules(self) -> FusedModules:
        shape, head_size = self.state_shape, self.heads.size
        qkv = {"in_proj_q": shape.key_width, "in_proj_k": shape.key_width, "in_proj_v": shape.value_width}
        return {
            "q_proj": interleaved_by_head({"q_proj": head_size, "output_gate": head_size}),
            "in_proj_qkv": concatenated(qkv),
            "conv1d": concatenated(conv_widths(shape)),
        }

    def map_weights(self, name: str, shape: Shape) -> list[MappedTensor]:
        return [] if name.startswith(("visual.", "model.visual.")) else super().map_weights(name, shape)

    def check(self) -> None:
        super().check()
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise LaunchError("linear_num_key_heads must divide linear_num_value_heads")

    def build(self, weights: Weights) -> Forward:
        biased = self.attention_bias
        options = DecoderOptions(qkv_bias=biased, output_bias=biased, qk_norm=True, output_gate=True, norm_offset=1.0)
        return build_decoder(self, options, weights, self.mixer, self._mlp)

    def recurrent_sublayer(self, layer: LayerSpec) -> Sublayer:
        return GatedDeltaNet(layer)

    def _mlp(self, layer: LayerSpec) -> Sublayer:
        return DenseMlp(layer)


class Qwen35Moe(Qwen35, frozen=True, kw_only=True):
    """The text model of a Qwen3.5 with experts."""

    model_type = "qwen3_5_moe"

    intermediate_size: Positive = 5632  # only the `mlp_only_layers` of Qwen3-Next use this field
    num_key_value_heads: Positive | None = 2
    num_experts: Positive = 256
    num_experts_per_tok: Positive = 8
    moe_intermediate_size: Positive = 512
    shared_expert_intermediate_size: Positive = 512
    norm_topk_prob: bool | None = True

    def check(self) -> None:
        super().check()
        check_top_k(self.num_experts_per_tok, self.num_experts)

    def _mlp(self, layer: LayerSpec) -> Sublayer:
        routing = MoeRouting(self.num_experts_per_tok, renormalize=bool(self.norm_topk_prob))
        shared_size = self.shared_expert_intermediate_size
        return GatedSharedMoe(layer, self.num_experts, self.moe_intermediate_size, routing, shared_size)


class Qwen3Next(Qwen35Moe, frozen=True, kw_only=True):
    """Qwen3-Next, which has no M-RoPE, and fuses a gated delta net's projections one key head at a time."""

    model_type = "qwen3_next"

    num_experts: Positive = 512
    num_experts_per_tok: Positive = 10
    decoder_sparse_step: Positive = 1
    mlp_only_layers: tuple[int, ...] = ()

    @property
    def mrope_axes(self) -> None:
        return None

    @property
    def fused_modules(self) -> FusedModules:
        shape, inherited = self.state_shape, super().fused_modules
        keys, values, heads = shape.key_size, shape.value_width // shape.groups, shape.heads // shape.groups
        qkvz = {"in_proj_q": keys, "in_proj_k": keys, "in_proj_v": values, "in_proj_z": values}
        return {
            "q_proj": inherited["q_proj"],
            "in_proj_qkvz": interleaved_by_head(qkvz),
            "in_proj_ba": interleaved_by_head({"in_proj_b": heads, "in_proj_a": heads}),
            "conv1d": inherited["conv1d"],
        }

    def _mlp(self, layer: LayerSpec) -> Sublayer:
        is_dense = layer.index in self.mlp_only_layers or (layer.index + 1) % self.decoder_sparse_step
        return DenseMlp(layer) if is_dense else super()._mlp(layer)
