"""ModernBERT: a pre-norm encoder with RoPE and a gated MLP, most of whose layers attend only to nearby tokens."""

from typing import Annotated, Any, Final, Literal

import numpy as np
from msgspec import Meta, Struct

from headrace.backends.backend import Forward
from headrace.backends.ops import Context, LayerNorm, Rotary, Tensor
from headrace.config.field_types import Positive
from headrace.core.info import Pooling
from headrace.formats.checkpoint_json import convert
from headrace.models.architecture import Epsilon, NumPositions
from headrace.models.families.text_encoder import EncoderAttention, TextEncoder
from headrace.models.rope import Rope
from headrace.models.weights.loader import Weights
from headrace.models.weights.mapping import MappedTensor, Shape

Theta = Annotated[float, Meta(gt=1, le=1e30)]

_MASKED_LM_HEAD: Final = ("head.", "decoder.")


class _PlainRope(Struct, frozen=True, forbid_unknown_fields=True):
    rope_type: Literal["default"] = "default"
    rope_theta: Theta | None = None


class _RopeByLayerType(Struct, frozen=True, forbid_unknown_fields=True):
    full_attention: _PlainRope = _PlainRope()
    sliding_attention: _PlainRope = _PlainRope()


class ModernBert(TextEncoder, frozen=True, kw_only=True):
    model_type = "modernbert"

    max_position_embeddings: NumPositions = 8192
    hidden_activation: Literal["gelu", "silu"] = "gelu"
    norm_eps: Epsilon = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    local_attention: Annotated[int, Meta(ge=2, lt=2**31)] = 128  # a token sees half this many tokens on each side
    global_attn_every_n_layers: Positive = 3
    global_rope_theta: Theta = 160_000.0
    local_rope_theta: Theta = 10_000.0

    @classmethod
    def normalize_config(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Drops `hidden_act`, which transformers never reads. A null `local_rope_theta` stands for the global one."""
        fields = fields | {"hidden_act": None}
        if "local_rope_theta" in fields and fields["local_rope_theta"] is None:
            fields["local_rope_theta"] = fields.get("global_rope_theta", 160_000.0)
        return fields

    @property
    def rope(self) -> Rope:
        return self._rope(self._by_layer_type.full_attention.rope_theta or self.global_rope_theta)

    def layer_rope(self, layer: int) -> Rope:
        if not self.is_sliding_layer(layer):
            return self.rope
        return self._rope(self._by_layer_type.sliding_attention.rope_theta or self.local_rope_theta)

    @property
    def active_sliding_window(self) -> int | None:
        """The greatest distance, in either direction, between a token and one that it attends to."""
        return self.sliding_window or self.local_attention // 2

    def is_sliding_by_default(self, layer: int) -> bool:
        return layer % self.global_attn_every_n_layers > 0

    def map_weights(self, name: str, shape: Shape) -> list[MappedTensor]:
        return [] if name.startswith(_MASKED_LM_HEAD) and not self.is_classifier else super().map_weights(name, shape)

    def build(self, weights: Weights) -> Forward:
        assert self.pooling is not None
        ops, pooling = weights.embedding_ops, self.pooling
        root = "model." if weights.has("model.embeddings.tok_embeddings") else ""
        table = weights.linear({f"{root}embeddings.tok_embeddings": self.vocab_size}, self.hidden_size).weight
        first_norm, last_norm = (_norm(self, weights, root + name) for name in ("embeddings.norm", "final_norm"))
        rotaries = {key: weights.rotary(*self.rotary_args(index), None) for key, index in self.rotary_layers().items()}
        layers = [
            _Layer(self, weights, index, f"{root}layers.{index}", rotaries[self.rotary_key(index)])
            for index in range(self.num_hidden_layers)
        ]

        def forward(context: Context) -> Tensor:
            x = ops.layer_norm(ops.embed(context, table), first_norm)
            for layer in layers:
                x = layer(context, x)
            return ops.pool(context, ops.layer_norm(x, last_norm), pooling)

        return forward

    @property
    def _by_layer_type(self) -> _RopeByLayerType:
        """The RoPE parameters that current transformers releases save in place of the two `*_rope_theta` fields."""
        return convert(self.rope_scaling, _RopeByLayerType, "rope_parameters")

    def _rope(self, theta: float) -> Rope:
        return Rope(rope_theta=theta, max_position_embeddings=self.max_position_embeddings)


class ModernBertClassifier(ModernBert, frozen=True, kw_only=True):
    is_classifier = True

    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_activation: Literal["gelu", "silu"] = "gelu"
    classifier_bias: bool = False

    @property
    def label_pooling(self) -> Pooling:
        return "mean" if self.classifier_pooling == "mean" else "first"

    def build(self, weights: Weights) -> Forward:
        ops, hidden, encoder = weights.embedding_ops, self.hidden_size, super().build(weights)
        dense = weights.linear({"head.dense": hidden}, hidden, self.classifier_bias)
        norm = _norm(self, weights, "head.norm")
        head = weights.linear({"classifier": len(self.labels)}, hidden, bias=True)

        def forward(context: Context) -> Tensor:
            return head(ops.layer_norm(ops.activate(dense(encoder(context)), self.classifier_activation), norm))

        return forward


class _Layer:
    def __init__(self, config: ModernBert, weights: Weights, index: int, prefix: str, rotary: Rotary) -> None:
        hidden, intermediate = config.hidden_size, config.intermediate_size
        self._ops, self._intermediate, self._activation = weights.embedding_ops, intermediate, config.hidden_activation
        # The first layer's input has just been through the embeddings' norm.
        self._attention_norm = _norm(config, weights, f"{prefix}.attn_norm") if index else None
        self._qkv = weights.linear({f"{prefix}.attn.Wqkv": 3 * hidden}, hidden, config.attention_bias)
        self._attention = EncoderAttention(self._ops, config.heads, rotary, config.layer_window(index))
        self._attention_output = weights.linear({f"{prefix}.attn.Wo": hidden}, hidden, config.attention_bias)
        self._mlp_norm = _norm(config, weights, f"{prefix}.mlp_norm")
        self._gate_up = weights.linear({f"{prefix}.mlp.Wi": 2 * intermediate}, hidden, config.mlp_bias)
        self._down = weights.linear({f"{prefix}.mlp.Wo": hidden}, intermediate, config.mlp_bias)

    def __call__(self, context: Context, x: Tensor) -> Tensor:
        ops, width = self._ops, self._intermediate
        normed = ops.layer_norm(x, self._attention_norm) if self._attention_norm else x
        x = self._attention_output(self._attention(context, self._qkv(normed)), x)
        gate_up = self._gate_up(ops.layer_norm(x, self._mlp_norm))
        gate, up = ops.slice_columns(gate_up, 0, width), ops.slice_columns(gate_up, width, width)
        return self._down(ops.apply_gate(up, gate, self._activation), x)


def _norm(config: ModernBert, weights: Weights, module: str) -> LayerNorm:
    size, eps = config.hidden_size, config.norm_eps
    if config.norm_bias:
        return weights.layer_norm(module, size, eps)
    return LayerNorm(weights.norm(module, size, eps), weights.ops.vector(np.zeros(size, np.float32)))
