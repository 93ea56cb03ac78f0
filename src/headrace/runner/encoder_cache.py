"""The encoder cache: runs the vision encoder a little in each step, and keeps the embeddings of recent images."""

import logging
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Final

from msgspec import Struct

from headrace.backends.backend import CompiledEncoder
from headrace.core.multimodal import EncodingError, MultiModalItem
from headrace.models.vision.chunking import EncoderChunk, Encoding, FloatArray, StageGroup
from headrace.models.vision.encoder import VisionModel

logger = logging.getLogger(__name__)

MAX_CACHED_BYTES: Final = 256 << 20


class _EncodingJob(Struct):
    """An image that is partly encoded.

    `encoding` is a generator. It yields each `EncoderChunk`, which is one forward pass for the encoder to run, and is
    sent that pass's output. In the end it returns the image's embeddings.
    """

    token: int  # the image's pseudo-token
    encoding: Encoding
    next: EncoderChunk  # the chunk to run next


class EncoderCache:
    """An LRU cache of image embeddings, keyed by each image's pseudo-token.

    Only the step loop's thread uses it, so an image that is cached when a step is planned is still cached at launch.

    `step_budget` is the number of multiply-accumulates that the encoder may run in one step.
    """

    def __init__(
        self, vision_encoder: VisionModel, encoders: Mapping[StageGroup, CompiledEncoder], step_budget: int
    ) -> None:
        self._vision_encoder = vision_encoder
        self._encoders = encoders
        self._step_budget = step_budget
        self._cached: OrderedDict[int, FloatArray] = OrderedDict()
        self._cached_bytes = 0
        self._failure: tuple[int, str] | None = None  # the latest failure: the image's token and the error
        self._job: _EncodingJob | None = None
        self._epoch = 0

    def has_all(self, mm_items: Sequence[MultiModalItem], epoch: int) -> bool:
        """Returns whether all of `mm_items` are cached.

        `epoch` counts how often the prefix cache has been invalidated, by a weight update, a flush or a failed step. A
        new epoch clears this cache too. Raises `EncodingError`, once, if encoding one of the items has just failed.
        """
        if epoch != self._epoch:
            self._cached.clear()
            self._epoch, self._cached_bytes, self._job, self._failure = epoch, 0, None, None
        if (failure := self._failure) and any(mm_item.token == failure[0] for mm_item in mm_items):
            self._failure = None
            raise EncodingError(failure[1])
        return all(mm_item.token in self._cached for mm_item in mm_items)

    def embeddings(self, mm_item: MultiModalItem) -> FloatArray:
        """Returns a cached image's rows of `InputEmbeddings`, and marks it as recently used."""
        self._cached.move_to_end(mm_item.token)
        return self._cached[mm_item.token]

    def encode(self, needed: Sequence[MultiModalItem]) -> None:
        """Works on the images in `needed` that are not cached yet, until the step's budget is spent.

        An unfinished image is continued in the next step. At least one encoder pass runs, even if it exceeds the
        budget, so that encoding always advances.
        """
        spent = 0
        for mm_item in needed:
            try:
                while mm_item.token not in self._cached:
                    job = self._job_for(mm_item)
                    if spent and spent + job.next.macs > self._step_budget:
                        return
                    spent += job.next.macs
                    self._advance(job, needed)
            # The failure is kept for `has_all` to raise, so that it does not fail the other requests of this step.
            except Exception as error:
                logger.exception("Encoding an image failed")
                self._failure, self._job = (mm_item.token, repr(error)), None
                return

    def _job_for(self, mm_item: MultiModalItem) -> _EncodingJob:
        if self._job is None or self._job.token != mm_item.token:
            encoding = self._vision_encoder.encode(mm_item)
            self._job = _EncodingJob(mm_item.token, encoding, next(encoding))
        return self._job

    def _advance(self, job: _EncodingJob, needed: Sequence[MultiModalItem]) -> None:
        try:
            job.next = job.encoding.send(self._encoders[job.next.group].run(job.next.stage, job.next.batch))
        except StopIteration as end:
            self._cached[job.token], self._job = end.value, None
            self._cached_bytes += end.value.nbytes
            self._evict({mm_item.token for mm_item in needed})

    def _evict(self, in_use: set[int]) -> None:
        for token in list(self._cached):
            if self._cached_bytes <= MAX_CACHED_BYTES:
                return
            if token not in in_use:
                self._cached_bytes -= self._cached.pop(token).nbytes
