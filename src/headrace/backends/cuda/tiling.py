"""Cuts a step's attention into pieces of similar cost, so that no long sequence holds up the chip."""

from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.backends.cuda.device import Chip
from headrace.backends.cuda.kernels.attention import MERGE_COLUMNS, PIECE_COLUMNS, Tile, padded_size
from headrace.backends.ops import Heads

Integers = NDArray[np.signedinteger]

_PROGRAMS_PER_PROCESSOR: Final = 4
_A100_SHARED_BYTES: Final = 163 << 10


class Plan(NamedTuple):
    tile: Tile
    pieces: Integers
    merges: Integers
    partials: int


class Tiling:
    """Single tokens take a narrow tile, which is bound by memory, and longer segments take a wide one.

    In deterministic mode all take one tile and none is split. A row then goes through the same instructions over
    the same blocks of keys, whichever rows lie beside it.
    """

    def __init__(
        self,
        chip: Chip,
        heads: Heads,
        deterministic: bool,
        window: int = 0,
        two_way: bool = False,
        block: int = 1,
        keeps_prompts: bool = False,
    ) -> None:
        self.keeps_prompts: Final = keeps_prompts
        group = heads.query // heads.kv
        if heads.latent:  # the sums of all its query heads would not fit the registers
            group = max(count for count in range(1, 17) if group % count == 0)
        # Sizes are for heads of up to 128. Stages are shared between a page's number and its contents.
        shrink = max(1, padded_size(heads.value_size) // 128)
        narrow_stages = 5 if chip.shared_bytes >= _A100_SHARED_BYTES else 3
        # Before Hopper, a product's operands are all in registers, and 64 keys beside many rows would spill them.
        wide_keys = 64 if chip.is_hopper else 32
        sight = window, two_way, block, keeps_prompts

        def tile(rows: int, keys: int, warps: int, stages: int, skips_masks: bool, least_span: int | None) -> Tile:
            rows = max(rows, 1 << (group - 1).bit_length())
            keys = max(16, keys // shrink)
            return Tile(rows // group, group, rows, keys, warps, stages, skips_masks, least_span, *sight)

        if heads.latent:
            self._narrow = self._wide = tile(16, 128, 4, 3, False, None if deterministic else 256)
        elif deterministic:
            self._narrow = self._wide = tile(64, wide_keys, 4, 3, False, None)
        else:
            self._narrow = tile(16, 64, 4, narrow_stages, False, 128)._replace(tokens=1)
            self._wide = tile(max(16, 128 // shrink), wide_keys, 8, 5, True, 1024)
        # How many pieces fill the chip. Splitting adds at most this many, and involves at most twice as many.
        self._budget = max(2, -(-_PROGRAMS_PER_PROCESSOR * chip.processors * group // heads.query))

    def plan(self, sequences: Integers) -> list[Plan]:
        """A segment is its first token, its number of tokens, its first position and its row."""
        single = sequences[:, 1] == 1
        if self._narrow is self._wide:
            return [self._plan(self._wide, sequences)]
        groups = (self._wide, sequences[~single]), (self._narrow, sequences[single])
        return [self._plan(tile, members) for tile, members in groups if len(members)]

    def plan_padded(self, sequences: Integers, ends: Integers, size: int) -> Plan:
        """For up to `size` single tokens, in tables whose shapes depend on `size` alone.

        `ends` tells where the segment that each was cut from ends.
        """
        if (block := self._narrow.block) > 1:
            sequences = sequences.copy()
            sequences[:, 2] = _block_ends(sequences[:, 2] + 1, block, ends) - 1
        tile, pieces, merges, _ = self._plan(self._narrow, sequences)
        extra = self._budget if tile.least_span else 0
        return Plan(tile, padded(pieces, size + extra), padded(merges, min(size, extra)), 2 * extra)

    def _plan(self, tile: Tile, sequences: Integers) -> Plan:
        sequence, nth = spread(-(-sequences[:, 1] // tile.tokens))
        tiles, skipped = sequences[sequence], nth * tile.tokens
        tiles[:, 0] += skipped
        tiles[:, 1] = np.minimum(tiles[:, 1] - skipped, tile.tokens)
        tiles[:, 2] += skipped
        seen = sequences[sequence] if tile.two_way else tiles
        ends, begins = seen[:, 2] + seen[:, 1], np.zeros(len(tiles), np.int64)
        if tile.block > 1:
            ends = _block_ends(ends, tile.block, sequences[sequence, 2] + sequences[sequence, 1])
        if tile.window and not tile.keeps_prompts:
            begins = np.maximum(tiles[:, 2] - tile.window + 1, 0) // tile.keys * tile.keys

        span = 2**31
        if tile.least_span:
            span = max(tile.least_span, -(-int((ends - begins).sum()) // (self._budget * tile.keys)) * tile.keys)
        parts = -((begins - ends) // span)
        owner, part = spread(parts)
        split = parts[owner] > 1
        partial = np.where(split, split.cumsum() - 1, -1)

        pieces = np.zeros((len(owner), PIECE_COLUMNS.value), np.int64)
        pieces[:, :4] = tiles[owner]
        pieces[:, 4] = begins[owner] + part * span
        pieces[:, 5] = np.minimum(ends[owner], pieces[:, 4] + span)
        pieces[:, 6] = partial
        pieces[:, 7] = part
        merges = pieces[split & (part == 0), : MERGE_COLUMNS.value]
        merges[:, 2] = partial[split & (part == 0)]
        merges[:, 3] = parts[parts > 1]
        longest_first = np.argsort(pieces[:, 4] - pieces[:, 5], kind="stable")
        return Plan(tile, pieces[longest_first], merges, int(split.sum()))


def _block_ends(ends: Integers, block: int, limits: Integers) -> Integers:
    rounded: Integers = np.minimum(ends + -ends % block, limits)
    return rounded


def spread(counts: Integers) -> tuple[Integers, Integers]:
    """With `counts[i]` items for each owner `i`: every item's owner, and its place among that owner's items."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def padded(table: Integers, rows: int) -> Integers:
    result = np.zeros((rows, *table.shape[1:]), table.dtype)
    result[: len(table)] = table
    return result
