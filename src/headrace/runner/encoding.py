"""Encodes pictures a little at a time, and keeps the rows of recent ones."""

import logging
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Final

from msgspec import Struct

from headrace.backends.backend import Encoder
from headrace.core.images import EncodingError, Picture
from headrace.models.vision.passes import Encoding, Pass, Passes, Rows
from headrace.models.vision.tower import Tower

logger = logging.getLogger(__name__)

KEPT_BYTES: Final = 256 << 20


class _Job(Struct):
    token: int
    encoding: Encoding
    next: Pass


class PictureRows:
    """Only the step loop's thread calls it, so what is encoded when a step is planned still is at its launch."""

    def __init__(self, tower: Tower, encoders: Mapping[Passes, Encoder], step_products: int) -> None:
        self._tower = tower
        self._encoders = encoders
        self._step_products = step_products
        self._kept: OrderedDict[int, Rows] = OrderedDict()
        self._kept_bytes = 0
        self._failure: tuple[int, str] | None = None  # the latest, with its picture's token
        self._job: _Job | None = None
        self._epoch = 0

    def has(self, pictures: Sequence[Picture], epoch: int) -> bool:
        """Rows last as long as the prefix cache's `epoch`, which new weights, a flush or a failed step ends.

        Raises `EncodingError`, once, if one of them has just failed.
        """
        if epoch != self._epoch:
            self._kept.clear()
            self._epoch, self._kept_bytes, self._job, self._failure = epoch, 0, None, None
        if (failure := self._failure) and any(picture.token == failure[0] for picture in pictures):
            self._failure = None
            raise EncodingError(failure[1])
        return all(picture.token in self._kept for picture in pictures)

    def rows(self, picture: Picture) -> Rows:
        self._kept.move_to_end(picture.token)
        return self._kept[picture.token]

    def work(self, needed: Sequence[Picture]) -> None:
        """Do as much as one chunk of a prompt costs, or one pass if that is more."""
        spent = 0
        for picture in needed:
            try:
                while picture.token not in self._kept:
                    job = self._job_for(picture)
                    if spent and spent + job.next.products > self._step_products:
                        return
                    spent += job.next.products
                    self._advance(job, needed)
            except Exception as error:  # the other requests of this step are not at fault
                logger.exception("Encoding an image failed")
                self._failure, self._job = (picture.token, repr(error)), None
                return

    def _job_for(self, picture: Picture) -> _Job:
        if self._job is None or self._job.token != picture.token:
            encoding = self._tower.encode(picture)
            self._job = _Job(picture.token, encoding, next(encoding))
        return self._job

    def _advance(self, job: _Job, needed: Sequence[Picture]) -> None:
        try:
            job.next = job.encoding.send(self._encoders[job.next.passes].run(job.next.stage, job.next.batch))
        except StopIteration as end:
            self._kept[job.token], self._job = end.value, None
            self._kept_bytes += end.value.nbytes
            self._evict({picture.token for picture in needed})

    def _evict(self, spared: set[int]) -> None:
        for token in list(self._kept) if self._kept_bytes > KEPT_BYTES else ():
            if self._kept_bytes > KEPT_BYTES and token not in spared:
                self._kept_bytes -= self._kept.pop(token).nbytes
