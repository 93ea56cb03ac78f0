"""MPNet: RoBERTa without token types, and with T5's relative position bias."""

from typing import Final, Literal

from headrace.backends.ops import RelativeBias, TokenProperty
from headrace.models.families.bert import AttentionNames, Roberta
from headrace.models.weights.loader import Weights
from headrace.models.weights.mapping import MappedTensor, Shape, flattened

_BIAS: Final = "encoder.relative_attention_bias.weight"
_BUCKETS_PER_SIDE: Final = 16
_EXACT_DISTANCES: Final = 8
_MAX_DISTANCE: Final = 128


class Mpnet(Roberta, frozen=True, kw_only=True):
    model_type = "mpnet"
    base_prefix = "mpnet."
    attention_names = AttentionNames(("attn.q", "attn.k", "attn.v"), "attn.o", "LayerNorm")

    # Transformers computes with these values, whatever the config says.
    pad_token_id: Literal[1] = 1
    relative_attention_num_buckets: Literal[32] = 32

    @property
    def token_types(self) -> int:
        return 1

    @property
    def added_embeddings(self) -> dict[TokenProperty, tuple[str, int]]:
        return {"position": super().added_embeddings["position"]}

    def map_weights(self, name: str, shape: Shape) -> list[MappedTensor]:
        return [flattened(MappedTensor(name, shape))] if name.endswith(_BIAS) else super().map_weights(name, shape)

    def relative_bias(self, weights: Weights, root: str) -> RelativeBias | None:
        table = weights.vector({root + _BIAS: self.relative_attention_num_buckets * self.num_attention_heads})
        return RelativeBias(table, tuple(map(_bucket, range(-_MAX_DISTANCE, _MAX_DISTANCE + 1))))


def _bucket(offset: int) -> int:
    """Returns the bias table's row for a key that is `offset` positions after its query.

    Each short distance has its own bucket. After those, every doubling of the distance spans two buckets.
    """
    distance = abs(offset)
    if distance >= _EXACT_DISTANCES:
        half_doublings = (distance**2 // _EXACT_DISTANCES**2).bit_length() - 1
        distance = min(_EXACT_DISTANCES + half_doublings, _BUCKETS_PER_SIDE - 1)
    return distance + (_BUCKETS_PER_SIDE if offset > 0 else 0)
