"""Multi-head latent attention (MLA) with weight absorption.

The KV cache holds each token's *latent*, a low-rank vector from which `kv_b_proj` would compute every head's key and
value. With absorption those keys and values are never computed. Instead, the key half of `kv_b_proj` is applied to each
head's query, and the value half to each head's attention output, which gives the same result.
"""

from typing import Final

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.backends.dtypes import BFLOAT16, round_to_bfloat16
from headrace.backends.ops import Context, HeadShape, HostArray, HostMatrix, Tensor
from headrace.backends.quantized import dequantize
from headrace.core.errors import LaunchError
from headrace.models.layers.decoder import LayerSpec
from headrace.models.weights.mapping import MappedTensor, Shape

_EPSILON: Final = 1e-6  # the epsilon of the two low-rank norms, which ignore `rms_norm_eps`


class MlaConfig(Struct, frozen=True):
    """MLA's dimensions. A query head is `qk_nope_head_dim` values without RoPE, then `qk_rope_head_dim` with it."""

    # The heads as the KV cache sees them: `size` is kv_lora_rank + qk_rope_head_dim, and `latent` is kv_lora_rank.
    heads: HeadShape
    q_lora_rank: int | None
    qk_nope_head_dim: int
    v_head_dim: int
    rope_interleave: bool  # whether RoPE pairs adjacent values, instead of values half a head apart

    @property
    def qk_rope_head_dim(self) -> int:
        return self.heads.size - self.heads.latent

    @property
    def rope_permutation(self) -> NDArray[np.intp]:
        """The permutation that puts the rotary dimensions in the half-split order that `Ops.rotary` expects."""
        dims = np.arange(self.qk_rope_head_dim)
        return np.concatenate([dims[0::2], dims[1::2]]) if self.rope_interleave else dims

    def absorb_kv_b_proj(self, name: str, shape: Shape) -> list[MappedTensor]:
        """Splits `kv_b_proj` into one matrix for the queries and one for the attention output."""
        heads, prefix = self.heads, name.removesuffix("kv_b_proj.weight")
        expected = heads.query * (self.qk_nope_head_dim + self.v_head_dim), heads.latent
        if shape != expected:
            raise LaunchError(f"{name} has shape {list(shape)}, but config.json implies {list(expected)}")
        return [
            MappedTensor(
                f"{prefix}kv_b_proj.keys",
                (heads.query * heads.size, self.qk_nope_head_dim + self.qk_rope_head_dim),
                self._query_matrix,
            ),
            MappedTensor(
                f"{prefix}kv_b_proj.values", (heads.query * self.v_head_dim, heads.latent), self._output_matrix
            ),
        ]

    def _query_matrix(self, kv_b_proj: HostMatrix) -> HostArray:
        """Returns the matrices that map each head's query into the space of the cached keys.

        The result is [heads * (kv_lora_rank + rope_dim), nope_dim + rope_dim]. Each head's matrix is block diagonal.
        One block is the transpose of that head's key projection, and the other only permutes the rotary dimensions.
        """
        heads, values = self.heads, self._split_heads(kv_b_proj)
        one = np.ones(1, np.float32)
        blocks = np.zeros((heads.query, heads.size, self.qk_nope_head_dim + self.qk_rope_head_dim), values.dtype)
        # The transpose turns [heads, nope_dim, kv_lora_rank] into [heads, kv_lora_rank, nope_dim].
        blocks[:, : heads.latent, : self.qk_nope_head_dim] = values[:, : self.qk_nope_head_dim].transpose(0, 2, 1)
        rows, columns = np.arange(heads.latent, heads.size), self.qk_nope_head_dim + self.rope_permutation
        blocks[:, rows, columns] = round_to_bfloat16(one) if values.dtype == BFLOAT16 else one
        return blocks.reshape(-1, blocks.shape[-1])

    def _output_matrix(self, kv_b_proj: HostMatrix) -> HostArray:
        """Returns [heads * v_head_dim, kv_lora_rank]."""
        return self._split_heads(kv_b_proj)[:, self.qk_nope_head_dim :].reshape(-1, self.heads.latent)

    def _split_heads(self, kv_b_proj: HostMatrix) -> HostArray:
        """Returns `kv_b_proj` as [heads, nope_dim + v_head_dim, kv_lora_rank]."""
        return dequantize(kv_b_proj).reshape(self.heads.query, -1, self.heads.latent)


class LatentAttention:
    """The MLA sublayer.

    Each token caches one vector that all heads share: its latent, followed by its rotary key. Queries are mapped into
    that space, so attention runs as multi-query attention with the latents as its values. Each head's output is then
    expanded from the latent space to `v_head_dim`.
    """

    def __init__(self, mla: MlaConfig, layer: LayerSpec) -> None:
        weights, heads, hidden, prefix = layer.weights, mla.heads, layer.config.hidden_size, f"{layer.prefix}.self_attn"
        qk_head_dim, q_lora_rank = mla.qk_nope_head_dim + mla.qk_rope_head_dim, mla.q_lora_rank
        self._ops, self._layer_index, self._heads, self._rotary = weights.ops, layer.index, heads, layer.rotary
        self._scale = layer.options.attention_scale or qk_head_dim**-0.5
        self._norm = layer.norm("input_layernorm")
        self._q_down = None
        if q_lora_rank is not None:
            q_a_proj = weights.linear({f"{prefix}.q_a_proj": q_lora_rank}, hidden)
            self._q_down = q_a_proj, weights.norm(f"{prefix}.q_a_layernorm", q_lora_rank, _EPSILON)
        self._q_proj = weights.linear(
            {f"{prefix}.{'q_b' if q_lora_rank else 'q'}_proj": heads.query * qk_head_dim}, q_lora_rank or hidden
        )
        self._kv_a_proj = weights.linear({f"{prefix}.kv_a_proj_with_mqa": heads.size}, hidden)
        self._kv_norm = weights.norm(f"{prefix}.kv_a_layernorm", heads.latent, _EPSILON)
        order = np.concatenate([np.arange(heads.latent), heads.latent + mla.rope_permutation])
        self._key_permutation = self._ops.vector(order.astype(np.float32)) if mla.rope_interleave else None
        self._to_latent = weights.per_head_matrix(f"{prefix}.kv_b_proj.keys", heads.query, (heads.size, qk_head_dim))
        self._from_latent = weights.per_head_matrix(
            f"{prefix}.kv_b_proj.values", heads.query, (mla.v_head_dim, heads.latent)
        )
        self._o_proj = weights.linear({f"{prefix}.o_proj": hidden}, heads.query * mla.v_head_dim)

    def __call__(self, context: Context, x: Tensor) -> Tensor:
        ops = self._ops
        q_latent = normed = ops.rms_norm(x, self._norm)
        if self._q_down:
            q_a_proj, norm = self._q_down
            q_latent = ops.rms_norm(q_a_proj(normed), norm)
        # `queries` is [tokens, heads * (kv_lora_rank + rope_dim)], and `key` is [tokens, kv_lora_rank + rope_dim].
        queries, key = ops.head_linear(self._q_proj(q_latent), self._to_latent), self._kv_a_proj(normed)
        if self._key_permutation is not None:
            key = ops.reorder(key, self._key_permutation)
        attended = self.attend(context, queries, key, normed, q_latent)
        return self._o_proj(ops.head_linear(attended, self._from_latent), x)

    def attend(self, context: Context, queries: Tensor, key: Tensor, normed: Tensor, q_latent: Tensor) -> Tensor:
        """Returns [tokens, heads * kv_lora_rank]. `key` was projected from `normed`, and `queries` from `q_latent`."""
        ops, layer, heads = self._ops, self._layer_index, self._heads
        queries = ops.latent_store(context, queries, key, layer, heads, self._rotary, self._kv_norm)
        return ops.attention(context, queries, layer, heads, self._scale)
