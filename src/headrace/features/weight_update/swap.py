"""Applies a weight update to the model between two steps."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

from headrace.backends.ops import WeightChange
from headrace.core.control_task import BrokenModelError, TaskSteps, Until, run_in_thread
from headrace.core.messages import AbortReq
from headrace.features.weight_update.pending import PendingUpdate
from headrace.models.weights.parameters import MatrixParameter
from headrace.runner.model import LoadedModel
from headrace.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)


def swap(model: LoadedModel, scheduler: Scheduler, update: PendingUpdate, replicas: int = 1) -> TaskSteps[None]:
    """Validates the whole update before changing anything, and then applies it.

    This is part of a control task (see `core/control_task.py`), which must already have yielded `Until.EXCLUSIVE`. The
    new weights are first *staged*, that is, prepared in the backend's format beside the old ones, while steps still
    run. Steps then stop only while the staged weights are swapped in, and the old weights are freed after the steps
    have resumed.
    """
    staged = yield from run_in_thread(partial(_stage, model, update, replicas))
    yield Until.REPLICAS_READY
    yield Until.NO_STEP_IN_FLIGHT
    yield from run_in_thread(partial(_apply, _changes(model, update) if staged is None else staged))
    if update.abort_all:
        scheduler.abort(AbortReq(abort_all=True))
    if update:
        scheduler.weights_changed(update.weight_version)
    elif update.weight_version is not None:
        scheduler.set_weight_version(update.weight_version)
    yield Until.EXCLUSIVE  # Yielding this again lets the steps resume.
    for observer in model.after_update:
        yield from run_in_thread(observer)
    yield from run_in_thread(partial(_discard, model, staged or [], update))


def _stage(model: LoadedModel, update: PendingUpdate, replicas: int) -> list[WeightChange] | None:
    """Returns the prepared changes, or None if memory cannot hold a second copy of the weights.

    Before returning None, this still prepares and discards each tensor, so that a bad one is found before any weight is
    overwritten.
    """
    # On a CPU, all replicas stage their copies in the same memory at the same time.
    copies = replicas if model.info.device == "cpu" else 1
    if copies * _staging_bytes(model, update) <= model.spare_memory():
        with suppress(MemoryError):
            return list(_changes(model, update))
    # Each change is dropped before the next is prepared, so that only one is in memory at a time.
    for change in _changes(model, update):
        del change
    logger.warning("Memory cannot hold a second copy of the weights, so steps wait while the update is written")
    return None


def _staging_bytes(model: LoadedModel, update: PendingUpdate) -> int:
    """Returns the memory that staging needs: the new matrices, plus scratch space to convert the largest of them.

    On a CPU, the scratch space is up to four float32 copies, which is 8 times the size of a 16-bit matrix.
    """
    sizes = [param.nbytes for param in update.targets if isinstance(param, MatrixParameter)]
    return sum(sizes) + (8 if model.info.device == "cpu" else 1) * max(sizes, default=0)


def _changes(model: LoadedModel, update: PendingUpdate) -> Iterator[WeightChange]:
    for name, param, values in update.read():
        yield param.prepare_update(model.ops, name, values)
        yield model.provenance.prepare_update(param, values)


def _apply(changes: Iterable[WeightChange]) -> None:
    try:
        for change in changes:
            change()
            del change
    except Exception as error:
        raise BrokenModelError(f"a weight update broke off, with some of its tensors written: {error}") from error


def _discard(model: LoadedModel, staged: list[WeightChange], update: PendingUpdate) -> None:
    """Frees the old and staged weights while steps run, because freeing a model's worth of memory is slow."""
    staged.clear()
    update.clear()
    model.return_freed_memory()
