"""Releases the device's memory for a trainer, and resumes it afterwards."""

from collections.abc import Iterable, Sequence, Set
from contextlib import suppress
from functools import partial

from headrace.backends.ops import WeightChange
from headrace.core.control_task import ControlTask, TaskSteps, Until, run_in_thread
from headrace.core.weight_messages import MemoryTag
from headrace.features.weight_update.incoming_tensors import UpdateError
from headrace.runner.model import LoadedModel
from headrace.scheduler.scheduler import Scheduler


class MemoryOccupation:
    """Releases and resumes device memory. A `MemoryTag`, such as "weights", names the kind of memory.

    The engine sleeps while any tag is released. KV pools, buffers and CUDA graphs all belong to the compiled model, so
    releasing any tag drops the compiled model. Releasing "weights" also offloads the weights.
    """

    def __init__(self, models: Sequence[LoadedModel], scheduler: Scheduler) -> None:
        self._models = models
        self._scheduler = scheduler
        self._released: Set[MemoryTag] = frozenset()
        # For each model whose weights are offloaded, the function that restores them.
        self._restorations: dict[LoadedModel, WeightChange] = {}

    def require_weights(self) -> None:
        if "weights" in self._released:
            raise UpdateError('the weights are released; resume them first, with the tag "weights"')

    def release(self, tags: Iterable[MemoryTag]) -> ControlTask:
        yield Until.EXCLUSIVE
        if not self._scheduler.is_idle():
            raise UpdateError("requests are running or waiting; wait for them, or pause with the mode retract")
        yield Until.NO_STEP_IN_FLIGHT
        yield Until.REPLICAS_READY
        yield from self._change_to(self._released | set(tags))
        return "Memory released."

    def resume(self, tags: Iterable[MemoryTag]) -> ControlTask:
        yield Until.EXCLUSIVE
        yield from self._change_to(self._released - set(tags))
        return "Memory resumed."

    def _change_to(self, released: Set[MemoryTag]) -> TaskSteps[None]:
        if released == self._released:
            return
        yield Until.NO_STEP_IN_FLIGHT
        self._scheduler.asleep = True
        self._scheduler.weights_changed(None)
        try:
            yield from run_in_thread(partial(self._transition_or_undo, released))
        except MemoryError as error:
            raise UpdateError("there is not enough free memory; free the trainer's, and call again") from error
        except OSError as error:
            raise UpdateError(f"the weights could not be moved to a temporary file or back: {error}") from error
        finally:
            self._scheduler.asleep = bool(self._released)

    def _transition_or_undo(self, released: Set[MemoryTag]) -> None:
        before, self._released = self._released, self._released | released
        try:
            self._transition(released)
        except Exception:
            # If the undo fails too, the tags of both the old and the new state count as released.
            with suppress(Exception):
                self._transition(before)
            raise

    def _transition(self, released: Set[MemoryTag]) -> None:
        if released:
            for model in self._models:
                model.drop_compiled_model()
        for model in self._models:
            if "weights" in released and model not in self._restorations:
                self._restorations[model] = model.offload_weights()
            elif "weights" not in released and model in self._restorations:
                self._restorations[model]()
                del self._restorations[model]
        if not released:
            for model in self._models:
                model.restore_compiled_model()
        self._models[0].return_freed_memory()
        self._released = released
