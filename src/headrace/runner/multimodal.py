"""Adds images to a step's batch: their embeddings, and the M-RoPE positions of the tokens."""

from collections.abc import Sequence
from typing import Final

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from headrace.backends.backend import Batch, InputEmbeddings
from headrace.core.multimodal import FIRST_PSEUDO_TOKEN, ImageInfo, overlapping
from headrace.core.step import ScheduledRequest
from headrace.runner.encoder_cache import EncoderCache


class MultiModalInputBuilder:
    """Prepares the image inputs of a batch.

    In a request, an image's positions hold a pseudo-token that identifies the image, so that the prefix cache can tell
    images apart. The model instead gets its placeholder token there, along with the image's embeddings.

    A tensor-parallel rank other than 0 has no `encoder_cache`. It needs only the positions, because an all-reduce
    brings it the embeddings.
    """

    def __init__(self, encoder_cache: EncoderCache | None, info: ImageInfo, width: int, uses_mrope: bool) -> None:
        self.encoder_cache: Final = encoder_cache
        self._info = info
        self._width = width  # the size of a row of `InputEmbeddings`
        self._uses_mrope = uses_mrope

    def with_placeholders(self, scheduled_req: ScheduledRequest) -> ScheduledRequest:
        """Returns the request with the model's image placeholder token in place of each pseudo-token."""
        if not scheduled_req.mm_items or scheduled_req.start >= scheduled_req.mm_items[-1].end:
            return scheduled_req
        prompt_logprobs = scheduled_req.prompt_logprobs and replace(
            scheduled_req.prompt_logprobs, targets=self._replace_pseudo_tokens(scheduled_req.prompt_logprobs.targets)
        )
        return replace(
            scheduled_req, tokens=self._replace_pseudo_tokens(scheduled_req.tokens), prompt_logprobs=prompt_logprobs
        )

    def fill(self, batch: Batch, scheduled_reqs: Sequence[ScheduledRequest]) -> None:
        """Sets the input embeddings and the rotary positions of `batch`, if any of its requests has images."""
        if not any(scheduled_req.mm_items for scheduled_req in scheduled_reqs):
            return
        if self.encoder_cache:
            batch.input_embeddings = _input_embeddings(self.encoder_cache, batch, scheduled_reqs)
        elif any(overlapping(req.mm_items, req.start, req.start + len(req.tokens)) for req in scheduled_reqs):
            # A GPU replays no padded graph for a step with input embeddings, and the ranks must agree on that.
            batch.input_embeddings = InputEmbeddings(np.zeros(0, np.int32), np.zeros((0, self._width), np.float32))
        if self._info.bidirectional:
            batch.image_lookahead = _image_lookahead(batch, scheduled_reqs)
        if self._uses_mrope:
            batch.rotary_positions = self._mrope_positions(batch, scheduled_reqs)

    def _replace_pseudo_tokens(self, tokens: list[int]) -> list[int]:
        return [self._info.placeholder if token >= FIRST_PSEUDO_TOKEN else token for token in tokens]

    def _mrope_positions(self, batch: Batch, scheduled_reqs: Sequence[ScheduledRequest]) -> NDArray[np.int32]:
        """Returns the M-RoPE positions, `[3, tokens]`.

        M-RoPE gives each token three positions: time, height and width. A text token has the same value in all three.
        Every token of an image has the position at which the image starts as its time. Its height and width are that
        position plus the token's row and column. The text after an image continues from the image's start plus the
        larger of its numbers of rows and columns.
        """
        positions: list[tuple[int, int, int]] = []
        for scheduled_req, count in zip(scheduled_reqs, np.diff(batch.query_start_loc).tolist(), strict=True):
            # `shift` is how far the rotary position lags behind the token index, because of the images so far.
            next_index, end, shift = scheduled_req.start, scheduled_req.start + count, 0
            for mm_item in scheduled_req.mm_items:
                columns, image_position = mm_item.width // self._info.cell, mm_item.start - shift
                positions += ((position - shift,) * 3 for position in range(next_index, min(mm_item.start, end)))
                for position in range(max(next_index, mm_item.start), min(mm_item.end, end)):
                    row, column = divmod(position - mm_item.start, columns)
                    positions.append((image_position, image_position + row, image_position + column))
                next_index, shift = (
                    max(next_index, mm_item.end),
                    shift + mm_item.length - max(columns, mm_item.length // columns),
                )
            positions += ((position - shift,) * 3 for position in range(next_index, end))
        return np.ascontiguousarray(np.array(positions, np.int32).T)


def _input_embeddings(
    encoder_cache: EncoderCache, batch: Batch, scheduled_reqs: Sequence[ScheduledRequest]
) -> InputEmbeddings | None:
    indexes, embeddings = [], []
    for scheduled_req, first in zip(scheduled_reqs, batch.query_start_loc.tolist(), strict=False):
        end = scheduled_req.start + len(scheduled_req.tokens)
        for mm_item in overlapping(scheduled_req.mm_items, scheduled_req.start, end):
            low, high = max(mm_item.start, scheduled_req.start), min(mm_item.end, end)
            indexes.append(np.arange(low, high, dtype=np.int32) + (first - scheduled_req.start))
            embeddings.append(encoder_cache.embeddings(mm_item)[low - mm_item.start : high - mm_item.start])
    return InputEmbeddings(np.concatenate(indexes), np.concatenate(embeddings)) if embeddings else None


def _image_lookahead(batch: Batch, scheduled_reqs: Sequence[ScheduledRequest]) -> NDArray[np.int32] | None:
    """Returns `Batch.image_lookahead`. The scheduler's `WholeImages` keeps a chunk from ending inside an image."""
    lookahead = np.zeros(len(batch.tokens), np.int32)
    for scheduled_req, first in zip(scheduled_reqs, batch.query_start_loc.tolist(), strict=False):
        start = scheduled_req.start
        for mm_item in overlapping(scheduled_req.mm_items, start, start + len(scheduled_req.tokens)):
            count, end = mm_item.end - max(mm_item.start, start), first + mm_item.end - start
            lookahead[end - count : end] = np.arange(count)[::-1]
    return lookahead if lookahead.any() else None
