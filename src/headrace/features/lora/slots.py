"""Fills and empties the backend's adapter slots while serving goes on.

An adapter slot is the place for one adapter's weights in every matrix. The methods that yield are control tasks, which
`core/control_task.py` explains.
"""

import logging
from collections.abc import Callable

from headrace.backends.ops import LoraWeights, WeightChange
from headrace.core.control_task import ControlTask, TaskSteps, Until, run_in_thread
from headrace.core.messages import ControlCall
from headrace.core.weight_messages import LoadAdapterReq, UnloadAdapterReq
from headrace.features.lora.adapter import Adapter, linear_modules
from headrace.features.lora.config import AdapterError
from headrace.models.weights.parameters import MatrixParameter
from headrace.runner.limits import format_bytes
from headrace.runner.model import LoadedModel

logger = logging.getLogger(__name__)


class AdapterSlots:
    """Creates the control tasks that load and unload adapters.

    Loading or unloading overwrites the slot in every matrix, so nothing of an earlier adapter remains. The new weights
    are prepared on another thread while steps run, and then applied between two steps. The tasks return an empty
    string, because their replies carry no message.
    """

    def __init__(self, model: LoadedModel) -> None:
        self._model = model

    def task_for(self, call: ControlCall) -> ControlTask | None:
        match call:
            case LoadAdapterReq():
                return self._load(call.slot, call.path)
            case UnloadAdapterReq():
                return self._unload(call.slot)
        return None

    def _load(self, slot: int, path: str) -> ControlTask:
        params, max_rank = self._model.weights.parameters, self._model.info.limits.max_adapter_rank
        adapter = yield from run_in_thread(lambda: Adapter(path, params, self._model.config.architecture, max_rank))
        # `Until.EXCLUSIVE` makes later weight updates wait for this task, so it is requested only after the download.
        yield Until.EXCLUSIVE
        try:
            if adapter.nbytes > (yield from run_in_thread(self._model.spare_memory)):
                raise MemoryError
            yield from self._write_slot(slot, adapter.read)
        except MemoryError as error:
            raise AdapterError(
                f"there is too little memory for the {format_bytes(adapter.nbytes)} of {path}: "
                "unload another adapter, or launch with a lower --max-total-tokens"
            ) from error
        logger.info("Loaded the adapter in %r", path)
        return ""

    def _unload(self, slot: int) -> ControlTask:
        yield Until.EXCLUSIVE
        yield from self._write_slot(slot, lambda _: None)
        return ""

    def _write_slot(self, slot: int, read: Callable[[str], LoraWeights | None]) -> TaskSteps[None]:
        changes = yield from run_in_thread(lambda: self._prepare(slot, read))
        yield Until.NO_STEP_IN_FLIGHT
        for change in changes:
            change()

    def _prepare(self, slot: int, read: Callable[[str], LoraWeights | None]) -> list[WeightChange]:
        weights = self._model.weights
        # A fused matrix holds several modules, and is updated as a whole. Matrices are keyed by identity, because a
        # handle need not be hashable.
        modules: dict[int, tuple[MatrixParameter, list[str]]] = {}
        for name, param in linear_modules(weights.parameters).items():
            if id(param.matrix) not in modules:
                modules[id(param.matrix)] = (param, [""] * param.num_parts)  # "" marks a part that has no module.
            _, names = modules[id(param.matrix)]
            names[param.part] = name
        changes = []
        for param, names in modules.values():
            parts = list(map(read, names))
            changes.append(param.prepare_lora_update(self._model.ops, slot, parts))
            # Record the adapter's hashes too, by which HiCache and disaggregation tell adapters apart.
            changes.append(self._model.provenance.prepare_lora(slot, names, parts))
        return changes
