"""Granite and GraniteMoe: Llama and Mixtral with multipliers on the embeddings, attention, residuals and logits."""

import re
from typing import Final

from headrace.backends.backend import Forward
from headrace.backends.ops import MoeRouting
from headrace.config.field_types import Positive
from headrace.models.architecture import Architecture
from headrace.models.layers.decoder import DecoderOptions, LayerSpec, Sublayer, build_decoder
from headrace.models.layers.moe import SparseMoe, check_top_k
from headrace.models.rope import Factor
from headrace.models.weights.loader import Weights
from headrace.models.weights.mapping import MappedTensor, Shape

# The first three are the names in published checkpoints, and the last two those in transformers' memory.
_MOE_NAMES: Final = {
    "block_sparse_moe.input_linear.weight": "mlp.experts.gate_up_proj",
    "block_sparse_moe.output_linear.weight": "mlp.experts.down_proj",
    "block_sparse_moe.router.layer.": "mlp.gate.",
    "block_sparse_moe.router.": "mlp.gate.",
    "block_sparse_moe.": "mlp.",
}
_FP8_EXPERT: Final = re.compile(r"block_sparse_moe\.(input|output)_linear\.(\d+)\.")  # see `fp8_weights`
_EXPERT_MODULES: Final = {"input": "gate_up_proj", "output": "down_proj"}


class Granite(Architecture, frozen=True, kw_only=True):
    model_type = "granite"

    embedding_multiplier: Factor = 1.0
    attention_multiplier: Factor = 1.0
    residual_multiplier: Factor = 1.0
    logits_scaling: Factor = 1.0
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: None = None

    @property
    def options(self) -> DecoderOptions:
        return DecoderOptions(
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            mlp_bias=self.mlp_bias,
            embedding_scale=self.embedding_multiplier,
            attention_scale=self.attention_multiplier,
            residual_scale=self.residual_multiplier,
            logits_scale=1 / self.logits_scaling,
        )

    def build(self, weights: Weights) -> Forward:
        return build_decoder(self, self.options, weights)


class GraniteMoe(Granite, frozen=True, kw_only=True):
    model_type = "granitemoe"

    num_local_experts: Positive = 8
    num_experts_per_tok: Positive = 2

    def map_weights(self, name: str, shape: Shape) -> list[MappedTensor]:
        return super().map_weights(canonical_moe_name(name), shape)

    def check(self) -> None:
        super().check()
        check_top_k(self.num_experts_per_tok, self.num_local_experts)

    def build(self, weights: Weights) -> Forward:
        return build_decoder(self, self.options, weights, mlp=self._moe)

    def _moe(self, layer: LayerSpec) -> Sublayer:
        return SparseMoe(layer, self.num_local_experts, self.intermediate_size, MoeRouting(self.num_experts_per_tok))


def canonical_moe_name(name: str) -> str:
    """Renames a tensor of Granite's router or stacked experts to what `SparseMoe` loads."""
    name = _FP8_EXPERT.sub(lambda match: f"mlp.experts.{match[2]}.{_EXPERT_MODULES[match[1]]}.", name)
    for published, canonical in _MOE_NAMES.items():
        name = name.replace(published, canonical)
    return name
