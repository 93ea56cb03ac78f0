"""RoPE, the KV slots that each token attends to, and attention over them."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.backends.backend import AnswerWindows, Batch, KvShape
from headrace.backends.ops import HeadShape
from headrace.backends.reference.kv import Floats, Kv
from headrace.backends.reference.recurrent import LayerState, StatePool
from headrace.backends.reference.sparse import SparseKv
from headrace.core.step import PAGE_TOKENS


class Step(Struct):
    """What a `Context` handle holds."""

    batch: Batch
    shape: KvShape
    pools: Mapping[int, Kv]  # by cache group
    sparse: SparseKv | None = None  # replaces the pools of the groups that sparse attention uses
    states: StatePool | None = None  # the pool of the recurrent group

    def positions(self) -> list[int]:
        sequences = zip(self.batch.start_positions, np.diff(self.batch.query_start_loc), strict=True)
        return [position for start, count in sequences for position in range(start, start + count)]

    def pool(self, layer: int) -> tuple[Kv, int]:
        group, index = self.shape.place(layer)
        return self.pools[group], index

    def scan(self, layer: int, rows: Floats, advance: Callable[[LayerState, Floats], Floats]) -> Floats:
        assert self.states
        return self.states.scan(self.batch, layer, rows, advance)

    def slots(
        self, layer: int, block: int = 1, lookahead: NDArray[np.int32] | None = None
    ) -> Iterator[NDArray[np.int64]]:
        """Yields, for each token, the KV slots that it attends to.

        A token sees the positions of its sequence below the next multiple of `block`, so a `block` of 1 is causal. The
        sliding window or answer window of the layer's cache group removes some of the earlier positions. With
        `lookahead`, each token instead sees that many positions after its own.
        """
        batch, (group, _) = self.batch, self.shape.place(layer)
        window, answers = self.shape.groups[group].sliding_window, batch.group_inputs.get(group)
        sequences = zip(batch.batch_slots, batch.start_positions, np.diff(batch.query_start_loc), strict=True)
        for sequence, (batch_slot, start, count) in enumerate(sequences):
            positions = np.arange(start + count)
            slots = (
                batch.page_tables[group, batch_slot, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
            )
            for row, end in enumerate(range(start + 1, start + count + 1), batch.query_start_loc[sequence]):
                if isinstance(answers, AnswerWindows):
                    yield np.delete(slots[:end], slice(answers.starts[sequence], max(0, end - answers.window)))
                else:
                    ahead = -end % block if lookahead is None else lookahead[row]
                    yield slots[max(0, end - window) if window else 0 : end + ahead]


class RotaryEmbedding(Struct):
    frequencies: Floats
    scale: float
    axes: NDArray[np.int32] | None

    def angles(self, step: Step) -> Floats:
        """Returns the rotation angles, `[tokens, pairs]`."""
        mrope_positions = step.batch.rotary_positions
        positions = (
            np.array(step.positions())[:, None]
            if self.axes is None or mrope_positions is None
            else mrope_positions[self.axes].T
        )
        frequencies = self.frequencies
        if frequencies.ndim == 2:
            frequencies = frequencies[0 if step.batch.long_rope is None else step.batch.long_rope]
        return positions.astype(np.float32) * frequencies

    def apply(self, heads: Floats, angles: Floats) -> Floats:
        cos, sin = np.cos(angles) * self.scale, np.sin(angles) * self.scale
        first, second, rest = np.split(heads, [len(angles), 2 * len(angles)], axis=-1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


class AttentionSoftmax(Struct):
    scale: float
    cap: float | None = None
    sinks: Floats | None = None

    def weights(self, products: Floats) -> Floats:
        """Turns query-key products into softmax weights. Both are `[kv heads, query heads of each, positions]`."""
        scores = products * np.float32(self.scale)
        if self.cap is not None:
            scores = np.tanh(scores / self.cap) * self.cap
        if self.sinks is not None:
            scores = np.concatenate([scores, self.sinks.reshape(*scores.shape[:2], 1)], axis=-1)
        powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
        probabilities: Floats = powers / powers.sum(axis=-1, keepdims=True)
        return probabilities[..., : products.shape[-1]]


def attend(
    step: Step, queries: Floats, layer: int, heads: HeadShape, softmax: AttentionSoftmax, bidirectional: bool
) -> Floats:
    (kv, index), outputs = step.pool(layer), []
    block = (
        int((step.batch.start_positions + np.diff(step.batch.query_start_loc)).max())
        if bidirectional
        else step.shape.block
    )
    lookahead = step.batch.image_lookahead if layer in step.shape.bidirectional_image_layers else None
    for row, slots in zip(queries, step.slots(layer, block, lookahead), strict=True):
        keys = kv.keys[index, slots].transpose(1, 2, 0)  # [kv heads, size, positions]
        values = kv.values[index, slots].transpose(1, 0, 2)  # [kv heads, positions, value size]
        query = row.reshape(heads.kv, -1, heads.size)  # [kv heads, query heads of each, size]
        outputs.append((softmax.weights(query @ keys) @ values).ravel())
    return np.stack(outputs)
