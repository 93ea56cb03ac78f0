"""Makes a rank build its shard as a smaller model, so that model code need not know about ranks."""

import math
from collections.abc import Mapping, Set

import numpy as np
from msgspec.structs import replace

from headrace.backends.ops import HostArray, HostMatrix, Ops
from headrace.backends.quantized import Quantized
from headrace.core.info import Limits
from headrace.models.loading.checkpoint import Checkpoint
from headrace.models.weights.parameters import Parameter
from headrace.models.weights.storage import Precision
from headrace.models.weights.tensors import Safetensors, Tensors
from headrace.runner.distributed.collectives import RankGroup
from headrace.runner.distributed.shard_layout import Shard, TensorSlice
from headrace.runner.distributed.shard_ops import ShardOps
from headrace.runner.shard_spec import ShardSpec


class ShardTensors:
    """`Tensors` that read only one rank's slice of each tensor."""

    def __init__(self, full: Tensors, shard: Shard) -> None:
        self._full = full
        self._shard = shard

    @property
    def unread(self) -> Set[str]:
        return self._full.unread

    def __contains__(self, name: str) -> bool:
        return name in self._full

    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {name: shape for name, shape in self._full.shapes().items() if self._shard.holds(name)}
        for name, shape in shapes.items():
            if tensor_slice := self._shard.slice_of(name):
                shapes[name] = (*shape[: tensor_slice.axis], len(tensor_slice.span), *shape[tensor_slice.axis + 1 :])
        return shapes

    def nbytes(self, precision: Precision) -> int:
        local, full = (sum(map(math.prod, each.shapes().values())) for each in (self, self._full))
        return self._full.nbytes(precision) * local // max(full, 1)

    def read(self, name: str, shape: tuple[int, ...]) -> HostMatrix:
        if not self._shard.holds(name):
            # Only rank 0 holds the embedding table and the LM head, and the other ranks get zeros in their place. One
            # row of the real tensor is read to learn its dtype, because a GPU's activations take their dtype from the
            # table.
            first_row = self._read(name, shape, TensorSlice(0, range(1), self._shard.full_model.vocab_size))
            return _zeros_like(first_row, shape[0])
        tensor_slice = self._shard.slice_of(name)
        return self._read(name, shape, tensor_slice) if tensor_slice else self._full.read(name, shape)

    def _read(self, name: str, shape: tuple[int, ...], tensor_slice: TensorSlice) -> HostMatrix:
        if isinstance(self._full, Safetensors):
            return self._full.read_part(name, tensor_slice.full_shape(shape), tensor_slice.axis, tensor_slice.span)
        return tensor_slice.take(self._full.read(name, tensor_slice.full_shape(shape)))


def _zeros_like(row: HostMatrix, rows: int) -> HostMatrix:
    def zeros(like: HostArray) -> HostArray:
        return np.zeros((rows, like.shape[1]), like.dtype)

    return row.map_arrays(zeros) if isinstance(row, Quantized) else zeros(row)


class RankShardSpec(ShardSpec):
    """The `ShardSpec` of one tensor-parallel rank. `num_local_ranks` counts the ranks on this node."""

    def __init__(self, shard: Shard, group: RankGroup, num_local_ranks: int) -> None:
        self._shard = shard
        self._group = group
        self._num_local_ranks = num_local_ranks

    @property
    def embeds_inputs(self) -> bool:
        return self._shard.rank == 0

    def checkpoint(self, full: Checkpoint) -> Checkpoint:
        config = replace(full.config, architecture=self._shard.architecture)
        return replace(full, config=config, open_tensors=lambda: ShardTensors(full.open_tensors(), self._shard))

    def ops(self, ops: Ops, parameters: Mapping[str, Parameter]) -> Ops:
        return ShardOps(ops, self._shard, parameters, self._group.all_reduce)

    def host_memory(self, available: int) -> int:
        return available // self._num_local_ranks

    def agree_on_limits(self, limits: Limits) -> Limits:
        """Returns rank 0's limits, with the smallest pools, batch and chunked prefill size of any rank."""
        offers = self._group.all_gather_object(limits)
        by_group = zip(*(offer.pools for offer in offers), strict=True)
        return replace(
            offers[0],
            pools=tuple(min(pools, key=lambda pool: (pool.tokens, pool.state_slots)) for pools in by_group),
            max_running_requests=min(offer.max_running_requests for offer in offers),
            chunked_prefill_size=min(offer.chunked_prefill_size for offer in offers),
        )
