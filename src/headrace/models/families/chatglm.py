"""The original GLM-4-9B and ChatGLM3 checkpoints, which hold a `Glm` under other config fields and tensor names."""

from typing import Any, Final, Literal

from msgspec.structs import replace

from headrace.core.errors import LaunchError
from headrace.models.families.glm import Glm
from headrace.models.rope import Factor, Rope
from headrace.models.weights.mapping import FusedModules, MappedTensor, Shape, fused_gate_up, fused_qkv, rename

_FIELDS: Final = {
    "num_layers": "num_hidden_layers", "ffn_hidden_size": "intermediate_size", "kv_channels": "head_dim",
    "multi_query_group_num": "num_key_value_heads", "padded_vocab_size": "vocab_size",
    "seq_length": "max_position_embeddings", "layernorm_epsilon": "rms_norm_eps", "add_qkv_bias": "attention_bias",
}  # fmt: skip
_PREFIXES: Final = {
    "transformer.embedding.word_embeddings.": "model.embed_tokens.",
    "transformer.encoder.layers.": "model.layers.",
    "transformer.encoder.final_layernorm.": "model.norm.",
    "transformer.output_layer.": "lm_head.",
}
_TO_CANONICAL: Final = {"self_attention": "self_attn", "dense": "o_proj", "dense_4h_to_h": "down_proj"}
_TO_PUBLISHED: Final = {canonical: published for published, canonical in _TO_CANONICAL.items()}


class ChatGlm(Glm, frozen=True, kw_only=True):
    model_type = "chatglm"

    attention_bias: bool = False
    rope_ratio: Factor = 1.0  # the factor on RoPE's base
    multi_query_attention: bool = False

    # These options of the checkpoints' own code are not implemented.
    add_bias_linear: Literal[False] = False
    apply_residual_connection_post_layernorm: Literal[False] = False
    original_rope: Literal[True] = True
    post_layer_norm: Literal[True] = True
    rmsnorm: Literal[True] = True
    pre_seq_len: None = None
    quantization_bit: Literal[0] = 0
    vision_config: None = None

    @classmethod
    def normalize_config(cls, fields: dict[str, Any]) -> dict[str, Any]:
        renamed = {new: fields[old] for old, new in _FIELDS.items() if old in fields}
        return {name: value for name, value in fields.items() if name not in _FIELDS} | renamed

    @property
    def rope(self) -> Rope:
        rope = super().rope
        return replace(rope, rope_theta=rope.rope_theta * self.rope_ratio)

    @property
    def fused_modules(self) -> FusedModules:
        (gate_up,) = fused_gate_up(self.intermediate_size).values()
        return {"query_key_value": fused_qkv(self.heads), "dense_h_to_4h": gate_up}

    def map_weights(self, name: str, shape: Shape) -> list[MappedTensor]:
        if name.endswith("rotary_pos_emb.inv_freq"):
            return []
        for published, canonical in _PREFIXES.items():
            name = name.replace(published, canonical)
        return super().map_weights(rename(name, _TO_CANONICAL), shape)

    def published_name(self, module: str) -> str:
        return rename(module, _TO_PUBLISHED)

    def check(self) -> None:
        super().check()
        if not self.multi_query_attention:
            raise LaunchError("multi_query_attention must be true")
