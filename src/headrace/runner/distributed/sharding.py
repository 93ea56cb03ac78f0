"""Has a rank build its shard as a small model of its own. The model's file knows nothing of ranks."""

import math
from collections.abc import Sequence, Set
from typing import Any, cast

import numpy as np
from msgspec.structs import replace

from headrace.backends.ops import (
    Context,
    Expert,
    GatedActivation,
    HostArray,
    HostMatrix,
    Matrix,
    MoeRouting,
    MoeWeights,
    Norm,
    Ops,
    Tensor,
    Vector,
)
from headrace.backends.quantized import Quantized
from headrace.core.info import Limits
from headrace.models.loading.checkpoint import Checkpoint
from headrace.models.loading.storage import Precision
from headrace.models.loading.tensors import Safetensors, Tensors
from headrace.runner.distributed.collectives import Group
from headrace.runner.distributed.shard_layout import Cut, Shard
from headrace.runner.shard_spec import ShardSpec


class ShardTensors:
    """`Tensors` in the shapes of one shard."""

    def __init__(self, whole: Tensors, shard: Shard) -> None:
        self._whole = whole
        self._shard = shard

    @property
    def unread(self) -> Set[str]:
        return self._whole.unread

    def __contains__(self, name: str) -> bool:
        return name in self._whole

    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {name: shape for name, shape in self._whole.shapes().items() if self._shard.holds(name)}
        for name, shape in shapes.items():
            if cut := self._shard.cut(name):
                shapes[name] = (*shape[: cut.axis], len(cut.span), *shape[cut.axis + 1 :])
        return shapes

    def nbytes(self, precision: Precision) -> int:
        own, whole = (sum(map(math.prod, each.shapes().values())) for each in (self, self._whole))
        return self._whole.nbytes(precision) * own // max(whole, 1)

    def read(self, name: str, shape: tuple[int, ...]) -> HostMatrix:
        if not self._shard.holds(name):
            # A GPU's activations take their dtype from this matrix.
            sample = self._read(name, shape, Cut(0, range(1), self._shard.whole.vocab_size))
            return _blank(sample, shape[0])
        cut = self._shard.cut(name)
        return self._read(name, shape, cut) if cut else self._whole.read(name, shape)

    def _read(self, name: str, shape: tuple[int, ...], cut: Cut) -> HostMatrix:
        if isinstance(self._whole, Safetensors):
            return self._whole.read_part(name, cut.widen(shape), cut.axis, cut.span)
        return cut.of(self._whole.read(name, cut.widen(shape)))


def _blank(row: HostMatrix, rows: int) -> HostMatrix:
    def zeros(like: HostArray) -> HostArray:
        return np.zeros((rows, like.shape[1]), like.dtype)

    if not isinstance(row, Quantized):
        return zeros(row)
    offsets = None if row.offsets is None else zeros(row.offsets)
    return Quantized(row.scheme, zeros(row.codes), zeros(row.scales), offsets)


class ShardOps:
    """A backend's `Ops`, except that whatever goes into the residual stream is first summed over the ranks."""

    def __init__(self, ops: Ops, group: Group) -> None:
        self._ops = ops
        self._group = group

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def embed(self, context: Context, table: Matrix, scale: float = 1.0) -> Tensor:
        """The other ranks' tables are blank, so they need not know the tokens, even those still being drawn."""
        return self._ops.sum_ranks(self._ops.embed(context, table, scale), self._group.sum)

    def rms_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        return self._ops.rms_norm(x if residual is None else self._ops.sum_ranks(x, self._group.sum), norm, residual)

    def mixture(self, experts: Sequence[Expert], routing: MoeRouting, activation: GatedActivation) -> MoeWeights:
        """Every rank has the whole router and the same stream, and so makes the same choices."""
        own = [replace(expert, down_bias=None) for expert in experts] if self._group.rank else experts
        return self._ops.mixture(own, routing, activation)

    def mix(self, x: Tensor, logits: Tensor, mixture: MoeWeights, residual: Tensor | None = None) -> Tensor:
        return self._ops.sum_ranks(self._ops.mix(x, logits, mixture), self._group.sum, residual)

    def linear(self, x: Tensor, weight: Matrix, bias: Vector | None = None, residual: Tensor | None = None) -> Tensor:
        if residual is None:
            return self._ops.linear(x, weight, bias)
        part = self._ops.linear(x, weight, None if self._group.rank else bias)
        return self._ops.sum_ranks(part, self._group.sum, residual)


class Sharding(ShardSpec):
    """`neighbours` counts the ranks on this machine."""

    def __init__(self, shard: Shard, group: Group, neighbours: int) -> None:
        self._shard = shard
        self._group = group
        self._neighbours = neighbours

    def checkpoint(self, whole: Checkpoint) -> Checkpoint:
        config = replace(whole.config, architecture=self._shard.architecture)
        return replace(whole, config=config, open_tensors=lambda: ShardTensors(whole.open_tensors(), self._shard))

    def ops(self, ops: Ops) -> Ops:
        return cast(Ops, ShardOps(ops, self._group))

    def host_memory(self, available: int) -> int:
        return available // self._neighbours

    def agree(self, limits: Limits) -> Limits:
        """Rank 0's, with the smallest pools and the smallest step."""
        offers = self._group.exchange(limits)
        return replace(
            offers[0],
            max_total_tokens=min(offer.max_total_tokens for offer in offers),
            max_window_tokens=min(offer.max_window_tokens for offer in offers),
            chunked_prefill_size=min(offer.chunked_prefill_size for offer in offers),
        )
