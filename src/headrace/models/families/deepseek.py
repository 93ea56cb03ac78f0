"""DeepSeek-V3, R1 and V3.2, and the models in their layout: latent attention, grouped routing and shared experts."""

import re
from typing import Annotated, Any, Final, Literal

from msgspec import Meta

from headrace.backends.backend import Forward, KvShape
from headrace.backends.ops import Heads, Indexer, MoeRouting
from headrace.config.server_args import Positive
from headrace.core.errors import LaunchError
from headrace.models.architecture import Architecture, Positions
from headrace.models.layers.decoder import Block, Layer, Mlp, Variant, build_decoder
from headrace.models.layers.latent_attention import Latent, LatentAttention
from headrace.models.layers.moe import Experts, check_groups
from headrace.models.layers.rope import Factor
from headrace.models.layers.sparse_attention import IndexedAttention
from headrace.models.loading.weight_mapping import Piece, Shape
from headrace.models.loading.weights import Weights

Count = Annotated[int, Meta(ge=0)]

_LAYER: Final = re.compile(r"model\.layers\.([0-9]{1,9})\.")
_INDEXED: Final = ("indexed_attention", "deepseek_sparse_attention")  # the second in earlier releases of transformers


class DeepseekV3(Architecture, frozen=True, kw_only=True):
    model_type = "deepseek_v3"
    overflows_float16 = True

    max_position_embeddings: Positions = 4096
    q_lora_rank: Positive | None = 1536
    kv_lora_rank: Positive = 512
    qk_nope_head_dim: Positive = 128
    qk_rope_head_dim: Annotated[int, Meta(ge=2, multiple_of=2)] = 64
    v_head_dim: Positive = 128
    rope_interleave: bool | None = True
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

    attention_bias: Literal[False] = False
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1
    sliding_window: None = None

    @property
    def heads(self) -> Heads:
        return Heads(self.num_attention_heads, 1, self.kv_lora_rank + self.qk_rope_head_dim, self.kv_lora_rank)

    @property
    def latent(self) -> Latent:
        return Latent(self.heads, self.q_lora_rank, self.qk_nope_head_dim, self.v_head_dim, bool(self.rope_interleave))

    def pieces(self, name: str, shape: Shape) -> list[Piece]:
        """The layers that follow the last one only predict further tokens."""
        layer = _LAYER.match(name)
        if layer and 0 <= int(layer[1]) - self.num_hidden_layers < self.num_nextn_predict_layers:
            return []
        return self.latent.absorbed(name, shape) if name.endswith(".kv_b_proj.weight") else super().pieces(name, shape)

    def check(self) -> None:
        super().check()
        check_groups(self.num_experts_per_tok, self.n_routed_experts, self.n_group, self.topk_group, "n_routed_experts")

    def build(self, weights: Weights) -> Forward:
        scale = (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5 * self.rope.sharpening
        return build_decoder(self, Variant(score_scale=scale), weights, self._attention, self._mlp)

    def _attention(self, layer: Layer) -> Block:
        return LatentAttention(self.latent, layer)

    def _mlp(self, layer: Layer) -> Block:
        if layer.index < self.first_k_dense_replace:
            return Mlp(layer)
        count, inner, chosen = self.n_routed_experts, self.moe_intermediate_size, self.num_experts_per_tok
        bias = layer.weights.vector({f"{layer.at}.mlp.gate.e_score_correction_bias": count})
        renormalize, scale = bool(self.norm_topk_prob), self.routed_scaling_factor
        routing = MoeRouting(chosen, "sigmoid", renormalize, scale, bias, self.n_group, self.topk_group)
        return Experts(layer, count, inner, routing, shared=inner * self.n_shared_experts)


class DeepseekV32(DeepseekV3, frozen=True, kw_only=True):
    model_type = "deepseek_v32"

    max_position_embeddings: Positions = 163840
    index_n_heads: Annotated[int, Meta(ge=1, le=1024)] = 64
    index_head_dim: Annotated[int, Meta(ge=2, le=1024, multiple_of=2)] = 128
    index_topk: Positions = 2048
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] = ()

    mlp_bias: Literal[False] = False
    # GLM-5's, which is sometimes saved under this architecture's name.
    indexer_rope_interleave: Literal[False] = False
    index_topk_freq: Literal[1] = 1
    index_topk_pattern: None = None

    @classmethod
    def respelled(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Transformers saves two lists that the published config leaves out. `check` refuses any that remains."""
        fields, attention, mlps = dict(fields), fields.get("layer_types"), fields.get("mlp_layer_types")
        if isinstance(attention, list) and all(each in _INDEXED for each in attention):
            fields["layer_types"] = []
        if isinstance(mlps, list) and mlps:
            dense = mlps.count("dense")
            if mlps[dense:] == ["sparse"] * (len(mlps) - dense):
                fields |= {"mlp_layer_types": [], "first_k_dense_replace": dense}
        return fields

    @property
    def kv(self) -> KvShape:
        indexer = Indexer(self.index_n_heads, self.index_head_dim, self.index_topk)
        return KvShape(self.num_hidden_layers, self.heads, indexer=indexer)

    def check(self) -> None:
        if self.layer_types:
            raise LaunchError(f"layer_types must be {_INDEXED[0]} for every layer of {self.model_type}")
        super().check()
        if self.q_lora_rank is None or not self.rope_interleave:
            raise LaunchError(f"{self.model_type} needs a q_lora_rank, and rope_interleave")
        if self.index_head_dim < self.qk_rope_head_dim:
            raise LaunchError(f"index_head_dim must be at least qk_rope_head_dim, which is {self.qk_rope_head_dim}")
        if self.mlp_layer_types:
            raise LaunchError("mlp_layer_types must have all its dense layers first")

    def _attention(self, layer: Layer) -> Block:
        return IndexedAttention(self.latent, layer)
