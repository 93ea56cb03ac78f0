"""NomicBERT, as in nomic-embed-text v1 and v1.5: BERT with RoPE, SwiGLU and no biases in its projections.

The published checkpoints have GPT-2's config fields and their own tensor names. Both are mapped to transformers'.
"""

from typing import Any, Final, Literal

from msgspec import field

from headrace.backends.backend import Forward
from headrace.backends.ops import Context, Tensor
from headrace.config.field_types import Positive
from headrace.core.errors import LaunchError
from headrace.formats.checkpoint_json import without_nulls
from headrace.models.architecture import Epsilon, NumPositions
from headrace.models.families.text_encoder import EncoderAttention, TextEncoder
from headrace.models.rope import Rope, read_rope
from headrace.models.weights.loader import Weights
from headrace.models.weights.mapping import MappedTensor, Shape, fused_qkv, map_tensor, rename

_FIELDS: Final = {
    "n_embd": "hidden_size", "n_inner": "intermediate_size", "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads", "n_positions": "max_position_embeddings", "layer_norm_epsilon": "layer_norm_eps",
    "rotary_emb_base": "rope_theta",
}  # fmt: skip
_MODULES: Final = {
    "emb_ln": "embeddings.LayerNorm", "attn": "self_attn", "out_proj": "o_proj", "fc11": "up_proj", "fc12": "gate_proj",
    "fc2": "down_proj", "norm1": "post_attention_layernorm", "norm2": "post_mlp_layernorm",
}  # fmt: skip


class NomicBert(TextEncoder, frozen=True, kw_only=True):
    model_type = "nomic_bert"

    type_vocab_size: Positive = 2
    layer_norm_eps: Epsilon = 1e-12
    rope_theta: float | None = 1000.0
    max_trained_positions: NumPositions = 2048

    # These options of Nomic's own code are not implemented.
    activation_function: Literal["swiglu"] = "swiglu"
    moe_every_n_layers: Literal[0] = 0
    qkv_proj_bias: Literal[False] = False
    mlp_fc1_bias: Literal[False] = False
    mlp_fc2_bias: Literal[False] = False
    is_causal_model: Literal[False] = field(default=False, name="causal")
    prenorm: Literal[False] = False
    parallel_block: Literal[False] = False
    use_rms_norm: Literal[False] = False
    rotary_emb_fraction: float = 1.0
    rotary_emb_interleaved: Literal[False] = False
    rotary_emb_scale_base: None = None

    @classmethod
    def normalize_config(cls, fields: dict[str, Any]) -> dict[str, Any]:
        renamed = {new: fields[old] for old, new in _FIELDS.items() if old in fields}
        return renamed | {name: value for name, value in without_nulls(fields).items() if name not in _FIELDS}

    @property
    def rope(self) -> Rope:
        """Inputs are limited to the trained length, up to which dynamic NTK scaling is the same as plain RoPE."""
        parameters = self.rope_scaling | {"rope_theta": self.rope_theta}
        if parameters.get("rope_type", parameters.get("type")) == "dynamic":
            parameters["rope_type"] = "default"
        return read_rope(parameters, min(self.max_position_embeddings, self.max_trained_positions))

    @property
    def token_types(self) -> int:
        return self.type_vocab_size

    def map_weights(self, name: str, shape: Shape) -> list[MappedTensor]:
        name = rename(name.removeprefix("encoder."), _MODULES)
        return map_tensor(name, shape, {"Wqkv": fused_qkv(self.heads)}, interleaved=False)

    def check(self) -> None:
        super().check()
        if self.rotary_emb_fraction != 1:
            raise LaunchError(f"rotary_emb_fraction {self.rotary_emb_fraction} is not supported")

    def build(self, weights: Weights) -> Forward:
        assert self.pooling is not None
        ops, hidden, pooling = weights.embedding_ops, self.hidden_size, self.pooling
        words = weights.linear({"embeddings.word_embeddings": self.vocab_size}, hidden).weight
        types = weights.linear({"embeddings.token_type_embeddings": self.type_vocab_size}, hidden).weight
        norm = weights.layer_norm("embeddings.LayerNorm", hidden, self.layer_norm_eps)
        attention = EncoderAttention(ops, self.heads, weights.rotary(*self.rotary_args(0), None))
        layers = [_Layer(self, weights, f"layers.{index}", attention) for index in range(self.num_hidden_layers)]

        def forward(context: Context) -> Tensor:
            x = ops.layer_norm(ops.add_embedding(context, ops.embed(context, words), types, "type"), norm)
            for layer in layers:
                x = layer(context, x)
            return ops.pool(context, x, pooling)

        return forward


class _Layer:
    def __init__(self, config: NomicBert, weights: Weights, prefix: str, attention: EncoderAttention) -> None:
        hidden, intermediate, eps = config.hidden_size, config.intermediate_size, config.layer_norm_eps
        self._ops, self._attention = weights.embedding_ops, attention
        self._qkv = weights.linear({f"{prefix}.self_attn.{part}_proj": hidden for part in "qkv"}, hidden)
        self._attention_output = weights.linear({f"{prefix}.self_attn.o_proj": hidden}, hidden)
        self._attention_norm = weights.layer_norm(f"{prefix}.post_attention_layernorm", hidden, eps)
        self._gate_up = weights.gated_linear(f"{prefix}.mlp.gate_proj", f"{prefix}.mlp.up_proj", intermediate, hidden)
        self._down = weights.linear({f"{prefix}.mlp.down_proj": hidden}, intermediate)
        self._mlp_norm = weights.layer_norm(f"{prefix}.post_mlp_layernorm", hidden, eps)

    def __call__(self, context: Context, x: Tensor) -> Tensor:
        ops = self._ops
        x = ops.layer_norm(self._attention_output(self._attention(context, self._qkv(x)), x), self._attention_norm)
        return ops.layer_norm(self._down(self._gate_up.gated(x, "silu"), x), self._mlp_norm)
