"""Puts pictures into a step's batch: their rows, and the positions that they give the tokens from there on."""

from collections.abc import Sequence
from typing import Final

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from headrace.backends.backend import Batch, InputEmbeddings
from headrace.core.multimodal import FIRST_PSEUDO_TOKEN, ImageInfo, overlapping
from headrace.core.step import ScheduledRequest
from headrace.runner.encoder_cache import EncoderCache


class Images:
    def __init__(self, mm_items: EncoderCache, info: ImageInfo, has_axes: bool) -> None:
        self.mm_items: Final = mm_items
        self._info = info
        self._has_axes = has_axes

    def plain(self, scheduled_req: ScheduledRequest) -> ScheduledRequest:
        """With placeholders in place of pseudo-tokens."""
        if not scheduled_req.mm_items or scheduled_req.start >= scheduled_req.mm_items[-1].end:
            return scheduled_req
        scoring = scheduled_req.scoring and replace(
            scheduled_req.scoring, targets=self._plain(scheduled_req.scoring.targets)
        )
        return replace(scheduled_req, tokens=self._plain(scheduled_req.tokens), scoring=scoring)

    def fill(self, batch: Batch, scheduled_reqs: Sequence[ScheduledRequest]) -> None:
        if not any(scheduled_req.mm_items for scheduled_req in scheduled_reqs):
            return
        indexes, rows = [], []
        for scheduled_req, first in zip(scheduled_reqs, batch.bounds.tolist(), strict=False):
            end = scheduled_req.start + len(scheduled_req.tokens)
            for mm_item in overlapping(scheduled_req.mm_items, scheduled_req.start, end):
                low, high = max(mm_item.start, scheduled_req.start), min(mm_item.end, end)
                indexes.append(np.arange(low, high, dtype=np.int32) + (first - scheduled_req.start))
                rows.append(self.mm_items.rows(mm_item)[low - mm_item.start : high - mm_item.start])
        if rows:
            batch.given = InputEmbeddings(np.concatenate(indexes), np.concatenate(rows))
        if self._has_axes:
            batch.rotary_positions = self._positions(batch, scheduled_reqs)

    def _plain(self, tokens: list[int]) -> list[int]:
        return [self._info.placeholder if token >= FIRST_PSEUDO_TOKEN else token for token in tokens]

    def _positions(self, batch: Batch, scheduled_reqs: Sequence[ScheduledRequest]) -> NDArray[np.int32]:
        """A picture's tokens count its rows and its columns, and the text after it goes on from the larger count."""
        positions: list[tuple[int, int, int]] = []
        for scheduled_req, count in zip(scheduled_reqs, np.diff(batch.bounds).tolist(), strict=True):
            at, end, saved = scheduled_req.start, scheduled_req.start + count, 0
            for mm_item in scheduled_req.mm_items:
                columns, corner = mm_item.width // self._info.cell, mm_item.start - saved
                positions += ((place - saved,) * 3 for place in range(at, min(mm_item.start, end)))
                for place in range(max(at, mm_item.start), min(mm_item.end, end)):
                    row, column = divmod(place - mm_item.start, columns)
                    positions.append((corner, corner + row, corner + column))
                at, saved = max(at, mm_item.end), saved + mm_item.length - max(columns, mm_item.length // columns)
            positions += ((place - saved,) * 3 for place in range(at, end))
        return np.ascontiguousarray(np.array(positions, np.int32).T)
