"""Encodes pictures a little at a time, and keeps the rows of recent ones."""

import logging
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Final

from msgspec import Struct

from headrace.backends.backend import Encoder
from headrace.core.multimodal import EncodingError, MultiModalItem
from headrace.models.vision.encoder import VisionTower
from headrace.models.vision.passes import Encoding, Pass, Passes, Rows

logger = logging.getLogger(__name__)

KEPT_BYTES: Final = 256 << 20


class _Job(Struct):
    token: int
    encoding: Encoding
    next: Pass


class EncoderCache:
    """Only the step loop's thread calls it, so what is encoded when a step is planned still is at its launch."""

    def __init__(self, tower: VisionTower, encoders: Mapping[Passes, Encoder], step_products: int) -> None:
        self._tower = tower
        self._encoders = encoders
        self._step_products = step_products
        self._kept: OrderedDict[int, Rows] = OrderedDict()
        self._kept_bytes = 0
        self._failure: tuple[int, str] | None = None  # the latest, with its picture's token
        self._job: _Job | None = None
        self._epoch = 0

    def has(self, mm_items: Sequence[MultiModalItem], epoch: int) -> bool:
        """Rows last as long as the prefix cache's `epoch`, which new weights, a flush or a failed step ends.

        Raises `EncodingError`, once, if one of them has just failed.
        """
        if epoch != self._epoch:
            self._kept.clear()
            self._epoch, self._kept_bytes, self._job, self._failure = epoch, 0, None, None
        if (failure := self._failure) and any(mm_item.token == failure[0] for mm_item in mm_items):
            self._failure = None
            raise EncodingError(failure[1])
        return all(mm_item.token in self._kept for mm_item in mm_items)

    def rows(self, mm_item: MultiModalItem) -> Rows:
        self._kept.move_to_end(mm_item.token)
        return self._kept[mm_item.token]

    def work(self, needed: Sequence[MultiModalItem]) -> None:
        """Do as much as one chunk of a prompt costs, or one pass if that is more."""
        spent = 0
        for mm_item in needed:
            try:
                while mm_item.token not in self._kept:
                    job = self._job_for(mm_item)
                    if spent and spent + job.next.products > self._step_products:
                        return
                    spent += job.next.products
                    self._advance(job, needed)
            except Exception as error:  # the other requests of this step are not at fault
                logger.exception("Encoding an image failed")
                self._failure, self._job = (mm_item.token, repr(error)), None
                return

    def _job_for(self, mm_item: MultiModalItem) -> _Job:
        if self._job is None or self._job.token != mm_item.token:
            encoding = self._tower.encode(mm_item)
            self._job = _Job(mm_item.token, encoding, next(encoding))
        return self._job

    def _advance(self, job: _Job, needed: Sequence[MultiModalItem]) -> None:
        try:
            job.next = job.encoding.send(self._encoders[job.next.passes].run(job.next.stage, job.next.batch))
        except StopIteration as end:
            self._kept[job.token], self._job = end.value, None
            self._kept_bytes += end.value.nbytes
            self._evict({mm_item.token for mm_item in needed})

    def _evict(self, spared: set[int]) -> None:
        for token in list(self._kept) if self._kept_bytes > KEPT_BYTES else ():
            if self._kept_bytes > KEPT_BYTES and token not in spared:
                self._kept_bytes -= self._kept.pop(token).nbytes
