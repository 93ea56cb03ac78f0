"""DeepSeek-V3, R1, V3.2 and models in their layout: MLA, group-limited routing and shared experts."""

import re
from typing import Annotated, Any, Final, Literal

from msgspec import Meta

from headrace.backends.backend import CacheGroup, Forward
from headrace.backends.ops import HeadShape, Indexer, MoeRouting
from headrace.config.field_types import Positive
from headrace.core.cache_group import CacheKind
from headrace.core.errors import LaunchError
from headrace.models.architecture import Architecture, NumPositions
from headrace.models.layers.decoder import DecoderOptions, DenseMlp, LayerSpec, Sublayer, build_decoder
from headrace.models.layers.latent_attention import LatentAttention, MlaConfig
from headrace.models.layers.moe import SparseMoe, check_groups
from headrace.models.layers.sparse_attention import DeepseekSparseAttention
from headrace.models.rope import Factor
from headrace.models.weights.loader import Weights
from headrace.models.weights.mapping import MappedTensor, Shape

Count = Annotated[int, Meta(ge=0)]

_LAYER_PREFIX: Final = re.compile(r"model\.layers\.([0-9]{1,9})\.")
_SPARSE_LAYER_TYPES: Final = ("indexed_attention", "deepseek_sparse_attention")  # older transformers use the second


class DeepseekMoe(Architecture, frozen=True, kw_only=True):
    """The base class of families with DeepSeek-V3's MoE in all but the first `first_k_dense_replace` layers."""

    first_k_dense_replace: Count = 3
    moe_intermediate_size: Positive = 2048
    n_routed_experts: Positive = 256
    n_shared_experts: Count = 1
    num_experts_per_tok: Positive = 8
    n_group: Positive = 8
    topk_group: Positive = 4
    norm_topk_prob: bool | None = True
    routed_scaling_factor: Factor = 2.5
    num_nextn_predict_layers: Count = 1

    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1
    sliding_window: None = None

    def map_weights(self, name: str, shape: Shape) -> list[MappedTensor]:
        """Skips the multi-token prediction (MTP) layers after the last decoder layer."""
        layer = _LAYER_PREFIX.match(name)
        if layer and 0 <= int(layer[1]) - self.num_hidden_layers < self.num_nextn_predict_layers:
            return []
        return super().map_weights(name, shape)

    def check(self) -> None:
        super().check()
        check_groups(self.num_experts_per_tok, self.n_routed_experts, self.n_group, self.topk_group, "n_routed_experts")

    def _mlp(self, layer: LayerSpec) -> Sublayer:
        if layer.index < self.first_k_dense_replace:
            return DenseMlp(layer)
        num_experts, intermediate, top_k = self.n_routed_experts, self.moe_intermediate_size, self.num_experts_per_tok
        bias = layer.weights.vector({f"{layer.prefix}.mlp.gate.e_score_correction_bias": num_experts})
        renormalize, scale = bool(self.norm_topk_prob), self.routed_scaling_factor
        routing = MoeRouting(top_k, "sigmoid", renormalize, scale, bias, self.n_group, self.topk_group)
        return SparseMoe(layer, num_experts, intermediate, routing, shared_size=intermediate * self.n_shared_experts)


class DeepseekV3(DeepseekMoe, frozen=True, kw_only=True):
    """DeepSeek-V3 and R1, whose layers all have MLA."""

    model_type = "deepseek_v3"
    overflows_float16 = True

    max_position_embeddings: NumPositions = 4096
    q_lora_rank: Positive | None = 1536
    kv_lora_rank: Positive = 512
    qk_nope_head_dim: Positive = 128
    qk_rope_head_dim: Annotated[int, Meta(ge=2, multiple_of=2)] = 64
    v_head_dim: Positive = 128
    rope_interleave: bool | None = True

    attention_bias: Literal[False] = False

    @property
    def heads(self) -> HeadShape:
        return HeadShape(self.num_attention_heads, 1, self.kv_lora_rank + self.qk_rope_head_dim, self.kv_lora_rank)

    @property
    def mla(self) -> MlaConfig:
        return MlaConfig(
            self.heads, self.q_lora_rank, self.qk_nope_head_dim, self.v_head_dim, bool(self.rope_interleave)
        )

    def map_weights(self, name: str, shape: Shape) -> list[MappedTensor]:
        """Absorbs `kv_b_proj`, unless it belongs to a layer that is skipped."""
        mapped = super().map_weights(name, shape)
        return self.mla.absorb_kv_b_proj(name, shape) if mapped and name.endswith(".kv_b_proj.weight") else mapped

    def build(self, weights: Weights) -> Forward:
        scale = (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5 * self.rope.softmax_scale_factor
        return build_decoder(self, DecoderOptions(attention_scale=scale), weights, self._attention, self._mlp)

    def _attention(self, layer: LayerSpec) -> Sublayer:
        return LatentAttention(self.mla, layer)


class DeepseekV32(DeepseekV3, frozen=True, kw_only=True):
    """DeepSeek-V3.2, which adds an indexer so that each query attends to only `index_topk` tokens."""

    model_type = "deepseek_v32"

    max_position_embeddings: NumPositions = 163840
    index_n_heads: Annotated[int, Meta(ge=1, le=1024)] = 64
    index_head_dim: Annotated[int, Meta(ge=2, le=1024, multiple_of=2)] = 128
    index_topk: NumPositions = 2048
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] = ()

    mlp_bias: Literal[False] = False
    # GLM-5 is sometimes saved under this architecture's name. Its extra options are not implemented.
    indexer_rope_interleave: Literal[False] = False
    index_topk_freq: Literal[1] = 1
    index_topk_pattern: None = None

    @classmethod
    def normalize_config(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Replaces the two per-layer lists that transformers saves with the simpler fields that they imply.

        A list that has no such equivalent is kept, and `check` then rejects it.
        """
        fields, layer_types, mlp_types = dict(fields), fields.get("layer_types"), fields.get("mlp_layer_types")
        if isinstance(layer_types, list) and all(each in _SPARSE_LAYER_TYPES for each in layer_types):
            fields["layer_types"] = []
        if isinstance(mlp_types, list) and mlp_types:
            num_dense = mlp_types.count("dense")
            if mlp_types[num_dense:] == ["sparse"] * (len(mlp_types) - num_dense):
                fields |= {"mlp_layer_types": [], "first_k_dense_replace": num_dense}
        return fields

    def cache_groups(self) -> tuple[CacheGroup, ...]:
        indexer = Indexer(self.index_n_heads, self.index_head_dim, self.index_topk)
        return (CacheGroup(CacheKind.LATENT, tuple(range(self.num_hidden_layers)), self.heads, indexer=indexer),)

    def check(self) -> None:
        if self.layer_types:
            raise LaunchError(f"layer_types must be {_SPARSE_LAYER_TYPES[0]} for every layer of {self.model_type}")
        super().check()
        if self.q_lora_rank is None or not self.rope_interleave:
            raise LaunchError(f"{self.model_type} needs a q_lora_rank, and rope_interleave")
        if self.index_head_dim < self.qk_rope_head_dim:
            raise LaunchError(f"index_head_dim must be at least qk_rope_head_dim, which is {self.qk_rope_head_dim}")
        if self.mlp_layer_types:
            raise LaunchError("mlp_layer_types must have all its dense layers first")

    def _attention(self, layer: LayerSpec) -> Sublayer:
        return DeepseekSparseAttention(self.mla, layer)
