"""Qwen2, Qwen2.5 and Qwen3, dense or MoE."""

from typing import Annotated, Any

from msgspec import Meta, Struct, field

from headrace.backends.backend import Forward
from headrace.backends.ops import MoeRouting
from headrace.config.field_types import Positive
from headrace.core.errors import LaunchError
from headrace.models.architecture import Architecture, NumLabels, NumPositions, label_names
from headrace.models.layers.decoder import DecoderOptions, DenseMlp, LayerSpec, Sublayer, build_decoder
from headrace.models.layers.moe import SparseMoe, check_top_k
from headrace.models.weights.loader import Weights


class _DualChunkConfig(Struct, frozen=True):
    chunk_size: Positive  # the longest sequence for which dual chunk attention equals ordinary attention


class Qwen2(Architecture, frozen=True, kw_only=True):
    model_type = "qwen2"

    max_position_embeddings: NumPositions = 32768
    use_sliding_window: bool = False
    sliding_window: Annotated[int, Meta(ge=0)] | None = 4096
    max_window_layers: int = 28  # despite its name, the number of leading layers with full attention
    dual_chunk_attention_config: _DualChunkConfig | None = None

    @property
    def active_sliding_window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window and self.sliding_window else None

    def is_sliding_by_default(self, layer: int) -> bool:
        return layer >= self.max_window_layers

    def check(self) -> None:
        super().check()
        dual_chunk = self.dual_chunk_attention_config
        if dual_chunk and (self.served_context or self.rope.context_length) > dual_chunk.chunk_size:
            raise LaunchError(
                f"dual_chunk_attention_config is not supported; give --context-length {dual_chunk.chunk_size} or less"
            )

    def build(self, weights: Weights) -> Forward:
        return build_decoder(self, DecoderOptions(qkv_bias=True), weights)


class Qwen3(Qwen2, frozen=True, kw_only=True):
    model_type = "qwen3"

    head_dim: Positive | None = 128
    attention_bias: bool = False

    def build(self, weights: Weights) -> Forward:
        options = DecoderOptions(qkv_bias=self.attention_bias, output_bias=self.attention_bias, qk_norm=True)
        return build_decoder(self, options, weights, mlp=self._mlp)

    def _mlp(self, layer: LayerSpec) -> Sublayer:
        return DenseMlp(layer)


class Qwen3Classifier(Qwen3, frozen=True, kw_only=True):
    """Qwen3 with a head that turns the last token's hidden state into label logits, in place of the LM head."""

    id2label: dict[int, str] = field(default_factory=dict)
    num_labels: NumLabels = 2

    @property
    def labels(self) -> tuple[str, ...]:
        return label_names(self.id2label, self.num_labels)

    def build(self, weights: Weights) -> Forward:
        pooled, head = super().build(weights), weights.linear({"score": len(self.labels)}, self.hidden_size)
        return lambda context: head(pooled(context))


class Qwen3Moe(Qwen3, frozen=True, kw_only=True):
    model_type = "qwen3_moe"

    num_key_value_heads: Positive | None = 4
    head_dim: Positive | None = None
    num_experts: Positive = 128
    num_experts_per_tok: Positive = 8
    moe_intermediate_size: Positive = 768
    norm_topk_prob: bool | None = False
    decoder_sparse_step: Positive = 1
    mlp_only_layers: tuple[int, ...] = ()

    @classmethod
    def normalize_config(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return {"num_experts" if name == "num_local_experts" else name: value for name, value in fields.items()}

    def is_sliding_by_default(self, layer: int) -> bool:
        return True

    def check(self) -> None:
        super().check()
        check_top_k(self.num_experts_per_tok, self.num_experts)

    def _mlp(self, layer: LayerSpec) -> Sublayer:
        if layer.index in self.mlp_only_layers or (layer.index + 1) % self.decoder_sparse_step:
            return DenseMlp(layer)
        routing = MoeRouting(self.num_experts_per_tok, renormalize=bool(self.norm_topk_prob))
        return SparseMoe(layer, self.num_experts, self.moe_intermediate_size, routing)
