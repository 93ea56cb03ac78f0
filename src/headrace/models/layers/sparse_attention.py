"""DeepSeek's sparse attention: latent attention over the few tokens that a small indexer scores highest."""

from typing import Final, cast

from headrace.backends.ops import Context, Indexing, SparseOps, Tensor
from headrace.models.layers.decoder import Layer
from headrace.models.layers.latent_attention import Latent, LatentAttention

_EPSILON: Final = 1e-6


class IndexedAttention(LatentAttention):
    """The published scores have two positive factors, which change no choice and are left out."""

    def __init__(self, latent: Latent, layer: Layer) -> None:
        super().__init__(latent, layer)
        weights, hidden, at = layer.weights, layer.config.hidden_size, f"{layer.at}.self_attn.indexer"
        indexer = layer.config.kv.indexer
        assert indexer and latent.query_rank
        self._index_queries = weights.linear({f"{at}.wq_b": indexer.heads * indexer.size}, latent.query_rank)
        self._index_key = weights.linear({f"{at}.wk": indexer.size}, hidden)
        self._index_norm = weights.layer_norm(f"{at}.k_norm", indexer.size, _EPSILON)
        self._index_weights = weights.linear({f"{at}.weights_proj": indexer.heads}, hidden, role="exact")

    def attend(self, context: Context, queries: Tensor, key: Tensor, normed: Tensor, narrowed: Tensor) -> Tensor:
        ops = cast(SparseOps, self._ops)
        index_key = ops.layer_norm(self._index_key(normed), self._index_norm)
        indexing = Indexing(self._index_queries(narrowed), index_key, self._index_weights(normed))
        return ops.sparse_attention(
            context, queries, key, indexing, self._layer, self._rotary, self._key_norm, self._scale
        )
