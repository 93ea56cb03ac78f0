"""What the backends share for recurrent layers: a step's state slots, the columns of a layer's input, and the store."""

from collections.abc import Sequence
from typing import Final, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.backends.ops import StateShape
from headrace.core.cache_group import PoolSpec
from headrace.core.kv_store import KvLayout, PageBytes

NO_STATE: Final = -1  # in place of a state slot


class RecurrentInputs(Struct):
    """The per-step input of a recurrent cache group, which has state slots and ignores its page tables.

    A sequence starts from the state in its source slot. It first *replays* the leading `num_replayed` draft tokens of
    its batch slot's draft record, which have no outputs, and then runs its own tokens. Its last `num_drafts` tokens get
    outputs, but the state that is stored stops before them. Their inputs replace the draft record, so that a later step
    can replay those that were accepted. A step without draft tokens leaves the record as it is.

    No slot is written twice in a step, and no sequence reads a slot that another one writes. Several may read the same.
    """

    source_slots: NDArray[np.int32]  # [sequences]; `NO_STATE` starts from zeros
    target_slots: NDArray[np.int32]  # [sequences]: where the state is stored; `NO_STATE` discards it
    num_replayed: NDArray[np.int32]  # [sequences]
    num_drafts: NDArray[np.int32]  # [sequences]
    # [checkpoints, 3]: a sequence's index, an offset and a slot, in ascending order of sequence and then of offset. The
    # slot receives the state after `offset` tokens. Replayed tokens count, so 0 is the source's state, and the largest
    # offset is that of the target's.
    checkpoints: NDArray[np.int32]

    @classmethod
    def of(
        cls,
        source_slots: Sequence[int],
        target_slots: Sequence[int],
        num_replayed: Sequence[int] | None = None,
        num_drafts: Sequence[int] | None = None,
        checkpoints: Sequence[tuple[int, int, int]] = (),
    ) -> "RecurrentInputs":
        zeros = [0] * len(source_slots)
        columns = np.array([source_slots, target_slots, num_replayed or zeros, num_drafts or zeros], np.int32)
        return cls(columns[0], columns[1], columns[2], columns[3], np.array(checkpoints, np.int32).reshape(-1, 3))

    def check(self, counts: NDArray[np.int32], pool: PoolSpec) -> None:
        """Raises `ValueError` unless these inputs suit the pool, and sequences that have `counts` tokens."""
        sources, targets, replayed, drafts = self.source_slots, self.target_slots, self.num_replayed, self.num_drafts
        if any(column.shape != counts.shape for column in (sources, targets, replayed, drafts)):
            raise ValueError("the recurrent inputs need one entry for each sequence")
        if ((replayed < 0) | (drafts < 0) | (np.maximum(replayed, drafts) > pool.max_draft_tokens)).any():
            raise ValueError("a number of draft tokens is outside the draft record")
        if (drafts > counts).any():
            raise ValueError("a sequence has more draft tokens than tokens")
        sequences, offsets, checkpoint_slots = self.checkpoints.T.astype(np.int64)
        if ((sequences < 0) | (sequences >= len(counts))).any():
            raise ValueError("a checkpoint belongs to no sequence")
        if ((offsets < 0) | (offsets > (replayed + counts - drafts)[sequences])).any():
            raise ValueError("a checkpoint's offset is outside its sequence")
        if (np.diff((sequences << 32) + offsets) < 0).any():
            raise ValueError("the checkpoints are out of order")
        storing, reading = np.flatnonzero(targets != NO_STATE), np.flatnonzero(sources != NO_STATE)
        written = np.concatenate([targets[storing], checkpoint_slots])
        slots = np.concatenate([written, sources[reading]])
        if ((slots < 0) | (slots >= pool.state_slots)).any():
            raise ValueError("a state slot is outside the pool")
        writers = dict(zip(written.tolist(), [*storing.tolist(), *sequences.tolist()], strict=True))
        if len(writers) < len(written):
            raise ValueError("a state slot is written twice")
        readers = zip(sources[reading].tolist(), reading.tolist(), strict=True)
        if any(writers.get(slot, reader) != reader for slot, reader in readers):
            raise ValueError("a state slot is read by one sequence and written by another")


class StateStore:
    """The `KvStore` of a pool of state slots in host memory. A slot is a page, and each group of heads is a KV head."""

    def __init__(self, layout: KvLayout, slots: PageBytes) -> None:
        self.layout = layout
        self._slots = slots

    def read(self, pages: Sequence[int], tokens: int) -> PageBytes:
        """Returns whole slots, whatever `tokens` is."""
        return self._slots[list(pages)]

    def write(self, pages: Sequence[int], data: PageBytes) -> None:
        self._slots[list(pages)] = data


class ConvColumns(NamedTuple):
    """Where the queries, keys and values begin among a layer's convolution channels.

    Mamba2's C, B and x play the parts of the gated delta net's queries, keys and values.
    """

    queries: int
    keys: int
    values: int

    @classmethod
    def of(cls, shape: StateShape) -> "ConvColumns":
        if shape.kind == "mamba2":
            return cls(shape.value_width + shape.key_width, shape.value_width, 0)
        return cls(0, shape.key_width, 2 * shape.key_width)
