"""Plans attention as split-KV work items of similar cost, so that one long sequence does not leave the GPU idle."""

from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.backends.cuda.device import GpuSpec
from headrace.backends.cuda.kernels.attention import MERGE_COLUMNS, SPLIT_COLUMNS, AttentionTile, padded_size
from headrace.backends.ops import HeadShape
from headrace.utils.integers import ceil_div

Integers = NDArray[np.signedinteger]

_PROGRAMS_PER_SM: Final = 4
_A100_SHARED_BYTES: Final = 163 << 10


class AttentionPlan(NamedTuple):
    """The work of one launch of the attention kernel. `kernels.attention` lists the columns of the two tables."""

    tile: AttentionTile
    splits: Integers
    merges: Integers
    partials: int  # the number of partial results to allocate


class AttentionPlanner:
    """Turns a batch's sequences into the tables of splits and merges that the attention kernels read.

    Each sequence is cut into tiles of tokens. A decode token gets a narrow tile, which is memory-bound, and longer
    sequences get a wide one. If a tile attends to many keys, its key range is then cut into splits, so that all Triton
    programs have similar work. A merge combines the partial results of one tile's splits.

    In deterministic mode all sequences get the same tile and no key range is split. A row then goes through the same
    instructions over the same blocks of keys, whatever else is in the batch.
    """

    def __init__(
        self,
        spec: GpuSpec,
        heads: HeadShape,
        deterministic: bool,
        window: int = 0,
        bidirectional: bool = False,
        block: int = 1,
        has_answer_window: bool = False,
    ) -> None:
        self.heads: Final = heads
        self.has_answer_window: Final = has_answer_window
        group = heads.query // heads.kv
        if heads.latent:  # accumulators for all query heads would not fit in registers
            group = max(count for count in range(1, 17) if group % count == 0)
        # The tile sizes below are for a head size of up to 128, and shrink for larger heads.
        head_size_factor = max(1, padded_size(heads.value_size) // 128)
        # The pipeline is deep because loading keys takes two dependent loads, first a KV page's number and then its
        # contents, and the two share the pipeline's stages.
        narrow_stages = 5 if spec.shared_bytes >= _A100_SHARED_BYTES else 3
        # Before Hopper, both operands of `tl.dot` must be in registers, and a wide tile with 64 keys would not fit in
        # them.
        wide_keys = 64 if spec.is_hopper else 32
        masking = window, bidirectional, block, has_answer_window

        def tile(
            rows: int, keys: int, warps: int, stages: int, skips_masks: bool, min_split_keys: int | None
        ) -> AttentionTile:
            rows = max(rows, 1 << (group - 1).bit_length())
            keys = max(16, keys // head_size_factor)
            return AttentionTile(rows // group, group, rows, keys, warps, stages, skips_masks, min_split_keys, *masking)

        if heads.latent:
            self._narrow = self._wide = tile(16, 128, 4, 3, False, None if deterministic else 256)
        elif deterministic:
            # Above a head size of 256, the accumulators of 64 rows would not fit in the registers of four warps.
            rows, warps = (64, 4) if head_size_factor <= 2 else (32, 8)
            self._narrow = self._wide = tile(rows, wide_keys, warps, 3, False, None)
        else:
            self._narrow = tile(16, 64, 4, narrow_stages, False, 128)._replace(tokens=1)
            self._wide = tile(max(16, 128 // head_size_factor), wide_keys, 8, 5, True, 1024)
        # The number of splits that keeps the whole GPU busy. Splitting key ranges adds at most this many rows to the
        # table of splits, and needs at most twice this many partial results. `plan_padded` sizes its tables by these
        # bounds.
        self._target_splits = max(2, ceil_div(_PROGRAMS_PER_SM * spec.num_sms * group, heads.query))

    def plan(self, sequences: Integers, lookahead: Integers | None = None) -> list[AttentionPlan]:
        """Returns a plan for each tile shape in use.

        A row of `sequences` holds its first token's index, its token count, its first position and its batch slot.
        `lookahead` is `Batch.image_lookahead`.
        """
        single = sequences[:, 1] == 1
        if self._narrow is self._wide:
            return [self._plan(self._wide, sequences, lookahead)]
        groups = (self._wide, sequences[~single]), (self._narrow, sequences[single])
        return [self._plan(tile, members, lookahead) for tile, members in groups if len(members)]

    def plan_padded(self, sequences: Integers, ends: Integers, size: int) -> AttentionPlan:
        """Plans up to `size` single tokens for a CUDA graph, in tables whose shapes depend on `size` alone.

        `ends` holds the end position of the sequence that each token belongs to.
        """
        if (block := self._narrow.block) > 1:
            sequences = sequences.copy()
            sequences[:, 2] = _diffusion_block_ends(sequences[:, 2] + 1, block, ends) - 1
        tile, splits, merges, _ = self._plan(self._narrow, sequences)
        extra = self._target_splits if tile.min_split_keys else 0
        return AttentionPlan(tile, padded(splits, size + extra), padded(merges, min(size, extra)), 2 * extra)

    def _plan(self, tile: AttentionTile, sequences: Integers, lookahead: Integers | None = None) -> AttentionPlan:
        # Cut the sequences into tiles. A row of `tiles` has the same four columns as a row of `sequences`.
        sequence, tile_index = expand_counts((sequences[:, 1] + tile.tokens - 1) // tile.tokens)
        tiles, skipped = sequences[sequence], tile_index * tile.tokens
        tiles[:, 0] += skipped
        tiles[:, 1] = np.minimum(tiles[:, 1] - skipped, tile.tokens)
        tiles[:, 2] += skipped
        # Find the range of keys that each tile attends to.
        seen = sequences[sequence] if tile.bidirectional else tiles
        ends, begins = seen[:, 2] + seen[:, 1], np.zeros(len(tiles), np.int64)
        if lookahead is not None:
            ends += lookahead[tiles[:, 0] + tiles[:, 1] - 1]
        if tile.block > 1:
            ends = _diffusion_block_ends(ends, tile.block, sequences[sequence, 2] + sequences[sequence, 1])
        if tile.window and not tile.has_answer_window:
            begins = np.maximum(tiles[:, 2] - tile.window + 1, 0) // tile.keys * tile.keys

        # Cut each range into splits, whose length is a multiple of `tile.keys` that gives about the target number.
        keys_per_split = 2**31
        if tile.min_split_keys:
            total_keys = int((ends - begins).sum())
            even_share = ceil_div(total_keys, self._target_splits * tile.keys) * tile.keys
            keys_per_split = max(tile.min_split_keys, even_share)
        num_splits = -((begins - ends) // keys_per_split)  # each tile's keys divided by `keys_per_split`, rounded up
        split_tile, split_index = expand_counts(num_splits)
        is_split = num_splits[split_tile] > 1
        partial = np.where(is_split, is_split.cumsum() - 1, -1)

        # Fill in the columns that `kernels.attention` lists. Only a tile with several splits needs a merge.
        splits = np.zeros((len(split_tile), SPLIT_COLUMNS.value), np.int64)
        splits[:, :4] = tiles[split_tile]
        splits[:, 4] = begins[split_tile] + split_index * keys_per_split
        splits[:, 5] = np.minimum(ends[split_tile], splits[:, 4] + keys_per_split)
        splits[:, 6] = partial
        splits[:, 7] = split_index
        merges = splits[is_split & (split_index == 0), : MERGE_COLUMNS.value]
        merges[:, 2] = partial[is_split & (split_index == 0)]
        merges[:, 3] = num_splits[num_splits > 1]
        longest_first = np.argsort(splits[:, 4] - splits[:, 5], kind="stable")
        return AttentionPlan(tile, splits[longest_first], merges, int(is_split.sum()))


def _diffusion_block_ends(ends: Integers, block: int, limits: Integers) -> Integers:
    """Rounds each end position up to the end of its diffusion block, but not past its limit."""
    rounded: Integers = np.minimum(ends + -ends % block, limits)
    return rounded


def expand_counts(counts: Integers) -> tuple[Integers, Integers]:
    """Given `counts[i]` items for each owner `i`, returns every item's owner and its index among that owner's items.

    For example, the counts `[2, 0, 3]` give the owners `[0, 0, 2, 2, 2]` and the indexes `[0, 1, 0, 1, 2]`.
    """
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def padded(table: Integers, rows: int) -> Integers:
    """Returns a copy of `table`, extended to `rows` rows with zeros."""
    result = np.zeros((rows, *table.shape[1:]), table.dtype)
    result[: len(table)] = table
    return result
