"""LLaDA2: a diffusion model with group-limited routing, shared experts, a fused QKV projection and partial RoPE."""

from typing import Final, Literal

from headrace.backends.backend import Forward
from headrace.backends.ops import MoeRouting
from headrace.config.field_types import Positive
from headrace.core.info import BlockSize, DiffusionInfo, Token
from headrace.models.architecture import Architecture, NumPositions
from headrace.models.families.deepseek import Count
from headrace.models.layers.decoder import DecoderOptions, DenseMlp, LayerSpec, Sublayer, build_decoder
from headrace.models.layers.moe import SparseMoe, check_groups
from headrace.models.rope import Factor
from headrace.models.weights.loader import Weights
from headrace.models.weights.mapping import FusedModules, MappedTensor, Shape, fused_qkv, rename

_TO_CANONICAL: Final = {
    "word_embeddings": "embed_tokens", "attention": "self_attn", "dense": "o_proj", "query_layernorm": "q_norm",
    "key_layernorm": "k_norm",
}  # fmt: skip
_TO_PUBLISHED: Final = {canonical: published for published, canonical in _TO_CANONICAL.items()}


class Llada2(Architecture, frozen=True, kw_only=True):
    """LLaDA2. Its checkpoints name several modules differently from Llama, so `map_weights` renames them."""

    model_type = "llada2_moe"
    partial_rotary = True

    block_size: BlockSize = 32
    mask_token_id: Token = 156895

    max_position_embeddings: NumPositions = 16384
    rope_theta: float | None = 600_000.0
    partial_rotary_factor: float | None = 0.5
    use_qkv_bias: bool = False
    use_qk_norm: bool = True
    first_k_dense_replace: Count = 0
    moe_intermediate_size: Positive
    num_experts: Positive
    num_shared_experts: Count = 0
    num_experts_per_tok: Positive
    n_group: Positive = 8
    topk_group: Positive = 4
    routed_scaling_factor: Factor = 2.5

    use_bias: Literal[False] = False
    norm_head: Literal[False] = False
    norm_topk_prob: Literal[True] = True
    score_function: Literal["sigmoid"] = "sigmoid"
    moe_router_enable_expert_bias: Literal[True] = True
    use_sliding_window: Literal[False] = False

    @property
    def diffusion(self) -> DiffusionInfo:
        return DiffusionInfo(self.block_size, self.mask_token_id)

    @property
    def active_sliding_window(self) -> None:
        """Published configs set a `sliding_window` that the model does not use."""

    @property
    def n_shared_experts(self) -> int:
        return self.num_shared_experts

    @property
    def fused_modules(self) -> FusedModules:
        return {"query_key_value": fused_qkv(self.heads)}

    def map_weights(self, name: str, shape: Shape) -> list[MappedTensor]:
        return super().map_weights(rename(name, _TO_CANONICAL), shape)

    def published_name(self, module: str) -> str:
        return rename(module, _TO_PUBLISHED)

    def check(self) -> None:
        super().check()
        check_groups(self.num_experts_per_tok, self.num_experts, self.n_group, self.topk_group, "num_experts")

    def build(self, weights: Weights) -> Forward:
        options = DecoderOptions(qkv_bias=self.use_qkv_bias, qk_norm=self.use_qk_norm)
        return build_decoder(self, options, weights, mlp=self._mlp)

    def _mlp(self, layer: LayerSpec) -> Sublayer:
        if layer.index < self.first_k_dense_replace:
            return DenseMlp(layer)
        num_experts, intermediate, top_k = self.num_experts, self.moe_intermediate_size, self.num_experts_per_tok
        bias = layer.weights.vector({f"{layer.prefix}.mlp.gate.expert_bias": num_experts})
        routing = MoeRouting(
            top_k, "sigmoid", top_k > 1, self.routed_scaling_factor, bias, self.n_group, self.topk_group
        )
        return SparseMoe(layer, num_experts, intermediate, routing, shared_size=intermediate * self.num_shared_experts)
