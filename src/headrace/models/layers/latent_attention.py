"""Latent attention, absorbed: the cache holds a token's compressed KV, and each head's expansion of it moves into that
head's query and output."""

from typing import Final

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.backends.dtypes import BFLOAT16, round_to_bfloat16
from headrace.backends.ops import Context, Heads, HostArray, HostMatrix, Tensor
from headrace.backends.quantized import dense
from headrace.core.errors import LaunchError
from headrace.models.layers.decoder import Layer
from headrace.models.loading.weight_mapping import Piece, Shape

_EPSILON: Final = 1e-6  # of the norms inside, whatever `rms_norm_eps` is


class Latent(Struct, frozen=True):
    """A query head is `still` numbers and then those that turn, in pairs of neighbours if `interleaved`."""

    heads: Heads
    query_rank: int | None
    still: int
    value: int
    interleaved: bool

    @property
    def turning(self) -> int:
        return self.heads.size - self.heads.latent

    @property
    def pairing(self) -> NDArray[np.intp]:
        """The order in which the numbers that turn form the pairs of `Ops.rotary`."""
        plain = np.arange(self.turning)
        return np.concatenate([plain[0::2], plain[1::2]]) if self.interleaved else plain

    def absorbed(self, name: str, shape: Shape) -> list[Piece]:
        """What `kv_b_proj` becomes."""
        heads, at = self.heads, name.removesuffix("kv_b_proj.weight")
        expected = heads.query * (self.still + self.value), heads.latent
        if shape != expected:
            raise LaunchError(f"{name} has shape {list(shape)}, but config.json implies {list(expected)}")
        return [
            Piece(f"{at}kv_b_proj.keys", (heads.query * heads.size, self.still + self.turning), self._for_queries),
            Piece(f"{at}kv_b_proj.values", (heads.query * self.value, heads.latent), self._for_outputs),
        ]

    def _for_queries(self, saved: HostMatrix) -> HostArray:
        """It also passes on the numbers that turn, paired."""
        heads, values = self.heads, self._by_head(saved)
        one = np.ones(1, np.float32)
        blocks = np.zeros((heads.query, heads.size, self.still + self.turning), values.dtype)
        blocks[:, : heads.latent, : self.still] = values[:, : self.still].transpose(0, 2, 1)
        rows, columns = np.arange(heads.latent, heads.size), self.still + self.pairing
        blocks[:, rows, columns] = round_to_bfloat16(one) if values.dtype == BFLOAT16 else one
        return blocks.reshape(-1, blocks.shape[-1])

    def _for_outputs(self, saved: HostMatrix) -> HostArray:
        return self._by_head(saved)[:, self.still :].reshape(-1, self.heads.latent)

    def _by_head(self, saved: HostMatrix) -> HostArray:
        return dense(saved).reshape(self.heads.query, -1, self.heads.latent)


class LatentAttention:
    def __init__(self, latent: Latent, layer: Layer) -> None:
        weights, heads, hidden, at = layer.weights, latent.heads, layer.config.hidden_size, f"{layer.at}.self_attn"
        query, rank = latent.still + latent.turning, latent.query_rank
        self._ops, self._layer, self._heads, self._rotary = weights.ops, layer.index, heads, layer.rotary
        self._scale = layer.variant.score_scale or query**-0.5
        self._norm = layer.norm("input_layernorm")
        self._narrowing = None
        if rank is not None:
            narrow = weights.linear({f"{at}.q_a_proj": rank}, hidden)
            self._narrowing = narrow, weights.norm(f"{at}.q_a_layernorm", rank, _EPSILON)
        self._queries = weights.linear({f"{at}.{'q_b' if rank else 'q'}_proj": heads.query * query}, rank or hidden)
        self._key = weights.linear({f"{at}.kv_a_proj_with_mqa": heads.size}, hidden)
        self._key_norm = weights.norm(f"{at}.kv_a_layernorm", heads.latent, _EPSILON)
        order = np.concatenate([np.arange(heads.latent), heads.latent + latent.pairing])
        self._key_order = self._ops.vector(order.astype(np.float32)) if latent.interleaved else None
        self._to_latent = weights.by_head(f"{at}.kv_b_proj.keys", heads.query, (heads.size, query))
        self._from_latent = weights.by_head(f"{at}.kv_b_proj.values", heads.query, (latent.value, heads.latent))
        self._output = weights.linear({f"{at}.o_proj": hidden}, heads.query * latent.value)

    def __call__(self, context: Context, x: Tensor) -> Tensor:
        ops = self._ops
        source = normed = ops.rms_norm(x, self._norm)
        if self._narrowing:
            narrow, norm = self._narrowing
            source = ops.rms_norm(narrow(normed), norm)
        queries, key = ops.head_linear(self._queries(source), self._to_latent), self._key(normed)
        if self._key_order is not None:
            key = ops.reorder(key, self._key_order)
        attended = self.attend(context, queries, key, normed, source)
        return self._output(ops.head_linear(attended, self._from_latent), x)

    def attend(self, context: Context, queries: Tensor, key: Tensor, normed: Tensor, narrowed: Tensor) -> Tensor:
        """`key` was projected from `normed`, and `queries` from `narrowed`."""
        ops, layer, heads = self._ops, self._layer, self._heads
        queries = ops.latent_store(context, queries, key, layer, heads, self._rotary, self._key_norm)
        return ops.attention(context, queries, layer, heads, self._scale)
