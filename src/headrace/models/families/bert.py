"""BERT encoders: sentence embedders, and classifiers such as cross-encoders."""

from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, field

from headrace.backends.backend import Forward, KvShape
from headrace.backends.ops import Context, Heads, Rotary, Tensor
from headrace.config.server_args import Positive
from headrace.core.errors import LaunchError
from headrace.models.architecture import Architecture, Epsilon, Positions
from headrace.models.loading.weights import Weights


class Bert(Architecture, frozen=True, kw_only=True):
    model_type = "bert"
    causal = False

    max_position_embeddings: Positions = 512
    type_vocab_size: Positive = 2
    layer_norm_eps: Epsilon = 1e-12
    hidden_act: str = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False

    @property
    def heads(self) -> Heads:
        count = self.num_attention_heads
        return Heads(count, count, self.hidden_size // count)

    @property
    def kv(self) -> KvShape:
        """Nothing reads a layer's keys and values after that layer, so they all take turns in one place."""
        return KvShape(1, self.heads)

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
    def activations(self) -> tuple[str, ...]:
        return ("gelu",)

    def build(self, weights: Weights) -> Forward:
        return Encoder(self, weights, _root(weights))


class BertClassifier(Bert, frozen=True, kw_only=True):
    id2label: dict[int, str] = field(default_factory=dict)
    num_labels: Annotated[int, Meta(ge=1, le=1 << 20)] = 2

    @property
    def labels(self) -> tuple[str, ...]:
        named = tuple(name for _, name in sorted(self.id2label.items()))
        return named or tuple(f"LABEL_{index}" for index in range(self.num_labels))

    def build(self, weights: Weights) -> Forward:
        ops, hidden, root = weights.embedding_ops, self.hidden_size, _root(weights)
        encoder = Encoder(self, weights, root)
        pooler = weights.linear({f"{root}pooler.dense": hidden}, hidden, bias=True)
        head = weights.linear({"classifier": len(self.labels)}, hidden, bias=True)

        def forward(context: Context) -> Tensor:
            pooled = ops.activate(pooler(encoder(context)), "tanh")
            return head(pooled)

        return forward


def _root(weights: Weights) -> str:
    return "bert." if weights.has("bert.embeddings.word_embeddings") else ""


class Layer:
    def __init__(self, config: Bert, weights: Weights, at: str, still: Rotary) -> None:
        hidden, inner, eps = config.hidden_size, config.intermediate_size, config.layer_norm_eps
        self._ops, self._heads, self._still = weights.embedding_ops, config.heads, still
        projections = {f"{at}.attention.self.{name}": hidden for name in ("query", "key", "value")}
        self._qkv = weights.linear(projections, hidden, bias=True)
        self._output = weights.linear({f"{at}.attention.output.dense": hidden}, hidden, bias=True)
        self._attention_norm = weights.layer_norm(f"{at}.attention.output.LayerNorm", hidden, eps)
        self._up = weights.linear({f"{at}.intermediate.dense": inner}, hidden, bias=True)
        self._down = weights.linear({f"{at}.output.dense": hidden}, inner, bias=True)
        self._mlp_norm = weights.layer_norm(f"{at}.output.LayerNorm", hidden, eps)

    def __call__(self, context: Context, x: Tensor) -> Tensor:
        ops, heads = self._ops, self._heads
        queries = ops.rope_store(context, self._qkv(x), 0, heads, self._still)
        attended = ops.two_way_attention(context, queries, 0, heads, heads.size**-0.5)
        x = ops.layer_norm(self._output(attended, x), self._attention_norm)
        return ops.layer_norm(self._down(ops.activate(self._up(x), "gelu"), x), self._mlp_norm)


class Encoder:
    def __init__(self, config: Bert, weights: Weights, root: str) -> None:
        assert config.pooling is not None
        hidden, at = config.hidden_size, f"{root}embeddings"
        self._ops, self._pooling = weights.embedding_ops, config.pooling
        self._words = weights.linear({f"{at}.word_embeddings": config.vocab_size}, hidden).weight
        self._types = weights.linear({f"{at}.token_type_embeddings": config.type_vocab_size}, hidden).weight
        self._positions = weights.linear({f"{at}.position_embeddings": config.max_position_embeddings}, hidden).weight
        self._norm = weights.layer_norm(f"{at}.LayerNorm", hidden, config.layer_norm_eps)
        # Positions come in with the embeddings, so queries and keys turn by no angle.
        still = weights.ops.rotary(np.zeros(config.heads.size // 2, np.float32), 1.0)
        self._layers = [
            Layer(config, weights, f"{root}encoder.layer.{layer}", still) for layer in range(config.num_hidden_layers)
        ]

    def __call__(self, context: Context) -> Tensor:
        ops = self._ops
        x = ops.add_embedding(context, ops.embed(context, self._words), self._types, "type")
        x = ops.layer_norm(ops.add_embedding(context, x, self._positions, "position"), self._norm)
        for layer in self._layers:
            x = layer(context, x)
        return ops.pool(context, x, self._pooling)
