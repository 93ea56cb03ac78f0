"""The base class of BERT and its relatives, which attend both ways and turn each input into one vector."""

from typing import ClassVar, Literal

from msgspec import field

from headrace.backends.backend import CacheGroup, KvShape
from headrace.backends.ops import Context, EmbeddingOps, HeadShape, RelativeBias, Rotary, Tensor
from headrace.core.errors import LaunchError
from headrace.core.info import Pooling
from headrace.models.architecture import Architecture, NumLabels, label_names


class TextEncoder(Architecture, frozen=True, kw_only=True):
    is_classifier: ClassVar[bool] = False  # whether the model has a head that turns its vector into label logits

    id2label: dict[int, str] = field(default_factory=dict)
    num_labels: NumLabels = 2
    is_decoder: Literal[False] = False

    @property
    def causal(self) -> bool:
        return False

    @property
    def heads(self) -> HeadShape:
        num_heads = self.num_attention_heads
        return HeadShape(num_heads, num_heads, self.hidden_size // num_heads)

    def cache_groups(self) -> tuple[CacheGroup, ...]:
        """A layer's keys and values are never read after that layer, so all layers reuse one layer of KV cache."""
        return KvShape.uniform(1, self.heads).groups

    @property
    def labels(self) -> tuple[str, ...]:
        return label_names(self.id2label, self.num_labels) if self.is_classifier else ()

    @property
    def label_pooling(self) -> Pooling:
        """How a classifier pools its tokens."""
        return "first"

    def check(self) -> None:
        super().check()
        if self.hidden_size % self.num_attention_heads:
            raise LaunchError(f"num_attention_heads does not divide hidden_size {self.hidden_size}")


class EncoderAttention:
    """An encoder layer's attention between its projections: from `[q | k | v]` to [tokens, hidden]."""

    def __init__(
        self,
        ops: EmbeddingOps,
        heads: HeadShape,
        rotary: Rotary,
        max_distance: int | None = None,
        bias: RelativeBias | None = None,
    ) -> None:
        self._ops, self._heads, self._rotary, self._max_distance, self._bias = ops, heads, rotary, max_distance, bias

    def __call__(self, context: Context, qkv: Tensor) -> Tensor:
        ops, heads = self._ops, self._heads
        queries = ops.rope_store(context, qkv, 0, heads, self._rotary)
        return ops.relative_attention(context, queries, 0, heads, heads.size**-0.5, self._max_distance, self._bias)
