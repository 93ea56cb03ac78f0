"""A recurrent cache group on the GPU: its state slots, and the tables that tell the kernels about a step."""

from typing import NamedTuple, cast

import numpy as np
import torch

from headrace.backends.backend import Batch, CacheGroup
from headrace.backends.cuda.attention_planner import Integers, padded
from headrace.backends.cuda.kernels.recurrent import SOURCE, LayerPool, LayerWeights
from headrace.backends.cuda.weights import values_of
from headrace.backends.ops import CausalConv, DeltaNetWeights, Mamba2Weights, StateShape
from headrace.backends.recurrent import NO_STATE, RecurrentInputs
from headrace.core.cache_group import PoolSpec
from headrace.utils.integers import ceil_div


class RecurrentPlan(NamedTuple):
    """The host's form of `RecurrentTables`. Each table is a multiple of 16 bytes."""

    tables: tuple[Integers, Integers, Integers]
    history_rows: int


class StatePool:
    """The float32 state slots and draft records, which keep their addresses so that CUDA graphs can use them.

    Steps run in the order of the stream, so one can be queued while the previous step has yet to write its state.
    """

    def __init__(
        self, torch_device: torch.device, index: int, group: CacheGroup, spec: PoolSpec, batch_slots: int
    ) -> None:
        self.index, self.shape, self._spec = index, cast(StateShape, group.state), spec
        layers, groups = len(group.layers), self.shape.groups
        slots = layers, spec.state_slots, groups, self.shape.state_floats // groups
        self.states = torch.empty(slots, dtype=torch.float32, device=torch_device)
        self._drafts = self.states.new_zeros((layers, batch_slots, spec.max_draft_tokens, self.shape.draft_floats))
        self.layers = {layer: LayerPool(self.states[at], self._drafts[at]) for at, layer in enumerate(group.layers)}

    def fits_a_graph(self, batch: Batch, size: int) -> bool:
        """Returns whether the tables of a CUDA graph for `size` tokens have room for the batch's checkpoints."""
        return len(self._inputs_of(batch).checkpoints) <= size

    def plan(self, batch: Batch, size: int | None) -> RecurrentPlan:
        """Checks the batch's recurrent inputs, and builds their tables. A graph's `size` fixes their shapes."""
        inputs, counts = self._inputs_of(batch), np.diff(batch.query_start_loc)
        inputs.check(counts, self._spec)
        self._check_records(batch.batch_slots[(inputs.num_replayed > 0) | (inputs.num_drafts > 0)])
        window, indexes = self.shape.conv_kernel - 1, np.arange(len(counts))
        ends = inputs.num_replayed + counts
        first_drafts, end_rows = ends - inputs.num_drafts, np.cumsum(window + ends)
        # A sequence's checkpoints are followed by its target, and then by its end, where nothing is stored.
        targets = np.stack([indexes, first_drafts, inputs.target_slots], axis=1)
        discards = np.stack([indexes, ends, np.full_like(indexes, NO_STATE)], axis=1)
        stores = np.concatenate([inputs.checkpoints, targets, discards])
        stores = stores[np.argsort(stores[:, 0], kind="stable")]
        store_ranges = (np.searchsorted(stores[:, 0], indexes, side) for side in ("left", "right"))
        starts = end_rows - ends, batch.query_start_loc[:-1], inputs.num_replayed, first_drafts
        sequences = padded(
            np.stack([*starts, inputs.source_slots, batch.batch_slots, *store_ranges], axis=1), size or len(counts)
        )
        sequences[len(counts) :, SOURCE.value] = NO_STATE  # a padding sequence reads no slot
        token_sequences = np.full(ceil_div(size or len(batch.tokens), 4) * 4, -1)
        token_sequences[: len(batch.tokens)] = np.repeat(indexes, counts)
        store_table = padded(stores[:, 1:], ceil_div(3 * size if size else len(stores), 2) * 2)
        history_rows = size * (window + self._spec.max_draft_tokens + 1) if size else int(end_rows[-1])
        return RecurrentPlan((token_sequences, sequences, store_table), history_rows)

    def _inputs_of(self, batch: Batch) -> RecurrentInputs:
        inputs = batch.group_inputs.get(self.index)
        if isinstance(inputs, RecurrentInputs):
            return inputs
        if len(batch.tokens):
            raise ValueError("a batch for a model with recurrent layers needs recurrent inputs")
        return RecurrentInputs.of([], [])  # the empty batch that a graph is captured with

    def _check_records(self, batch_slots: Integers) -> None:
        if ((batch_slots < 0) | (batch_slots >= self._drafts.shape[1])).any():
            raise ValueError("a batch slot has no draft record")
        if len(np.unique(batch_slots)) < len(batch_slots):
            raise ValueError("two sequences use the same draft record")


def layer_weights(conv: CausalConv, weights: DeltaNetWeights | Mamba2Weights | None = None) -> LayerWeights:
    found = LayerWeights(values_of(conv.weight), values_of(conv.bias))
    if weights:
        a_log, dt_bias, norm = values_of(weights.a_log), values_of(weights.dt_bias), values_of(weights.norm.weight)
        found = found._replace(a_log=a_log, dt_bias=dt_bias, norm=norm, eps=weights.norm.eps)
    if isinstance(weights, Mamba2Weights):
        found = found._replace(skip=values_of(weights.skip), dt_limits=weights.dt_limits)
    return found
