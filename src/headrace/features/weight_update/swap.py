"""Puts an update into the model, between two steps."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

from headrace.backends.ops import WeightChange
from headrace.core.control_task import BrokenModelError, TaskSteps, Until, offload
from headrace.core.messages import AbortReq
from headrace.features.weight_update.pending import PendingUpdate
from headrace.models.loading.parameters import MatrixParameter
from headrace.runner.model import LoadedModel
from headrace.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)


def swap(model: LoadedModel, scheduler: Scheduler, update: PendingUpdate, replicas: int = 1) -> TaskSteps[None]:
    """The caller is `ALONE`. Whatever can be wrong with the update shows before anything changes."""
    staged = yield from offload(partial(_stage, model, update, replicas))
    yield Until.AGREED
    yield Until.STILL
    yield from offload(partial(_apply, _changes(model, update) if staged is None else staged))
    if update.abort_all:
        scheduler.abort(AbortReq(abort_all=True))
    if update:
        scheduler.weights_changed(update.weight_version)
    elif update.weight_version is not None:
        scheduler.relabel(update.weight_version)
    yield Until.ALONE
    for observer in model.after_update:
        yield from offload(observer)
    yield from offload(partial(_discard, model, staged or [], update))


def _stage(model: LoadedModel, update: PendingUpdate, replicas: int) -> list[WeightChange] | None:
    """None where memory cannot hold a second copy. Each tensor has then been prepared once, and dropped."""
    copies = replicas if model.info.device == "cpu" else 1  # a host's replicas all stage at once
    if copies * _staging_bytes(model, update) <= model.spare_memory():
        with suppress(MemoryError):
            return list(_changes(model, update))
    for change in _changes(model, update):
        del change
    logger.warning("Memory cannot hold a second copy of the weights, so steps wait while the update is written")
    return None


def _staging_bytes(model: LoadedModel, update: PendingUpdate) -> int:
    """The packed copies, and what the largest takes in passing: on a host, up to four copies in float32."""
    sizes = [held.nbytes for held in update.targets if isinstance(held, MatrixParameter)]
    return sum(sizes) + (8 if model.info.device == "cpu" else 1) * max(sizes, default=0)


def _changes(model: LoadedModel, update: PendingUpdate) -> Iterator[WeightChange]:
    for name, held, values in update.read():
        yield held.replacement(model.ops, name, values)
        yield model.provenance.replacement(held, values)


def _apply(changes: Iterable[WeightChange]) -> None:
    try:
        for change in changes:
            change()
            del change
    except Exception as error:
        raise BrokenModelError(f"a weight update broke off, with some of its tensors written: {error}") from error


def _discard(model: LoadedModel, staged: list[WeightChange], update: PendingUpdate) -> None:
    """Freeing a model's worth of memory takes too long to do while steps wait."""
    staged.clear()
    update.clear()
    model.return_freed_memory()
