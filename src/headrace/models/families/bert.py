"""BERT and RoBERTa encoders: sentence embedders, and classifiers such as cross-encoders."""

from functools import partial
from typing import Annotated, ClassVar, Literal, NamedTuple

import numpy as np
from msgspec import Meta

from headrace.backends.backend import Forward
from headrace.backends.ops import Context, Matrix, RelativeBias, Tensor, TokenProperty
from headrace.config.field_types import Positive
from headrace.core.errors import LaunchError
from headrace.models.architecture import Epsilon, NumPositions
from headrace.models.families.text_encoder import EncoderAttention, TextEncoder
from headrace.models.rope import Rope
from headrace.models.weights.loader import Weights
from headrace.models.weights.mapping import MappedTensor, Shape, take_rows


class AttentionNames(NamedTuple):
    """The names of the modules under a layer's `attention`."""

    qkv: tuple[str, str, str]
    output: str
    norm: str


class Bert(TextEncoder, frozen=True, kw_only=True):
    model_type = "bert"
    base_prefix: ClassVar[str] = "bert."  # the prefix of the encoder's tensors in a checkpoint that has a task head
    attention_names: ClassVar[AttentionNames] = AttentionNames(
        ("self.query", "self.key", "self.value"), "output.dense", "output.LayerNorm"
    )

    max_position_embeddings: NumPositions = 512
    type_vocab_size: Positive = 2
    layer_norm_eps: Epsilon = 1e-12
    hidden_act: str = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"

    @property
    def token_types(self) -> int:
        return self.type_vocab_size

    @property
    def added_embeddings(self) -> dict[TokenProperty, tuple[str, int]]:
        """The name and the number of rows of each table that is added to the word embeddings."""
        return {
            "type": ("token_type_embeddings", self.type_vocab_size),
            "position": ("position_embeddings", self.rope.context_length),
        }

    def relative_bias(self, weights: Weights, root: str) -> RelativeBias | None:
        """Loads the bias that every layer adds to its attention scores, if the family has one."""
        return None

    def check(self) -> None:
        super().check()
        if self.rope_scaling:
            raise LaunchError("rope_scaling is not supported for BERT, whose positions are learned")

    @property
    def supported_activations(self) -> tuple[str, ...]:
        return ("gelu",)

    def build(self, weights: Weights) -> Forward:
        return BertEncoder(self, weights)


class BertClassifier(Bert, frozen=True, kw_only=True):
    is_classifier = True

    def build(self, weights: Weights) -> Forward:
        return _build_classifier(self, weights, f"{_root(self, weights)}pooler.dense", "classifier")


class Roberta(Bert, frozen=True, kw_only=True):
    """RoBERTa, whose first token has the position `pad_token_id + 1`. The rows before that one are not loaded."""

    model_type = "roberta"
    base_prefix = "roberta."

    pad_token_id: Annotated[int, Meta(ge=0)] = 1

    @property
    def rope(self) -> Rope:
        """Only gives the number of positions."""
        return Rope(max_position_embeddings=self.max_position_embeddings - self.pad_token_id - 1)

    def map_weights(self, name: str, shape: Shape) -> list[MappedTensor]:
        """Skips the head of a masked language model, and the unused position embeddings."""
        if name.startswith("lm_head."):
            return []
        if name.endswith("position_embeddings.weight") and shape:
            rows = slice(self.pad_token_id + 1, None)
            return [MappedTensor(name, (max(shape[0] - rows.start, 0), *shape[1:]), partial(take_rows, rows))]
        return super().map_weights(name, shape)

    def check(self) -> None:
        if self.rope.context_length < 1:
            raise LaunchError(f"pad_token_id {self.pad_token_id} leaves none of max_position_embeddings for tokens")
        super().check()


class RobertaClassifier(Roberta, frozen=True, kw_only=True):
    is_classifier = True

    def build(self, weights: Weights) -> Forward:
        return _build_classifier(self, weights, "classifier.dense", "classifier.out_proj")


class XlmRoberta(Roberta, frozen=True, kw_only=True):
    model_type = "xlm-roberta"


class XlmRobertaClassifier(RobertaClassifier, frozen=True, kw_only=True):
    model_type = "xlm-roberta"


def _root(config: Bert, weights: Weights) -> str:
    return config.base_prefix if weights.has(f"{config.base_prefix}embeddings.word_embeddings") else ""


def _build_classifier(config: Bert, weights: Weights, pooler_name: str, head_name: str) -> Forward:
    ops, hidden, encoder = weights.ops, config.hidden_size, BertEncoder(config, weights)
    pooler = weights.linear({pooler_name: hidden}, hidden, bias=True)
    head = weights.linear({head_name: len(config.labels)}, hidden, bias=True)
    return lambda context: head(ops.activate(pooler(encoder(context)), "tanh"))


class BertLayer:
    """A post-norm transformer layer with bidirectional attention."""

    def __init__(self, config: Bert, weights: Weights, prefix: str, attention: EncoderAttention) -> None:
        hidden, intermediate, eps = config.hidden_size, config.intermediate_size, config.layer_norm_eps
        self._ops, self._attention, names = weights.embedding_ops, attention, config.attention_names
        self._qkv = weights.linear({f"{prefix}.attention.{name}": hidden for name in names.qkv}, hidden, bias=True)
        self._attention_output = weights.linear({f"{prefix}.attention.{names.output}": hidden}, hidden, bias=True)
        self._attention_norm = weights.layer_norm(f"{prefix}.attention.{names.norm}", hidden, eps)
        self._up = weights.linear({f"{prefix}.intermediate.dense": intermediate}, hidden, bias=True)
        self._down = weights.linear({f"{prefix}.output.dense": hidden}, intermediate, bias=True)
        self._mlp_norm = weights.layer_norm(f"{prefix}.output.LayerNorm", hidden, eps)

    def __call__(self, context: Context, x: Tensor) -> Tensor:
        ops = self._ops
        x = ops.layer_norm(self._attention_output(self._attention(context, self._qkv(x)), x), self._attention_norm)
        return ops.layer_norm(self._down(ops.activate(self._up(x), "gelu"), x), self._mlp_norm)


class BertEncoder:
    """BERT's forward pass: the embeddings, the layers, and then pooling into one vector for each input."""

    def __init__(self, config: Bert, weights: Weights) -> None:
        assert config.pooling is not None
        hidden, root = config.hidden_size, _root(config, weights)

        def table(name: str, rows: int) -> Matrix:
            return weights.linear({f"{root}embeddings.{name}": rows}, hidden).weight

        self._ops, self._pooling = weights.embedding_ops, config.pooling
        self._word_embeddings = table("word_embeddings", config.vocab_size)
        self._added_embeddings = {by: table(*each) for by, each in config.added_embeddings.items()}
        self._norm = weights.layer_norm(f"{root}embeddings.LayerNorm", hidden, config.layer_norm_eps)
        # Positions are added to the embeddings, so RoPE gets zero frequencies and rotates nothing.
        identity_rope = weights.ops.rotary(np.zeros(config.heads.size // 2, np.float32), 1.0)
        attention = EncoderAttention(self._ops, config.heads, identity_rope, bias=config.relative_bias(weights, root))
        self._layers = [
            BertLayer(config, weights, f"{root}encoder.layer.{layer}", attention)
            for layer in range(config.num_hidden_layers)
        ]

    def __call__(self, context: Context) -> Tensor:
        ops = self._ops
        x = ops.embed(context, self._word_embeddings)
        for by, table in self._added_embeddings.items():
            x = ops.add_embedding(context, x, table, by)
        x = ops.layer_norm(x, self._norm)
        for layer in self._layers:
            x = layer(context, x)
        return ops.pool(context, x, self._pooling)
