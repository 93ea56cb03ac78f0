"""Puts pictures into a step's batch: their rows, and the positions that they give the tokens from there on."""

from collections.abc import Sequence
from typing import Final

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from headrace.backends.backend import Batch, GivenRows
from headrace.core.images import FIRST_PSEUDO_TOKEN, ImageInfo, overlapping
from headrace.core.step import Segment
from headrace.runner.encoding import PictureRows


class Images:
    def __init__(self, pictures: PictureRows, info: ImageInfo, has_axes: bool) -> None:
        self.pictures: Final = pictures
        self._info = info
        self._has_axes = has_axes

    def plain(self, segment: Segment) -> Segment:
        """With placeholders in place of pseudo-tokens."""
        if not segment.pictures or segment.start >= segment.pictures[-1].end:
            return segment
        scoring = segment.scoring and replace(segment.scoring, targets=self._plain(segment.scoring.targets))
        return replace(segment, tokens=self._plain(segment.tokens), scoring=scoring)

    def fill(self, batch: Batch, segments: Sequence[Segment]) -> None:
        if not any(segment.pictures for segment in segments):
            return
        indexes, rows = [], []
        for segment, first in zip(segments, batch.bounds.tolist(), strict=False):
            end = segment.start + len(segment.tokens)
            for picture in overlapping(segment.pictures, segment.start, end):
                low, high = max(picture.start, segment.start), min(picture.end, end)
                indexes.append(np.arange(low, high, dtype=np.int32) + (first - segment.start))
                rows.append(self.pictures.rows(picture)[low - picture.start : high - picture.start])
        if rows:
            batch.given = GivenRows(np.concatenate(indexes), np.concatenate(rows))
        if self._has_axes:
            batch.rotary_positions = self._positions(batch, segments)

    def _plain(self, tokens: list[int]) -> list[int]:
        return [self._info.placeholder if token >= FIRST_PSEUDO_TOKEN else token for token in tokens]

    def _positions(self, batch: Batch, segments: Sequence[Segment]) -> NDArray[np.int32]:
        """A picture's tokens count its rows and its columns, and the text after it goes on from the larger count."""
        positions: list[tuple[int, int, int]] = []
        for segment, count in zip(segments, np.diff(batch.bounds).tolist(), strict=True):
            at, end, saved = segment.start, segment.start + count, 0
            for picture in segment.pictures:
                columns, corner = picture.width // self._info.cell, picture.start - saved
                positions += ((place - saved,) * 3 for place in range(at, min(picture.start, end)))
                for place in range(max(at, picture.start), min(picture.end, end)):
                    row, column = divmod(place - picture.start, columns)
                    positions.append((corner, corner + row, corner + column))
                at, saved = max(at, picture.end), saved + picture.length - max(columns, picture.length // columns)
            positions += ((place - saved,) * 3 for place in range(at, end))
        return np.ascontiguousarray(np.array(positions, np.int32).T)
