"""DeepSeek Sparse Attention (DSA): MLA over only the top-k tokens, as scored by a small indexer."""

from typing import Final, cast

from headrace.backends.ops import Context, IndexerInputs, SparseOps, Tensor
from headrace.models.layers.decoder import LayerSpec
from headrace.models.layers.latent_attention import LatentAttention, MlaConfig

_EPSILON: Final = 1e-6


class DeepseekSparseAttention(LatentAttention):
    """MLA in which an indexer scores every earlier token, and each query attends only to the top k.

    The paper multiplies the index scores by two positive constants. Those cannot change the top k, so they are left
    out.
    """

    def __init__(self, mla: MlaConfig, layer: LayerSpec) -> None:
        super().__init__(mla, layer)
        weights, hidden, prefix = layer.weights, layer.config.hidden_size, f"{layer.prefix}.self_attn.indexer"
        indexer = layer.cache_group.indexer
        assert indexer and mla.q_lora_rank
        self._index_queries = weights.linear({f"{prefix}.wq_b": indexer.heads * indexer.size}, mla.q_lora_rank)
        self._index_key = weights.linear({f"{prefix}.wk": indexer.size}, hidden)
        self._index_norm = weights.layer_norm(f"{prefix}.k_norm", indexer.size, _EPSILON)
        self._index_weights = weights.linear({f"{prefix}.weights_proj": indexer.heads}, hidden, role="unquantized")

    def attend(self, context: Context, queries: Tensor, key: Tensor, normed: Tensor, q_latent: Tensor) -> Tensor:
        ops = cast(SparseOps, self._ops)
        index_key = ops.layer_norm(self._index_key(normed), self._index_norm)
        indexing = IndexerInputs(self._index_queries(q_latent), index_key, self._index_weights(normed))
        return ops.sparse_attention(
            context, queries, key, indexing, self._layer_index, self._rotary, self._kv_norm, self._scale
        )
