"""Splits a vision encoder's work into chunks of bounded size, so that the engine can run decode steps between them.

An encoder is divided into *stages*, such as one transformer layer each, which the backend compiles separately. A
*chunk* is one stage applied to a bounded number of rows, where a row is the activation of one image patch. A *sequence*
is a set of rows that attend to each other: a whole image, or one attention window.

An encoder is written as a generator. It does its reshaping in NumPy, and yields a chunk whenever the backend must run a
stage.
"""

from collections.abc import Generator, Sequence
from itertools import pairwise
from typing import Final

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.backends.backend import Batch, Forward, InputEmbeddings, KvShape
from headrace.backends.ops import HeadShape
from headrace.core.cache_group import PoolSpec
from headrace.core.info import Limits
from headrace.core.step import PAGE_TOKENS, pages_for

FloatArray = NDArray[np.float32]
IntArray = NDArray[np.int32]

# The number of rows in a chunk, which must be a multiple of the KV page size. It is a constant and not a flag, because
# it determines the order in which attention sums over a large image, and so affects the last bits of the results.
CHUNK_ROWS: Final = 2048
_MAX_CHUNK_SEQUENCES: Final = 64


class EncoderStage(Struct, frozen=True):
    """A forward function that the backend compiles and runs on its own, such as one layer."""

    index: int  # the stage's index in `StageGroup.forwards`
    macs: int  # the multiply-accumulates per row, which the scheduler uses as the stage's cost
    has_attention: bool = False


class AttentionStages(Struct, frozen=True):
    """The two ways to run a layer that has attention."""

    forward: EncoderStage  # the whole layer
    store_kv: EncoderStage  # only the start of the layer, up to storing its keys and values


class EncoderChunk(Struct):
    """One stage, to be run on one batch of rows."""

    group: "StageGroup"
    stage: int
    batch: Batch
    macs: int


# An encoding is a generator. It yields each chunk, is sent that chunk's output, and finally returns the result.
# All encodings share one KV cache, so one must finish or be dropped before another begins.
Encoding = Generator[EncoderChunk, FloatArray, FloatArray]


class StageGroup:
    """The stages of a vision encoder that have the same head shape.

    An encoder registers its stages with `add_stage` while it loads, and the backend compiles them. To encode an image,
    it then calls `run_rowwise` and `run_attention` with `yield from`. These cut the rows into chunks of about
    `CHUNK_ROWS`. Keys and values are not needed after their own layer, so all stages reuse one layer of KV cache.
    """

    def __init__(self, heads: HeadShape, max_rows: int) -> None:
        self.forwards: list[Forward] = []
        self.heads, self.kv = heads, KvShape.uniform(1, heads)
        chunk_rows = min(max_rows, CHUNK_ROWS + PAGE_TOKENS)
        context_length = pages_for(max_rows) * PAGE_TOKENS
        # The KV pool must hold the longest sequence. It must also hold a chunk with the maximum number of sequences,
        # each of which may waste part of its last KV page.
        pool_tokens = max(context_length, (pages_for(chunk_rows) + _MAX_CHUNK_SEQUENCES) * PAGE_TOKENS)
        self.limits = Limits(context_length, (PoolSpec(pool_tokens),), _MAX_CHUNK_SEQUENCES, chunk_rows)
        self._page_table = np.zeros((1, _MAX_CHUNK_SEQUENCES, pages_for(max_rows)), np.int32)

    def add_stage(self, forward: Forward, macs: int, has_attention: bool = False) -> EncoderStage:
        self.forwards.append(forward)
        return EncoderStage(len(self.forwards) - 1, macs, has_attention)

    def run_rowwise(self, stage: EncoderStage, x: FloatArray) -> Encoding:
        """Runs a stage that has no attention over `x`, [rows, inputs], and returns [rows, outputs]."""
        outputs = []
        for start in range(0, len(x), CHUNK_ROWS):
            rows = x[start : start + CHUNK_ROWS]
            outputs.append((yield self._make_chunk(stage, rows, None, [len(rows)])))
        return np.concatenate(outputs)

    def run_attention(
        self, layer: AttentionStages, x: FloatArray, cu_seqlens: Sequence[int], positions: IntArray | None = None
    ) -> Encoding:
        """Runs a layer with bidirectional attention within each sequence that `cu_seqlens` delimits. Overwrites `x`."""
        width = self.heads.query * self.heads.size  # `x` may be wider than the result
        for boundaries in _group_sequences(cu_seqlens):
            row_range = slice(boundaries[0], boundaries[-1])
            rows, chunk_positions = x[row_range], None if positions is None else positions[:, row_range]
            if len(rows) > CHUNK_ROWS:
                yield from self._attend_in_slices(layer, rows, chunk_positions)
            else:
                rows[:, :width] = yield self._make_chunk(
                    layer.forward, rows, chunk_positions, np.diff(boundaries).tolist()
                )
        return x[:, :width]

    def _attend_in_slices(
        self, layer: AttentionStages, x: FloatArray, positions: IntArray | None
    ) -> Generator[EncoderChunk, FloatArray, None]:
        """Runs a layer over one sequence that is longer than a chunk, a slice of rows at a time. Overwrites `x`.

        Every row attends to every other, so a first pass over the slices only stores their keys and values. A second
        pass then runs the whole layer on each slice.

        The attention kernel assumes that a batch's rows are the last tokens of their sequence. With bidirectional
        attention the order of the keys does not matter, so each slice runs with its own KV pages moved to the end of
        the page table.

        The sequence's last KV page may be partly filled, and such a page can only come last in a page table. Every
        slice therefore also includes the rows of that page, and only the final slice keeps their results.
        """

        def make_slice(stage: EncoderStage, rows: IntArray, start: int, pages: IntArray) -> EncoderChunk:
            chunk = self._make_chunk(
                stage, x[rows], None if positions is None else positions[:, rows], [len(rows)], start
            )
            self._page_table[0, 0, : len(pages)] = pages
            return chunk

        all_rows, pages = np.arange(len(x), dtype=np.int32), np.arange(pages_for(len(x)), dtype=np.int32)
        for start in range(0, len(x), CHUNK_ROWS):
            yield make_slice(layer.store_kv, all_rows[start : start + CHUNK_ROWS], start, pages)
        rows_in_full_pages = len(x) - len(x) % PAGE_TOKENS
        for start in range(0, rows_in_full_pages, CHUNK_ROWS):
            end = min(start + CHUNK_ROWS, rows_in_full_pages)
            rows = np.concatenate([all_rows[start:end], all_rows[rows_in_full_pages:]])
            own_pages = rows[::PAGE_TOKENS] // PAGE_TOKENS
            result = yield make_slice(
                layer.forward, rows, len(x) - len(rows), np.concatenate([np.delete(pages, own_pages), own_pages])
            )
            kept = len(rows) if end == rows_in_full_pages else end - start
            x[rows[:kept], : result.shape[1]] = result[:kept]

    def _make_chunk(
        self, stage: EncoderStage, x: FloatArray, positions: IntArray | None, lengths: list[int], start: int = 0
    ) -> EncoderChunk:
        first_page = 0
        for sequence, pages in enumerate(map(pages_for, lengths)):
            self._page_table[0, sequence, :pages] = range(first_page, first_page + pages)
            first_page += pages
        batch = Batch(
            tokens=np.zeros(len(x), np.int32),
            query_start_loc=np.cumsum([0, *lengths], dtype=np.int32),
            start_positions=np.full(len(lengths), start, np.int32),
            batch_slots=np.arange(len(lengths), dtype=np.int32),
            page_tables=self._page_table,
            logits_requests=[],
            input_embeddings=InputEmbeddings(np.arange(len(x), dtype=np.int32), np.ascontiguousarray(x)),
            rotary_positions=None if positions is None else np.ascontiguousarray(positions),
        )
        # Each attention score costs two dot products per head: one with a key, and one with a value.
        num_scores = sum(length * (start + length) for length in lengths) if stage.has_attention else 0
        heads = self.heads
        return EncoderChunk(self, stage.index, batch, len(x) * stage.macs + 2 * num_scores * heads.query * heads.size)


def _group_sequences(cu_seqlens: Sequence[int]) -> list[list[int]]:
    """Packs consecutive sequences into chunks, and returns the part of `cu_seqlens` that delimits each chunk.

    A sequence that is longer than `CHUNK_ROWS` gets an entry to itself.
    """
    groups: list[list[int]] = []
    for start, end in pairwise(cu_seqlens):
        if not groups or end - groups[-1][0] > CHUNK_ROWS or len(groups[-1]) > _MAX_CHUNK_SEQUENCES:
            groups.append([start])
        groups[-1].append(end)
    return groups
