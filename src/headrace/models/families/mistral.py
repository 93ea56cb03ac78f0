"""Mistral, Ministral and Mixtral."""

from typing import Final

from headrace.backends.backend import Forward
from headrace.backends.ops import MoeRouting
from headrace.config.field_types import Positive
from headrace.models.architecture import Architecture, Epsilon, NumPositions
from headrace.models.layers.decoder import DecoderOptions, LayerSpec, Sublayer, build_decoder
from headrace.models.layers.moe import SparseMoe, check_top_k
from headrace.models.weights.loader import Weights
from headrace.models.weights.mapping import MappedTensor, Shape, rename

_TO_CANONICAL: Final = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


class Mistral(Architecture, frozen=True, kw_only=True):
    model_type = "mistral"

    num_key_value_heads: Positive | None = 8
    max_position_embeddings: NumPositions = 131072
    sliding_window: Positive | None = 4096

    def build(self, weights: Weights) -> Forward:
        return build_decoder(self, DecoderOptions(), weights)


class Mixtral(Mistral, frozen=True, kw_only=True):
    model_type = "mixtral"

    rms_norm_eps: Epsilon = 1e-5
    rope_theta: float | None = 1e6
    sliding_window: Positive | None = None
    num_local_experts: Positive = 8
    num_experts_per_tok: Positive = 2

    def map_weights(self, name: str, shape: Shape) -> list[MappedTensor]:
        return super().map_weights(rename(name, _TO_CANONICAL), shape)

    def check(self) -> None:
        super().check()
        check_top_k(self.num_experts_per_tok, self.num_local_experts)

    def build(self, weights: Weights) -> Forward:
        return build_decoder(self, DecoderOptions(), weights, mlp=self._moe)

    def _moe(self, layer: LayerSpec) -> Sublayer:
        return SparseMoe(layer, self.num_local_experts, self.intermediate_size, MoeRouting(self.num_experts_per_tok))
