"""BERT encoders: sentence embedders, and classifiers such as cross-encoders."""

from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, field

from headrace.backends.backend import CacheGroup, Forward, KvShape
from headrace.backends.ops import Context, HeadShape, Rotary, Tensor
from headrace.config.field_types import Positive
from headrace.core.errors import LaunchError
from headrace.models.architecture import Architecture, Epsilon, NumPositions
from headrace.models.weights.loader import Weights


class Bert(Architecture, frozen=True, kw_only=True):
    model_type = "bert"
    causal = False

    max_position_embeddings: NumPositions = 512
    type_vocab_size: Positive = 2
    layer_norm_eps: Epsilon = 1e-12
    hidden_act: str = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False

    @property
    def heads(self) -> HeadShape:
        num_heads = self.num_attention_heads
        return HeadShape(num_heads, num_heads, self.hidden_size // num_heads)

    def cache_groups(self) -> tuple[CacheGroup, ...]:
        """A layer's keys and values are never read after that layer, so all layers reuse one layer of KV cache."""
        return KvShape.uniform(1, self.heads).groups

    @property
    def token_types(self) -> int:
        return self.type_vocab_size

    def check(self) -> None:
        super().check()
        if self.rope_scaling:
            raise LaunchError("rope_scaling is not supported for BERT, whose positions are learned")
        if self.hidden_size % self.num_attention_heads:
            raise LaunchError(f"num_attention_heads does not divide hidden_size {self.hidden_size}")

    @property
    def supported_activations(self) -> tuple[str, ...]:
        return ("gelu",)

    def build(self, weights: Weights) -> Forward:
        return BertEncoder(self, weights, _root(weights))


class BertClassifier(Bert, frozen=True, kw_only=True):
    id2label: dict[int, str] = field(default_factory=dict)
    num_labels: Annotated[int, Meta(ge=1, le=1 << 20)] = 2

    @property
    def labels(self) -> tuple[str, ...]:
        named = tuple(name for _, name in sorted(self.id2label.items()))
        return named or tuple(f"LABEL_{index}" for index in range(self.num_labels))

    def build(self, weights: Weights) -> Forward:
        ops, hidden, root = weights.embedding_ops, self.hidden_size, _root(weights)
        encoder = BertEncoder(self, weights, root)
        pooler = weights.linear({f"{root}pooler.dense": hidden}, hidden, bias=True)
        head = weights.linear({"classifier": len(self.labels)}, hidden, bias=True)

        def forward(context: Context) -> Tensor:
            pooled = ops.activate(pooler(encoder(context)), "tanh")
            return head(pooled)

        return forward


def _root(weights: Weights) -> str:
    """Returns the prefix of the encoder's tensor names, which is "bert." in a checkpoint that has a task head."""
    return "bert." if weights.has("bert.embeddings.word_embeddings") else ""


class BertLayer:
    """A post-norm transformer layer with bidirectional attention."""

    def __init__(self, config: Bert, weights: Weights, prefix: str, identity_rope: Rotary) -> None:
        hidden, intermediate, eps = config.hidden_size, config.intermediate_size, config.layer_norm_eps
        self._ops, self._heads, self._identity_rope = weights.embedding_ops, config.heads, identity_rope
        projections = {f"{prefix}.attention.self.{name}": hidden for name in ("query", "key", "value")}
        self._qkv = weights.linear(projections, hidden, bias=True)
        self._attention_output = weights.linear({f"{prefix}.attention.output.dense": hidden}, hidden, bias=True)
        self._attention_norm = weights.layer_norm(f"{prefix}.attention.output.LayerNorm", hidden, eps)
        self._up = weights.linear({f"{prefix}.intermediate.dense": intermediate}, hidden, bias=True)
        self._down = weights.linear({f"{prefix}.output.dense": hidden}, intermediate, bias=True)
        self._mlp_norm = weights.layer_norm(f"{prefix}.output.LayerNorm", hidden, eps)

    def __call__(self, context: Context, x: Tensor) -> Tensor:
        ops, heads = self._ops, self._heads
        queries = ops.rope_store(context, self._qkv(x), 0, heads, self._identity_rope)
        attended = ops.bidirectional_attention(context, queries, 0, heads, heads.size**-0.5)
        x = ops.layer_norm(self._attention_output(attended, x), self._attention_norm)
        return ops.layer_norm(self._down(ops.activate(self._up(x), "gelu"), x), self._mlp_norm)


class BertEncoder:
    """BERT's forward pass: the embeddings, the layers, and then pooling into one vector for each input."""

    def __init__(self, config: Bert, weights: Weights, root: str) -> None:
        assert config.pooling is not None
        hidden, prefix = config.hidden_size, f"{root}embeddings"
        self._ops, self._pooling = weights.embedding_ops, config.pooling
        self._word_embeddings = weights.linear({f"{prefix}.word_embeddings": config.vocab_size}, hidden).weight
        self._token_type_embeddings = weights.linear(
            {f"{prefix}.token_type_embeddings": config.type_vocab_size}, hidden
        ).weight
        self._position_embeddings = weights.linear(
            {f"{prefix}.position_embeddings": config.max_position_embeddings}, hidden
        ).weight
        self._norm = weights.layer_norm(f"{prefix}.LayerNorm", hidden, config.layer_norm_eps)
        # Positions are added to the embeddings, so RoPE gets zero frequencies and rotates nothing.
        identity_rope = weights.ops.rotary(np.zeros(config.heads.size // 2, np.float32), 1.0)
        self._layers = [
            BertLayer(config, weights, f"{root}encoder.layer.{layer}", identity_rope)
            for layer in range(config.num_hidden_layers)
        ]

    def __call__(self, context: Context) -> Tensor:
        ops = self._ops
        x = ops.add_embedding(context, ops.embed(context, self._word_embeddings), self._token_type_embeddings, "type")
        x = ops.layer_norm(ops.add_embedding(context, x, self._position_embeddings, "position"), self._norm)
        for layer in self._layers:
            x = layer(context, x)
        return ops.pool(context, x, self._pooling)
