"""The recurrent layers, one token at a time, and their pool of state slots."""

from collections.abc import Callable

import numpy as np

from headrace.backends.backend import Batch, CacheGroup
from headrace.backends.ops import L2_NORM_EPS, StateShape
from headrace.backends.recurrent import NO_STATE, ConvColumns, RecurrentInputs, StateStore
from headrace.backends.reference.activations import ACTIVATIONS
from headrace.backends.reference.kv import Floats
from headrace.core.cache_group import PoolSpec

silu = ACTIVATIONS["silu"]


class LayerState:
    """One layer's state for one sequence, in a copy of its part of a slot, `[groups, floats of a group]`."""

    def __init__(self, shape: StateShape, stored: Floats) -> None:
        self.shape, self.stored = shape, stored
        window, matrices = np.split(stored, [shape.window_floats // shape.groups], axis=1)
        # Both are views of `stored`.
        self._window = window.reshape(shape.groups, shape.conv_kernel - 1, shape.conv_channels // shape.groups)
        self._matrices = matrices.reshape(shape.groups, shape.heads // shape.groups, shape.key_size, shape.value_size)
        # The convolution channels of each group: its queries, its keys, then its heads' values.
        parts = zip(ConvColumns.of(shape), (shape.key_width, shape.key_width, shape.value_width), strict=True)
        self._channels = np.hstack(
            [np.arange(start, start + width).reshape(shape.groups, width // shape.groups) for start, width in parts]
        )

    def convolve(self, x: Floats, weight: Floats, bias: Floats | None) -> Floats:
        """Returns the convolution at the next token, as `[groups, channels of a group]`, and moves the window on."""
        inputs = np.concatenate([self._window, x[self._channels][:, None]], axis=1)
        self._window[:] = inputs[:, 1:]
        taps = weight.reshape(-1, self.shape.conv_kernel)[self._channels].transpose(0, 2, 1)
        result: Floats = (inputs * taps).sum(axis=1)
        return result if bias is None else result + bias[self._channels]

    def delta_rule(self, convolved: Floats, decay: Floats, beta: Floats) -> Floats:
        """Advances the matrices by one token of a gated delta net, and returns its `[heads, value_size]` outputs."""
        queries, keys, values = self._split(convolved)
        queries, keys = (x / np.sqrt((x * x).sum(axis=2, keepdims=True) + L2_NORM_EPS) for x in (queries, keys))
        self._matrices *= self._by_head(decay)
        self._matrices += keys * (values - self._read(keys)) * self._by_head(beta)
        return self._read(queries * self.shape.key_size**-0.5).reshape(self.shape.heads, -1)

    def selective_scan(self, convolved: Floats, decay: Floats, dt: Floats, skip: Floats) -> Floats:
        """Advances the matrices by one token of Mamba2, and returns its `[heads, value_size]` outputs."""
        c, b, x = self._split(convolved)
        self._matrices *= self._by_head(decay)
        self._matrices += b * (x * self._by_head(dt))
        return (self._read(c) + x * self._by_head(skip)).reshape(self.shape.heads, -1)

    def _split(self, convolved: Floats) -> tuple[Floats, Floats, Floats]:
        """Returns the queries, keys and values, in shapes that broadcast against the matrices."""
        shape = self.shape
        queries, keys, values = np.split(convolved, [shape.key_size, 2 * shape.key_size], axis=1)
        return queries[:, None, :, None], keys[:, None, :, None], values.reshape(shape.groups, -1, 1, shape.value_size)

    def _by_head(self, scalars: Floats) -> Floats:
        return scalars.reshape(self.shape.groups, -1, 1, 1)

    def _read(self, keys: Floats) -> Floats:
        result: Floats = (self._matrices * keys).sum(axis=2, keepdims=True)
        return result


def softplus(x: Floats) -> Floats:
    result: Floats = np.logaddexp(x, np.float32(0))
    return result


class StatePool:
    """The state slots and draft records of a recurrent cache group."""

    def __init__(self, index: int, group: CacheGroup, spec: PoolSpec) -> None:
        assert group.state
        self.shape = shape = group.state
        self._index, self._layers, self._spec = index, group.layers, spec
        group_floats = shape.state_floats // shape.groups
        self._slots = np.zeros((spec.state_slots, shape.groups, len(group.layers), group_floats), np.float32)
        self._drafts: dict[tuple[int, int], Floats] = {}  # the draft tokens' input rows, by layer and batch slot
        layout = group.layout("reference", "float32", group.bytes_per_slot // shape.groups)
        slot_bytes = self._slots.view(np.uint8).reshape(spec.state_slots, layout.heads, layout.head_bytes)
        self.store = StateStore(layout, slot_bytes)

    def scan(self, batch: Batch, layer: int, rows: Floats, advance: Callable[[LayerState, Floats], Floats]) -> Floats:
        """Runs a layer over each sequence's `rows`. `advance` applies one row to a state, and returns its output."""
        inputs, slots = batch.group_inputs.get(self._index), self._slots[:, :, self._layers.index(layer)]
        if not isinstance(inputs, RecurrentInputs):
            raise ValueError("a batch for a model with recurrent layers needs recurrent inputs")
        inputs.check(np.diff(batch.query_start_loc), self._spec)
        outputs = []
        for sequence, own_rows in enumerate(np.split(rows, batch.query_start_loc[1:-1])):
            record_key, source = (layer, int(batch.batch_slots[sequence])), inputs.source_slots[sequence]
            num_replayed, num_drafts = inputs.num_replayed[sequence], inputs.num_drafts[sequence]
            replayed = self._drafts.get(record_key, rows[:0])[:num_replayed]
            if len(replayed) < num_replayed:
                raise ValueError("a sequence replays draft tokens that were never recorded")
            if num_drafts:
                self._drafts[record_key] = own_rows[-num_drafts:].copy()
            stores = [(offset, slot) for owner, offset, slot in inputs.checkpoints if owner == sequence]
            stores.append((num_replayed + len(own_rows) - num_drafts, inputs.target_slots[sequence]))
            zeros = np.zeros(slots.shape[1:], np.float32)
            state = LayerState(self.shape, zeros if source == NO_STATE else slots[source].copy())
            for offset, row in enumerate([*replayed, *own_rows, None]):
                slots[[slot for at, slot in stores if at == offset and slot != NO_STATE]] = state.stored
                if row is not None:
                    output = advance(state, row)
                    if offset >= num_replayed:
                        outputs.append(output.ravel())
        return np.stack(outputs)
