"""Decides which slice of each tensor a rank holds."""

import re
from itertools import accumulate, pairwise
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from headrace.backends.backend import CacheGroup
from headrace.backends.ops import HeadShape, HostMatrix, LoraWeights, StateShape
from headrace.backends.quantized import INPUT_MULTIPLE, Quantized, dequantize
from headrace.core.errors import LaunchError
from headrace.models.architecture import Architecture
from headrace.models.families.deepseek import DeepseekMoe, DeepseekV3
from headrace.models.families.llada2 import Llada2
from headrace.models.families.unlimited_ocr import UnlimitedOcr
from headrace.models.hybrid import Hybrid
from headrace.models.layers.recurrent import RECURRENT_MODULES
from headrace.runner.distributed.recurrent_layout import split_axis

_VOCABULARY_TENSORS: Final = ("embed_tokens.weight", "embed_tokens_per_layer.weight", "lm_head.weight")
_LAYER: Final = re.compile(r"(?:model\.)?layers\.(\d+)\.")
_RECURRENT_TENSOR: Final = re.compile(rf"\blayers\.\d+\.(?:{'|'.join(RECURRENT_MODULES.values())})\.(.+)")
_SHARED_EXPERT: Final = re.compile(r"\.shared_experts?\.")
_DUMMY_VOCAB_SIZE: Final = 64  # the vocabulary size of the all-zero embedding table on ranks other than 0


class TensorSlice(Struct, frozen=True):
    """A range of a tensor's outputs (axis 0, column-parallel) or of its inputs (axis 1, row-parallel)."""

    axis: int
    span: range
    length: int  # the length of that axis in the whole tensor

    @property
    def index(self) -> tuple[slice, ...]:
        return (*[slice(None)] * self.axis, slice(self.span.start, self.span.stop))

    def full_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the shape of the whole tensor, given that of this slice."""
        return (*shape[: self.axis], self.length, *shape[self.axis + 1 :])

    def take(self, values: HostMatrix) -> HostMatrix:
        """Returns this slice of a whole tensor. A quantized tensor that cannot be cut there is dequantized."""
        if not isinstance(values, Quantized):
            return values[self.index]
        part = values.columns(self.span) if self.axis else values.rows(self.index[0])
        return part or dequantize(values)[self.index]

    def take_lora(self, pair: LoraWeights) -> LoraWeights:
        """Slices an adapter like its base weight: `lora_A` if that is row-parallel, and otherwise `lora_B`."""
        return replace(pair, down=pair.down[self.index]) if self.axis else replace(pair, up=pair.up[self.index])


class Shard(Struct, frozen=True):
    """One rank's attention heads, and its range of the intermediate units of each MLP and expert.

    Only rank 0 holds the embedding table and the LM head, so no logits are gathered and no second sampler can disagree
    with the first. In exchange, the other ranks idle during the LM head, and rank 0 has less memory for its KV pool.
    """

    full_model: Architecture
    rank: int
    num_ranks: int
    inner: range  # this rank's intermediate units in a dense MLP
    expert: range  # this rank's intermediate units in each expert
    shared_expert: range  # the same for a shared expert whose size has a config field of its own

    def query_heads(self, heads: HeadShape) -> range:
        """Returns this rank's query heads in a layer that has `heads` in all."""
        return _split_heads(heads, self.num_ranks)[self.rank][0]

    def kv_heads(self, heads: HeadShape) -> range:
        return _split_heads(heads, self.num_ranks)[self.rank][1]

    def kv_replicas(self, heads: HeadShape) -> int:
        """Returns the number of ranks that hold this rank's KV heads."""
        return [kv for _, kv in _split_heads(heads, self.num_ranks)].count(self.kv_heads(heads))

    def state_groups(self, state: StateShape) -> range:
        """Returns this rank's groups of heads in a recurrent layer.

        Mamba2 normalizes each group as a whole, so a group is never split. If there are fewer groups than ranks, every
        rank runs the whole layer.
        """
        return _split_evenly(state.groups, self.num_ranks)[self.rank] if self._splits(state) else range(state.groups)

    def cached_heads(self, group: CacheGroup) -> range:
        """Returns the heads of a cache group's `KvStore` that this rank holds."""
        return self.state_groups(group.state) if group.state else self.kv_heads(group.heads)

    @property
    def architecture(self) -> Architecture:
        """The smaller model that this rank builds."""
        full_model, heads = self.full_model, self._local_heads(self.full_model.heads)
        expert_units = {"moe_intermediate_size": self.expert, "shared_expert_intermediate_size": self.shared_expert}
        expert_sizes = {field: len(units) for field, units in expert_units.items() if getattr(full_model, field, None)}
        return replace(
            replace(full_model, **expert_sizes),
            rank_groups=tuple(map(self._local_group, full_model.cache_groups())),
            num_attention_heads=heads.query,
            num_key_value_heads=heads.kv,
            head_dim=heads.size,
            intermediate_size=len(self.inner),
            vocab_size=min(full_model.vocab_size, _DUMMY_VOCAB_SIZE) if self.rank else full_model.vocab_size,
        )

    def holds(self, name: str) -> bool:
        """Returns whether this rank holds any of the named tensor. Only rank 0 holds the embeddings and LM head."""
        return self.rank == 0 or not name.endswith(_VOCABULARY_TENSORS)

    def slice_of(self, name: str) -> TensorSlice | None:
        """Returns this rank's slice of the named tensor, or None if the tensor is not sharded."""
        full_model, layer = self.full_model, _LAYER.match(name)
        if layer is None:
            return None  # Only the decoder's layers are sharded, and not those of a vision encoder.
        if isinstance(full_model, Hybrid) and (recurrent := _RECURRENT_TENSOR.search(name)):
            return self._recurrent_slice(full_model.state_shape, recurrent[1])
        # A checkpoint may have extra layers that the model does not use.
        is_in_model = int(layer[1]) < full_model.num_hidden_layers
        heads = full_model.layer_heads(int(layer[1])) if is_in_model else full_model.heads
        query_head_size = value_head_size = heads.size
        factor = full_model.mlp_width_factor(int(layer[1])) if is_in_model else 1
        inner = _scaled(self.inner, factor), full_model.intermediate_size * factor
        if ".experts." in name:
            inner = self.expert, _expert_intermediate_size(full_model)
        if _SHARED_EXPERT.search(name):
            inner = self.shared_expert, _shared_expert_size(full_model)
        if isinstance(full_model, DeepseekV3):
            query_head_size, value_head_size = (
                full_model.qk_nope_head_dim + full_model.qk_rope_head_dim,
                full_model.v_head_dim,
            )
        if isinstance(full_model, DeepseekMoe | Llada2 | UnlimitedOcr) and ".shared_experts." in name:
            inner = (
                _scaled(self.expert, full_model.n_shared_experts),
                _expert_intermediate_size(full_model) * full_model.n_shared_experts,
            )
        match name.split(".")[-2:]:
            case ["q_proj" | "q_b_proj" | "output_gate", _]:
                return self._by_head(heads, 0, query_head_size)
            case ["k_proj" | "v_proj", _]:
                return self._by_kv_head(heads)
            case ["q_norm", _] if full_model.qk_norm_spans_heads:
                return self._by_head(heads, 0, heads.size)
            case ["k_norm", _] if full_model.qk_norm_spans_heads:
                return self._by_kv_head(heads)
            case ["kv_b_proj", absorbed]:
                return self._by_head(heads, 0, heads.size if absorbed == "keys" else value_head_size)
            case [_, "sinks"]:
                return self._by_head(heads, 0, 1)
            case ["o_proj", "weight"]:
                return self._by_head(heads, 1, value_head_size)
            case ["gate_proj" | "up_proj", _]:
                return TensorSlice(0, *inner)
            case ["down_proj", "weight"]:
                return TensorSlice(1, *inner)
        return None

    def is_row_parallel(self, name: str) -> bool:
        """Returns whether the named matrix is split by inputs, so that each rank's output is a partial sum."""
        tensor_slice = self.slice_of(name)
        return tensor_slice is not None and tensor_slice.axis == 1

    def _splits(self, state: StateShape) -> bool:
        return state.groups >= self.num_ranks

    def _recurrent_slice(self, state: StateShape, tensor: str) -> TensorSlice | None:
        if not self._splits(state) or (split := split_axis(state, tensor)) is None:
            return None
        axis, length = split
        return TensorSlice(axis, _scaled(self.state_groups(state), length // state.groups), length)

    def _local_group(self, group: CacheGroup) -> CacheGroup:
        if (state := group.state) is None:
            return replace(group, heads=self._local_heads(group.heads))
        groups = len(self.state_groups(state))
        local = replace(state, groups=groups, heads=state.heads // state.groups * groups)
        return CacheGroup.recurrent(group.layers, local)

    def _local_heads(self, heads: HeadShape) -> HeadShape:
        return replace(heads, query=len(self.query_heads(heads)), kv=len(self.kv_heads(heads)))

    def _by_kv_head(self, heads: HeadShape) -> TensorSlice:
        return TensorSlice(0, _scaled(self.kv_heads(heads), heads.size), heads.kv * heads.size)

    def _by_head(self, heads: HeadShape, axis: int, size: int) -> TensorSlice:
        return TensorSlice(axis, _scaled(self.query_heads(heads), size), heads.query * size)


def split_model(full_model: Architecture, ranks: int) -> list[Shard]:
    """Returns each rank's shard. Raises `LaunchError` if the model cannot be split that many ways."""
    attention_groups = (group for group in full_model.cache_groups() if not group.state)
    fewest_heads = min(full_model.heads.query, *(group.heads.query for group in attention_groups))
    inner, experts = (
        full_model.intermediate_size,
        (_expert_intermediate_size(full_model), _shared_expert_size(full_model)),
    )
    for count, parts in (fewest_heads, "attention heads"), (inner, "MLP units"), (min(experts), "units in an expert"):
        if ranks > count:
            raise LaunchError(f"--tp-size {ranks} is more than the model's {count} {parts}")
    per_rank = zip(*(_split_units(units, ranks) for units in (inner, *experts)), strict=True)
    return [Shard(full_model, rank, ranks, *units) for rank, units in enumerate(per_rank)]


def _expert_intermediate_size(full_model: Architecture) -> int:
    return getattr(full_model, "moe_intermediate_size", None) or full_model.intermediate_size


def _shared_expert_size(full_model: Architecture) -> int:
    return getattr(full_model, "shared_expert_intermediate_size", None) or _expert_intermediate_size(full_model)


def _split_units(units: int, ranks: int) -> list[range]:
    # Split at multiples of `INPUT_MULTIPLE` where possible, so that no quantization block is cut.
    alignment = INPUT_MULTIPLE if units >= ranks * INPUT_MULTIPLE else 1
    *first, last = (_scaled(each, alignment) for each in _split_evenly(units // alignment, ranks))
    return [*first, range(last.start, units)]


def _split_heads(heads: HeadShape, ranks: int) -> list[tuple[range, range]]:
    """Returns each rank's query heads and KV heads. With more ranks than KV heads, the KV heads are replicated."""
    queries_per_kv_head = heads.query // heads.kv
    if ranks <= heads.kv:
        return [(_scaled(kv, queries_per_kv_head), kv) for kv in _split_evenly(heads.kv, ranks)]
    return [
        (queries, range(head, head + 1))
        for head, replicas in enumerate(_split_evenly(ranks, heads.kv))
        for queries in _split_evenly(queries_per_kv_head, len(replicas), start=head * queries_per_kv_head)
    ]


def _split_evenly(count: int, parts: int, start: int = 0) -> list[range]:
    """Splits `count` items into nearly equal ranges. The smaller ones come first, since rank 0 has other work too."""
    sizes = [(count + part) // parts for part in range(parts)]
    return [range(*ends) for ends in pairwise(accumulate(sizes, initial=start))]


def _scaled(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)
